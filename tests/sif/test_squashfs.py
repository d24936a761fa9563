"""The file system, as the kernel, squashfuse and unsquashfs read it."""

import hashlib
import os
import random
import re
import struct
import subprocess
import tarfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import chain

import pytest
import zstandard

from sifman.sif import squashfs
from sifman.sif.listing import Entry, EntryType, Listing
from sifman.sif.segments import SegmentWriter
from sifman.sif.squashfs_format import DATA_UNCOMPRESSED, EXTENDED_FOLDER_FIELDS, SUPERBLOCK, Superblock
from sifman.sif.tree import Tree
from tests.lab.images import MTIME, Image, Layer, file, folder, hard_link, layer, symlink, tar
from tests.lab.tools import need
from tests.lab.trees import make_sif, mounted, partition_offset, snapshot, unsquash

BLOCK = 128 << 10
DRIVERS = ["kernel", "squashfuse"]


@pytest.mark.parametrize("reader", [*DRIVERS, "unsquashfs"])
def test_every_size_and_kind_of_file_reads_back(tmp_path, reader):
    rng = random.Random(0)
    files = {
        f"{kind}/{size}": make(size)
        for size in (0, 1, 4096, BLOCK - 1, BLOCK, BLOCK + 1, 3 * BLOCK, 20 * BLOCK + 17)
        for kind, make in (("random", rng.randbytes), ("zeros", bytes), ("text", lambda size: b"ab" * (size // 2)))
    }
    files["holes"] = bytes(2 * BLOCK) + b"middle" + bytes(3 * BLOCK)
    files |= {f"many/{number}": rng.randbytes(70_000) for number in range(530)}  # two blocks of fragment table
    zero_fragment = {"z/1": bytes(BLOCK // 2), "z/2": bytes(BLOCK // 2)}
    links = [symlink("long", "t" * 4095), hard_link("again", "holes"), folder("empty"), hard_link("z/l", "long")]
    lower = layer(*(file(name, data) for name, data in files.items()))
    upper = layer(*(file(name, data) for name, data in zero_fragment.items()), *links)
    sif = make_sif(Image([lower, upper]), tmp_path / "x.sif")

    with nullcontext(unsquash(sif)) if reader == "unsquashfs" else mounted(sif, reader) as root:
        assert [name for name, data in (files | zero_fragment).items() if (root / name).read_bytes() != data] == []
        assert os.readlink(root / "z/l") == "t" * 4095
        assert list((root / "empty").iterdir()) == []
        assert (root / "again").stat().st_nlink == 2
        assert (root / "holes").stat().st_mtime == MTIME
        assert root.stat().st_nlink == 2 + sum(path.is_dir() for path in root.iterdir() if not path.is_symlink())


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    rng = random.Random(0)
    names = [f"{rng.getrandbits(32):x}-{number}" + "é" * (number % 7) for number in range(100_000)]
    members = [file(f"d/{name}", name) for name in names]
    # Links from far apart, so that neighbours in a listing have distant inode numbers.
    members += [hard_link(f"links/{number}", f"d/{name}") for number, name in enumerate(names[:300])]
    image = Image([Layer.of(tar(*members, format=tarfile.GNU_FORMAT))])
    return make_sif(image, tmp_path_factory.mktemp("crowded") / "x.sif"), names


@pytest.mark.parametrize("driver", DRIVERS)
@pytest.mark.slow
@pytest.mark.huge
@pytest.mark.xdist_group("crowded")
def test_a_folder_of_100000_entries_lists_and_looks_up(crowded, driver):
    sif, names = crowded
    with mounted(sif, driver) as root:
        for name in [*names[:2000], min(names), max(names)]:
            assert (root / "d" / name).read_text() == name
        assert not (root / "d/8").exists()
        assert sorted(os.listdir(root / "d")) == sorted(names)
        assert [(root / f"links/{number}").read_text() for number in range(300)] == names[:300]
        assert len({state.names for state in snapshot(root / "links").values()}) == 300


@pytest.mark.slow
@pytest.mark.huge
@pytest.mark.xdist_group("crowded")
def test_a_large_folder_has_an_index_so_that_look_ups_skip_ahead(crowded):
    data = crowded[0].read_bytes()[partition_offset(crowded[0]) :]
    superblock = Superblock._make(SUPERBLOCK.unpack_from(data))
    at, end = superblock.inode_table, superblock.directory_table
    inodes = b""
    while at < end:
        (size,) = struct.unpack_from("<H", data, at)
        inodes += zlib.decompress(data[at + 2 : at + 2 + size])
        at += 2 + size
    headers = re.finditer(re.escape(struct.pack("<HHHHI", 8, 0o755, 0, 0, MTIME)), inodes)
    folders = [EXTENDED_FOLDER_FIELDS.unpack_from(inodes, header.start() + 16) for header in headers]
    size, index_count = max((fields[1], fields[4]) for fields in folders)
    assert size > 2_000_000
    assert size / index_count < 2 * 8192


@pytest.mark.slow
@pytest.mark.huge
def test_a_file_over_4_gib_keeps_its_content(tmp_path):
    size = 2**32 + 3 * BLOCK + 5
    marks = {0: b"start", 2**31: b"middle", 2**32 - 2: b"across", size - 3: b"end"}

    def content():
        """It is only ever streamed, so that no file of this size passes through the page cache."""
        for start in range(0, size, 1 << 20):
            piece = bytearray(min(size - start, 1 << 20))
            for offset, byte in ((at + step, byte) for at, text in marks.items() for step, byte in enumerate(text)):
                if start <= offset < start + len(piece):
                    piece[offset - start] = byte
            yield piece

    header = tarfile.TarInfo("big")
    header.size = size
    archive = chain([header.tobuf(tarfile.GNU_FORMAT)], content(), [bytes(-size % 512), tar(file("after", "next"))])
    compressor, blob, diff_id = zstandard.ZstdCompressor(level=1).compressobj(), [], hashlib.sha256()
    for piece in archive:
        diff_id.update(piece)
        blob.append(compressor.compress(piece))
    sif = make_sif(
        Image([Layer(b"".join(blob) + compressor.flush(), f"sha256:{diff_id.hexdigest()}")]), tmp_path / "x.sif"
    )

    cat = [need("unsquashfs"), "-o", str(partition_offset(sif)), "-cat", sif]
    with subprocess.Popen([*cat, "big"], stdout=subprocess.PIPE) as reader:
        assert sum(reader.stdout.read(len(piece)) == piece for piece in content()) == (size >> 20) + 1
        assert reader.stdout.read() == b""
    assert subprocess.check_output([*cat, "after"]) == b"next"
    assert sif.stat().st_size < 1_000_000


def test_a_file_that_starts_past_4_gib_is_found(tmp_path):
    # A lower segment of unused blocks, which is a hole in the test's file.
    filler = Listing(entries=[], size_words=[BLOCK | DATA_UNCOMPRESSED] * 33_000, fragments=[])
    files = {b"large": random.Random(0).randbytes(BLOCK), b"small": b"text"}
    with open(tmp_path / "x.squashfs", "wb") as output, ThreadPoolExecutor(1) as pool:
        output.seek(SUPERBLOCK.size + filler.size)
        writer = SegmentWriter(output, pool)
        for name, data in files.items():
            writer.add(Entry(path=name, kind=EntryType.FILE, mode=0o644, mtime=0, size=len(data)), [data])
        listing, _ = writer.finish()
        tree = Tree()
        tree.apply(listing.entries, 1)
        superblock, tables = squashfs.build_tables(tree.root, [filler, listing], 0)
        output.write(tables)
        output.seek(0)
        output.write(superblock)
    for name, data in files.items():
        assert subprocess.check_output([need("unsquashfs"), "-cat", tmp_path / "x.squashfs", name]) == data
