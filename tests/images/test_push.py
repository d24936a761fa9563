import json
from http.server import BaseHTTPRequestHandler

import pytest
import requests

from tests.lab import software
from tests.lab.guarded import PASSWORD, USER, guarded
from tests.lab.images import Image, file, layer
from tests.lab.servers import serving


@pytest.mark.parametrize("auth", ["htpasswd", "token"])
def test_sifman_and_apptainer_fetch_back_what_was_pushed(sifman, publish, apptainer, tmp_path, auth):
    image = publish(file("which", "pushed"), Env=["CUDA_VERSION=13.0.1", "TOKEN=s3cret"])
    with guarded(tmp_path, tmp_path / "storage", tls=True, auth=auth) as host:
        sifman.env["SSL_CERT_FILE"] = tmp_path / "ca.pem"
        name = f"oras://{host}/ml/tool:1"
        assert f"try: sifman login {host}" in sifman("push", image, name, status=1, code="push-refused").stderr
        sifman("login", host, "-u", USER, "--password-stdin", input=PASSWORD.encode())
        pinned = sifman("push", image, name).stdout.strip()
        assert pinned.startswith(f"oras://{host}/ml/tool@sha256:")
        sifman("rm", image)
        verdict = sifman("check", name, "--driver", "470.57.02", "--gpu", "A100", "--json", status=1).stdout
        assert "needs driver 580" in json.loads(verdict)["reasons"][0]
        assert sifman("run", name, "cat", "/which").stdout == "pushed"
        login = {"APPTAINER_DOCKER_USERNAME": USER, "APPTAINER_DOCKER_PASSWORD": PASSWORD}
        apptainer("pull", "back.sif", name, env={**login, "SSL_CERT_FILE": str(tmp_path / "ca.pem")})
    assert apptainer("exec", "back.sif", "cat", "/which") == "pushed"


@pytest.mark.huge
def test_a_push_outlasts_faults_and_leaves_deleted_files_behind(sifman, registry):
    faults = ["drop", 503]

    class Flaky(BaseHTTPRequestHandler):
        def handle(self):
            if self.rfile.peek(1).startswith(b"\x16"):  # a TLS greeting
                self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")
            else:
                super().handle()

        def do_PUT(self):
            size = int(self.headers.get("Content-Length", 0))
            fault = faults.pop(0) if size > 10_000 and faults else None
            body = self.rfile.read(size // 2 if fault == "drop" else size)
            if fault == "drop":
                return
            reply = (
                requests.Response()
                if fault
                else registry.session.request(
                    self.command, registry.url + self.path, data=body, headers=dict(self.headers)
                )
            )
            self.send_response(fault or reply.status_code)
            for key, value in {**reply.headers, "Content-Length": len(reply.content or b""), "Retry-After": 0}.items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(reply.content or b"")

        do_POST = do_HEAD = do_GET = do_PUT

    layers = [software.busybox(), layer(file("key", "secret")), layer(file(".wh.key"))]
    image = registry.push("test/secretive:1", Image(layers))
    with serving(Flaky) as server:
        said = sifman("push", image, f"oras://127.0.0.1:{server.server_port}/test/flaky:1").stderr
    assert (faults, said.count("trying again")) == ([], 2)
    sifman("rm", image)  # or the pull would share its file
    back = sifman("pull", f"oras://{registry.host}/test/flaky:1").stdout.strip()
    with open(back, "rb") as data:
        assert b'"hidden": 0' in data.read()


def test_only_oras_is_a_destination(sifman, image):
    assert (
        "oras://REGISTRY/NAME:TAG"
        in sifman("push", image, "docker://ghcr.io/a/b:1", status=1, code="invalid-destination").stderr
    )
