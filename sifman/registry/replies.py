"""What a registry means by a status other than success."""

from __future__ import annotations

import re
from urllib.parse import urlsplit

import requests

from sifman.base import limits
from sifman.base.errors import SifmanError
from sifman.base.json_object import JsonObject
from sifman.base.log import logger
from sifman.base.reference import canonical_host
from sifman.base.text import excerpt, format_duration
from sifman.registry.faults import TRIES, RetryableError, retry_after
from sifman.registry.transport import PROXY_LOGIN, Transport, host_of

_PASSING = (408, 429, 500, 502, 503, 504, 520, 522, 524)
_FEW_PULLS = 10
_MORE_PULLS = "sifman login docker.io, which gives you an allowance of your own; or set mirrors"


def failure(transport: Transport, response: requests.Response, wanted: str) -> SifmanError:
    status, headers = response.status_code, response.headers
    complaint = _complaint(transport, response)
    wait = retry_after(headers.get("Retry-After", ""), headers.get("Date", ""))
    if status == 429 and (_pulls(response, "remaining") == 0 or "pull rate limit" in complaint):
        message = f"the pull limit of {host_of(response.url)} is used up{_allowance(response)}"
        return RetryableError(message, _MORE_PULLS, tries=TRIES if wait else 1, wait=wait)
    message = f"{host_of(response.url)} answered HTTP {status} for {wanted}{complaint}"
    return (
        RetryableError(message, wait=wait)
        if status in _PASSING
        else SifmanError(message, _remedy(response), code="registry-failed")
    )


def _remedy(response: requests.Response) -> str | None:
    host = host_of(response.url)
    if response.status_code == 407:
        return PROXY_LOGIN
    if response.status_code not in (401, 403):
        return None
    firewall = f"ask whether a proxy or a firewall blocks {host}"
    if not urlsplit(response.url).path.startswith("/v2/") or urlsplit(response.url).query:
        return f"the command again; else {firewall}"  # a token service, or where a download was redirected to
    return f"sifman login {canonical_host(host)}, with an account that may use this image; else {firewall}"


def note_few_pulls(response: requests.Response) -> None:
    left = _pulls(response, "remaining")
    if left is not None and 0 < left < _FEW_PULLS:
        logger.warning("pulls left at %s: %d%s", host_of(response.url), left, _allowance(response))


def _pulls(response: requests.Response, which: str) -> int | None:
    found = re.match(r"\s*([0-9]{1,9})", response.headers.get(f"ratelimit-{which}", ""))
    return int(found[1]) if found else None


def _allowance(response: requests.Response) -> str:
    window = re.search(r"w=([0-9]{1,9})", response.headers.get("ratelimit-limit", ""))
    source = response.headers.get("docker-ratelimit-source", "")
    parts = [f"{_pulls(response, 'limit')} pulls in {format_duration(int(window[1]))}"] if window else []
    if re.search("[.:]", source):
        parts.append(f"shared by everybody behind the address {excerpt(source, 50)}")
    return f" ({', '.join(parts)})" if parts else ""


def _complaint(transport: Transport, response: requests.Response) -> str:
    try:
        errors = JsonObject.parse(transport.body(response, limits.REPLY_BYTES, ""), "").children("errors")
        return f": {excerpt(errors[0].get('message', str), 200)}" if errors else ""
    except SifmanError:
        return ""
