"""`sifman import` of whole folders, with links or moves, and under the names that the images have in a registry."""

import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest

import sifman as api
from sifman.base.oci import no_progress
from sifman.images.import_names import names_for
from sifman.images.import_sif import ImportOptions, import_file
from sifman.images.local import open_local
from sifman.images.lock import lock_image
from sifman.images.withdrawals import marks_of_file
from sifman.sif import sif_format
from tests.lab.errors import fails
from tests.lab.images import marked
from tests.lab.people import account, need_root
from tests.lab.sessions import PULL, new_session
from tests.lab.trees import make_sif, mark_in

DIGEST = "sha256:" + "ab" * 32
KILLED_AT_STEP = """
import itertools, os, sys
from sifman.cli.main import main
steps, last = itertools.count(), int(sys.argv.pop(1))
def hook(event, details):
    if event in ("os.link", "os.rename", "os.remove", "os.chmod") and next(steps) == last:
        os.kill(os.getpid(), 9)
sys.addaudithook(hook)
main()
"""


def sif_at(path, mark="first", mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    make_sif(marked(mark), path).chmod(mode)
    return path


def adopt(file, transfer="copy", name=None, registry_name=False):
    options = ImportOptions(transfer=transfer, name=name, registry_name=registry_name)
    return import_file(file, new_session(), no_progress, options).image.path


def records_in(store):
    files = (path for path in store.rglob("*") if path.is_file() and path.parent.name != "used")
    return {path: path.stat().st_mtime_ns for path in files}


def test_a_folder_gives_its_images_alone_and_a_second_run_changes_nothing(sifman, home, store):
    top = home / "old"
    for name in ("a/1.0/image.sif", "a/2.0/image.sif", "Cache/pulled.img", ".hidden/x.sif", "sandbox/inner.sif"):
        sif_at(top / name, name)
    (top / "sandbox/.singularity.d").mkdir()
    sifman.write(top / "README", "notes")
    sifman.write(top / "data.sqsh", "hsqs")
    os.mkfifo(top / "pipe")
    (top / "loop").symlink_to(".")
    os.truncate(sif_at(top / "a/cut.sif"), 40_000)
    assert "a/2.0/image.sif  imported/a/2.0/image" in sifman("import", "--dry-run", "old", status=1).stdout
    assert not store.exists()

    first = sifman("import", "old", status=1, code="damaged-image")
    assert first.stderr.endswith("imported 3 of 4 files; not imported: old/a/cut.sif\n")
    assert {image.name: mark_in(image.path) for image in api.ls()} == {
        "imported/a/1.0/image": "a/1.0/image.sif",
        "imported/a/2.0/image": "a/2.0/image.sif",
        "imported/cache/pulled": "Cache/pulled.img",
    }
    before = records_in(store)
    assert sifman("import", "old", status=1).stdout == first.stdout
    assert records_in(store) == before


def test_long_paths_in_a_folder_get_aliases_of_their_own(home):
    files = [home / ("deep/" * 30) / f"{name}.sif" for name in "ab"]
    assert len({names_for(file, folder=home, name=None, from_file=False).alias for file in files}) == 2


# Links and moves.


def test_a_link_takes_away_only_the_originals_write_permission(home):
    original = sif_at(home / "x.sif", mode=0o755)
    stored = adopt(original, "link")
    assert (stored.samefile(original), original.stat().st_mode & 0o777) == (True, 0o555)
    assert adopt(original, "link") == stored
    sif_at(original, "replaced")
    assert mark_in(stored) == "first"


@pytest.mark.parametrize("obstacle", ["readers can read", "other hard links", "another user"])
def test_a_file_that_cannot_be_the_stores_as_it_is_gets_copied(home, store, caplog, obstacle):
    store.mkdir(parents=True)
    store.chmod(0o755)
    original = sif_at(home / "x.sif", mode=0o600 if obstacle == "readers can read" else 0o644)
    if obstacle == "other hard links":
        os.link(original, home / "backup")
    elif obstacle == "another user":
        need_root("giving a file away")
        os.chown(original, account().pw_uid, -1)
    mode = original.stat().st_mode
    assert not adopt(original, "link").samefile(original)
    assert original.stat().st_mode == mode
    assert obstacle in caplog.text


@pytest.mark.parametrize("transfer", ["link", "move"])
def test_a_file_on_another_file_system_is_copied(caplog, transfer):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        original = sif_at(Path(folder, "x.sif"))
        assert mark_in(adopt(original, transfer)) == "first"
        assert [path.stat().st_mode & 0o777 for path in Path(folder).iterdir()] == (
            [0o644] if transfer == "link" else []
        )
    assert "another file system" in caplog.text


def test_a_move_takes_the_very_file_and_the_links_to_it(sifman, home):
    inode = sif_at(home / "old/a.sif", "a").stat().st_ino
    sif_at(home / "old/b.sif", "b")
    (home / "old/latest.sif").symlink_to("b.sif")
    (home / "old/far.sif").symlink_to(sif_at(home / "far.sif", "far"))
    sifman("import", "--move", "old", "old/a.sif")
    assert os.listdir(home / "old") == []
    assert api.path("imported/a").stat().st_ino == inode
    assert api.path("imported/latest") == api.path("imported/b")
    assert (home / "far.sif").stat().st_mode & 0o777 == 0o644


def test_a_move_does_not_trust_a_stored_copy_that_is_damaged_in_its_middle(home):
    original = sif_at(home / "x.sif", os.urandom(200_000).hex())
    content, stored = original.read_bytes(), adopt(original)
    stored.chmod(0o644)
    stored.write_bytes(content[:100_000] + bytes(100) + content[100_100:])
    assert adopt(original, "move").read_bytes() == content


@pytest.mark.huge
def test_neither_a_stores_own_files_nor_an_empty_arguments_folder_are_moved(sifman, home, store):
    stored = adopt(sif_at(home / "x.sif"))
    sifman("import", "--move", stored, status=1, code="image-held")
    sifman("import", "--move", store, status=1, code="no-such-file")
    sifman("import", "--move", "", status=1, code="no-such-file")
    assert (home / "x.sif").exists()
    assert mark_in(api.path("imported/x")) == "first"


@pytest.mark.huge
def test_a_kill_at_any_step_of_a_move_loses_nothing(sifman, home, store):
    content = sif_at(home / "kept.sif").read_bytes()
    command = ["import", "--move", "x.sif", "--name", "nvcr.io/a/b:1"]
    for step in range(200):
        shutil.rmtree(store, ignore_errors=True)
        shutil.copy(home / "kept.sif", home / "x.sif")
        with sifman.start(sys.executable, "-c", KILLED_AT_STEP, str(step), *command) as process:
            process.communicate()
        if (home / "x.sif").exists():
            assert process.returncode == -signal.SIGKILL
            adopt(home / "x.sif", "move", name="nvcr.io/a/b:1")
        assert api.path("nvcr.io/a/b:1").read_bytes() == content
        if process.returncode == 0:
            break
    assert 5 < step < 199


# Registry names.


@pytest.mark.huge
def test_a_file_under_a_registry_name_is_not_pulled_until_it_is_updated(sifman, front, home):
    name = front.push("nvcr.io/moving/in:1", marked("registry"))
    stored = adopt(sif_at(home / "x.sif"), name=name)
    assert (api.pull(name).path, front.requests) == (stored, [])
    sifman("update", name)
    assert mark_in(api.path(name)) == "registry"
    assert api.path("imported/nvcr.io/moving/in/1") == stored
    assert adopt(sif_at(home / "x.sif", "second"), name=f"docker://{name}") == api.path(name) != stored


def test_a_file_under_a_registry_name_has_its_catalogue_entry_but_is_neither_locked_nor_pulled_by_its_hash(front, home):
    name = "nvcr.io/hpc/namd:3.0.1"
    stored = adopt(sif_at(home / "x.sif"), name=name)
    assert str(open_local(name, new_session(), PULL).facts.reference) == name
    with fails("not-from-a-registry"):
        lock_image(name, new_session(), renew=False)
    stored.unlink()
    with fails("not-stored"):
        api.pull(name)
    assert front.requests == []


def with_definition(path, text):
    """Write a file that has a SIF's header, this definition, and a partition."""
    start = sif_format.DATA_START
    descriptors = [
        sif_format.Descriptor(type=sif_format.DEFINITION, name="", offset=start, size=len(text)),
        sif_format.Descriptor(type=sif_format.PARTITION, name="", offset=start + len(text), size=0, primary=True),
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        sif_format.write_header(file, sif_format.SifHeader("amd64", bytes(16), 0, descriptors))
        file.write(text.encode())
    return path


@pytest.mark.parametrize(
    ("path", "source", "expected"),
    [
        ("x.sif", "ubuntu", "docker.io/library/ubuntu:latest"),
        ("x.sif", f"host:5000/a:1@{DIGEST}", "host:5000/a:1"),
        ("1.2/x.sif", f"host:5000/a@{DIGEST}", f"host:5000/a@{DIGEST}"),
        (f"1.2/quay.io-a-1.2-{DIGEST}.sif", f"quay.io/a@{DIGEST}", "quay.io/a:1.2"),
        (f"moved/quay.io-a-1.2-{DIGEST}.sif", f"quay.io/a@{DIGEST}", f"quay.io/a@{DIGEST}"),
        ("x.sif", "ubuntu\n\n%post\napt-get install gcc", "None"),
        ("x.sif", "a/b\nregistry: quay.io", "None"),
        ("x.sif", "{{BASE}}", "None"),
    ],
)
def test_only_a_plain_pull_tells_a_registry_name(home, path, source, expected):
    file = with_definition(home / path, f"Bootstrap: docker\r\nFrom: {source}\n\n")
    assert str(names_for(file, folder=None, name=None, from_file=True).reference) == expected


def test_a_definition_with_tabs_tells_what_the_file_was_built_on(home):
    file = with_definition(home / "x.sif", f"Bootstrap:\tdocker\nFrom:\tquay.io/a@{DIGEST}\n%post\ntrue\n")
    assert DIGEST in marks_of_file(file)


def test_a_name_that_the_file_tells_replaces_no_stored_image(home, image, caplog):
    pulled = api.pull(image)
    by_digest = f"{image.rpartition(':')[0]}@{pulled.digest}"
    for name, source in (("x.sif", image), ("y.sif", by_digest)):
        adopt(with_definition(home / name, f"bootstrap: docker\nfrom: {source}\n"), registry_name=True)
    assert api.path(image) == api.path(by_digest) == pulled.path
    assert "keeps that name" in caplog.text


@pytest.mark.huge
def test_an_image_that_sifman_has_built_does_not_pass_for_its_base(sifman, home, image):
    sifman.write(home / "recipe/Dockerfile", f"FROM {image}\nENV A=b\n")
    sifman("build", "recipe/Dockerfile", "--name", "built/one")
    sifman("pull", "-o", "x.sif", "built/one")
    assert names_for(home / "x.sif", folder=None, name=None, from_file=True).reference is None


@pytest.mark.huge
def test_what_apptainer_has_pulled_for_shpc_runs_by_tag_and_is_not_downloaded(sifman, apptainer, image, home):
    repository, _, tag = image.rpartition(":")
    digest = api.pull(image).digest
    api.rm(image)
    file = home / f"containers/test/busybox/{tag}/test-busybox-{tag}-{digest}.sif"
    file.parent.mkdir(parents=True)
    apptainer("pull", "--no-https", file, f"docker://{repository}@{digest}")
    apptainer("pull", "--no-https", "--disable-cache", home / "by-tag.sif", f"docker://{image}")
    assert image in sifman("import", "--dry-run", "--registry-names", "by-tag.sif").stdout

    sifman("import", "--link", "--registry-names", "containers")
    assert {listed.name for listed in api.ls()} == {image, f"imported/test/busybox/{tag}"}
    sifman("module", "add", image, "--name", "tool/1", "--command", "echo", "--dir", "modules")
    offline = {"SIFMAN_OFFLINE": "1"}
    for name in (image, f"{repository}@{digest}"):
        assert sifman("run", name, "echo", "ran", env=offline).stdout == "ran\n"
    assert sifman.call(home / "modules/.sifman/tool@1/bin/echo", "ran", env=offline).stdout == "ran\n"
    assert json.loads(sifman("update", "--json", image).stdout)[0]["status"] == "current"
    assert api.path(image).samefile(file)
