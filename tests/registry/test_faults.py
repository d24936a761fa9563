"""A bad network, and a registry that is busy or counts."""

import random
import signal
import socket
import threading
import time
from email.utils import formatdate

import pytest

import sifman as api
from sifman.registry import connections, faults
from tests.lab.errors import fails
from tests.lab.front import Reply
from tests.lab.images import Image, Index, file, layer, marked
from tests.lab.people import wait_for
from tests.lab.registry import free_port

BIG = Image([layer(file("a", random.Random(4).randbytes(1_000_000)))])
BLOB, SIZE = BIG.layers[0].digest, len(BIG.layers[0].blob)


@pytest.fixture
def download(front):
    """Pull BIG, with each reply for its layer changed by `change(number, request, reply)`. Returns the ranges asked."""

    def pull(change):
        def tamper(request, reply):
            return change(len(front.downloads(BLOB)), request, reply) if request.is_download_of(BLOB) else None

        front.tamper = tamper
        assert api.pull(front.push("nvcr.io/a/big:1", BIG)).digest == BIG.digest
        return [request.headers.get("Range") for request in front.downloads(BLOB)]

    return pull


@pytest.fixture
def silence(monkeypatch):
    monkeypatch.setenv("SIFMAN_TIMEOUT", "1")
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def waits(monkeypatch):
    """The waits between tries, recorded in place of being sat out."""
    asked, original = [], faults.Retries.__init__

    class Clock:
        wait = staticmethod(asked.append)

    monkeypatch.setattr(faults, "FIRST_WAIT_SECONDS", 1)
    monkeypatch.setattr(faults.Retries, "__init__", lambda self, closed, *most: original(self, Clock, *most))
    return asked


def test_a_dropped_connection_resumes_at_the_byte(download, caplog):
    cut = SIZE * 93 // 100 + 1
    ranges = download(lambda number, request, reply: setattr(reply, "cut_at", cut if number == 1 else None))
    assert ranges == [None, f"bytes={cut}-"]
    assert "resuming at 93%" in caplog.text


def test_many_drops_do_no_harm_while_data_comes(download, front):
    def drop(number, request, reply):
        front.tokens.clear()
        reply.cut_at = 50_000

    assert len(download(drop)) == -(-SIZE // 50_000)
    assert "authn.nvidia.com" not in {request.host for request in front.requests}


RESTARTS = {
    "ignores Range": Reply(200, BIG.layers[0].blob),
    "starts too early": Reply(206, BIG.layers[0].blob[7:], {"Content-Range": f"bytes 7-{SIZE - 1}/{SIZE}"}),
    "starts too late": Reply(206, BIG.layers[0].blob[-9:], {"Content-Range": f"bytes {SIZE - 9}-{SIZE - 1}/{SIZE}"}),
    "refuses Range": Reply(416),
    "has an expired address": Reply(403),
}


@pytest.mark.parametrize("second", RESTARTS.values(), ids=RESTARTS)
def test_a_server_that_resumes_badly_still_serves(download, second):
    ranges = download(lambda number, _, reply: {1: Reply(200, reply.body, cut_at=600_000), 2: second}.get(number))
    assert ranges[:2] == [None, "bytes=600000-"]


def test_a_reply_without_a_length_that_ends_early_is_resumed(download):
    early = Reply(200, BIG.layers[0].blob, {"Content-Length": None}, cut_at=1000)
    assert download(lambda number, request, reply: early if number == 1 else None) == [None, "bytes=1000-"]


def test_a_slow_but_steady_server_outlasts_the_timeout(download, silence):
    assert download(lambda number, request, reply: setattr(reply, "pause", 0.03)) == [None]


def test_a_stalled_download_is_given_up_and_says_so(download, silence):
    with fails("download-interrupted", "stalled", "1 second", "3 tries"):
        download(lambda number, request, reply: Reply(200, BIG.layers[0].blob, cut_at=0, stall=silence))


def test_waits_double_and_end(download, waits):
    with fails("registry-unavailable", "HTTP 503", "6 tries"):
        download(lambda number, request, reply: Reply(503))
    assert [1 <= wait / 2**step <= 1.25 for step, wait in enumerate(waits)] == [True] * 5


@pytest.mark.parametrize("step", ["proxy_auth", "manifests/1", "manifests/sha256", "blobs/"])
@pytest.mark.parametrize("form", ["seconds", "date"])
def test_retry_after_is_honoured_at_every_step(front, waits, step, form):
    def busy(request, reply):
        if step in request.path and reply.status == 200 and not waits:
            when = "40" if form == "seconds" else formatdate(usegmt=True, timeval=time.time() + 40.5)
            return Reply(429, headers={"Retry-After": when})
        return None

    front.tamper = busy
    api.pull(front.push("nvcr.io/a/busy:1", marked("busy")))
    assert waits == [pytest.approx(40, abs=2)]


def test_a_wait_of_hours_is_reported_not_sat_out(download, waits):
    with fails("rate-limited", "HTTP 429", "2 hours"):
        download(lambda number, request, reply: Reply(429, headers={"Retry-After": "7200"}))
    assert waits == []


def test_docker_hubs_limit_is_explained_and_spared(front, waits, caplog):
    index = Index([marked("limit")])
    front.pulls_left = 2
    first = api.pull(front.push("docker.io/a/limit:1", index))
    assert "registry-1.docker.io: 2 (100 pulls" in caplog.text
    assert api.pull(front.push("docker.io/a/limit:same", index)).path == first.path
    with fails("pull-limit", "100 pulls in 6 hours", "192.0.2.7") as raised:
        api.pull(front.push("docker.io/a/limit:2", marked("other")))
    assert (waits, "sifman login docker.io" in raised.value.hint) == ([], True)


@pytest.mark.parametrize("head", [Reply(405), Reply(200)], ids=["no HEAD", "no digest"])
def test_an_old_registry_is_asked_by_get_once(front, head):
    front.tamper = lambda request, reply: head if request.method == "HEAD" and reply.status == 200 else None
    api.pull(front.push("nvcr.io/a/old:1", marked("old")))
    assert len(front.manifest_gets()) == 1


def test_the_old_challenge_with_the_scope_in_its_realm_works(front):
    old = {"WWW-Authenticate": 'Bearer realm="https://nvcr.io/proxy_auth?scope=repository:a/old:pull,push"'}
    front.tamper = lambda request, reply: Reply(401, headers=old) if reply.status == 401 else None
    assert api.pull(front.push("nvcr.io/a/old:1", marked("old"))).name == "nvcr.io/a/old:1"


def test_a_public_image_on_quay_needs_no_token(front):
    api.pull(front.push("quay.io/a/open:1", marked("open")))
    assert front.tokens == {}


def test_a_firewall_that_lets_only_the_registry_through_is_recognised(front):
    front.blocked = {"layers.nvcr.io"}
    with fails("unreachable", "layers.nvcr.io", front.url.removeprefix("http://")) as raised:
        api.pull(front.push("nvcr.io/a/big:1", BIG))
    assert {"nvcr.io", "layers.nvcr.io:", "allowed"} <= set(raised.value.hint.split())


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_pull_keeps_its_finished_layers(sifman, front, store, tmp_path, number):
    image, never = Image([layer(file("b", "finished")), *BIG.layers]), threading.Event()
    stalled = Reply(200, BIG.layers[0].blob, cut_at=9, stall=never)
    front.tamper = lambda request, reply: stalled if request.is_download_of(BLOB) else None
    name = front.push("nvcr.io/a/killed:1", image)
    with sifman.start(*sifman.program, "pull", name) as process:
        wait_for(lambda: list(store.glob("tmp/*/*.run")))
        process.send_signal(number)
    never.set()
    front.reset()
    done = sifman("pull", name)
    assert [len(front.downloads(part.digest)) for part in image.layers] == [0, 1]
    assert "1 of them kept" in done.stderr
    assert list((store / "tmp").iterdir()) == []
    fresh = sifman("pull", name, env={"SIFMAN_STORE": tmp_path / "fresh"})
    sifman.call("cmp", done.stdout.strip(), fresh.stdout.strip())


@pytest.mark.parametrize("spoil", ["content", "length", "mode"])
def test_a_kept_layer_that_cannot_be_trusted_is_downloaded_again(front, store, spoil):
    image = Image([layer(file("b", "finished")), *BIG.layers])

    def fail_last(request, reply):
        if request.is_download_of(BLOB):
            wait_for(lambda: list(store.glob("tmp/*/*.run")))
            return Reply(404)
        return None

    front.tamper = fail_last
    with fails("registry-failed", "HTTP 404"):
        api.pull(front.push("nvcr.io/a/killed:1", image))
    (segment,) = store.glob("tmp/*/*.run")
    data = segment.read_bytes()
    segment.write_bytes({"content": data.replace(b"finished", b"Xinished"), "length": data[:20]}.get(spoil, data))
    segment.chmod(0o666 if spoil == "mode" else 0o600)
    front.reset()
    api.pull("nvcr.io/a/killed:1")
    assert len(front.downloads(image.layers[0].digest)) == 1


def test_a_name_server_that_never_answers_is_given_up(monkeypatch, silence):
    monkeypatch.setattr(connections, "CONNECT_SECONDS", 0.1)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *arguments, **options: silence.wait() and [])
    monkeypatch.delenv("https_proxy")
    with fails("unreachable", "nvcr.io:", "name server") as raised:
        api.pull("nvcr.io/a/b:1")
    assert "tries" not in str(raised.value)
    assert "login node" in raised.value.hint


@pytest.fixture
def black_hole():
    """The address of a listener whose queue is full, so that the kernel drops further packets."""
    with socket.create_server(("127.0.0.1", 0), backlog=0) as server, socket.create_connection(server.getsockname()):
        yield server.getsockname()


def test_one_deadline_covers_all_addresses_and_a_live_one_wins(monkeypatch, black_hole):
    def resolve_to(*addresses):
        resolved = [(socket.AF_INET, socket.SOCK_STREAM, 0, "", address) for address in addresses]
        monkeypatch.setattr(socket, "getaddrinfo", lambda *arguments, **options: resolved)

    with socket.create_server(("127.0.0.1", 0)) as live:
        resolve_to(black_hole, ("127.0.0.1", free_port()), live.getsockname())
        with connections.connect("registry", 443) as made:
            assert made.getpeername() == live.getsockname()
    monkeypatch.setattr(connections, "CONNECT_SECONDS", 0.3)
    resolve_to(*[black_hole] * 50)
    with pytest.raises(TimeoutError):
        connections.connect("registry", 443)


@pytest.mark.huge
def test_a_proxy_that_never_answers_is_tried_once(monkeypatch, silence, waits):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        proxy = f"127.0.0.1:{mute.getsockname()[1]}"
        monkeypatch.setenv("https_proxy", proxy)
        with fails("unreachable", proxy, "in time") as raised:
            api.pull("nvcr.io/a/b:1")
    assert "tries" not in str(raised.value)
    assert waits == []


@pytest.mark.parametrize("at", [5000, -3], ids=["in the data", "in the trailer"])
def test_a_corrupt_layer_is_fetched_once_more(download, front, at):
    def corrupt(reply):
        return Reply(200, reply.body[:at] + bytes([reply.body[at] ^ 1]) + reply.body[at + 1 :])

    with fails("corrupt-blob") as raised:
        download(lambda number, request, reply: corrupt(reply))
    assert (len(front.downloads(BLOB)), bool(raised.value.hint)) == (2, True)
    assert len(download(lambda number, request, reply: corrupt(reply) if number == 3 else None)) == 4


def test_another_sound_layer_of_the_same_size_is_refused(download):
    blob = BIG.layers[0].blob
    with_another_time = blob[:4] + bytes([blob[4] ^ 1]) + blob[5:]  # gzip's own checksum leaves its header out
    with fails("corrupt-blob", "does not match its digest"):
        download(lambda number, request, reply: Reply(200, with_another_time))


@pytest.mark.parametrize("part", ["configuration", "manifest"])
def test_a_corrupt_document_is_fetched_once_more(front, part):
    image, corrupted = marked("documents"), []
    wanted = image.config_blob if part == "configuration" else image.manifest

    def corrupt_once(request, reply):
        if request.method == "GET" and reply.body == wanted and not corrupted:
            corrupted.append(request)
            reply.body = wanted.replace(b"layers", b"Layers")

    front.tamper = corrupt_once
    assert api.pull(front.push("nvcr.io/a/documents:1", image)).digest == image.digest
    assert len(corrupted) == 1


@pytest.mark.parametrize("status", [401, 403, 407])
@pytest.mark.parametrize(
    ("place", "code"),
    [("/proxy_auth", "not-found-or-private"), ("/manifests/", "registry-failed"), ("/blobs/", "registry-failed")],
)
def test_each_refusal_says_what_to_try(front, status, place, code):
    front.push("nvcr.io/a/refused:1", marked("refused"))
    front.tamper = lambda request, reply: Reply(status) if place in request.path else None
    with fails("proxy-login" if status == 407 else code) as raised:
        api.pull("nvcr.io/a/refused:1")
    assert ("HTTPS_PROXY=" if status == 407 else "sifman login nvcr.io") in raised.value.hint


@pytest.mark.parametrize("kind", ["application/vnd.docker.distribution.manifest.v1+prettyjws", "application/json"])
def test_a_signed_schema_1_manifest_says_what_to_try(front, kind):
    def make_old(request, reply):
        if "/manifests/" in request.path and reply.status == 200:
            reply.body, reply.headers["Content-Type"] = b'{"schemaVersion": 1, "signatures": []}', kind

    front.push("nvcr.io/a/old:1", marked("old"))
    front.tamper = make_old
    with fails("unsupported-image", "schema 1") as raised:
        api.pull("nvcr.io/a/old:1")
    assert "skopeo copy docker://nvcr.io/a/old" in raised.value.hint
