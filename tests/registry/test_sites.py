"""Proxies, certificates, mirrors and nodes without internet."""

import os
import socket
import ssl

import pytest

import sifman as api
from sifman.base.reference import parse_reference
from sifman.images import search
from sifman.registry.mirrors import endpoints
from tests.lab.errors import fails
from tests.lab.front import LOGINS, Reply
from tests.lab.images import Image, file, layer, marked
from tests.lab.registry import free_port
from tests.lab.sessions import default_settings, new_session


@pytest.mark.parametrize("name", ["https_proxy", "HTTPS_PROXY", "all_proxy"])
@pytest.mark.parametrize("form", ["{}", "http://{}/", "http://me:p%40ss@{}"])
def test_the_proxy_is_found_in_either_case(front, monkeypatch, name, form):
    monkeypatch.delenv("https_proxy")
    monkeypatch.setenv(name, form.format(front.url.removeprefix("http://")))
    monkeypatch.setattr(socket, "getaddrinfo", only_loopback({}))
    assert api.pull(front.push("nvcr.io/a/proxied:1", marked("proxied"))).size


def only_loopback(names, real=socket.getaddrinfo):
    """A resolver that knows these names, as ports on loopback, and no other."""

    def resolve(host, port, *arguments, **options):
        if host != "127.0.0.1" and (host, port) not in names:
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        return real("127.0.0.1", names.get((host, port), port), *arguments, **options)

    return resolve


@pytest.mark.parametrize("proxy", ["http://me:s3cret@:99999", "socks9://me:s3cret@127.0.0.1:1", "me:s3cret@["])
def test_a_malformed_proxy_shows_no_password(monkeypatch, proxy):
    monkeypatch.setenv("https_proxy", proxy)
    monkeypatch.setattr(socket, "getaddrinfo", only_loopback({}))
    with fails("invalid-proxy") as raised:
        api.pull("nvcr.io/a/b:1")
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize("how", ["SIFMAN_CA_FILE", "REQUESTS_CA_BUNDLE", "DER", "system"])
def test_a_sites_authority_is_trusted(front, monkeypatch, tmp_path, how):
    monkeypatch.delenv("SSL_CERT_FILE")
    if how == "system":
        monkeypatch.setattr("sifman.registry.connections._SYSTEM_BUNDLES", ["/no/such", str(front.ca_file)])
    elif how == "DER":
        (tmp_path / "ca.cer").write_bytes(ssl.PEM_cert_to_DER_cert(front.ca_file.read_text()))
        monkeypatch.setenv("SIFMAN_CA_FILE", "ca.cer")
    else:
        monkeypatch.setenv(how, str(front.ca_file))
    assert api.pull(front.push("nvcr.io/a/proxied:1", marked("proxied"))).size


@pytest.mark.parametrize(("path", "cause"), [("/no/such", "does not exist"), (__file__, "PEM or DER")])
def test_a_bad_ca_file_is_named(monkeypatch, path, cause):
    monkeypatch.setenv("SIFMAN_CA_FILE", path)
    with fails("unusable-certificate", "ca_file", path, cause):
        api.pull("nvcr.io/a/b:1")


@pytest.mark.parametrize(
    ("host", "code", "cause"),
    [("images.example.org:5000", "not-tls", "TLS"), ("images.example.org", "unreachable", "Connection refused")],
)
def test_plain_http_needs_the_setting(registry, monkeypatch, host, code, cause):
    registry.push("test/plain:1", marked("plain"))
    port = int(registry.host.partition(":")[2])
    ports = {5000: port, 80: port, 443: free_port()}
    monkeypatch.setattr(socket, "getaddrinfo", only_loopback({("images.example.org", k): v for k, v in ports.items()}))
    monkeypatch.setenv("no_proxy", ".example.org")
    with fails(code, host, cause):
        api.pull(f"http://{host}/test/plain:1")
    monkeypatch.setenv("SIFMAN_INSECURE_REGISTRIES", host)
    assert api.pull(f"{host}/test/plain:1").size


def test_offline_serves_what_is_stored_and_asks_nobody(front, monkeypatch):
    stored = api.pull(front.push("nvcr.io/a/offline:1", marked("offline")))
    front.reset()
    monkeypatch.setenv("SIFMAN_OFFLINE", "1")
    assert api.pull("nvcr.io/a/offline:1") == api.pull("nvcr.io/a/offline:*") == stored
    with fails("offline", "nvcr.io/a/offline:2", "store") as raised:
        api.pull("nvcr.io/a/offline:2")
    assert "login node" in raised.value.hint
    with fails("offline", "nvcr.io/a/offline"):
        search.find_tags("nvcr.io/a/offline", new_session())
    assert front.requests == []


@pytest.fixture
def mirrored(front, monkeypatch):
    image = Image([layer(file("a", "mirrored")), layer(file("b", "2"))])
    front.push("mirror.example.org/ngc/a/mirrored:1", image)
    front.push("nvcr.io/a/mirrored:1", image)
    monkeypatch.setenv("SIFMAN_MIRRORS", f"nvcr.io=127.0.0.1:{free_port()} nvcr.io=https://mirror.example.org/ngc/")
    monkeypatch.setenv("NGC_API_KEY", LOGINS["nvcr.io"][1])
    return image


def test_a_mirror_serves_under_the_images_own_name_and_gets_no_login(front, mirrored):
    assert api.pull("nvcr.io/a/mirrored:1").name == "nvcr.io/a/mirrored:1"
    assert {(request.host, request.login) for request in front.requests} == {
        ("mirror.example.org", None),
        ("blobs.example.org", None),
    }


@pytest.mark.parametrize("fault", ["missing", "busy", "damaged"])
def test_the_registry_takes_over_from_a_mirror_that_fails(front, mirrored, caplog, fault):
    def tamper(request, reply):
        if request.host == "blobs.example.org" and request.is_download_of(mirrored.layers[1].digest):
            return {"missing": Reply(404), "busy": Reply(503), "damaged": Reply(200, bytes(len(reply.body)))}[fault]
        return None

    front.tamper = tamper
    assert api.pull("nvcr.io/a/mirrored:1").digest == mirrored.digest
    assert "asking nvcr.io" in caplog.text


def test_tags_come_from_the_registry_unless_it_is_out_of_reach(front, mirrored):
    front.push("nvcr.io/a/mirrored:2", mirrored)
    assert [listed.tag for listed in search.find_tags("nvcr.io/a/mirrored", new_session())] == ["2", "1"]
    front.blocked = {"nvcr.io"}
    assert [listed.tag for listed in search.find_tags("nvcr.io/a/mirrored", new_session())] == ["1"]


CONF = """
unqualified-search-registries = ["registry.example.org"]
[[registry]]
location = "docker.io"
[[registry.mirror]]
location = "one.example.org/hub"
[[registry.mirror]]
location = "two.example.org"
pull-from-mirror = "digest-only"
[[registry]]
prefix = "docker.io/team"
location = "team.example.org/all"
[[registry]]
prefix = "*.example.com"
blocked = true
"""


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ubuntu", ["one.example.org/hub/library/ubuntu", "docker.io/library/ubuntu"]),
        ("a/b@sha256:" + "0" * 64, ["one.example.org/hub/a/b", "two.example.org/a/b", "docker.io/a/b"]),
        ("team/x", ["team.example.org/all/x"]),
        ("teams/x", ["one.example.org/hub/teams/x", "docker.io/teams/x"]),
        ("nvcr.io/a/b", ["nvcr.io/a/b"]),
    ],
)
def test_registries_conf_is_followed(tmp_path, monkeypatch, name, expected):
    (tmp_path / "registries.conf").write_text(CONF)
    monkeypatch.setenv("CONTAINERS_REGISTRIES_CONF", str(tmp_path / "registries.conf"))
    in_turn = endpoints(parse_reference(name), default_settings(), os.environ)
    assert [f"{endpoint.host}/{endpoint.path}" for endpoint in in_turn] == expected
    with fails("registry-blocked", "*.example.com", tmp_path / "registries.conf"):
        api.pull("a.example.com/x")
