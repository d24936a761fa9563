"""The rule `allow`, on every way by which an image can come in or start."""

import json
import os
import shutil
import tarfile

import pytest

import sifman as api
from sifman.images.aliases import set_alias
from tests.cluster.test_shim import with_shim
from tests.images.test_web_sif import ADDRESS, Depot
from tests.lab.errors import fails
from tests.lab.images import Artifact, marked
from tests.lab.people import need_root
from tests.lab.sessions import PULL, new_session
from tests.lab.sites import adopt, opened, site  # noqa: F401
from tests.lab.trees import make_sif, mark_in
from tests.launcher.test_starts import Starter

# ruff: noqa: F811

GOOD, BAD = "nvcr.io/policy/good:1", "ghcr.io/policy/bad:1"


@pytest.fixture(autouse=True)
def _published(front):
    front.push(GOOD, marked("good"))
    front.push(BAD, marked("bad"))


def refused(site):
    return fails("policy-refused", "'allow'", site.policy_file)


def test_a_forbidden_source_is_not_even_asked(site, front):
    site.allow("nvcr.io")
    digest = marked("bad").digest
    for name in (BAD, "ghcr.io/policy/bad:*", f"oras://{BAD}", f"ghcr.io/policy/bad@{digest}", ADDRESS, ADDRESS + "?x"):
        with refused(site):
            api.pull(name)
    with refused(site):
        api.check_image(BAD, driver="550.54.15", gpu="A100")
    assert front.requests == []
    assert mark_in(api.pull(GOOD).path) == "good"


def test_an_image_from_before_the_policy_is_refused_under_every_name(site, front, monkeypatch):
    good, bad = api.pull(GOOD), api.pull(BAD, output="copy.sif")
    set_alias("team/bad", BAD, new_session(), PULL)
    set_alias("team/good", GOOD, new_session(), PULL)
    os.symlink(bad.path, "link.sif")
    site.allow("nvcr.io", site.folder.parent / "home")
    monkeypatch.setenv("SIFMAN_OFFLINE", "1")
    for name in (BAD, bad.digest, "team/bad", f"nvcr.io/policy/good@{bad.digest}", bad.path, "link.sif", "copy.sif"):
        with refused(site):
            opened(name)
    with refused(site):
        api.path(BAD)
    for name in (GOOD, good.digest, "team/good", opened(GOOD).pinned_reference, good.path):
        assert opened(name).container.path == good.path
    assert api.info(BAD).digest == bad.digest
    assert api.rm("team/bad").names == ("team/bad",)


def test_an_image_that_an_allowed_registry_has_too_runs_wherever_it_came_from_first(site, front):
    api.pull(BAD)
    site.allow("nvcr.io")
    pinned = opened(front.push("nvcr.io/policy/copy:1", marked("bad"))).pinned_reference
    assert mark_in(opened(pinned).container.path) == "bad"
    with refused(site):
        opened(BAD)


def test_a_mirror_is_asked_only_if_the_policy_allows_or_sets_it(site, front, monkeypatch, caplog):
    front.push("mirror.example.org/policy/good:1", marked("from the mirror"))
    front.push("mirror.example.org/policy/bad:1", marked("bad"))
    mirrors = ["nvcr.io=mirror.example.org", "ghcr.io=mirror.example.org"]
    monkeypatch.setenv("SIFMAN_MIRRORS", " ".join(mirrors))
    site.allow("nvcr.io")
    assert mark_in(api.pull(GOOD).path) == "good"
    assert "mirror.example.org" in caplog.text
    assert not any("example.org" in request.host for request in front.requests)
    for rules in (['allow = ["nvcr.io", "mirror.example.org"]'], ['allow = ["nvcr.io"]', f"settings.{mirrors=}"]):
        api.rm(GOOD)
        site.rules(*rules)
        assert mark_in(api.pull(GOOD).path) == "from the mirror"
        with refused(site):
            api.pull(BAD)


def test_registries_conf_cannot_lead_an_allowed_name_elsewhere(site, tmp_path, monkeypatch):
    (tmp_path / "registries.conf").write_text('[[registry]]\nprefix = "nvcr.io"\nlocation = "ghcr.io"\n')
    monkeypatch.setenv("CONTAINERS_REGISTRIES_CONF", str(tmp_path / "registries.conf"))
    site.allow("nvcr.io")
    with refused(site):
        api.pull("nvcr.io/policy/bad:1")


def test_a_sif_in_a_registry_or_on_a_web_server_is_judged_by_its_address(site, front, tmp_path):
    make_sif(marked("served"), tmp_path / "served.sif")
    artifact = front.push("nvcr.io/policy/sif:1", Artifact((tmp_path / "served.sif").read_bytes()))
    site.allow("nvcr.io", "mirror.example.org/singularity")
    assert mark_in(api.pull(f"oras://{artifact}").path) == "served"
    Depot(front, (tmp_path / "served.sif").read_bytes())
    assert mark_in(api.pull(ADDRESS).path) == "served"
    site.allow("quay.io")
    for name in (artifact, ADDRESS):
        with refused(site):
            opened(name)


def test_files_and_archives_need_an_allowed_folder(site, tmp_path):
    (tmp_path / "in").mkdir()
    with tarfile.open("in/image.tar", "w") as archive:
        archive.add(marked("archived").write_layout(tmp_path / "layout"), ".")
    api.pull("oci-archive:in/image.tar", output="in/image.sif")
    adopt("in/image.sif", alias="imported/image")
    shutil.copy("in/image.tar", "in/new.tar")
    names = ("oci-archive:in/image.tar", "oci-archive:in/new.tar", "in/image.sif", "imported/image")
    site.allow("docker.io")
    for name in names:
        with refused(site):
            opened(name)
    site.allow(tmp_path / "in")
    assert {mark_in(opened(name).container.path) for name in names} == {"archived"}


def test_a_copy_of_an_allowed_image_runs_from_any_folder(site):
    site.allow("nvcr.io")
    api.pull(GOOD, output="copy.sif")
    assert mark_in(opened("copy.sif").container.path) == "good"


def test_a_file_that_has_been_given_a_registrys_name_is_judged_by_that_name(site, tmp_path):
    make_sif(marked("mine"), tmp_path / "mine.sif")
    digest = adopt("mine.sif", name=BAD)
    site.allow("nvcr.io", tmp_path)
    for name in (BAD, digest):
        with refused(site):
            opened(name)
    site.allow("ghcr.io")
    assert opened(BAD).stored == opened(digest).stored


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("Dockerfile", f"FROM {BAD}\nENV A=b\n"),
        ("Dockerfile", f"FROM {GOOD}\nCOPY --from={BAD} /which /which\n"),
        ("Dockerfile", f"FROM {GOOD}\nRUN --mount=from={BAD},target=/m true\n"),
        ("a.def", f"Bootstrap: docker\nFrom: {BAD}\n"),
        ("a.def", "Bootstrap: library\nFrom: alpine\n"),
    ],
)
def test_a_build_takes_no_forbidden_base(site, tmp_path, file, text):
    (tmp_path / file).write_text(text)
    site.allow("nvcr.io")
    with refused(site):
        api.build(file, name="mine")


def test_a_built_image_is_judged_by_its_base(site, tmp_path):
    for name, base in {"on-good": GOOD, "on-bad": BAD, "on-nothing": "scratch", "on-on-bad": "on-bad"}.items():
        (tmp_path / "Dockerfile").write_text(f"FROM {base}\nENV NAME={name}\n")
        api.build("Dockerfile", name=name)
    site.allow("nvcr.io")
    assert [opened(name).container.config.env["NAME"] for name in ("on-good", "on-nothing")] == [
        "on-good",
        "on-nothing",
    ]
    for name in ("on-bad", "on-on-bad"):
        with fails("policy-refused", "ghcr.io/policy/bad"):
            opened(name)


def test_a_policy_that_fixes_offline_is_named(site, monkeypatch):
    site.rules("[settings]", "offline = true")
    monkeypatch.setenv("SIFMAN_OFFLINE", "0")
    with fails("offline", site.policy_file):
        api.pull(GOOD)


@pytest.mark.huge
def test_no_flag_changes_a_fixed_setting(site, sifman, image):
    assert "--nv" in sifman("run", "--dry-run", "--gpu", image, "true").stdout.split()
    site.rules("[settings]", 'gpu = "never"')
    done = sifman("run", "--dry-run", "--gpu", image, "true")
    assert "--nv" not in done.stdout.split()
    assert str(site.policy_file) in done.stderr


def test_a_file_that_only_the_execute_nodes_have_is_judged_too(site, sifman):
    site.allow("/cvmfs/good.example.org")
    submit = ("submit", "--scheduler", "htcondor", "--dry-run")
    sifman(*submit, "/cvmfs/bad.example.org/tf:2", "train.py", status=1, code="policy-refused")


@pytest.mark.huge
def test_sifmans_own_temporary_images_still_start(site, sifman, image, registry):
    site.allow(registry.host)
    sifman.write(sifman.home / "a.def", f"Bootstrap: docker\nFrom: {image}\n%environment\n  export A=b\n")
    sifman("build", "a.def", "--name", "mine")
    assert sifman("run", "mine", "sh", "-c", "echo $A").stdout == "b\n"
    findings = {finding["check"]: finding for finding in json.loads(sifman("doctor", "--json").stdout)["checks"]}
    assert (findings["container"]["status"], findings["policy"]["detail"]) == ("ok", f"from {site.policy_file}")


@pytest.mark.huge
def test_the_shim_refuses_also_what_it_would_leave_to_the_runtime(site, sifman, image, registry, front):
    sifman("pull", "-o", "bad.sif", BAD)
    sifman.write(sifman.home / "bad.def", f"Bootstrap: docker\nFrom: {BAD}\n")
    with_shim(sifman)
    site.allow(registry.host)
    front.reset()
    for line in (
        f"pull x.sif docker://{BAD}",
        f"pull --sandbox x docker://{BAD}",
        f"exec docker://{BAD} true",
        f"exec --docker-login docker://{BAD} true",
        f"instance start --pid-file p docker://{BAD} name",
        f"build x.sif docker://{BAD}",
        "build --fakeroot x.sif bad.def",
        "build x.sif bad.sif",
        "exec -B /tmp bad.sif true",
    ):
        assert str(site.policy_file) in sifman.call("apptainer", *line.split(), status=255).stderr, line
    assert front.requests == []
    sifman.call("apptainer", "pull", "good.sif", f"docker://{image}")
    assert sifman.call("apptainer", "exec", "--userns", "good.sif", "echo", "ran").stdout == "ran\n"


@pytest.mark.huge
def test_a_recorded_start_stops_when_a_policy_appears_in_etc(people, image, registry):
    need_root("mounting")
    user = people("sifman1")
    layers = user.home.parent / "etc"
    for name in ("upper/sifman", "work"):
        (layers / name).mkdir(parents=True)
    (layers / "sifman").mkdir()
    # Only this user's processes see the folder, each in a mount namespace of its own.
    user.setup = (
        f"mount -t overlay none -o lowerdir={layers}/upper:/etc /etc && mount --bind {layers}/sifman /etc/sifman"
    )
    start, policy = Starter(user), layers / "sifman/policy.toml"
    start.warm("run", image, "true")

    policy.write_text('allow = ["nvcr.io"]\n')
    start("run", image, "true", status=125)
    assert "/etc/sifman/policy.toml" in start.notes
    policy.write_text(f'allow = ["{registry.host}"]\n')
    start("run", image, "true")
    assert not {"requests", "cryptography"} & start.loaded
    start.warm("run", image, "true")
    policy.chmod(0o600)
    user("run", image, "true", status=125, code="invalid-policy")
