"""The build key of %files follows all that a real Apptainer copies, and nothing else."""

import os
from pathlib import Path

import pytest

from sifman.builder.context import fingerprint_of
from sifman.builder.definition_file import split_sections
from sifman.builder.definition_sources import copied_files
from tests.lab.errors import fails

FILES = ["project/code", "outside/config", "outside/folder/data", "far/deep", "a.txt", "b.txt", ".c.txt", "x y/z"]
LINKS = {
    "project/config": "../outside/config",
    "project/folder": "../outside/folder",
    "project/again": "../outside/folder",
    "project/inside": "code",
    "outside/folder/deep": "../../far/deep",
    "shortcut": "project",
}


@pytest.fixture
def files(tmp_path):
    """Each file holds its own name."""
    for name in (*FILES, "home/mine"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)
    for name, target in LINKS.items():
        Path(name).symlink_to(target)
    return [*FILES, "home/mine"]


def hashes(text):
    return copied_files(split_sections(text)[1], os.environ)


@pytest.mark.parametrize(
    "text",
    [
        "%files\nproject /copy/",
        "%files # from the host\nshortcut /copy/",
        "%files\n*.txt /copy/\n# far /copy/\n$PWD/outside/*/data /copy/",
        '%files\n{a.txt,far/{deep,deep}} /copy/\n"x y" /copy/',
        "%files\n[^a].txt /copy/\n~/mine /copy/\n$(pwd)/far /copy/",
        "%appfiles fromage\nproject/folder",
    ],
)
def test_a_change_counts_if_apptainer_copies_the_file(apptainer, files, text):
    Path("x.def").write_text(f"Bootstrap: scratch\n{text}\n")
    if "%appfiles" in text:  # an app needs a shell to be installed, so the same source is copied by %files
        Path("x.def").write_text("Bootstrap: scratch\n%files\nproject/folder /copy/\n")
    apptainer("build", "--sandbox", "root", "x.def")
    copied = {path.read_text() for path in Path("root/copy").rglob("*") if path.is_file()}
    counted = set()
    for name in files:
        before = hashes(text)
        Path(name).write_text("changed")
        if hashes(text) != before:
            counted.add(name)
    assert counted == copied != set()


def test_a_link_that_leaves_the_folder_and_comes_back_counts_too(files):
    Path("project/other").write_text("other")
    Path("project/current").symlink_to("../choice")
    Path("choice").symlink_to("project/code")
    before = hashes("%files\nproject")
    Path("choice").unlink()
    Path("choice").symlink_to("project/other")
    assert hashes("%files\nproject") != before


def test_a_folder_whose_links_stay_inside_keeps_its_released_hash(files):
    Path("far/link").symlink_to("deep")
    assert hashes("%files\nfar /\n%files from build\n/usr /") == [("far", fingerprint_of(Path("far")))]


@pytest.mark.parametrize("target", ["../gone", "link", "../far/link"])
def test_a_link_to_nothing_is_left_to_the_runtime(files, target):
    before = hashes("%files\nfar")
    Path("far/link").symlink_to(target)
    assert hashes("%files\nfar") == hashes("%files\nfar") != before


@pytest.mark.parametrize("target", [".", "/", "../../project"])
def test_a_loop_of_links_is_named(files, target):
    Path("outside/folder/loop").symlink_to(target)
    with fails("symlink-loop", "project/again/loop"):
        hashes("%files\nproject")


@pytest.mark.parametrize("source", ["made-by-setup", "${UNSET:-a.txt}", "{a,no}.txt", "'a.txt", "{a,b}" * 40])
def test_a_source_that_cannot_be_found_never_matches_a_stored_image(files, source):
    assert hashes(f"%files\n{source}") != hashes(f"%files\n{source}")
