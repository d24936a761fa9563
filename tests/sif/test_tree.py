"""How layers combine. Every expectation is checked on what unsquashfs finds in the SIF."""

import os
import stat
import tarfile

import pytest

from sifman.base.oci import short_digest
from tests.lab.errors import fails
from tests.lab.images import Image, file, folder, hard_link, layer, member, symlink
from tests.lab.trees import contents, make_sif, snapshot, unsquash


@pytest.fixture
def merged(tmp_path):
    return lambda *layers: unsquash(make_sif(Image([layer(*members) for members in layers]), tmp_path / "x.sif"))


CASES = {
    "a whiteout removes a file, or a folder with all below it": (
        [[file("a", "1"), file("d/e/f", "2"), file("keep", "3")], [file(".wh.a"), file(".wh.d")]],
        {"keep": "3"},
    ),
    "a whiteout spares its own layer's entry, before or after it": (
        [[file("a", "old"), file("d/old")], [file("a", "new"), file(".wh.a"), file(".wh.d"), file("d/new", "n")]],
        {"a": "new", "d": "/", "d/new": "n"},
    ),
    "a whiteout of nothing does nothing": ([[file("a", "1")], [file("x/.wh.y"), file("a/.wh.z")]], {"a": "1"}),
    "an opaque marker after its siblings removes only lower entries": (
        [[file("d/old"), file("d/sub/old")], [file("d/new", "1"), file("d/sub/new", "2"), file("d/.wh..wh..opq")]],
        {"d": "/", "d/new": "1", "d/sub": "/", "d/sub/new": "2"},
    ),
    "an opaque root hides every lower layer": ([[file("a")], [file("b", "1"), file("./.wh..wh..opq")]], {"b": "1"}),
    "an opaque folder that replaces a link leaves the link's target alone": (
        [[file("usr/lib/x", "1"), symlink("lib", "usr/lib")], [file("lib/.wh..wh..opq"), folder("lib")]],
        {"usr": "/", "usr/lib": "/", "usr/lib/x": "1", "lib": "/"},
    ),
    "whiteouts for a folder that became a link leave the link's target alone": (
        [[file("lib/x"), file("usr/lib/x", "1")], [symlink("lib", "usr/lib"), file("lib/.wh.x")]],
        {"usr": "/", "usr/lib": "/", "usr/lib/x": "1", "lib": "-> usr/lib"},
    ),
    "a whiteout follows a lower link": ([[file("d/x"), symlink("l", "d")], [file("l/.wh.x")]], {"d": "/", "l": "-> d"}),
    "a hard link keeps its content when the first name is deleted": (
        [[file("a", "old"), hard_link("b", "a")], [file(".wh.a")]],
        {"b": "old"},
    ),
    "a hard link keeps its content when the first name is replaced": (
        [[file("a", "old"), hard_link("b", "a")], [file("a", "new")]],
        {"a": "new", "b": "old"},
    ),
    "a hard link may name a lower layer's file": (
        [[file("d/a", "1")], [hard_link("b", "./d/a")]],
        {"d": "/", "d/a": "1", "b": "1"},
    ),
    "a hard link may name a file that its layer deletes": (
        [[file("a", "1")], [hard_link("b", "a"), file(".wh.a")]],
        {"b": "1"},
    ),
    "AUFS bookkeeping does not show, but can be linked to": (
        [[folder(".wh..wh.plnk"), file(".wh..wh.plnk/7.1", "1"), hard_link("b", ".wh..wh.plnk/7.1")]],
        {"b": "1"},
    ),
    "a file below a link lands in the link's target": (
        [[folder("usr/lib"), symlink("lib", "usr/lib")], [file("lib/x", "1")]],
        {"usr": "/", "usr/lib": "/", "usr/lib/x": "1", "lib": "-> usr/lib"},
    ),
    "links resolve inside the image": (
        [[symlink("up", "../../../a"), symlink("d/abs", "/b")], [file("up/x", "1"), file("d/abs/y", "2")]],
        {"up": "-> ../../../a", "d": "/", "d/abs": "-> /b", "a": "/", "a/x": "1", "b": "/", "b/y": "2"},
    ),
    "a folder replaces a link": (
        [[file("t/x", "1"), symlink("l", "t")], [folder("l"), file("l/y", "2")]],
        {"t": "/", "t/x": "1", "l": "/", "l/y": "2"},
    ),
    "a link replaces a folder": ([[file("l/x")], [symlink("l", "t")]], {"l": "-> t"}),
    "a folder over a folder keeps the children": ([[file("d/x", "1")], [folder("d")]], {"d": "/", "d/x": "1"}),
    "a missing parent replaces a file": ([[file("d")], [file("d/x", "1")]], {"d": "/", "d/x": "1"}),
    "the last of two entries with one path wins": ([[file("a", "1"), file("a", "2")]], {"a": "2"}),
    "no name leads out of the image": (
        [[file("../../a", "1"), file("/b", "2"), file("x/../../c", "3"), file(".//d/./e", "4")]],
        {"a": "1", "b": "2", "c": "3", "d": "/", "d/e": "4"},
    ),
    "names are bytes": (
        [[file("new\nline", "1"), file(b"latin-\xe9", "2"), file("p" * 45 + "/" + "n" * 255, "3")]],
        {"new\nline": "1", os.fsdecode(b"latin-\xe9"): "2", "p" * 45: "/", "p" * 45 + "/" + "n" * 255: "3"},
    ),
    "a device is left out, and still hides a lower file": (
        [
            [file("sda", "1")],
            [member("sda", tarfile.BLKTYPE, 0o660), member("null", tarfile.CHRTYPE, 0o666), hard_link("n", "null")],
            [member("pipe", tarfile.FIFOTYPE, 0o600)],
        ],
        {"pipe": "special"},
    ),
}


@pytest.mark.parametrize(("layers", "expected"), CASES.values(), ids=CASES)
def test_layers_merge(merged, layers, expected):
    assert contents(merged(*layers)) == expected


def test_hard_links_share_an_inode_across_folders_and_layers(merged):
    root = merged(
        [file("a/x", "1"), hard_link("b/y", "a/x"), hard_link("gone", "a/x")], [hard_link("z", "b/y"), file(".wh.gone")]
    )
    assert snapshot(root)["z"].names == {"a/x", "b/y", "z"}


def test_all_is_readable_and_nothing_is_set_id(merged):
    root = merged(
        [
            folder("closed", 0o000),
            file("closed/secret", "1", 0o000, uid=4_000_000_000, gid=4_000_000_000),
            file("private-program", "1", 0o700),
            file("su", "1", 0o6755),
            folder("shared", 0o3777),
        ]
    )
    modes = {name: state.mode for name, state in snapshot(root).items()}
    assert modes == {"closed": 0o755, "closed/secret": 0o444, "private-program": 0o755, "su": 0o755, "shared": 0o1777}
    assert (root / "closed/secret").stat().st_uid == os.geteuid()


def test_an_upper_folder_entry_sets_the_attributes(merged):
    status = (merged([folder("d", 0o777), file("d/x")], [folder("d", 0o775, mtime=5)]) / "d").stat()
    assert (stat.S_IMODE(status.st_mode), status.st_mtime) == (0o775, 5)


@pytest.mark.parametrize(
    ("members", "code", "facts"),
    [
        ([file("d/.wh.")], "invalid-layer", ["whiteout 'd/.wh.'"]),
        ([hard_link("b", "nowhere")], "invalid-layer", ["'b'", "hard link to 'nowhere'"]),
        ([folder("d"), hard_link("b", "d")], "invalid-layer", ["'b'", "hard link to 'd'"]),
        ([symlink("a", "b"), symlink("b", "a"), file("a/x")], "symlink-loop", ["'a'"]),
        ([file("n" * 256)], "over-limit", ["255 bytes"]),
        ([file("..", "1")], "invalid-layer", ["'..'", "root folder"]),
        ([file("d/" * 300 + "x")], "over-limit", ["256 nested folders"]),
    ],
)
def test_an_impossible_layer_is_refused_with_its_cause(tmp_path, members, code, facts):
    impossible = layer(*members)
    with fails(code, f"layer {short_digest(impossible.digest)}", *facts):
        make_sif(Image([impossible]), tmp_path / "x.sif")
