"""One repository of one registry: its manifests and blobs, each checked against its digest."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Generator, Mapping

import requests

from sifman.base import limits
from sifman.base.documents import Document
from sifman.base.errors import NotFoundError, SifmanError
from sifman.base.oci import digest_of, short_digest
from sifman.base.reference import DIGEST, DOCKER_HUB, Reference
from sifman.base.text import excerpt
from sifman.registry.challenge import Challenge, parse_challenge
from sifman.registry.transport import NotTlsError, Transport, body, chunks, host_of, is_loopback, require_tls

_ACCEPT = ", ".join(
    (
        "application/vnd.oci.image.index.v1+json",
        "application/vnd.oci.image.manifest.v1+json",
        "application/vnd.docker.distribution.manifest.list.v2+json",
        "application/vnd.docker.distribution.manifest.v2+json",
    )
)


class Repository:
    def __init__(self, reference: Reference, transport: Transport) -> None:
        self._reference = reference
        self._transport = transport
        self._base = "https://" + ("registry-1.docker.io" if reference.host == DOCKER_HUB else reference.host)
        self._authorization: str | None = None

    def manifest(self, version: str) -> tuple[bytes, str]:
        """The manifest or index with this tag or digest, and its digest."""
        pinned = DIGEST.fullmatch(version)
        what = f"the manifest of {self._reference}"
        response = self._get(f"manifests/{version}", {"Accept": _ACCEPT})
        if response.status_code == 404:
            response.close()
            raise NotFoundError(
                f"{self._reference.repository} has no {'image' if pinned else 'tag'} {version}",
                "check the name and the tag on the registry's web page",
            )
        self._require_success(response)
        data = body(response, limits.MANIFEST_BYTES, what)
        promised = version if pinned else response.headers.get("Docker-Content-Digest", "")
        # A signed schema 1 manifest never matches; it is refused for what it is, once parsed.
        signed = not pinned and "prettyjws" in response.headers.get("Content-Type", "")
        if DIGEST.fullmatch(promised) and digest_of(data, promised) != promised and not signed:
            raise SifmanError(f"{what} does not match its digest {promised}")
        return data, digest_of(data)

    def blob(self, digest: str, size: int) -> Generator[bytes, None, None]:
        """A blob's bytes. If they are not the right ones, this raises rather than ends."""
        algorithm, _, expected = digest.partition(":")
        found = hashlib.new(algorithm)
        received = 0
        with self._get(f"blobs/{digest}", {}) as response:
            self._require_success(response, f"blob {short_digest(digest)} of {self._reference}")
            for chunk in chunks(response):
                received += len(chunk)
                if received > size:
                    break
                found.update(chunk)
                yield chunk
        if received != size or found.hexdigest() != expected:
            raise SifmanError(
                f"blob {short_digest(digest)} from {host_of(response.url)} is damaged: "
                f"it does not match its {'digest' if received == size else 'size'}"
            )

    def _get(self, path: str, headers: Mapping[str, str]) -> requests.Response:
        if self._authorization:
            response = self._send(path, {**headers, "Authorization": self._authorization})
            if response.status_code != 401:
                return response
            response.close()
        # Ask bare again: to an expired token, nvcr.io names a realm that anonymous clients cannot use.
        response = self._send(path, headers)
        challenge = parse_challenge(response.headers.get("WWW-Authenticate", ""))
        if response.status_code != 401 or not challenge or challenge.scheme != "bearer":
            return response
        response.close()
        self._authorization = authorization = f"Bearer {self._token(challenge)}"
        return self._send(path, {**headers, "Authorization": authorization})

    def _send(self, path: str, headers: Mapping[str, str]) -> requests.Response:
        try:
            return self._transport.get(f"{self._base}/v2/{self._reference.path}/{path}", headers)
        except NotTlsError:
            if not is_loopback(self._base) or self._base.startswith("http://"):
                raise
            self._base = self._base.replace("https://", "http://")
            return self._send(path, headers)

    def _token(self, challenge: Challenge) -> str:
        try:
            url = challenge.token_url(f"repository:{self._reference.path}:pull")
        except ValueError as error:
            raise SifmanError(f"{self._reference.host} names a malformed token service") from error
        require_tls(url, named_by=self._base)
        response = self._transport.get(url, {})
        self._require_success(response)
        what = f"the reply of the token service {host_of(url)}"
        reply = Document.parse(body(response, limits.REPLY_BYTES, what), what)
        token = reply.get("token", str, "") or reply.get("access_token", str)
        if not re.fullmatch(r"[!-~]+", token):
            raise reply.invalid("token", "printable text")
        return token

    def _require_success(self, response: requests.Response, wanted: str = "") -> None:
        if response.status_code == 200:
            return
        if response.status_code in (401, 403) and not wanted:
            response.close()
            raise NotFoundError(
                f"{self._reference.repository} was not found, or is not open to anonymous pulls",
                "check the spelling of the name",
            )
        raise SifmanError(
            f"{host_of(response.url)} answered HTTP {response.status_code} "
            f"for {wanted or self._reference}{_complaint(response)}"
        )


def _complaint(response: requests.Response) -> str:
    try:
        errors = Document.parse(body(response, limits.REPLY_BYTES, ""), "").children("errors")
        return f": {excerpt(errors[0].get('message', str), 200)}" if errors else ""
    except SifmanError:
        return ""
