"""Layers that a stored image has already, and the threads and connections of a pull."""

import hashlib
import json
import random
import re
from pathlib import Path

import pytest

import sifman as api
from sifman.base.cpus import usable_cpus
from sifman.registry import ranges
from sifman.sif.assembly import read_parts
from sifman.store.damage import sample_of
from tests.lab.images import Image, file, layer
from tests.lab.people import need_root
from tests.lab.trees import unsquash

NOISE = random.Random(0).randbytes(1_500_000)
TEXT = b"".join(b"line %d of a text\n" % random.Random(number).getrandbits(12) for number in range(60_000))
BASE = layer(
    file("noise", NOISE), file("text", TEXT), *(file(f"small/{number}", TEXT[:number]) for number in range(300))
)


def tag(front, name, *members):
    return front.push(f"nvcr.io/{name}", Image([BASE, layer(file("which", name), *members)]))


def sha256(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def test_only_the_new_layer_is_downloaded_and_the_bytes_are_the_same(front, monkeypatch, tmp_path):
    old, new = tag(front, "reuse/a:1"), tag(front, "reuse/b:2")
    api.pull(old)
    reused = api.pull(new).path
    assert len(front.downloads(BASE.digest)) == 1
    for jobs in ("1", "7"):
        monkeypatch.setenv("SIFMAN_STORE", str(tmp_path / jobs))
        monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / jobs))
        monkeypatch.setenv("SIFMAN_JOBS", jobs)
        assert sha256(api.pull(new).path) == sha256(reused)
    assert len(front.downloads(BASE.digest)) == 3


@pytest.mark.parametrize("dropped", [False, True])
def test_a_damaged_run_is_downloaded_again(front, dropped):
    path = api.pull(tag(front, "reuse/a:1")).path
    path.chmod(0o644)
    with open(path, "r+b") as data:
        data.seek(read_parts(path).segments[0].offset + 500_000)
        data.write(b"damage")
    image = api.pull(tag(front, f"reuse/c:{dropped}", *[file(".wh.text")] * dropped))
    assert len(front.downloads(BASE.digest)) == 2
    assert (unsquash(image.path) / "noise").read_bytes() == NOISE


def test_a_sif_without_quick_sums_lends_its_layers_and_the_bytes_are_the_same(front, monkeypatch, tmp_path):
    old = api.pull(tag(front, "reuse/a:1")).path
    new = tag(front, "reuse/b:2")
    old.chmod(0o644)
    old.write_bytes(old.read_bytes().replace(b'"quick_sum"', b'"other_key"'))
    with open(old, "rb") as data:
        record = old.with_name("record.json")
        record.write_text(json.dumps({**json.loads(record.read_text()), "sample": sample_of(data)}))
    assert read_parts(old).segments[0].sums.quick is None

    reused = api.pull(new).path
    assert len(front.downloads(BASE.digest)) == 1
    monkeypatch.setenv("SIFMAN_STORE", str(tmp_path / "empty"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "empty"))
    assert sha256(api.pull(new).path) == sha256(reused)
    assert len(front.downloads(BASE.digest)) == 2


def test_the_record_of_an_image_with_reused_layers_has_the_sha256_of_each_stretch(front):
    api.pull(tag(front, "reuse/a:1"))
    path = api.pull(tag(front, "reuse/b:2")).path
    with open(path, "rb") as data:
        for stretch in json.loads(path.with_name("record.json").read_text())["checksums"]:
            assert hashlib.sha256(data.read(stretch["size"])).hexdigest() == stretch["sha256"]
        assert data.read() == b""


def test_a_run_that_lost_files_or_has_another_compression_is_not_reused(front, sifman):
    sifman("pull", tag(front, "reuse/thin:1", file(".wh.noise")))
    fast = Path(sifman("pull", tag(front, "reuse/a:1")).stdout.strip())
    small = Path(sifman("pull", "--compression", "small", "--jobs", "1", tag(front, "reuse/b:2")).stdout.strip())
    assert len(front.downloads(BASE.digest)) == 3
    assert small.stat().st_size < fast.stat().st_size
    assert (unsquash(small) / "text").read_bytes() == TEXT


def test_nothing_is_taken_from_an_imported_file_nor_from_a_private_image_into_a_public_one(front, sifman):
    sifman.env["NGC_API_KEY"] = "nvapi-s3cret"
    sifman("pull", "-o", "copy.sif", tag(front, "private/a:1"))
    sifman("import", "copy.sif")
    sifman("pull", tag(front, "private/b:1"))
    assert len(front.downloads(BASE.digest)) == 1
    sifman("pull", tag(front, "reuse/b:2"))
    assert len(front.downloads(BASE.digest)) == 2


@pytest.mark.huge
def test_a_colleagues_layers_serve_only_if_the_store_says_so_and_a_sites_always(front, user, people, outside):
    need_root("a second account")
    colleague = people("sifman2")
    for number, (flags, variable, downloads) in enumerate(
        [([], "SIFMAN_STORE", 2), (["--reuse"], "SIFMAN_STORE", 1), (["--site"], "SIFMAN_SITE_STORES", 1)]
    ):
        front.reset()
        store = outside / str(number)
        user("store", "init", store, "--group", "sifmanlab", *flags)
        user("pull", tag(front, "reuse/a:1"), env={"SIFMAN_STORE": store})
        colleague("pull", tag(front, "reuse/b:2"), env={variable: store})
        assert len(front.downloads(BASE.digest)) == downloads


@pytest.mark.parametrize("server", ["sound", "ignores ranges", "drops a piece", "refuses pieces"])
def test_a_slow_connection_is_joined_by_more(front, monkeypatch, server):
    monkeypatch.setattr(ranges, "PIECE_BYTES", 100_000)
    monkeypatch.setattr(ranges, "WATCH_SECONDS", 0)
    pieces = []
    own = layer(file("noise", NOISE), file(server))  # an earlier case's abandoned pieces may still be arriving

    def tamper(request, reply):
        wanted = re.fullmatch(r"bytes=\d+-(\d*)", request.headers.get("Range", ""))
        if not request.is_download_of(own.digest):
            return
        reply.pause = 0 if wanted else 0.02
        pieces.extend([request] if wanted and wanted[1] else [])
        if server == "ignores ranges":
            reply.status, reply.body, reply.headers = 200, own.blob, {}
        elif wanted and wanted[1] and server == "refuses pieces":
            reply.status, reply.body = 429, b""
        elif wanted and server == "drops a piece" and len(pieces) == 3:
            reply.cut_at = 10

    front.tamper = tamper
    image = api.pull(front.push("nvcr.io/reuse/single:1", Image([own])))
    assert (unsquash(image.path) / "noise").read_bytes() == NOISE
    assert len(pieces) > 8 if server in ("sound", "drops a piece") else 1 <= len(pieces) <= 8, len(pieces)


@pytest.mark.parametrize(
    ("environ", "files", "expected"),
    [
        ({}, {}, 4),
        ({"SLURM_CPUS_ON_NODE": "12", "SLURM_CPUS_PER_TASK": "6"}, {}, 6),
        ({"SLURM_CPUS_ON_NODE": "128"}, {}, 16),
        ({"OMP_NUM_THREADS": "1"}, {}, 4),
        ({"OMP_NUM_THREADS": "1", "_CONDOR_SCRATCH_DIR": "/x"}, {}, 1),
        ({}, {"user/cpu.max": "150000 100000", "user/me/cpu.max": "max 100000"}, 2),
        ({}, {"cpu,cpuacct/job/cpu.cfs_quota_us": "300000", "cpu,cpuacct/job/cpu.cfs_period_us": "100000"}, 3),
    ],
)
def test_threads_follow_what_the_job_has(sifman, tmp_path, monkeypatch, environ, files, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(64))
    sifman.write(tmp_path / "proc/self/cgroup", "3:cpu,cpuacct:/job\n0::/user/me\n")
    for name, text in files.items():
        sifman.write(tmp_path / "sys/fs/cgroup" / name, text)
    assert (usable_cpus(None, environ, tmp_path), usable_cpus(32, environ, tmp_path)) == (expected, 32)
