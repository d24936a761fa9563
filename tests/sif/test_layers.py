"""Reading layers: their formats, damage and limits, and what the debug log says of each."""

import gzip
import logging
import random
import subprocess
import sys
import threading
import zlib
from dataclasses import replace

import pytest
import zstandard

from sifman.base import limits
from sifman.base.errors import CorruptBlobError
from sifman.base.oci import no_progress, short_digest
from sifman.sif.assembly import reusable_segments
from sifman.sif.compression import DEFLATE, deflate
from sifman.sif.convert import convert
from sifman.sif.segments import PackOptions
from tests.lab.errors import fails
from tests.lab.images import Image, Layer, digest, file, layer, tar
from tests.lab.tools import CHECKOUT
from tests.lab.trees import as_oci_image, contents, layer_reader, make_sif, unsquash

ARCHIVE = tar(file("a", "1" * 3000), file("b", "2"))
SKIPPABLE = b"\x50\x2a\x4d\x18\x03\0\0\0abc"
FORMATS = {
    "plain tar": bytes,
    "gzip": gzip.compress,
    "gzip in several members": lambda data: b"".join(map(gzip.compress, (data[:700], b"", data[700:]))),
    "gzip padded with zeros": lambda data: gzip.compress(data) + bytes(999),
    "zstd": zstandard.compress,
    "zstd in several frames": lambda data: zstandard.compress(data[:700]) + SKIPPABLE + zstandard.compress(data[700:]),
    "zstd after a skippable frame": lambda data: SKIPPABLE + zstandard.compress(data),
}


@pytest.mark.parametrize("chunk", [1, 50_000])
@pytest.mark.parametrize("compress", FORMATS.values(), ids=FORMATS)
def test_every_layer_format_converts(tmp_path, compress, chunk):
    sif = make_sif(Image([Layer.of(ARCHIVE, compress)]), tmp_path / "x.sif", chunk)
    assert contents(unsquash(sif)) == {"a": "1" * 3000, "b": "2"}


def test_empty_layers_convert(tmp_path):
    layers = [layer(), Layer.of(b""), layer(file("a", "1")), Layer.of(b"", bytes), Layer.of(bytes(1024))]
    assert contents(unsquash(make_sif(Image(layers), tmp_path / "x.sif"))) == {"a": "1"}


def test_an_image_without_layers_converts(tmp_path):
    assert (unsquash(make_sif(Image([]), tmp_path / "x.sif")) / ".singularity.d/runscript").is_file()


def test_a_layer_that_occurs_twice_applies_twice_and_is_stored_once(tmp_path):
    twice = layer(file("a", "1"), file("var/big", random.Random(0).randbytes(1_000_000)))
    sif = make_sif(Image([twice, layer(file("a", "2"), file("b", "2")), twice]), tmp_path / "x.sif")
    assert contents(unsquash(sif)) == {"a": "1", "b": "2"}
    assert sif.stat().st_size < 1_100_000


def zstd_without_its_end(data, size):
    compressor = zstandard.ZstdCompressor().compressobj()
    return compressor.compress(data[:size]) + compressor.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)


@pytest.mark.parametrize(
    ("damaged", "cause"),
    [
        (Layer.of(ARCHIVE, lambda data: gzip.compress(data)[:-30]), "does not decompress"),
        (Layer.of(ARCHIVE, lambda data: gzip.compress(data)[:-8] + bytes(8)), "does not decompress"),
        (Layer.of(ARCHIVE, lambda data: zstandard.compress(data)[:6] + b"\xff" * 99), "does not decompress"),
        (Layer.of(ARCHIVE[:2000]), "cut short"),
        (Layer(zstd_without_its_end(ARCHIVE, 3584), digest(ARCHIVE)), "does not match the digest in the image's"),
        (Layer(ARCHIVE[:3584], digest(ARCHIVE)), "does not match the digest in the image's"),
    ],
)
def test_a_damaged_layer_is_named(tmp_path, damaged, cause):
    with fails("corrupt-blob", f"layer {short_digest(damaged.digest)}", cause, kind=CorruptBlobError):
        make_sif(Image([layer(file("good")), damaged]), tmp_path / "x.sif")


def test_a_gzip_layer_is_checked_unpacked_only_if_it_has_no_digest_of_its_own(tmp_path):
    other_diff_id = layer().diff_id
    image = Image([Layer(gzip.compress(ARCHIVE), other_diff_id)])
    assert contents(unsquash(make_sif(image, tmp_path / "x.sif"))) == {"a": "1" * 3000, "b": "2"}

    from_registry = as_oci_image(image)
    (own,) = from_registry.layers
    from_docker_archive = replace(from_registry, layers=(replace(own, digest=other_diff_id),))
    with fails("corrupt-blob", "does not match the digest in the image's configuration"):
        convert(from_docker_archive, lambda _: layer_reader(image)(own), tmp_path / "y.sif", no_progress)


def test_a_sparse_file_past_the_size_limit_is_refused_at_once(tmp_path):
    bomb = file("a", pax_headers={"GNU.sparse.size": str(2**50), "GNU.sparse.map": "0,0"})
    with fails("over-limit", "unpacks", "1.1 TB"):
        make_sif(Image([layer(bomb)]), tmp_path / "x.sif")


def test_the_limit_on_entries_counts_all_layers(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ENTRIES", 3)
    with fails("over-limit", " 3 files"):
        make_sif(Image([layer(file("a"), file("b")), layer(file("c"), file("d"))]), tmp_path / "x.sif")


def test_the_debug_log_tells_where_each_layer_comes_from(tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "sifman")
    only_layer = layer(file("a", "1"))
    image = Image([only_layer])

    def notes_of_conversion(name, reused):
        caplog.clear()
        convert(as_oci_image(image), layer_reader(image), tmp_path / name, no_progress, PackOptions(reused=reused))
        return [message for message in caplog.messages if f"layer {short_digest(only_layer.digest)}" in message]

    started, finished = notes_of_conversion("first.sif", {})
    (resumed,) = notes_of_conversion("second.sif", {})
    segments = reusable_segments(tmp_path / "second.sif", [only_layer.digest], DEFLATE)
    (reused,) = notes_of_conversion("third.sif", segments)

    for keyword, note in {"started": started, "finished": finished, "resumed": resumed, "reused": reused}.items():
        assert keyword in note
        assert f" {len(only_layer.blob)} bytes" in note
    assert f" {segments[only_layer.digest].listing.size} bytes" in finished
    assert "second.sif" in reused


def test_deflate_gives_the_same_bytes_in_every_thread():
    # With a plain ISA-L call, about one of these in 1,000 differs between two threads.
    rng = random.Random(0)
    heads = [rng.randbytes(12) for _ in range(8000)]
    blocks = [head + b"a" * 100 + head[2:] + b"b" * 50 + head + b"c" * 900 for head in heads]
    results = []
    threads = [threading.Thread(target=lambda: results.append(list(map(deflate, blocks)))) for _ in range(3)]
    for thread in threads:
        thread.start()
    expected = list(map(deflate, blocks))
    for thread in threads:
        thread.join()
    assert results == [expected] * 3
    assert list(map(zlib.decompress, expected)) == blocks


def test_zlib_stands_in_where_isal_has_no_build(tmp_path):
    program = f"""
import logging, sys, pathlib
sys.modules["isal"] = None
from tests.lab.images import *
from tests.lab.trees import make_sif
logging.basicConfig(level=logging.DEBUG)
make_sif(Image([layer(file("a", "1" * 300_000))]), pathlib.Path({str(tmp_path / "x.sif")!r}))
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=CHECKOUT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "using zlib" in result.stderr
    assert b'"deflate": "zlib-2"' in (tmp_path / "x.sif").read_bytes()
    assert contents(unsquash(tmp_path / "x.sif")) == {"a": "1" * 300_000}
