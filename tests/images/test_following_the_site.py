"""A name that a site's store serves follows the site, unless the user has chosen otherwise."""

import secrets

import pytest

import sifman as api
from sifman.images.update import roll_back, update_tag
from tests.lab.images import marked
from tests.lab.sessions import PULL, new_session
from tests.lab.sites import site  # noqa: F401
from tests.lab.trees import mark_in

# ruff: noqa: F811

OLD, NEW = marked("old"), marked("new")


@pytest.fixture
def tag(front):
    return front.push(f"nvcr.io/following/{secrets.token_hex(4)}:latest", OLD)


def by_digest(tag, image):
    return tag.replace(":latest", f"@{image.digest}")


def update(tag):
    return update_tag(tag, new_session(), PULL, check=False).status


def version(tag):
    """What a start of the tag would run, which must be what `ls` shows."""
    image = api.pull(tag)
    assert [listed.digest for listed in api.ls() if listed.name == tag] == [image.digest]
    return mark_in(image.path)


@pytest.mark.parametrize("site_has_tag", [True, False])
def test_an_image_that_the_site_has_removed_does_not_come_back(site, tag, front, site_has_tag):
    with site.administered():
        api.pull(by_digest(tag, OLD))
    assert version(tag) == "old"
    front.push(tag, NEW)
    assert version(tag) == "old"
    with site.administered():
        api.pull(tag if site_has_tag else by_digest(tag, NEW))
        api.rm(OLD.digest, force=True)
    front.reset()
    assert version(tag) == "new"
    assert front.downloads(OLD.layers[0].digest) == front.downloads(NEW.layers[0].digest) == []
    front.reset()
    assert (version(tag), front.requests) == ("new", [])


def test_a_users_own_pull_yields_to_the_site_and_counts_again_without_it(site, tag, front):
    api.pull(tag)
    front.push(tag, NEW)
    with site.administered():
        api.pull(tag)
    assert version(tag) == "new"
    with site.administered():
        api.rm(tag)
    assert version(tag) == "old"


def test_an_update_lasts_even_to_the_image_that_the_user_had_pulled(site, tag, front):
    with site.administered():
        api.pull(front.push(tag, NEW))
        api.rm(tag, force=True)
    api.pull(tag)
    with site.administered():
        api.pull(front.push(tag, OLD))
    assert version(tag) == "old"
    front.push(tag, NEW)
    assert (update(tag), version(tag)) == ("updated", "new")
    roll_back(tag, new_session(), PULL)
    assert version(tag) == "old"


def test_a_rollback_lasts_until_the_user_removes_the_name(site, tag, front):
    api.pull(tag)
    with site.administered():
        api.pull(tag)
        update(front.push(tag, NEW))
    roll_back(tag, new_session(), PULL)
    with site.administered():
        update(front.push(tag, marked("newest")))
    assert version(tag) == "old"
    api.rm(tag)
    assert version(tag) == "newest"


def test_a_rollback_brings_back_an_image_that_the_site_has_removed(site, tag, front):
    with site.administered():
        api.pull(by_digest(tag, OLD))
    api.pull(tag)
    update(front.push(tag, NEW))
    with site.administered():
        api.rm(OLD.digest, force=True)
    roll_back(tag, new_session(), PULL)
    assert version(tag) == "old"
