"""Withdrawing an image from all who use a site's store."""

import json
import os
import secrets
import shutil
import subprocess

import pytest

import sifman as api
from sifman.images.aliases import set_alias
from sifman.images.local import open_local
from sifman.images.update import update_tag
from sifman.images.withdraw import list_withdrawals, restore_image, withdraw_image
from tests.cluster.test_shim import with_shim
from tests.lab.errors import fails
from tests.lab.images import Image, Index, file, layer, marked
from tests.lab.people import need_root
from tests.lab.sessions import PULL, new_session
from tests.lab.sites import adopt, opened, site  # noqa: F401
from tests.lab.trees import mark_in
from tests.launcher.test_starts import Starter

# ruff: noqa: F811

REASON = "it's 100% $(broken); use `2`"
FAULTY = Image([layer(file("which", "faulty"), file("secret", "gone")), layer(file(".wh.secret"))])
INDEX = Index([FAULTY, marked("faulty", architecture="ppc64le")])


@pytest.fixture
def name(front):
    return front.push(f"nvcr.io/withdrawn/{secrets.token_hex(4)}:1", INDEX)


def withdraw(image, reason=REASON, platform=None):
    return withdraw_image(image, reason, new_session(platform), all_platforms=not platform)


def restore(image):
    return restore_image(image, new_session(), all_platforms=True)


def withdrawn():
    return fails("image-withdrawn", REASON)


def test_no_name_and_no_copy_of_a_withdrawn_image_starts_until_it_is_restored(site, name, tmp_path, store):
    own = api.pull(name, output="exported.sif")
    set_alias("mine", name, new_session(), PULL)
    adopt("exported.sif", alias="imported/exported")
    (tmp_path / "Dockerfile").write_text(f"FROM {name}\nENV A=b\n")
    api.build("Dockerfile", name="built", output="built.sif")
    shutil.copytree(store / "images" / own.path.parent.name, site.store / "images" / own.path.parent.name)
    with site.administered():
        api.pull(name)
    assert (tmp_path / "exported.sif").read_bytes() != own.path.read_bytes()

    names = [name, own.digest, "mine", own.path, "exported.sif", "imported/exported", "built", "built.sif"]
    names += [name.replace(":1", f"@{digest}") for digest in (FAULTY.digest, INDEX.digest)]
    assert [it.store for it in withdraw(name)] == [site.store]
    for image in names:
        with withdrawn():
            opened(image)
    with withdrawn():
        api.path(name)
    assert api.info(name).withdrawn == REASON
    restore(name)
    assert {mark_in(opened(image).container.path) for image in names} == {"faulty"}
    assert api.info(name).withdrawn is None


def test_ls_and_check_tell_of_a_withdrawal(sifman, name, front):
    sound = front.push(name.replace(":1", ":2"), marked("sound"))
    for image in (name, sound):
        api.pull(image)
    withdraw(name)
    verdict = api.check_image(name)
    assert (verdict.verdict, REASON in verdict.reasons[0]) == ("fail", True)
    assert api.check_image(sound).verdict != "fail"
    assert [row.split()[0] for row in sifman("ls").stdout.splitlines() if "(withdrawn)" in row] == [name]


def test_a_copy_of_an_image_that_the_site_has_built_is_told_by_its_uuid(site, name, tmp_path):
    (tmp_path / "Dockerfile").write_text(f"FROM {name}\nENV A=b\n")
    with site.administered():
        api.build("Dockerfile", name="site/tool", output="copy.sif")
    withdraw("site/tool")
    with withdrawn():
        opened("copy.sif")
    assert mark_in(opened(name).container.path) == "faulty"


def test_a_removed_image_stays_withdrawn_and_is_not_downloaded_again(site, name, front):
    with site.administered():
        api.pull(name)
        withdraw(name)
        api.rm(name, force=True)
    front.reset()
    with withdrawn():
        api.pull(name)
    assert front.downloads(FAULTY.layers[0].digest) == []
    assert [it.digest for it in restore(name)] == [FAULTY.digest]
    with fails("not-withdrawn"):
        restore(name)


def test_all_platforms_go_unless_one_is_named(site, name):
    with site.administered():
        api.pull(name)
        api.pull(name, platform="ppc64le")
    withdraw(name, platform="ppc64le")
    assert mark_in(opened(name).container.path) == "faulty"
    withdraw(name, "a first reason")
    assert {it.digest for it in withdraw(name)} == {member.digest for member in INDEX.members}
    assert [it.reason for it in list_withdrawals(new_session())] == [REASON] * 2
    restore(FAULTY.digest[7:19])
    with withdrawn():
        opened(name, "ppc64le")


@pytest.mark.parametrize("version", [":1", f"@{INDEX.digest}", f"@{FAULTY.digest}", None])
def test_an_image_that_only_users_have_can_be_withdrawn(site, name, version):
    api.pull(name)
    image = name.replace(":1", version) if version else FAULTY.digest
    withdraw(image)
    with withdrawn():
        opened(name)
    restore(image)
    assert list_withdrawals(new_session()) == []


def test_update_leads_away_from_a_withdrawn_image_and_never_to_one(site, name, front):
    api.pull(name)
    withdraw(name)
    front.push(name, marked("fixed"))
    update_tag(name, new_session(), PULL, check=False)
    front.push(name, INDEX)
    with withdrawn():
        update_tag(name, new_session(), PULL, check=False)
    assert mark_in(opened(name).container.path) == "fixed"


def test_a_refused_start_is_no_use(site, name, store):
    api.pull(name)
    withdraw(name)
    with withdrawn():
        open_local(name, new_session(), PULL, use="started")
    assert api.rm(name).digests == (FAULTY.digest,)


def test_a_withdrawal_that_cannot_be_read_counts(site, name):
    withdraw(name, platform=FAULTY.architecture)
    (record,) = (site.store / "withdrawn").iterdir()
    record.write_text("{")
    with fails("image-withdrawn", record.name):
        opened(name)
    restore(FAULTY.digest)
    assert mark_in(opened(name).container.path) == "faulty"


def test_what_cannot_be_withdrawn(site, name):
    for code, image, reason in (
        ("invalid-argument", name, " \n"),
        ("invalid-argument", name, "x" * 1001),
        ("pattern-refused", name.replace(":1", ":*"), REASON),
        ("no-such-tag", name.replace(":1", ":2"), REASON),
        ("not-stored", "0123456789ab", REASON),
    ):
        with fails(code):
            withdraw(image, reason)
    assert list_withdrawals(new_session()) == []


@pytest.fixture
def staff(people, image):
    """An administrator with a strict umask, whose store has `image`, and a user of that store."""
    need_root("a second account")
    admin, user = people("sifman1"), people("sifman2")
    admin.umask = 0o077
    admin("store", "init", "--site", admin.home / "site")
    admin("pull", image, env={"SIFMAN_STORE": admin.home / "site"})
    for person in (admin, user):
        person.env["SIFMAN_SITE_STORES"] = admin.home / "site"
    return admin, user


@pytest.mark.xdist_group("slurm")
def test_a_recorded_start_stops_at_once_and_a_running_job_goes_on(staff, image):
    admin, user = staff
    start = Starter(user)
    start.warm("run", image, "true")
    command = [*user.program, "run", image, "sh", "-c", "echo started; read line; ls /bin/sh"]
    with user.start(*command, stdin=subprocess.PIPE) as job:
        assert job.stdout.readline() == b"started\n"
        admin("site", "withdraw", image, "--reason", f"{REASON}\x1b[2J")
        start("run", image, "true", status=125)
        assert job.communicate(b"\n")[0] == b"/bin/sh\n"
    assert f"{REASON}\\x1b[2J" in start.notes


@pytest.mark.huge
def test_modules_environments_and_the_shim_stop_and_only_the_administrator_can_undo(staff, image):
    admin, user = staff
    site_store = {"SIFMAN_STORE": admin.home / "site"}
    admin("module", "add", image, "--name", "tool/1", "--command", "true", "--dir", admin.home / "m", env=site_store)
    subprocess.run(["chmod", "-R", "a+rX", admin.home / "m"], check=True)
    wrapper = admin.home / "m/.sifman/tool@1/bin/true"
    no_settings = {"SIFMAN_SITE_STORES": None}
    user.write(user.home / "sifman.toml", f'[environments.default]\nbase = "{image}"\n')
    with_shim(user).call("apptainer", "pull", "link.sif", f"docker://{image}")
    user("run", ".", "true")
    Starter(user).warm(program=[wrapper], env=no_settings)

    admin("site", "withdraw", image, "--reason", REASON)
    assert REASON in user.call(wrapper, env=no_settings, status=125).stderr
    assert REASON in user("run", ".", "true", status=125, code="image-withdrawn").stderr
    user("pull", ".", status=1, code="image-withdrawn")
    for source in ("link.sif", f"docker://{image}"):
        assert REASON in user.call("apptainer", "exec", source, "true", status=255).stderr
    assert REASON in user("info", image).stdout
    assert REASON in user("site", "withdraw", "--list").stdout
    (listed,) = json.loads(user("site", "withdraw", "--list", "--json").stdout)
    assert (listed["names"], listed["user"], listed["store"]) == ([image], "sifman1", os.fspath(admin.home / "site"))

    user("site", "withdraw", image, "--undo", status=1, code="read-only-store")
    admin("site", "withdraw", image, status=2)
    admin("site", "withdraw", image, "--undo")
    user.call(wrapper, env=no_settings)
