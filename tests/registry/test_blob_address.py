"""The pieces of a blob go to the address that the registry has redirected to, for as long as it serves."""

import logging
import random
import re
from collections import Counter

import pytest

import sifman as api
from sifman.registry import ranges
from tests.lab.front import LOGINS, Reply
from tests.lab.images import Image, file, layer

IMAGE = Image([layer(file("noise", random.Random(0).randbytes(2_000_000)))])
BLOB = IMAGE.layers[0].digest


@pytest.fixture
def pull(front, monkeypatch):
    """Pull IMAGE in pieces, with a login. Each signed address serves `uses` requests, and then answers `status`.

    Returns how often the registry was asked for the blob, how many pieces were served, and how many were refused.
    """
    monkeypatch.setattr(ranges, "PIECE_BYTES", 40_000)
    monkeypatch.setattr(ranges, "WATCH_SECONDS", 0)
    monkeypatch.setenv("NGC_API_KEY", LOGINS["nvcr.io"][1])

    def pull(uses, status=403):
        signatures, requests_by_signature, served, refused = [], Counter(), [], []

        def tamper(request, reply):
            if request.path.endswith(BLOB) and reply.status == 307:
                signatures.append(request)
                reply.headers["Location"] += str(len(signatures))
            elif request.is_download_of(BLOB):
                (signature,) = request.query["signature"]
                requests_by_signature[signature] += 1
                if requests_by_signature[signature] > uses:
                    refused.append(request)
                    return Reply(status)
                if re.fullmatch(r"bytes=\d+-\d+", request.headers.get("Range", "")):
                    served.append(request)
                else:
                    reply.pause = 0.01
            return None

        front.tamper = tamper
        assert api.pull(front.push("nvcr.io/private/pieces:1", IMAGE)).digest == IMAGE.digest
        return len(signatures), len(served), len(refused)

    return pull


def test_the_registry_is_asked_once_for_all_pieces(pull):
    redirects, served, refused = pull(uses=1000)
    assert (redirects, refused) == (1, 0)
    assert served > 20


@pytest.mark.parametrize("status", [400, 403, 410, 618])
def test_an_expired_address_is_renewed_once_for_all_connections(pull, caplog, status):
    redirects, served, _ = pull(uses=20, status=status)
    assert served > 20
    assert redirects == -(-(1 + served) // 20)
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


def test_addresses_that_serve_only_once_are_not_tried_again_for_each_piece(pull):
    redirects, served, refused = pull(uses=1)
    assert redirects == 1 + served
    assert refused <= 16 < served


def test_no_login_goes_to_the_signed_address_and_it_is_neither_logged_nor_stored(pull, front, caplog, store):
    caplog.set_level(logging.DEBUG, "sifman")
    pull(uses=20)
    assert not any("Authorization" in request.headers for request in front.downloads(BLOB))
    assert set(re.findall(r"layers\.nvcr\.io(/\S*):", caplog.text)) == {"/..."}
    assert "signature" not in caplog.text
    assert not any(b"signature=" in path.read_bytes() for path in store.rglob("*") if path.is_file())
