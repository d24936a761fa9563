"""Copying a layer segment out of another SIF, stretch by stretch."""

import hashlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from sifman.sif import writer
from sifman.sif.listing import Listing
from sifman.sif.segments import Segment
from tests.lab.errors import fails

DATA = random.Random(0).randbytes(10_000)
BEFORE = b"the header"


@pytest.fixture
def borrowed(tmp_path):
    file = tmp_path / "old.sif"
    file.write_bytes(BEFORE + DATA + b"the tables")
    return Segment(
        layer="layer",
        listing=Listing(entries=[], size_words=[len(DATA)], fragments=[]),
        sha256=hashlib.sha256(DATA).hexdigest(),
        file=file,
        offset=len(BEFORE),
        is_borrowed=True,
    )


def copied(segment):
    target = segment.file.with_name("new.sif")
    with open(target, "w+b") as output, ThreadPoolExecutor(2) as pool:
        output.write(b"start")
        writer.copy_segment(segment, output, pool)
        output.write(b"end")
    return target.read_bytes()


@pytest.mark.parametrize("stretch", [999, 1000, 10_000, 10_001])
def test_a_segment_arrives_whole_wherever_the_stretches_end(borrowed, monkeypatch, stretch):
    monkeypatch.setattr(writer, "_STRETCH_BYTES", stretch)
    assert copied(borrowed) == b"start" + DATA + b"end"


@pytest.mark.parametrize("place", [0, 2999, 3000, 9999])
def test_a_changed_byte_shows_in_any_stretch(borrowed, monkeypatch, place):
    monkeypatch.setattr(writer, "_STRETCH_BYTES", 3000)
    changed = bytearray(DATA)
    changed[place] ^= 1
    borrowed.file.write_bytes(BEFORE + changed)
    with fails("damaged-image", borrowed.file, kind=writer.DamagedSegmentError):
        copied(borrowed)


def test_a_file_that_is_cut_short_or_gone_counts_as_damaged(borrowed):
    borrowed.file.write_bytes(BEFORE + DATA[:-1])
    with fails("damaged-image", borrowed.file, kind=writer.DamagedSegmentError):
        copied(borrowed)
    borrowed.file.unlink()
    with fails("damaged-image", borrowed.file, kind=writer.DamagedSegmentError):
        copied(borrowed)
