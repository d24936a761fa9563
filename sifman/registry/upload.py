"""Putting a SIF into a registry, as the one layer of a manifest: the form that `oras://` stands for."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Callable, Mapping
from http import HTTPStatus
from pathlib import Path
from typing import BinaryIO
from urllib.parse import urljoin

import requests

from sifman.base.errors import SifmanError
from sifman.base.log import logger
from sifman.base.oci import Progress, digest_of, no_progress
from sifman.base.reference import Reference
from sifman.registry.auth_session import AuthSession, LoginRefusedError, list_refused
from sifman.registry.credentials import logins_to_try
from sifman.registry.faults import Retries
from sifman.registry.manifests import SIF_CONFIG_TYPE, SIF_LAYER_TYPE
from sifman.registry.replies import response_error
from sifman.registry.transport import Transport

_MANIFEST_TYPE = "application/vnd.oci.image.manifest.v1+json"
_EMPTY_CONFIG = b"{}"
_SMALLEST_READ_BYTES = 1 << 20
_SUCCESSES = (HTTPStatus.OK, HTTPStatus.CREATED, HTTPStatus.ACCEPTED)


class _FileWithProgress(io.FileIO):
    """A file that is read in large chunks, and reports how far it has been read."""

    progress: Progress

    def read(self, size: int | None = -1, /) -> bytes:
        chunk = super().read(max(size or 0, _SMALLEST_READ_BYTES))
        self.progress(self.tell(), os.fstat(self.fileno()).st_size)
        return chunk


class Upload:
    """A push to one tag of one repository."""

    def __init__(self, reference: Reference, transport: Transport) -> None:
        self._reference = reference
        self._transport = transport
        self._auth_session = AuthSession(
            transport,
            host=reference.host,
            path=reference.path,
            logins=logins_to_try(reference.host, reference.path, transport.environ),
            actions="pull,push",
        )

    def sif(self, file: Path, digest: str, annotations: Mapping[str, str], progress: Progress = no_progress) -> str:
        """Upload a SIF whose bytes have this digest, and return the digest of its manifest.

        The tag moves last, so that a failure leaves it as it was.
        """
        manifest = self._manifest_for(file, digest, annotations)
        manifest_location = f"manifests/{self._reference.version}"
        try:
            # The small blob goes first, because it shows at once whether the login may push.
            self._retry(lambda: self._put_blob(digest_of(_EMPTY_CONFIG), io.BytesIO(_EMPTY_CONFIG)))
            with _FileWithProgress(file) as content:
                content.progress = progress
                self._retry(lambda: self._put_blob_if_missing(digest, content))
            self._retry(lambda: self._send("PUT", manifest_location, _MANIFEST_TYPE, io.BytesIO(manifest)))
        except LoginRefusedError as error:
            refused = list_refused(error.refused_logins, if_none="strangers", login_withheld=error.login_withheld)
            raise SifmanError(
                f"{self._reference.host}/{self._reference.path} takes no push from {refused}",
                f"sifman login {self._reference.host}",
                code="push-refused",
            ) from error
        return digest_of(manifest)

    def _manifest_for(self, file: Path, digest: str, annotations: Mapping[str, str]) -> bytes:
        title = f"{self._reference.path.rpartition('/')[2]}.sif"
        layer = {
            "mediaType": SIF_LAYER_TYPE,
            "digest": digest,
            "size": file.stat().st_size,
            "annotations": {"org.opencontainers.image.title": title},
        }
        manifest = {
            "schemaVersion": 2,
            "mediaType": _MANIFEST_TYPE,
            "config": {"mediaType": SIF_CONFIG_TYPE, "digest": digest_of(_EMPTY_CONFIG), "size": len(_EMPTY_CONFIG)},
            "layers": [layer],
            "annotations": annotations,
        }
        return json.dumps(manifest).encode()

    def _put_blob_if_missing(self, digest: str, content: BinaryIO) -> None:
        response = self._auth_session.request("HEAD", f"blobs/{digest}", {})
        self._transport.discard(response)
        if response.status_code == HTTPStatus.OK:
            logger.debug("%s has the blob %s already", self._reference.host, digest)
        else:
            self._put_blob(digest, content)

    def _put_blob(self, digest: str, content: BinaryIO) -> None:
        """Upload a blob in one request, because several registries take no pieces. A try that fails starts again."""
        opened = self._send("POST", "blobs/uploads/")
        if "Location" not in opened.headers:
            raise SifmanError(f"{self._reference.host} did not say where to upload to", code="invalid-reply")
        url = urljoin(opened.url, opened.headers["Location"])
        separator = "&" if "?" in url else "?"
        self._send("PUT", f"{url}{separator}digest={digest}", "application/octet-stream", content)

    def _send(
        self,
        method: str,
        location: str,
        content_type: str | None = None,
        content: BinaryIO | None = None,
    ) -> requests.Response:
        """Send a request that must succeed, and return its closed response."""
        headers = {"Content-Type": content_type} if content_type else {}
        response = self._auth_session.request(method, location, headers, content)
        if response.status_code not in _SUCCESSES:
            raise response_error(self._transport, response, f"the push to {self._reference}")
        self._transport.discard(response)
        return response

    def _retry(self, step: Callable[[], object]) -> None:
        Retries(self._transport.closed).call(step)
