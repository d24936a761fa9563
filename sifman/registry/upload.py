"""Putting a SIF into a registry, as the one layer of a manifest: the form that `oras://` stands for."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO
from urllib.parse import urljoin

import requests

from sifman.base.errors import SifmanError
from sifman.base.oci import Progress, digest_of, no_progress
from sifman.base.reference import Reference
from sifman.registry.auth_session import AuthSession, RefusedError
from sifman.registry.credentials import logins
from sifman.registry.faults import Retries
from sifman.registry.manifests import SIF_CONFIG, SIF_LAYER
from sifman.registry.replies import failure
from sifman.registry.transport import Transport

_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
_CONFIG = b"{}"


class _Watched(io.FileIO):
    progress: Progress

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(max(size or 0, 1 << 20))
        self.progress(self.tell(), os.fstat(self.fileno()).st_size)
        return data


class Upload:
    def __init__(self, reference: Reference, transport: Transport) -> None:
        self._reference, self._transport = reference, transport
        offered = logins(reference.host, reference.path, transport.environ)
        self._session = AuthSession(transport, reference.host, reference.path, offered, actions="pull,push")

    def sif(self, file: Path, digest: str, annotations: Mapping[str, str], progress: Progress = no_progress) -> str:
        """Returns the manifest's digest. The tag moves last, so that a failure leaves it as it was."""
        title = {"org.opencontainers.image.title": f"{self._reference.path.rpartition('/')[2]}.sif"}
        fields = {
            "schemaVersion": 2,
            "mediaType": _MANIFEST,
            "config": {"mediaType": SIF_CONFIG, "digest": digest_of(_CONFIG), "size": len(_CONFIG)},
            "layers": [{"mediaType": SIF_LAYER, "digest": digest, "size": file.stat().st_size, "annotations": title}],
            "annotations": annotations,
        }
        manifest, target = json.dumps(fields).encode(), f"manifests/{self._reference.version}"
        try:
            # The small one first: it shows at once whether the login may push.
            self._retries().call(lambda: self._blob(digest_of(_CONFIG), io.BytesIO(_CONFIG), skip=False))
            with _Watched(file) as data:
                data.progress = progress
                self._retries().call(lambda: self._blob(digest, data, skip=True))
            self._retries().call(lambda: self._send("PUT", target, _MANIFEST, io.BytesIO(manifest)))
        except RefusedError as error:
            message = str(error).replace("was not found, or is not open to", "takes no push from")
            raise SifmanError(
                message.replace("anonymous pulls", "strangers"),
                f"sifman login {self._reference.host}",
                code="push-refused",
            ) from error
        return digest_of(manifest)

    def _blob(self, digest: str, data: BinaryIO, *, skip: bool) -> None:
        """In one request, because several registries take no pieces. So a try that fails starts again."""
        if skip:
            known = self._session.request("HEAD", f"blobs/{digest}", {})
            self._transport.discard(known)
            if known.status_code == 200:
                return
        opened = self._send("POST", "blobs/uploads/", None, None)
        if "Location" not in opened.headers:
            raise SifmanError(f"{self._reference.host} did not say where to upload to", code="invalid-reply")
        place = urljoin(opened.url, opened.headers["Location"])
        self._send("PUT", f"{place}{'&' if '?' in place else '?'}digest={digest}", "application/octet-stream", data)

    def _send(self, method: str, target: str, kind: str | None, data: BinaryIO | None) -> requests.Response:
        response = self._session.request(method, target, {"Content-Type": kind} if kind else {}, data)
        if response.status_code not in (200, 201, 202):
            raise failure(self._transport, response, f"the push to {self._reference}")
        self._transport.discard(response)
        return response

    def _retries(self) -> Retries:
        return Retries(self._transport.closed)
