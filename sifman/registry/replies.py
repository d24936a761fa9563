"""What a registry means by a status other than success, and by the headers that count pulls."""

from __future__ import annotations

import re
from http import HTTPStatus
from urllib.parse import urlsplit

import requests

from sifman.base import limits
from sifman.base.errors import SifmanError
from sifman.base.json_object import JsonObject
from sifman.base.log import logger
from sifman.base.reference import canonical_host
from sifman.base.text import excerpt, format_duration
from sifman.registry.faults import TRIES, RetryableError, parse_retry_after
from sifman.registry.network_errors import PROXY_LOGIN_HINT
from sifman.registry.transport import Transport
from sifman.registry.urls import host_of

REFUSALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
"""The statuses by which a server refuses a login, a token or a signed address."""
_TEMPORARY_STATUSES = (408, 500, 502, 503, 504, 520, 522, 524)  # the last three are Cloudflare's
_FEW_PULLS = 10
_MORE_PULLS_HINT = "sifman login docker.io, which gives you an allowance of your own; or set mirrors"


def response_error(transport: Transport, response: requests.Response, wanted: str) -> SifmanError:
    """Return the error for a response with an unwanted status, and close it. `wanted` names what was asked for."""
    status, host = response.status_code, host_of(response.url)
    explanation = _explanation(transport, response)
    wait = parse_retry_after(response.headers.get("Retry-After", ""), response.headers.get("Date", ""))
    message = f"{host} answered HTTP {status} for {wanted}{explanation}"

    if status == HTTPStatus.TOO_MANY_REQUESTS:
        if _pull_count(response, "ratelimit-remaining") == 0 or "pull rate limit" in explanation:
            return RetryableError(
                f"the pull limit of {host} is used up{_allowance(response)}",
                _MORE_PULLS_HINT,
                code="pull-limit",
                tries=TRIES if wait else 1,
                wait=wait,
            )
        return RetryableError(message, code="rate-limited", wait=wait)
    if status in _TEMPORARY_STATUSES:
        return RetryableError(message, code="registry-unavailable", wait=wait)
    if status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
        return SifmanError(message, PROXY_LOGIN_HINT, code="proxy-login")
    hint = _hint_for_refusal(response.url) if status in REFUSALS else None
    return SifmanError(message, hint, code="registry-failed")


def warn_of_few_pulls(response: requests.Response) -> None:
    """Give a warning if the response says that the registry's pull limit is nearly used up."""
    remaining = _pull_count(response, "ratelimit-remaining")
    if remaining is not None and 0 < remaining < _FEW_PULLS:
        logger.warning("pulls left at %s: %d%s", host_of(response.url), remaining, _allowance(response))


def _hint_for_refusal(url: str) -> str:
    host, parts = host_of(url), urlsplit(url)
    firewall = f"ask whether a proxy or a firewall blocks {host}"
    if not parts.path.startswith("/v2/") or parts.query:
        return f"the command again; else {firewall}"  # a token service, or where a download was redirected to
    return f"sifman login {canonical_host(host)}, with an account that may use this image; else {firewall}"


def _pull_count(response: requests.Response, header: str) -> int | None:
    """Return the count in one of Docker Hub's headers, which read like "100;w=21600": so many in so many seconds."""
    count = re.match(r"\s*([0-9]{1,9})", response.headers.get(header, ""))
    return int(count[1]) if count else None


def _allowance(response: requests.Response) -> str:
    """Return a remark in brackets on how large the pull limit is and who shares it, or "" if the registry is silent."""
    remarks = []
    if window := re.search(r"w=([0-9]{1,9})", response.headers.get("ratelimit-limit", "")):
        remarks.append(f"{_pull_count(response, 'ratelimit-limit')} pulls in {format_duration(int(window[1]))}")
    source = response.headers.get("docker-ratelimit-source", "")
    if re.search("[.:]", source):  # an IP address, and not an account
        remarks.append(f"shared by everybody behind the address {excerpt(source, 50)}")
    return f" ({', '.join(remarks)})" if remarks else ""


def _explanation(transport: Transport, response: requests.Response) -> str:
    """Return the registry's own words for a failure, after a colon, or "" if the body has none."""
    description = f"the reply of {host_of(response.url)}"
    try:
        body = transport.read_body(response, limits.REPLY_BYTES, description)
        errors = JsonObject.parse(body, description).children("errors")
        return f": {excerpt(errors[0].get('message', str), 200)}" if errors else ""
    except SifmanError as error:
        logger.debug("HTTP %d comes without an explanation: %s", response.status_code, error)
        return ""
