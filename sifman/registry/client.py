"""One repository of one registry: its tags, and its manifests and blobs, each checked against its digest."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Generator, Iterable
from functools import partial
from http import HTTPStatus
from urllib.parse import urljoin

import requests

from sifman.base import limits
from sifman.base.errors import CorruptBlobError, NotFoundError, SifmanError
from sifman.base.json_object import JsonObject
from sifman.base.log import ignoring, logger
from sifman.base.oci import digest_of, short_digest
from sifman.base.reference import DIGEST
from sifman.base.text import format_list
from sifman.registry.auth_session import AuthSession
from sifman.registry.authfile import Credential
from sifman.registry.blob_address import BlobAddress
from sifman.registry.credentials import logins_to_try
from sifman.registry.faults import TRIES, Retries, RetryableError
from sifman.registry.manifests import obsolete_schema_error
from sifman.registry.mirrors import Endpoint
from sifman.registry.ranges import NoRangesError, Splitter
from sifman.registry.replies import REFUSALS, response_error, warn_of_few_pulls
from sifman.registry.tags import is_image_tag, newest_first, suggestions
from sifman.registry.transport import Transport
from sifman.registry.urls import host_of

_MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_ACCEPT_MANIFESTS = {"Accept": ", ".join(_MANIFEST_TYPES)}
_FIRST_PAGE_OF_TAGS = "tags/list?n=1000"
_TRIES_OF_A_MIRROR = 2


class Repository:
    """A repository in a registry or in a mirror.

    `name` is the repository as the user knows it, and `endpoint` is where it is asked for. `logins` are tried in place
    of the user's own. A `version`, in the methods, is a tag or a digest.
    """

    def __init__(
        self,
        name: str,
        endpoint: Endpoint,
        transport: Transport,
        logins: Iterable[Credential | None] | None = None,
    ) -> None:
        self.name = name
        self._endpoint = endpoint
        self._transport = transport
        if logins is None:
            logins = logins_to_try(endpoint.host, endpoint.path, transport.environ, is_mirror=endpoint.is_mirror)
        self._auth_session = AuthSession(transport, host=endpoint.host, path=endpoint.path, logins=logins)
        self._splitter = Splitter()
        self._manifests_by_digest: dict[str, bytes] = {}

    # Manifests.

    def digest(self, version: str) -> str:
        """Return the digest that a version leads to. It is asked by HEAD, which Docker Hub does not count as a pull."""
        response = self._head_manifest(version)
        promised = _promised_digest(version, response)
        if response.status_code == HTTPStatus.OK and promised.startswith("sha256:") and DIGEST.fullmatch(promised):
            warn_of_few_pulls(response)
            return promised
        logger.debug("HEAD gives no sha256 digest for %s; asking by GET", self._full_name(version))
        _, digest = self.manifest(version)  # which also brings the registry's words for a refusal
        return digest

    def require_manifest(self, version: str) -> None:
        """Raise an error unless the server has a manifest for a version. It may be a web server that answers to all."""
        if content := self._manifests_by_digest.get(self.digest(version)):  # only a registry names a digest by HEAD
            JsonObject.parse(content, f"the manifest of {self._full_name(version)}").get("schemaVersion", int)

    def manifest(self, version: str) -> tuple[bytes, str]:
        """Return the manifest or index of a version, and its digest."""
        content = self.manifest_if_any(version)
        if content is None:
            raise self._no_such_version(version)
        digest = digest_of(content)
        self._manifests_by_digest[digest] = content
        return content, digest

    def manifest_if_any(self, version: str) -> bytes | None:
        """Return the manifest or index of a version, or None if the repository has no such version."""
        return self._manifests_by_digest.get(version) or self._retries().call(partial(self._get_manifest, version))

    def referrers(self, digest: str) -> list[JsonObject]:
        """Return the descriptors of the manifests that are attached to an image. Many registries cannot list any."""

        def ask() -> list[JsonObject]:
            description = f"the referrers of {self._full_name(digest)}"
            try:
                response = self._auth_session.request("GET", f"referrers/{digest}", _ACCEPT_MANIFESTS)
            except RetryableError as error:
                if error.code != "login-expired":  # some registries refuse any request that they do not know
                    raise
                return []
            if response.status_code != HTTPStatus.OK:
                failure = response_error(self._transport, response, description)
                if isinstance(failure, RetryableError):
                    raise failure
                return []
            content = self._transport.read_body(response, limits.MANIFEST_BYTES, description)
            return JsonObject.parse(content, description).children("manifests")

        return self._retries().call(ask)

    def is_public(self, digest: str) -> bool:
        """Return whether somebody without a login could have this manifest too."""
        if self._auth_session.login is None:
            return True
        logger.debug("asking whether %s can be had without a login", self._full_name(digest))
        try:
            anonymous = Repository(self.name, self._endpoint, self._transport, logins=[None])
            status = anonymous._head_manifest(digest).status_code
            if status in (*REFUSALS, HTTPStatus.NOT_FOUND):
                return False
            if status != HTTPStatus.OK:
                content, _ = anonymous.manifest(digest)  # the registry may not know HEAD
                return bool(content)
        except SifmanError as error:
            logger.debug("%s counts as private: %s", self._full_name(digest), error)
            return False
        return True

    def _head_manifest(self, version: str) -> requests.Response:
        """Return the closed response to HEAD. Only a busy server is an error: after other failures, GET may work."""

        def ask() -> requests.Response:
            response = self._auth_session.request("HEAD", f"manifests/{version}", _ACCEPT_MANIFESTS)
            status = response.status_code
            if status == HTTPStatus.TOO_MANY_REQUESTS or status >= HTTPStatus.BAD_GATEWAY:
                raise response_error(self._transport, response, self._full_name(version))
            self._transport.discard(response)
            return response

        return self._retries().call(ask)

    def _get_manifest(self, version: str) -> bytes | None:
        full_name = self._full_name(version)
        response = self._auth_session.request("GET", f"manifests/{version}", _ACCEPT_MANIFESTS)
        if response.status_code == HTTPStatus.NOT_FOUND:
            self._transport.discard(response)
            return None
        if response.status_code != HTTPStatus.OK:
            raise response_error(self._transport, response, full_name)

        description = f"the manifest of {full_name}"
        content = self._transport.read_body(response, limits.MANIFEST_BYTES, description)
        if "prettyjws" in response.headers.get("Content-Type", ""):  # it is signed, so it never matches a digest
            raise obsolete_schema_error(full_name)
        promised = _promised_digest(version, response)
        if DIGEST.fullmatch(promised) and digest_of(content, promised) != promised:
            # Parsing it also gives a better message for a web page that came in its place.
            if JsonObject.parse(content, description).fields.get("schemaVersion") == 1:
                raise obsolete_schema_error(full_name)
            raise RetryableError(
                f"{description} does not match its digest {promised}",
                CorruptBlobError.REMEDY,
                code="corrupt-manifest",
                tries=2,
            )
        return content

    def _no_such_version(self, version: str) -> NotFoundError:
        """Return the error for a missing version, with the tags that the user may have meant."""
        if DIGEST.fullmatch(version):
            return NotFoundError(f"{self.name} has no image {version}", code="no-such-digest")
        known_tags: list[str] = []
        if not self._endpoint.is_mirror:
            with ignoring(SifmanError):
                known_tags = self.tags()
        problem = f"{self.name} has no tag {version}"
        if not known_tags:
            return NotFoundError(problem, "check the spelling of the name", code="no-such-tag")
        suggested = suggestions(version, known_tags)
        adjective = "newest" if version == "latest" else "nearest"
        verb = "are" if len(suggested) > 1 else "is"
        return NotFoundError(
            f"{problem}; the {adjective} {verb} {format_list(suggested)}",
            f"{self.name}:{suggested[0]}, or sifman tags {self.name}",
            code="no-such-tag",
        )

    # Blobs.

    def blob(self, digest: str, size: int) -> Generator[bytes, None, None]:
        """Yield a blob's bytes, and resume after faults. If they do not match the digest, raise in place of ending."""
        algorithm, _, expected_hash = digest.partition(":")
        hasher = hashlib.new(algorithm)
        name = f"blob {short_digest(digest)}"
        address = BlobAddress(digest, self._auth_session, self._transport)
        retries = self._retries()
        received = 0
        last_try_brought_nothing = False
        while received < size:
            start = received
            open_stream = partial(self._stream_blob, address, size, eager=last_try_brought_nothing)
            read_piece = partial(self._read_piece, address)
            try:
                for chunk in self._splitter.read(open_stream, read_piece, start=start, size=size, name=name):
                    received += len(chunk)
                    hasher.update(chunk)
                    yield chunk
                if received < size:
                    raise RetryableError(f"the download of {name} ended early", code="download-interrupted")
            except RetryableError as fault:
                logger.debug("%s has stopped at byte %d of %d (%s)", name, received, size, fault.code)
                last_try_brought_nothing = received == start
                if received > start:
                    retries.note_progress()
                if received < size:
                    next_step = f"resuming at {100 * received // size}%" if received else "trying again"
                    retries.wait_or_raise(fault, next_step)
        if hasher.hexdigest() != expected_hash:
            raise self._corrupt_blob(digest, "digest")

    def _stream_blob(self, address: BlobAddress, size: int, start: int, *, eager: bool) -> Generator[bytes, None, None]:
        """Yield a blob's bytes from `start` on, over one connection."""
        response, position = _open_blob(address, start)
        with response:
            self._require_blob(response, address.digest, size)
            for chunk in self._transport.read_chunks(response, eager=eager):
                position += len(chunk)
                if position > size:
                    raise self._corrupt_blob(address.digest, "size")
                if position > start:  # a server that ignores Range sends again what the caller has already
                    yield chunk[-(position - start) :]

    def _require_blob(self, response: requests.Response, digest: str, size: int) -> None:
        """Raise an error if the status or the length of a response shows that it does not bring the blob."""
        if response.status_code not in (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT):
            error = response_error(self._transport, response, f"blob {short_digest(digest)} of {self.name}")
            if response.status_code in REFUSALS:  # the signed address may have expired
                raise RetryableError(str(error), error.hint, code=error.code, tries=2)
            raise error
        if response.status_code == HTTPStatus.OK and response.raw.length_remaining not in (None, size):
            if "html" in response.headers.get("Content-Type", ""):
                raise self._corrupt_blob(digest, f"size, and {host_of(response.url)} sent a web page")
            raise self._corrupt_blob(digest, "size")

    def _read_piece(self, address: BlobAddress, start: int, end: int) -> list[bytes]:
        byte_range = f"{start}-{end - 1}"
        with address.ask({"Range": f"bytes={byte_range}"}) as response:
            is_the_piece = (
                response.status_code == HTTPStatus.PARTIAL_CONTENT
                and response.headers.get("Content-Range", "").startswith(f"bytes {byte_range}/")
                and response.raw.length_remaining == end - start
            )
            if not is_the_piece:
                # This may be a refusal of so many requests. The single stream then gets the registry's words, if any.
                raise NoRangesError(f"the reply (HTTP {response.status_code}) is not the range {byte_range}")
            return list(self._transport.read_chunks(response))

    def _corrupt_blob(self, digest: str, mismatch: str) -> CorruptBlobError:
        return CorruptBlobError(
            f"blob {short_digest(digest)} from {self._endpoint.host} is damaged: it does not match its {mismatch}",
            digest,
        )

    # Tags.

    def tags(self) -> list[str]:
        """Return the tags of the repository's images, newest version first. Signatures and the like are left out."""
        return newest_first(self.listed_tags(is_image_tag))

    def listed_tags(self, is_wanted: Callable[[str], object]) -> set[str]:
        """Return the wanted ones among all tags of the repository."""
        wanted_tags: set[str] = set()
        visited_pages: set[str] = set()
        page: str | None = _FIRST_PAGE_OF_TAGS
        while page and page not in visited_pages:
            if len(visited_pages) == limits.TAG_PAGES:
                raise SifmanError(
                    f"the tags of {self.name} are over the limit of {limits.TAG_PAGES} pages", code="over-limit"
                )
            visited_pages.add(page)
            listed, page = self._retries().call(partial(self._get_page_of_tags, page))
            wanted_tags.update(filter(is_wanted, listed))
            if len(wanted_tags) > limits.TAGS:
                raise SifmanError(f"{self.name} is over the limit of {limits.TAGS:,} tags", code="over-limit")
        return wanted_tags

    def _get_page_of_tags(self, page: str) -> tuple[tuple[str, ...], str | None]:
        """Return the tags on a page of the list, and the address of the next page if there is one."""
        description = f"the list of tags of {self.name}"
        response = self._auth_session.request("GET", page, {})
        if response.status_code == HTTPStatus.NOT_FOUND:
            self._transport.discard(response)
            raise NotFoundError(
                f"{self.name} was not found", "check the spelling of the name", code="no-such-repository"
            )
        if response.status_code != HTTPStatus.OK:
            raise response_error(self._transport, response, description)
        content = self._transport.read_body(response, limits.MANIFEST_BYTES, description)
        listed = JsonObject.parse(content, description).texts("tags")
        try:
            link = response.links.get("next", {}).get("url")
            next_page = urljoin(response.url, link) if link else None
        except ValueError as error:
            raise SifmanError(f"{description} has a malformed link to its next page", code="invalid-reply") from error
        return listed, next_page

    # For all three.

    def _full_name(self, version: str) -> str:
        separator = "@" if DIGEST.fullmatch(version) else ":"
        return f"{self.name}{separator}{version}"

    def _retries(self) -> Retries:
        return Retries(self._transport.closed, _TRIES_OF_A_MIRROR if self._endpoint.is_mirror else TRIES)


def _promised_digest(version: str, response: requests.Response) -> str:
    """Return the digest that a manifest must have: the one asked for, or else the one that the registry names."""
    return version if DIGEST.fullmatch(version) else response.headers.get("Docker-Content-Digest", "")


def _open_blob(address: BlobAddress, start: int) -> tuple[requests.Response, int]:
    """Return a response with the blob from `start` or earlier, and the offset at which its body begins.

    The registry itself is asked, because after a fault it may name a better address than the last one.
    """
    response = address.ask_registry({"Range": f"bytes={start}-"} if start else {})
    offset = _offset_of_body(response)
    if start and (offset is None or offset > start):
        logger.debug("blob %s cannot be resumed at byte %d; asking for all of it", short_digest(address.digest), start)
        response.close()
        return address.ask_registry({}), 0
    return response, offset or 0


def _offset_of_body(response: requests.Response) -> int | None:
    """Return where in the blob a response's body begins, or None if the range was refused or is not stated."""
    if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
        return None
    if response.status_code != HTTPStatus.PARTIAL_CONTENT:
        return 0
    content_range = re.match(r"bytes ([0-9]{1,19})-", response.headers.get("Content-Range", ""))
    return int(content_range[1]) if content_range else None
