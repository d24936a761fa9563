"""A SIF at a web address, which looks just like a pasted reference."""

import hashlib
import re
from http.server import BaseHTTPRequestHandler

import pytest

import sifman as api
from sifman.base.reference import parse_web_address
from tests.lab.errors import fails
from tests.lab.front import Reply
from tests.lab.images import marked
from tests.lab.servers import serving
from tests.lab.trees import make_sif, mark_in

PATH = "/singularity/tool:1.2--0"
ADDRESS = f"https://mirror.example.org{PATH}"


@pytest.fixture
def sif(tmp_path):
    make_sif(marked("from the web"), tmp_path / "served.sif")
    return (tmp_path / "served.sif").read_bytes()


class Depot:
    """Makes the front's mirror.example.org a plain web server with one file."""

    def __init__(self, front, content):
        self.content, self.cuts, self.resumes, self.starts = content, [], True, []
        front.tamper = self._answer

    def _answer(self, request, reply):
        if request.path != PATH:
            return Reply(404, b"<html>Not Found</html>", {"Content-Type": "text/html"})
        headers = {"ETag": f'"{hashlib.sha256(self.content).hexdigest()}"'}
        wanted = re.fullmatch(r"bytes=(\d+)-", request.headers.get("Range", ""))
        start = int(wanted[1]) if wanted and self.resumes and request.headers["If-Range"] == headers["ETag"] else 0
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(self.content) - 1}/{len(self.content)}"
        if request.method == "HEAD":
            return Reply(200, self.content, headers)
        self.starts.append(start)
        return Reply(206 if start else 200, self.content[start:], headers, self.cuts.pop(0) if self.cuts else None)


@pytest.fixture
def depot(front, sif):
    return Depot(front, sif)


def test_it_is_downloaded_once_and_then_needs_no_network(depot, front, sif, monkeypatch):
    image = api.pull(ADDRESS)
    assert (image.name, image.path.read_bytes(), depot.starts) == (ADDRESS, sif, [0])
    monkeypatch.setenv("SIFMAN_OFFLINE", "1")
    assert api.pull(ADDRESS).path == api.path(ADDRESS) == image.path
    assert [image.name for image in api.ls()] == [ADDRESS]
    assert api.rm(ADDRESS).freed == len(sif)


def test_it_runs_and_is_repaired_from_its_address(sifman, front, image):
    depot = Depot(front, api.pull(image).path.read_bytes())
    api.rm(image)
    assert sifman("run", ADDRESS, "echo", "ran").stdout == "ran\n"
    api.path(ADDRESS).unlink()
    sifman("verify", "--repair")
    assert api.path(ADDRESS).read_bytes() == depot.content


@pytest.mark.parametrize(("resumes", "starts"), [(True, [0, 1000, 3000]), (False, [0, 0, 0])])
def test_a_dropped_connection_is_resumed(depot, sif, resumes, starts):
    depot.cuts, depot.resumes = [1000, 2000], resumes
    assert (api.pull(ADDRESS).path.read_bytes(), depot.starts) == (sif, starts)


@pytest.mark.parametrize("has_changed", [False, True])
def test_the_next_pull_takes_up_a_failed_one_unless_the_file_has_changed(depot, tmp_path, has_changed):
    depot.cuts = [1000] + [0] * 100
    with pytest.raises(api.SifmanError):
        api.pull(ADDRESS)
    depot.cuts, depot.starts = [], []
    if has_changed:
        make_sif(marked("newer"), tmp_path / "newer.sif")
        depot.content = (tmp_path / "newer.sif").read_bytes()
    assert api.pull(ADDRESS).path.read_bytes() == depot.content
    assert depot.starts == [0 if has_changed else 1000]


def test_a_manifest_outranks_a_file_and_a_stored_name_outranks_both(front):
    name = front.push("mirror.example.org/singularity/tool:1.2--0", marked("from the registry"))
    assert api.pull(ADDRESS).name == name
    assert not [request for request in front.requests if request.path == PATH]
    front.reset()
    assert (mark_in(api.pull(ADDRESS).path), front.requests) == ("from the registry", [])


def test_what_is_no_image_is_named_and_leaves_nothing(depot, store):
    depot.content = b"Please log in first. " * 200
    with fails("not-an-image", ADDRESS):
        api.pull(ADDRESS)
    with pytest.raises(api.NotFoundError, match="other:1"):
        api.pull("https://mirror.example.org/singularity/other:1")
    assert (api.ls(), list(store.glob("tmp/*/*"))) == ([], [])


def test_plain_http_follows_the_rule_for_registries(sif, monkeypatch):
    class Server(BaseHTTPRequestHandler):
        def do_GET(self):
            is_file = self.path.endswith("/Tool.sif")
            self.send_response(200 if is_file else 404)
            self.end_headers()
            self.wfile.write(sif if is_file else b"")

        def log_message(self, *arguments):
            pass

    with serving(Server) as server:
        assert mark_in(api.pull(f"http://127.0.0.1:{server.server_port}/Tool.sif").path) == "from the web"
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{server.server_port}")
        with fails("unreachable", "depot.example.org", "no TLS") as raised:
            api.pull("http://depot.example.org/Tool.sif")
        assert "insecure_registries" in raised.value.hint
        monkeypatch.setenv("SIFMAN_INSECURE_REGISTRIES", "depot.example.org")
        assert mark_in(api.pull("http://depot.example.org/Tool.sif").path) == "from the web"


@pytest.mark.parametrize(
    "text", ["https://hub.docker.com/_/ubuntu", "https://nvcr.io/nvidia/pytorch:24.10-py3", "https://a b/c", "a/b.sif"]
)
def test_the_pages_and_names_of_the_large_registries_are_never_files(text):
    assert parse_web_address(text) is None
