"""`sifman.pull` against a real registry, directly and under the names of NGC and Docker Hub."""

import gc
import hashlib
import json
import logging
import os
import random
import re
import signal
import stat
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import sifman
from sifman import NotFoundError
from sifman.sif.reader import open_image
from tests.lab.errors import fails
from tests.lab.front import Reply
from tests.lab.images import DOCKER, HOST, OCI, Attestation, Image, Index, file, layer, marked
from tests.lab.registry import free_port
from tests.lab.trees import mark_in

OTHER = "ppc64le"


def mark_of(name, **options):
    return mark_in(sifman.pull(name, **options).path)


@pytest.mark.parametrize("types", [OCI, DOCKER], ids=["oci", "docker"])
@pytest.mark.parametrize("indexed", [False, True], ids=["manifest", "index"])
@pytest.mark.parametrize("name", ["nvcr.io/nvidia/kinds:1", "docker.io/library/kinds:1", "ghcr.io/a/kinds:1"])
def test_each_kind_of_manifest_pulls_through_the_token_exchange(front, types, indexed, name):
    image = marked(f"{name} {indexed}", types=types)
    front.push(name, Index([marked("other", architecture=OTHER, types=types), image], types) if indexed else image)
    pulled = sifman.pull(name)
    assert (pulled.name, pulled.digest, pulled.platform) == (name, image.digest, f"linux/{HOST}")
    assert len(front.tokens) == 1
    assert mark_of(name) == f"{name} {indexed}"


@pytest.mark.parametrize("architecture", ["amd64", "arm64", "ppc64le"])
def test_the_platforms_of_one_tag_are_kept_apart(registry, architecture):
    images = [
        marked(name, architecture=name, variant="v8" * (name == "arm64")) for name in ("amd64", "arm64", "ppc64le")
    ]
    name = registry.push("test/platforms:1", Index([Attestation(), *images]))
    for other in ("amd64", "arm64", "ppc64le"):
        sifman.pull(name, platform=other)
    assert mark_of(name, platform=f"linux/{architecture}") == architecture
    assert open_image(sifman.path(name, platform=architecture)).architecture == architecture


def test_the_baseline_variant_leads_unless_another_is_asked_for(registry):
    images = [marked(variant, architecture="amd64", variant=variant) for variant in ("v3", "v1", "v2")]
    name = registry.push("test/variants:1", Index([Index(images)]))
    assert mark_of(name, platform="amd64") == "v1"
    assert mark_of(name, platform="amd64/v3") == "v3"


@pytest.mark.parametrize("wrap", [lambda image: image, lambda image: Index([Attestation(), image])])
def test_a_wrong_platform_names_those_on_offer(registry, wrap):
    name = registry.push("test/foreign:1", wrap(marked("x", architecture=OTHER)))
    with fails("wrong-platform", kind=NotFoundError) as raised:
        sifman.pull(name)
    assert re.findall(r"\w+/\w+", str(raised.value).removeprefix(name)) == [f"linux/{HOST}", f"linux/{OTHER}"]


def test_a_stored_image_needs_no_request_under_any_of_its_names(front):
    index = Index([marked("hit")])
    first = sifman.pull(front.push("nvcr.io/nvidia/hit:1", index))
    front.reset()
    digests = [f"nvcr.io/nvidia/hit{pin}" for pin in (f"@{index.digest}", f":2@{first.digest}")]
    for name in ("docker://nvcr.io/nvidia/hit:1", *digests, first.digest[7:19]):
        assert sifman.pull(name).path == first.path
    assert front.requests == []


def test_a_second_name_for_a_stored_image_downloads_no_layer(front):
    image = marked("twice")
    paths = {sifman.pull(front.push(name, image)).path for name in ("nvcr.io/a/b-c:1", "docker.io/a-b/c:1")}
    assert len(paths) == len(front.downloads(image.layers[0].digest)) == 1


def test_a_moved_tag_changes_nothing_not_even_for_a_repair(registry, caplog):
    name = registry.push("test/moves:latest", marked("old"))
    path = sifman.pull(name).path
    whole = path.read_bytes()
    registry.push("test/moves:latest", marked("new"))
    assert mark_of(name) == "old"

    path.chmod(0o644)
    path.write_bytes(whole[:-1])
    assert sifman.pull(name).path.read_bytes() == whole
    assert "cut short" in caplog.text


def test_two_stores_get_the_same_bytes_and_a_record_that_covers_them(registry, tmp_path, monkeypatch):
    image = Image([layer(file("a", random.Random(0).randbytes(500_000))), layer(), layer(file("b", "2"))])
    results = []
    for tag in ("one", "two"):
        monkeypatch.setenv("SIFMAN_STORE", str(tmp_path / tag))
        results.append(sifman.pull(registry.push(f"test/same:{tag}", image)).path)
    assert results[0].read_bytes() == results[1].read_bytes()
    with open(results[0], "rb") as sif:
        for part in json.loads(results[0].with_name("record.json").read_text())["checksums"]:
            assert hashlib.sha256(sif.read(part["size"])).hexdigest() == part["sha256"]
        assert sif.read() == b""


def test_racing_pulls_all_get_one_whole_image(registry, store):
    name = registry.push("test/race:1", Image([layer(file("a", random.Random(0).randbytes(3_000_000)))]))
    with ThreadPoolExecutor(6) as pool:
        results = set(pool.map(lambda _: sifman.pull(name).path, range(6)))
    assert results == set(store.glob("images/*/image.sif"))
    assert len(results) == len(sifman.ls()) == 1
    assert list((store / "tmp").iterdir()) == []


def test_progress_counts_up_to_the_download_size(registry):
    image, calls = marked("progress"), []
    sifman.pull(registry.push("test/progress:1", image), progress=lambda *call: calls.append(call))
    size = len(image.layers[0].blob)
    assert calls == sorted(calls)
    assert calls[-1] == (size, size)


def test_a_catalogue_name_stands_for_its_repository(front):
    name = front.push("nvcr.io/nvidia/pytorch:24.10-py3", marked("catalogue"))
    assert sifman.pull("pytorch:24.10-py3").name == name


def test_a_token_that_expires_during_the_pull_is_renewed(front):
    def expire(request, reply):
        if "/manifests/" in request.path and reply.status == 200:
            front.tokens.clear()

    front.tamper = expire
    image = marked("expires")
    assert sifman.pull(front.push("nvcr.io/nvidia/expires:1", image)).digest == image.digest
    assert "authn.nvidia.com" not in {request.host for request in front.requests}


def test_a_netrc_file_is_never_sent(front, home):
    (home / ".netrc").write_text("default login me password secret")
    sifman.pull(front.push("nvcr.io/nvidia/netrc:1", marked("netrc")))
    assert {request.headers.get("Authorization", "None").split()[0] for request in front.requests} == {"None", "Bearer"}


@pytest.mark.parametrize(
    ("name", "code", "facts"),
    [
        ("nvcr.io/nvidia/known:2", "no-such-tag", ["nvcr.io/nvidia/known", "tag 2"]),
        ("nvcr.io/nvidia/known@sha256:" + "0" * 64, "no-such-digest", ["sha256:0000"]),
        ("nvcr.io/nvidia/unknown:1", "not-found-or-private", ["nvcr.io/nvidia/unknown"]),
        ("unknown", "not-found-or-private", ["docker.io/library/unknown"]),
    ],
)
def test_an_unknown_name_is_not_found(front, store, name, code, facts):
    front.push("nvcr.io/nvidia/known:1", marked("known"))
    with fails(code, *facts, kind=NotFoundError):
        sifman.pull(name)
    assert not store.exists()


def test_an_unreachable_registry_is_named(front, monkeypatch):
    host = f"127.0.0.1:{free_port()}"
    with fails("unreachable", f"{host}: Connection refused"):
        sifman.pull(f"{host}/a")
    monkeypatch.setenv("https_proxy", f"http://me:secret@{host}")
    with fails("unreachable", "nvcr.io", f"proxy {host}: Connection refused"):
        sifman.pull("nvcr.io/a/b")


def test_an_unknown_certificate_authority_is_refused(front, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    with fails("untrusted-certificate", "nvcr.io"):
        sifman.pull("nvcr.io/a/b")


VICTIM = Image([layer(file("a", random.Random(1).randbytes(400_000)))], {"Env": ["A=1"]})
LAYER, CONFIG = VICTIM.layers[0].digest, json.loads(VICTIM.manifest)["config"]["digest"]


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def manifest_with(**fields):
    return lambda reply: Reply(200, json.dumps({**json.loads(reply.body), **fields}).encode())


FAULTS = {
    "a bit in a layer": (LAYER, lambda reply: Reply(200, flipped(reply.body, 9999)), "corrupt-blob", LAYER[7:19]),
    "a bit that gzip does not check": (
        LAYER,
        lambda reply: Reply(200, flipped(reply.body, 5)),
        "corrupt-blob",
        "digest",
    ),
    "a longer layer": (LAYER, lambda reply: Reply(200, reply.body + bytes(9)), "corrupt-blob", "size"),
    "a web page for a layer": (LAYER, lambda reply: Reply(200, b"<html>" * 999), "corrupt-blob", LAYER[7:19]),
    "a missing layer": (LAYER, lambda reply: Reply(404), "registry-failed", "HTTP 404 for blob"),
    "a redirect to plain HTTP": (
        LAYER,
        lambda reply: Reply(302, headers={"Location": "http://nvcr.io/x"}),
        "insecure-redirect",
        "nvcr.io",
    ),
    "a redirect loop": (
        LAYER,
        lambda reply: Reply(302, headers={"Location": "?signature=s3cret"}),
        "too-many-redirects",
        "10",
    ),
    "a changed configuration": (
        CONFIG,
        lambda reply: Reply(200, reply.body.replace(b"A=1", b"A=2")),
        "corrupt-blob",
        "digest",
    ),
    "a changed manifest": (
        "manifests/",
        lambda reply: Reply(200, reply.body + b" ", reply.headers),
        "corrupt-manifest",
        VICTIM.digest,
    ),
    "a web page for the manifest": ("manifests/", lambda reply: Reply(200, b"<html>"), "web-page", "manifest"),
    "schema 1": ("manifests/", manifest_with(schemaVersion=1), "unsupported-image", "schema 1"),
    "a Helm chart": ("manifests/", manifest_with(config={"mediaType": "helm"}), "not-an-image", "'helm'"),
    "a path for a digest": (
        "manifests/",
        manifest_with(layers=[{"digest": "../../x", "size": 1}]),
        "invalid-field",
        "'digest'",
    ),
    "a size of the wrong type": (
        "manifests/",
        manifest_with(layers=[{"digest": LAYER, "size": "1"}]),
        "invalid-field",
        "'size'",
    ),
    "a layer too few": ("manifests/", manifest_with(layers=[]), "invalid-field", "one digest for each layer"),
    "a web page for the token": (
        "proxy_auth",
        lambda reply: Reply(200, b"<html>"),
        "web-page",
        "token service nvcr.io",
    ),
    "control codes in an error": (
        "manifests/",
        lambda reply: Reply(400, json.dumps({"errors": [{"message": "\x1b[2Jno"}]}).encode()),
        "registry-failed",
        "HTTP 400",
        r": \x1b[2Jno",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_answer_is_refused_and_leaves_the_store_as_it_was(front, store, fault):
    ending, change, code, *facts = FAULTS[fault]
    sifman.pull(front.push("nvcr.io/nvidia/before:1", marked("before")))
    before = sorted(store.rglob("*"))
    front.tamper = lambda request, reply: change(reply) if ending in request.path and reply.status == 200 else None
    with fails(code, *facts) as raised:
        sifman.pull(front.push("nvcr.io/nvidia/victim:1", VICTIM))
    assert "s3cret" not in str(raised.value)
    assert sorted(store.rglob("*")) == before


def test_a_pinned_manifest_is_checked_although_the_registry_names_no_digest(front):
    front.push("nvcr.io/nvidia/victim:1", VICTIM)
    front.tamper = lambda request, reply: Reply(200, reply.body + b" ") if b"schemaVersion" in reply.body else None
    with fails("corrupt-manifest", VICTIM.digest):
        sifman.pull(f"nvcr.io/nvidia/victim@{VICTIM.digest}")


@pytest.mark.parametrize(
    ("target", "cause"), [(".", "is a folder"), ("no/x.sif", "is not a folder"), ("/dev/null", "not a regular")]
)
def test_a_bad_place_for_the_copy_is_refused_before_the_download(front, tmp_path, target, cause):
    with fails("unusable-output", tmp_path / target, cause):
        sifman.pull("nvcr.io/nvidia/victim:1", output=tmp_path / target)
    assert front.requests == []


def test_a_pull_leaves_its_callers_process_alone(registry, tmp_path, monkeypatch):
    """The store is a group's, because there folders need a mode that the umask would spoil."""
    (tmp_path / "group").mkdir()
    (tmp_path / "group").chmod(0o2770)
    monkeypatch.setenv("SIFMAN_STORE", str(tmp_path / "group/store"))
    name, changes = registry.push("test/alone:1", marked("alone")), []
    before = (dict(os.environ), list(logging.getLogger("sifman").handlers), logging.getLogger("sifman").level)
    with monkeypatch.context() as patch:
        for module, setter in ((os, "umask"), (sys, "setswitchinterval"), (gc, "set_threshold"), (signal, "signal")):
            patch.setattr(module, setter, lambda *values, setter=setter: changes.append(setter))
        sifman.pull(name)
    assert changes == []
    assert (dict(os.environ), logging.getLogger("sifman").handlers, logging.getLogger("sifman").level) == before
    assert stat.S_IMODE((tmp_path / "group/store/images").stat().st_mode) == 0o2770
