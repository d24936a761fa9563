"""`sifman import`, which adopts image files, and `sifman links`, which offers stored images to workflow managers."""

import os

import pytest

import sifman as api
from tests.lab.images import marked
from tests.lab.trees import make_sif, mark_in


def test_imported_files_run_by_name_and_the_originals_stay(sifman, image):
    sifman("pull", "-o", "My Image (1).sif", image)
    sifman.shell(f'mksquashfs "$(sifman stage {image})" ubuntu.simg -quiet -no-progress')
    files = [sifman.home / "My Image (1).sif", sifman.home / "ubuntu.simg"]
    before = [(file.read_bytes(), file.stat().st_mode, file.stat().st_mtime_ns) for file in files]
    first = sifman("import", *files).stdout
    assert sifman("import", *files).stdout == first
    assert [(file.read_bytes(), file.stat().st_mode, file.stat().st_mtime_ns) for file in files] == before
    for file in files:
        file.unlink()
    sifman("gc", "--unused-for", "0", "--force")
    for name in ("imported/my-image-1", "imported/ubuntu"):
        assert sifman("run", name, "echo", "ran").stdout == "ran\n"


def test_another_file_of_the_same_name_replaces_nothing_unasked(sifman):
    make_sif(marked("first"), sifman.home / "x.sif")
    sifman("import", "x.sif")
    make_sif(marked("second"), sifman.home / "x.sif")
    assert "imported/x" in sifman("import", "x.sif", status=1, code="name-taken").stderr
    sifman("import", "--name", "imported/x", "x.sif")
    assert mark_in(api.path("imported/x")) == "second"
    assert api.rm("imported/x").freed > 0


def test_an_import_is_repaired_from_its_original(sifman):
    make_sif(marked("first"), sifman.home / "x.sif")
    os.unlink(sifman("import", "x.sif").stdout.strip())
    sifman("verify", "--repair")
    assert mark_in(api.path("imported/x")) == "first"


@pytest.mark.parametrize(
    ("file", "code", "fact"),
    [
        ("no.sif", "no-such-file", "no.sif does not exist"),
        (".", "no-such-file", "no SIF or .simg file in ."),
        ("/dev/null", "no-such-file", "/dev/null is not a file"),
        (__file__, "not-an-image", __file__),
    ],
)
def test_what_is_no_image_is_not_imported(sifman, store, file, code, fact):
    assert fact in sifman("import", file, status=1, code=code).stderr
    assert not store.exists()


@pytest.mark.parametrize(
    ("tool", "written", "file"),
    [
        ("nextflow", "docker://nvcr.io/a/linked:1.0", "nvcr.io-a-linked-1.0.img"),
        ("nextflow", "team/linked", "team-linked.img"),
        ("snakemake", "docker://nvcr.io/a/linked:1.0", "5da3be813e687fab74b560161f0575c8.simg"),
    ],
)
def test_links_have_the_names_that_the_tools_look_for_and_hold_their_images(sifman, front, tool, written, file):
    for name in ("nvcr.io/a/linked:1.0", "docker.io/team/linked:latest"):
        front.push(name, marked("linked"))
    for _ in ("first", "again"):
        assert sifman("links", "--for", tool, "new/cache", written).stdout == f"{sifman.home}/new/cache/{file}\n"
    sifman("gc", "--unused-for", "0")
    assert mark_in(sifman.home / "new/cache" / file) == "linked"


def test_links_overwrites_no_file_that_it_did_not_make(sifman):
    theirs = sifman.write(sifman.home / "ubuntu.img", "theirs")
    assert str(theirs) in sifman("links", "--for", "nextflow", ".", "ubuntu", status=1, code="foreign-file").stderr
    assert theirs.read_text() == "theirs"


def test_import_goes_on_after_a_bad_file_and_ends_with_a_summary(sifman, home):
    for name in ("first", "last"):
        make_sif(marked(name), home / f"{name}.sif")
    sifman.write(home / "page.sif", "<html>")
    done = sifman("import", "first.sif", "page.sif", "gone.sif", "last.sif", status=1, code="not-an-image")
    assert [mark_in(path) for path in done.stdout.splitlines()] == ["first", "last"]
    *messages, summary = done.stderr.splitlines()
    assert any("page.sif" in message for message in messages)
    assert "2 of 4" in summary
    assert summary.endswith("not imported: page.sif, gone.sif")
