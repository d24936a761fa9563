"""The tar reader, on the archives of other programs and on damaged ones."""

import io
import random
import subprocess
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sifman import SifmanError
from sifman.sif.listing import EntryType
from sifman.sif.tar import read_tar
from tests.lab.errors import fails
from tests.lab.images import file, folder, hard_link, member, symlink, tar


class ArchiveInMemory(io.BytesIO):
    view = io.BytesIO.read


def read(archive):
    return [(entry, b"".join(blocks)) for entry, blocks in read_tar(ArchiveInMemory(archive))]


def patched(archive, at, data):
    """Return the archive with some bytes of a header replaced, and that header's checksum mended."""
    archive = bytearray(archive)
    archive[at : at + len(data)] = data
    start = at - at % 512
    archive[start + 148 : start + 156] = b" " * 8
    archive[start + 148 : start + 155] = b"%06o\0" % sum(archive[start : start + 512])
    return bytes(archive)


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_long_names_are_read_in_every_format(format):
    name = "d" * 120 + "/" + "n" * 90
    target = "t" * (100 if format == tarfile.USTAR_FORMAT else 300)
    (first, data), (link, _) = read(tar(file(name, "text", 0o640), symlink("l", target), format=format))
    assert (first.path, first.kind, first.mode, data) == (name.encode(), EntryType.FILE, 0o640, b"text")
    assert (link.kind, link.target) == (EntryType.SYMLINK, target.encode())


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize(("mtime", "kept"), [(-5, 0), (12.9, 12), (2**40, 2**32 - 1)])
def test_times_are_cut_to_what_squashfs_holds(format, mtime, kept):
    assert read(tar(file("a", mtime=mtime), format=format))[0][0].mtime == kept


@pytest.mark.parametrize(
    "options", [["--format=gnu"], *(["--format=pax", f"--sparse-version={v}"] for v in ("0.0", "0.1", "1.0"))], ids=str
)
@pytest.mark.parametrize("ends_in_hole", [True, False])
def test_gnu_tars_sparse_files_are_read(tmp_path, options, ends_in_hole):
    rng = random.Random(1)
    with open(tmp_path / "sparse", "wb") as sparse:
        for _ in range(70):
            sparse.seek(rng.randrange(20_000, 300_000), 1)
            sparse.write(rng.randbytes(rng.randrange(1, 9000)))
        if ends_in_hole:
            sparse.truncate(sparse.tell() + 400_000)
    (tmp_path / "after").write_text("next")
    archive = subprocess.check_output(["tar", "-cS", *options, "-C", tmp_path, "sparse", "after"])
    content = (tmp_path / "sparse").read_bytes()
    assert len(archive) < len(content) / 4
    assert [(entry.path, entry.size, data) for entry, data in read(archive)] == [
        (b"sparse", len(content), content),
        (b"after", 4, b"next"),
    ]


def test_an_archive_may_lack_its_padding_and_end_marker():
    assert read(tar(file("a", "text"))[: 512 + 4])[0][1] == b"text"


def test_a_size_on_a_link_or_folder_announces_no_data():
    archive = patched(tar(folder("d"), file("a", "1")), 124, b"00000001000\0")
    assert [entry.path for entry, _ in read(archive)] == [b"d/", b"a"]


def test_a_global_header_is_no_entry():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", pax_headers={"comment": "a commit"}) as archive:
        archive.addfile(file("a")[0])
    assert [entry.path for entry, _ in read(buffer.getvalue())] == [b"a"]


@pytest.mark.parametrize(
    ("archive", "code", "cause"),
    [
        (b"<html>" * 200, "damaged-tar", "not a tar archive"),
        (tar(file("a", bytes(2000)))[:1500], "damaged-tar", "cut short"),
        (tar(file("n" * 200))[:1024], "damaged-tar", "middle of an entry"),
        (tar(file("a"), file("b")).replace(b"b\0\0", b"c\0\0"), "damaged-tar", "checksum"),
        (tar(member("a", b"Z", 0o644)), "damaged-tar", "type 'Z'"),
        (tar(symlink("a", "")), "damaged-tar", "no target"),
        (tar(file("a\0" + "n" * 200)), "damaged-tar", "NUL"),
        (tar(file("d/" * 3000)), "over-limit", "4095 bytes"),
        (tar(file("a", pax_headers={"comment": "x" * 2_000_000})), "over-limit", "1.0 MB"),
        (patched(tar(file("a")), 124, b"-0000000001\0"), "damaged-tar", "malformed number"),
        (tar(file("a", "1", pax_headers={"GNU.sparse.size": "1", "GNU.sparse.map": "5,1"})), "damaged-tar", "sparse"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(archive, code, cause):
    with fails(code, cause):
        read(archive)


SAMPLE = tar(
    file("n" * 150, "text", mtime=1.5),
    hard_link("h", "n" * 150),
    file("s", "12", pax_headers={"GNU.sparse.size": "9", "GNU.sparse.map": "1,1,5,1"}),
    file("t", b"1\n3\n1\n".ljust(513, b"\0"), pax_headers={"GNU.sparse.major": "1", "GNU.sparse.realsize": "9"}),
    member("g", b"S", 0o644),
).rstrip(b"\0") + bytes(512)


@settings(max_examples=1500)
@given(
    st.integers(0, len(SAMPLE) - 520), st.binary(min_size=1, max_size=6) | st.sampled_from([b"9", b"\x80", b"x", b"S"])
)
def test_a_changed_archive_is_read_or_refused(at, data):
    in_header = SAMPLE[at - at % 512 + 257 :].startswith(b"ustar")
    archive = patched(SAMPLE, at, data) if in_header else SAMPLE[:at] + data + SAMPLE[at + len(data) :]
    try:
        for entry, blocks in read_tar(ArchiveInMemory(archive)):
            assert sum(map(len, blocks)) == entry.size
    except SifmanError as error:
        assert str(error).isprintable()
