"""update, rollback and aliases."""

import json

import pytest

import sifman as api
from sifman import NotFoundError
from sifman.images.aliases import history_of
from sifman.images.update import roll_back
from sifman.store.records import HistoryEntry
from tests.lab.errors import fails
from tests.lab.images import Attestation, Index, marked
from tests.lab.sessions import PULL, new_session
from tests.lab.trees import mark_in

TAG = "docker.io/team/moving:latest"


def statuses(sifman, *arguments, **options):
    return {item["name"]: item["status"] for item in json.loads(sifman(*arguments, "--json", **options).stdout)}


def test_update_follows_the_tag_and_the_old_image_stays(sifman, front):
    old = api.pull(front.push(TAG, marked("old")))
    front.reset()
    assert statuses(sifman, "update", TAG) == {TAG: "current"}
    assert front.manifest_gets() == []
    front.push(TAG, marked("new"))
    assert statuses(sifman, "update", "--check", TAG) == {TAG: "moved"}
    assert (mark_in(api.path(TAG)), front.downloads(marked("new").layers[0].digest)) == ("old", [])
    assert statuses(sifman, "update", TAG) == {TAG: "updated"}
    sifman("gc")
    assert (mark_in(api.path(TAG)), mark_in(old.path)) == ("new", "old")


def test_a_new_index_around_the_same_image_is_no_update(sifman, front):
    api.pull(front.push(TAG, Index([marked("same")])))
    front.push(TAG, Index([marked("same"), Attestation()]))
    assert statuses(sifman, "update", "--check", TAG) == statuses(sifman, "update", TAG) == {TAG: "current"}


def test_each_rollback_goes_further_back_even_to_an_image_that_is_gone(sifman, front):
    for text in ("one", "two", "three"):
        api.pull(front.push(TAG, marked(text)))
        sifman("update", TAG)
    api.rm(marked("one").digest)
    for text in ("two", "one"):
        sifman("rollback", TAG)
        assert mark_in(api.path(TAG)) == text
    assert TAG in sifman("rollback", TAG, status=1, code="no-earlier-version").stderr
    actions = [step["action"] for step in json.loads(sifman("history", "--json", TAG).stdout)]
    assert actions == ["rollback", "rollback", "update", "update", "pull"]


def test_update_all_covers_every_platform_and_goes_on_after_a_failure(sifman, front):
    gone = api.pull(front.push("ghcr.io/a/gone:1", marked("gone"))).name
    api.pull(f"ghcr.io/a/gone@{marked('gone').digest}")
    api.pull(front.push("nvcr.io/a/power:1", marked("old", architecture="ppc64le")), platform="ppc64le")
    front.push("nvcr.io/a/power:1", marked("new", architecture="ppc64le"))
    front.blocked = {"ghcr.io"}
    assert statuses(sifman, "update", "--all", status=1) == {gone: "failed", "nvcr.io/a/power:1": "updated"}


def test_promotion_pins_the_digest_and_moves_the_hold(sifman, front):
    sifman("alias", "set", "ml/testing", front.push(TAG, marked("one")))
    sifman("alias", "set", "ML/production", "ml/testing")
    front.push(TAG, marked("two"))
    sifman("update", TAG)
    sifman("alias", "set", "ml/testing", TAG)
    assert [mark_in(api.path(name)) for name in ("ml/production", "ml/testing")] == ["one", "two"]
    assert "alias ml/testing" in sifman("rm", TAG, status=1, code="image-held").stderr

    sifman("alias", "set", "ml/production", "ml/testing")
    sifman("gc", "--unused-for", "0")
    assert {image.digest for image in api.ls()} == {marked("two").digest}
    sifman("rollback", "ml/production")
    assert mark_in(api.path("ml/production")) == "one"
    assert [hold.split()[1] for hold in api.info("ml/production").holds] == ["ml/production"]


def test_an_alias_fetches_its_image_again(sifman, front):
    sifman("alias", "set", "stable", front.push(TAG, marked("one")))
    api.rm(TAG, force=True)
    front.push(TAG, marked("two"))
    assert mark_in(api.pull("stable").path) == "one"


def test_a_typo_in_a_namespace_with_aliases_fetches_no_strangers_image(sifman, front, store):
    front.push("docker.io/ml/prodution:latest", marked("stranger"))
    for name in ("ml/production", "stable"):
        sifman("alias", "set", name, front.push(TAG, marked("ours")))
    front.reset()
    with fails("no-such-alias", "ml/prodution", "ml/production", kind=NotFoundError):
        api.pull("ml/prodution")
    with fails("wrong-platform", "alias stable", "linux/s390x", kind=NotFoundError):
        api.pull("stable", platform="s390x")
    next(store.glob("aliases/stable*")).write_text("")
    with fails("damaged-record", "alias stable", kind=NotFoundError):
        api.pull("stable")
    assert front.requests == []
    assert mark_in(api.pull("docker://ml/prodution").path) == "stranger"


@pytest.mark.parametrize(
    "name", ["a.sif", "./a", "nvcr.io/a", "localhost/a", "0123456789abcdef", "a b", "a//b", "../a"]
)
def test_an_alias_cannot_look_like_something_else(sifman, name):
    assert name in sifman("alias", "set", name, "ubuntu", status=1, code="invalid-name").stderr


def test_a_rollback_keeps_what_the_history_says_of_a_build(front):
    first, second = (api.pull(front.push(f"docker.io/team/{text}:1", marked(text))) for text in ("one", "two"))
    session = new_session()
    for image, origin in ((first, "old.def on scratch"), (second, "new.def on scratch")):
        entry = HistoryEntry(digest=image.digest, resolved=image.digest, action="build", origin=origin)
        session.stores.writable.point("tool", image.platform, entry, alias=True)
    roll_back("tool", session, PULL)
    assert history_of("tool", session)[0].origin == "old.def on scratch"
