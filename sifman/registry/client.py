"""One repository of one registry: its tags, and its manifests and blobs, each checked against its digest."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Generator, Iterable
from functools import partial
from urllib.parse import urljoin

import requests

from sifman.base import limits
from sifman.base.errors import CorruptBlobError, NotFoundError, SifmanError
from sifman.base.json_object import JsonObject
from sifman.base.log import ignoring
from sifman.base.oci import digest_of, short_digest
from sifman.base.reference import DIGEST
from sifman.base.text import format_list
from sifman.registry import tags as ordering
from sifman.registry.auth_session import AuthSession
from sifman.registry.authfile import Credential
from sifman.registry.credentials import logins
from sifman.registry.faults import TRIES, Retries, RetryableError
from sifman.registry.manifests import obsolete_schema
from sifman.registry.mirrors import Endpoint
from sifman.registry.ranges import NoRangesError, Splitter
from sifman.registry.replies import failure, note_few_pulls
from sifman.registry.transport import Transport, host_of

_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_ACCEPT = {"Accept": ", ".join(_TYPES)}
_TRIES_OF_A_MIRROR = 2


class Repository:
    """`name` is the repository as the user knows it; `endpoint` is where it is asked for, perhaps a mirror."""

    def __init__(
        self, name: str, endpoint: Endpoint, transport: Transport, offered: Iterable[Credential | None] | None = None
    ) -> None:
        self.name = name
        self._endpoint = endpoint
        self._transport = transport
        if offered is None:
            offered = logins(endpoint.host, endpoint.path, transport.environ, mirror=endpoint.is_mirror)
        self._session = AuthSession(transport, endpoint.host, endpoint.path, offered)
        self._splitter = Splitter()
        self._manifests: dict[str, bytes] = {}

    def digest(self, version: str) -> str:
        """What a tag or digest leads to. Asked by HEAD, which does not count against Docker Hub's pull limit."""
        response = self._head(version)
        promised = version if DIGEST.fullmatch(version) else response.headers.get("Docker-Content-Digest", "")
        if response.status_code != 200 or not promised.startswith("sha256:") or not DIGEST.fullmatch(promised):
            return self.manifest(version)[1]  # which also brings the registry's words for a refusal
        note_few_pulls(response)
        return promised

    def manifest(self, version: str) -> tuple[bytes, str]:
        """The manifest or index with this tag or digest, and its digest."""
        data = self._manifests.get(version) or self._retries().call(lambda: self._get_manifest(version))
        digest = digest_of(data)
        self._manifests[digest] = data
        return data, digest

    def is_public(self, digest: str) -> bool:
        """Whether somebody without a login could have this manifest too."""
        if self._session.login is None:
            return True
        try:
            stranger = Repository(self.name, self._endpoint, self._transport, [None])
            status = stranger._head(digest).status_code
            return status == 200 or (status not in (401, 403, 404) and bool(stranger.manifest(digest)))
        except SifmanError:
            return False

    def blob(self, digest: str, size: int) -> Generator[bytes, None, None]:
        """A blob's bytes, resumed after faults. If they are not the right ones, this raises rather than ends."""
        algorithm, _, expected = digest.partition(":")
        found = hashlib.new(algorithm)
        retries = self._retries()
        received, faulted = 0, False
        while received < size:
            before = received
            try:
                stream = partial(self._blob_from, digest, size, eager=faulted)
                for chunk in self._splitter.read(stream, partial(self._piece, digest), received, size):
                    received += len(chunk)
                    found.update(chunk)
                    yield chunk
                if received < size:
                    raise RetryableError(
                        f"the download of blob {short_digest(digest)} ended early", code="download-interrupted"
                    )
            except RetryableError as fault:
                if received > before:
                    retries.progressed()
                faulted = received == before
                if received < size:
                    retries.after(fault, f"resuming at {100 * received // size}%" if received else "trying again")
        if found.hexdigest() != expected:
            raise self._damaged(digest, "digest")

    def tags(self) -> list[str]:
        """The tags of images, newest version first."""
        found: set[str] = set()
        visited: set[str] = set()
        target: str | None = "tags/list?n=1000"
        while target and target not in visited:
            if len(visited) == limits.TAG_PAGES:
                raise SifmanError(
                    f"the tags of {self.name} are over the limit of {limits.TAG_PAGES} pages", code="over-limit"
                )
            visited.add(page := target)
            names, target = self._retries().call(lambda: self._get_tags(page))
            found.update(filter(ordering.is_image, names))
            if len(found) > limits.TAGS:
                raise SifmanError(f"{self.name} is over the limit of {limits.TAGS:,} tags", code="over-limit")
        return ordering.newest_first(found)

    def _head(self, version: str) -> requests.Response:
        def ask() -> requests.Response:
            response = self._session.request("HEAD", f"manifests/{version}", _ACCEPT)
            if response.status_code == 429 or response.status_code > 501:
                raise failure(self._transport, response, self._named(version))
            self._transport.discard(response)
            return response

        return self._retries().call(ask)

    def _get_manifest(self, version: str) -> bytes:
        what = f"the manifest of {self._named(version)}"
        response = self._session.request("GET", f"manifests/{version}", _ACCEPT)
        if response.status_code == 404:
            self._transport.discard(response)
            raise self._missing(version)
        if response.status_code != 200:
            raise failure(self._transport, response, self._named(version))
        data = self._transport.body(response, limits.MANIFEST_BYTES, what)
        promised = version if DIGEST.fullmatch(version) else response.headers.get("Docker-Content-Digest", "")
        if "prettyjws" in response.headers.get("Content-Type", ""):  # signed, so it never matches a digest
            raise obsolete_schema(self._named(version))
        if DIGEST.fullmatch(promised) and digest_of(data, promised) != promised:
            if JsonObject.parse(data, what).fields.get("schemaVersion") == 1:  # a web page has a better message too
                raise obsolete_schema(self._named(version))
            raise RetryableError(
                f"{what} does not match its digest {promised}",
                CorruptBlobError.REMEDY,
                tries=2,
                code="corrupt-manifest",
            )
        return data

    def _missing(self, version: str) -> NotFoundError:
        if DIGEST.fullmatch(version):
            return NotFoundError(f"{self.name} has no image {version}", code="no-such-digest")
        known: list[str] = []
        with ignoring(SifmanError):
            known = [] if self._endpoint.is_mirror else self.tags()
        if not known:
            return NotFoundError(
                f"{self.name} has no tag {version}", "check the spelling of the name", code="no-such-tag"
            )
        close = ordering.suggestions(version, known)
        kind = "newest" if version == "latest" else "nearest"
        return NotFoundError(
            f"{self.name} has no tag {version}; the {kind} {'are' if len(close) > 1 else 'is'} {format_list(close)}",
            f"{self.name}:{close[0]}, or sifman tags {self.name}",
            code="no-such-tag",
        )

    def _blob_from(self, digest: str, size: int, start: int, *, eager: bool) -> Generator[bytes, None, None]:
        """Always from the registry's own address: the one that it redirects to expires."""
        response = self._session.request("GET", f"blobs/{digest}", {"Range": f"bytes={start}-"} if start else {})
        found = re.match(r"bytes ([0-9]{1,19})-", response.headers.get("Content-Range", ""))
        position = int(found[1]) if found and response.status_code == 206 else 0
        if start and (response.status_code == 416 or position > start or (response.status_code == 206 and not found)):
            response.close()
            response, position = self._session.request("GET", f"blobs/{digest}", {}), 0
        with response:
            if response.status_code not in (200, 206):
                error = failure(self._transport, response, f"blob {short_digest(digest)} of {self.name}")
                expired = response.status_code in (401, 403)
                raise RetryableError(str(error), error.hint, tries=2, code=error.code) if expired else error
            if response.status_code == 200 and response.raw.length_remaining not in (None, size):
                is_page = "html" in response.headers.get("Content-Type", "")
                raise self._damaged(digest, f"size, and {host_of(response.url)} sent a web page" if is_page else "size")
            for chunk in self._transport.chunks(response, eager=eager):
                position += len(chunk)
                if position > size:
                    raise self._damaged(digest, "size")
                if position > start:  # a server that ignores Range starts again
                    yield chunk[-(position - start) :]

    def _piece(self, digest: str, start: int, end: int) -> list[bytes]:
        with self._session.request("GET", f"blobs/{digest}", {"Range": f"bytes={start}-{end - 1}"}) as response:
            is_piece = response.headers.get("Content-Range", "").startswith(f"bytes {start}-{end - 1}/")
            # That includes a refusal of so many requests. The one stream then gets the registry's words, if any.
            if response.status_code != 206 or not is_piece or response.raw.length_remaining != end - start:
                raise NoRangesError
            return list(self._transport.chunks(response))

    def _get_tags(self, target: str) -> tuple[tuple[str, ...], str | None]:
        what = f"the list of tags of {self.name}"
        response = self._session.request("GET", target, {})
        if response.status_code == 404:
            self._transport.discard(response)
            raise NotFoundError(
                f"{self.name} was not found", "check the spelling of the name", code="no-such-repository"
            )
        if response.status_code != 200:
            raise failure(self._transport, response, what)
        names = JsonObject.parse(self._transport.body(response, limits.MANIFEST_BYTES, what), what).texts("tags")
        try:
            following = response.links.get("next", {}).get("url")
            return names, following and urljoin(response.url, following)
        except ValueError as error:
            raise SifmanError(f"{what} has a malformed link to its next page", code="invalid-reply") from error

    def _damaged(self, digest: str, what: str) -> SifmanError:
        return CorruptBlobError(
            f"blob {short_digest(digest)} from {self._endpoint.host} is damaged: it does not match its {what}", digest
        )

    def _named(self, version: str) -> str:
        return f"{self.name}{'@' if DIGEST.fullmatch(version) else ':'}{version}"

    def _retries(self) -> Retries:
        return Retries(self._transport.closed, _TRIES_OF_A_MIRROR if self._endpoint.is_mirror else TRIES)
