"""The SIF as a whole: its bytes are always the same, and hidden files leave it when they should."""

import os
import random
import threading
from collections import Counter

import pytest

from sifman.sif import sif_format
from sifman.sif.assembly import export
from sifman.sif.borrowing import DamagedSegmentError
from sifman.sif.writer import SifWriter
from tests.lab.errors import fails
from tests.lab.images import Image, file, hard_link, layer
from tests.lab.trees import make_sif, mounted, snapshot, unsquash

rng = random.Random(0)
# Random bytes do not shrink, so they stand in the SIF as they are and can be searched for.
SMALL, LARGE, BULK = rng.randbytes(60_000), rng.randbytes(200_000), rng.randbytes(5_000_000)


def with_deleted_files(*more):
    lower = layer(file("key", SMALL), file("near", rng.randbytes(60_000)), file("dump", LARGE), *more)
    return Image([lower, layer(file(".wh.key"), file("dump", "replaced"))])


def exported(path):
    with open(path.with_name("copy.sif"), "w+b") as copy:
        export(path, copy)
    return path.with_name("copy.sif")


def has_content(path, data):
    return data[1000:1100] in path.read_bytes()


@pytest.mark.huge
def test_the_same_image_gives_the_same_bytes_on_any_number_of_threads(tmp_path):
    text = b"".join(rng.choice([b"alpha ", b"beta ", b"gamma\n"]) for _ in range(400_000))
    image = Image([layer(*(file(f"{n}/{m}", text[m * 999 : m * 99_999]) for m in range(25))) for n in range(6)])
    first = make_sif(image, tmp_path / "a.sif").read_bytes()
    processors = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(processors)})
    try:
        assert make_sif(image, tmp_path / "b.sif", chunk=777).read_bytes() == first
    finally:
        os.sched_setaffinity(0, processors)


def test_hidden_files_over_a_tenth_of_the_image_are_dropped(tmp_path):
    path = make_sif(with_deleted_files(), tmp_path / "x.sif")
    assert not has_content(path, SMALL)
    assert not has_content(path, LARGE)
    assert exported(path).read_bytes() == path.read_bytes()


def test_a_few_hidden_files_stay_in_the_store_but_never_leave_it(tmp_path):
    path = make_sif(with_deleted_files(file("bulk", BULK)), tmp_path / "x.sif")
    assert has_content(path, SMALL)
    assert has_content(path, LARGE)
    copy = exported(path)
    assert not has_content(copy, SMALL)
    assert not has_content(copy, LARGE)
    with mounted(copy, "kernel") as root:
        assert snapshot(root, skip=set()) == snapshot(unsquash(path), skip=set())


def test_a_deleted_file_stays_for_its_hard_link(tmp_path):
    path = make_sif(with_deleted_files(hard_link("kept", "key")), tmp_path / "x.sif")
    assert (unsquash(path) / "kept").read_bytes() == SMALL


def test_damage_does_not_spread_into_a_rewritten_copy(tmp_path):
    path = make_sif(with_deleted_files(file("bulk", BULK)), tmp_path / "x.sif")
    path.write_bytes(path.read_bytes().replace(BULK[:50], bytes(50)))
    with fails("damaged-image", path, kind=DamagedSegmentError):
        exported(path)


@pytest.mark.parametrize(
    ("length", "code", "cause"),
    [(0, "not-an-image", "SIF"), (5000, "damaged-image", "cut short"), (-1, "damaged-image", "cut short")],
)
def test_a_shortened_sif_is_noticed(tmp_path, length, code, cause):
    path = make_sif(Image([]), tmp_path / "x.sif")
    path.write_bytes(path.read_bytes()[:length])
    with open(path, "rb") as opened, fails(code, path, cause):
        sif_format.read_header(opened)


@pytest.mark.parametrize("has_links", [True, False])
def test_a_segment_that_had_to_wait_for_its_place_gives_the_same_bytes(tmp_path, monkeypatch, has_links):
    image = Image([layer(file(name, name.encode() + BULK)) for name in "abc"])
    expected = make_sif(image, tmp_path / "a.sif").read_bytes()
    start_of, asked = SifWriter.start_of, Counter()

    def late(writer, number):
        """The second segment moves into the SIF midway, and the third is copied once it is finished."""
        asked[number] += 1
        is_known = threading.current_thread() is threading.main_thread() or asked[number] > (0, 2, 99)[number]
        return start_of(writer, number) if is_known else None

    def refuse(*paths):
        raise PermissionError

    monkeypatch.setattr(SifWriter, "start_of", late)
    monkeypatch.setattr(os, "link", os.link if has_links else refuse)
    assert make_sif(image, tmp_path / "b.sif").read_bytes() == expected
