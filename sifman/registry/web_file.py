"""A file on a plain web server: what its headers say, and its bytes, which are resumed after faults."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus

import requests

from sifman.base.errors import NotFoundError, SifmanError
from sifman.base.log import logger
from sifman.base.reference import WebAddress
from sifman.registry.faults import Retries, RetryableError
from sifman.registry.replies import response_error
from sifman.registry.transport import Transport
from sifman.registry.urls import host_of, is_confidential

_MISSING = (HTTPStatus.NOT_FOUND, HTTPStatus.GONE)
_MOST_FRESH_STARTS = 5
"""How often a download may begin again from its first byte. Progress that is lost each time is no progress."""


@dataclass(frozen=True)
class Piece:
    """Some bytes of the file, and where they belong in it."""

    offset: int
    data: bytes


class WebFile:
    """The file at an address. Making one asks the server for the file's headers, and raises an error if it has none."""

    def __init__(self, address: WebAddress, transport: Transport, *, may_be_page: bool = False) -> None:
        self._address = address
        self._may_be_page = may_be_page
        self._transport = transport
        host = host_of(address.url)
        if not is_confidential(address.url) and host.lower() not in transport.insecure_hosts:
            raise SifmanError(
                f"{address} has no TLS, which sifman refuses",
                f"https://; or add {host} to the setting insecure_registries",
                code="not-tls",
            )
        head = Retries(transport.closed).call(self._ask_for_headers)
        self.size = _length(head) if head else None
        self.version = _validator(head) if head else ""
        """What tells this content of the file from another. It is empty if the server does not say."""

    def pieces(self, start: int) -> Iterator[Piece]:
        """Yield the file from `start` on. A server that cannot resume sends it from its first byte again."""
        retries, position, fresh_starts = Retries(self._transport.closed), start, 0
        while position != self.size:
            asked_from = position
            try:
                response, position = self._open(position)
                fresh_starts += position < asked_from
                with response:
                    for chunk in self._transport.read_chunks(response):
                        yield Piece(position, chunk)
                        position += len(chunk)
                if self.size is None:
                    return
                if position < self.size:
                    raise RetryableError(f"the download of {self._address} ended early", code="download-interrupted")
                if position > self.size:
                    raise self._has_changed()
            except RetryableError as fault:
                if position > asked_from and fresh_starts < _MOST_FRESH_STARTS:
                    retries.note_progress()
                retries.wait_or_raise(fault, "resuming" if position else "trying again")

    def _ask_for_headers(self) -> requests.Response | None:
        """Return the closed response to HEAD, or None if the server answers only to GET."""
        response = self._transport.request("HEAD", self._address.url, {})
        status = response.status_code
        if status in (HTTPStatus.FORBIDDEN, HTTPStatus.METHOD_NOT_ALLOWED, HTTPStatus.NOT_IMPLEMENTED):
            logger.debug("%s does not answer to HEAD", host_of(response.url))
            self._transport.discard(response)
            return None
        self._require_file(response)
        self._transport.discard(response)
        return response

    def _open(self, start: int) -> tuple[requests.Response, int]:
        """Return a response with the file from `start` or from its beginning, and the offset at which it begins."""
        headers = {"Range": f"bytes={start}-", "If-Range": self.version} if start and self.version else {}
        response = self._transport.request("GET", self._address.url, headers)
        self._require_file(response)
        is_part = response.status_code == HTTPStatus.PARTIAL_CONTENT
        is_other_part = is_part and not response.headers.get("Content-Range", "").startswith(f"bytes {start}-")
        if is_other_part or (self.version and _validator(response) not in ("", self.version)):
            response.close()
            raise self._has_changed()
        self.version = self.version or _validator(response)
        if self.size is None and not is_part:
            self.size = _length(response)
        return response, start if is_part else 0

    def _require_file(self, response: requests.Response) -> None:
        if response.status_code not in (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT, *_MISSING):
            raise response_error(self._transport, response, str(self._address))
        is_page = not self._may_be_page and "html" in response.headers.get("Content-Type", "")
        if response.status_code in _MISSING or is_page:
            response.close()
            problem = "was not found" if response.status_code in _MISSING else "is a web page, not an image"
            raise NotFoundError(f"{self._address} {problem}", "check the spelling of the address", code="no-such-file")

    def _has_changed(self) -> SifmanError:
        return SifmanError(f"{self._address} changed while it was downloaded", "the command again", code="file-changed")


def _length(response: requests.Response) -> int | None:
    length = response.headers.get("Content-Length", "")
    return int(length) if re.fullmatch("[1-9][0-9]{0,17}", length) else None


def _validator(response: requests.Response) -> str:
    """Return the ETag, or else the time of the last change. A weak ETag does not vouch for each byte."""
    candidates = (response.headers.get(name, "") for name in ("ETag", "Last-Modified"))
    return next((text for text in candidates if text and not text.startswith("W/")), "")
