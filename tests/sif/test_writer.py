"""Copying a layer segment out of another SIF, stretch by stretch, and the sums that it is checked against."""

import hashlib
import os
import random
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

from sifman.sif import segment_sums
from sifman.sif.borrowing import DamagedSegmentError
from sifman.sif.listing import Listing
from sifman.sif.segment_sums import SegmentHasher
from sifman.sif.segments import Segment
from sifman.sif.writer import SifWriter, copy_segment
from tests.lab.errors import fails

DATA = random.Random(0).randbytes(10_000)
BEFORE = b"the header"


def sums_of(*chunks):
    hasher = SegmentHasher()
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.sums()


@pytest.fixture(params=["with a quick sum", "without a quick sum"])
def borrow(request, tmp_path, monkeypatch):
    """Returns DATA as a segment of another SIF, in stretches of the given size."""

    def borrow(stretch=3000):
        monkeypatch.setattr(segment_sums, "STRETCH_BYTES", stretch)
        file = tmp_path / "old.sif"
        file.write_bytes(BEFORE + DATA + b"the tables")
        sums = sums_of(DATA)
        return Segment(
            layer="layer",
            listing=Listing(entries=[], size_words=[len(DATA)], fragments=[]),
            sums=sums if request.param == "with a quick sum" else sums._replace(quick=None),
            file=file,
            offset=len(BEFORE),
            is_borrowed=True,
        )

    return borrow


@pytest.fixture(params=["at once", "in the background"])
def copied(request, tmp_path):
    """Copies a segment between two words, and returns the new file's bytes and the segment's sums."""

    def copied(segment):
        target = tmp_path / "new.sif"
        with open(target, "w+b") as output, ThreadPoolExecutor(3) as pool:
            start = output.write(b"start")
            with closing(SifWriter(output, start, threads=3)) as sif:
                if request.param == "at once":
                    sums = copy_segment(segment, output, start, pool)
                else:
                    sums = sif.place(segment, 0).sums
                output.seek(start + segment.listing.size)
                output.write(b"end")
                sif.finish_copies()
        return target.read_bytes(), sums

    return copied


def test_the_quick_sum_is_what_the_format_says_however_the_bytes_come():
    stretch = bytes(32 << 20)
    sha256 = hashlib.sha256(stretch + DATA).hexdigest()
    quick = hashlib.sha256(struct.pack("<2I", zlib.crc32(stretch), zlib.crc32(DATA)) + sha256.encode()).hexdigest()
    assert sums_of(stretch, b"", DATA) == sums_of(stretch[:-5], stretch[-5:] + DATA) == (sha256, quick)


@pytest.mark.parametrize("stretch", [999, 1000, 10_000, 10_001])
def test_a_segment_arrives_whole_and_with_both_sums_wherever_the_stretches_end(borrow, copied, stretch):
    assert copied(borrow(stretch)) == (b"start" + DATA + b"end", sums_of(DATA))


@pytest.mark.parametrize("place", [0, 2999, 3000, 9999])
def test_a_changed_byte_shows_in_any_stretch(borrow, copied, place):
    segment = borrow()
    changed = bytearray(DATA)
    changed[place] ^= 1
    segment.file.write_bytes(BEFORE + changed)
    with fails("damaged-image", segment.file, kind=DamagedSegmentError):
        copied(segment)


def test_a_damaged_sha256_is_not_handed_on(borrow, copied):
    segment = borrow()
    with fails("damaged-image", segment.file, kind=DamagedSegmentError):
        copied(replace(segment, sums=segment.sums._replace(sha256="0" * 64)))


def test_a_file_that_is_cut_short_or_gone_counts_as_damaged(borrow, copied):
    segment = borrow()
    segment.file.write_bytes(BEFORE + DATA[:-1])
    with fails("damaged-image", segment.file, kind=DamagedSegmentError):
        copied(segment)
    segment.file.unlink()
    with fails("damaged-image", segment.file, kind=DamagedSegmentError):
        copied(segment)


def test_the_bulk_of_a_copy_starts_at_a_disk_block_so_that_a_file_system_can_share_it(borrow, copied, monkeypatch):
    copies = []

    def copy_file_range(source, target, size, offset, position):
        copies.append((offset, size))
        return os.pwrite(target, os.pread(source, size, offset), position)

    monkeypatch.setattr(os, "copy_file_range", copy_file_range, raising=False)
    copied(borrow(len(DATA)))
    assert copies == [(len(BEFORE), 4096 - len(BEFORE)), (4096, len(BEFORE) + len(DATA) - 4096)]
