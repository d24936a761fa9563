"""Looking into an image tells damage from a failed read and from a bug."""

import errno
import os
import random
import subprocess

import pytest

from sifman.base.contents import PathKind
from sifman.sif.reader import open_image
from sifman.sif.squashfs_format import SUPERBLOCK, Superblock
from tests.lab.errors import fails
from tests.lab.images import Image, file, layer
from tests.lab.tools import need
from tests.lab.trees import make_sif, partition_offset, unsquash


@pytest.fixture
def sif(tmp_path):
    return make_sif(Image([layer(file("a", "text"))]), tmp_path / "x.sif")


def break_reads(monkeypatch, error):
    def pread(*arguments):
        raise error

    monkeypatch.setattr(os, "pread", pread)


@pytest.mark.parametrize(
    "wrong_field",
    [{"inode_table": 0}, {"directory_table": 2**63 - 50_000}, {"fragment_table": 2**64 - 1}, {"compression": 6}],
    ids=str,
)
def test_a_wrong_superblock_is_damage(sif, wrong_field):
    data, offset = bytearray(sif.read_bytes()), partition_offset(sif)
    superblock = Superblock._make(SUPERBLOCK.unpack_from(data, offset))
    SUPERBLOCK.pack_into(data, offset, *superblock._replace(**wrong_field))
    sif.write_bytes(data)
    with fails("damaged-image", sif):
        open_image(sif).contents.start_of("/a")


def test_a_failed_read_is_reported_with_its_cause(sif, monkeypatch):
    contents = open_image(sif).contents
    break_reads(monkeypatch, OSError(errno.ESTALE, "stale"))
    with fails("os-error", sif, os.strerror(errno.ESTALE)):
        contents.find("/a")


def test_a_bug_is_not_taken_for_damage(sif, monkeypatch):
    contents = open_image(sif).contents
    break_reads(monkeypatch, TypeError())
    with pytest.raises(TypeError):
        contents.find("/a")


def test_a_name_that_cannot_be_encoded_leads_to_nothing(sif):
    assert open_image(sif).contents.find("/\ud800") is PathKind.NOTHING


@pytest.mark.parametrize(
    "packer", ["sifman", "-comp gzip -b 4096", "-comp zstd -always-use-fragments", "-no-fragments -noD"]
)
def test_a_file_reads_the_same_from_any_position(packer, tmp_path):
    rng = random.Random(1)
    files = {"empty": b"", "small": b"text", "whole": rng.randbytes(1 << 17)}
    files["large"] = rng.randbytes(200_000) + bytes(300_000) + b"text" * 9999
    image = make_sif(Image([layer(*(file(f"a/{name}", data) for name, data in files.items()))]), tmp_path / "x.sif")
    if packer != "sifman":
        subprocess.run(
            [need("mksquashfs"), unsquash(image), image := tmp_path / "x.sqfs", "-quiet", *packer.split()], check=True
        )
    contents = open_image(image).contents
    assert {folder.path: sorted(folder.names) for folder in contents.walk()}["/a/"] == sorted(files)
    assert contents.open("/a") is contents.open("/none") is None
    for name, data in files.items():
        with contents.open(f"/a/{name}") as stream:
            assert stream.read() == data
            for offset in rng.choices(range(len(data) + 9), k=9):
                stream.seek(offset)
                assert stream.read(140_000) == data[offset : offset + 140_000]
