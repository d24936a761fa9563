"""Waiting until a service that has just been started is ready."""

from __future__ import annotations

import subprocess
import time
from collections.abc import Callable
from functools import partial
from urllib.parse import urlsplit

from sifman.base.log import logger
from sifman.base.text import format_duration
from sifman.container.service import ports
from sifman.container.service.records import Service

ReadinessCheck = Callable[[], bool]
"""Returns whether the service is ready at this moment."""

_SURVIVAL_SECONDS = 1
"""With nothing to check, a command only has to run for this long."""
_POLL_SECONDS = 0.1


def choose_check(service: Service, ready: str, run_shell_line: Callable[[str], bool]) -> ReadinessCheck | None:
    """Return the check that a profile's `ready` describes. Without one, the service's port must be open, if it has one.

    `run_shell_line` returns whether a line of shell succeeds in the service.
    """
    host = ports.local_address(service.host)
    if ready.startswith("/") and service.port and " " not in ready:
        ready = f"http://{host}:{service.port}{ready}"
    if ready.startswith("http://"):
        address = urlsplit(ready)
        logger.debug("%s is ready when it answers over HTTP", service.name)
        path_and_query = address._replace(scheme="", netloc="").geturl() or "/"
        return partial(ports.answers_http, address.netloc, path_and_query)
    if ready:
        logger.debug("%s is ready when its line of shell succeeds", service.name)
        return partial(run_shell_line, ready)
    if service.port:
        logger.debug("%s is ready when port %d of %s is open", service.name, service.port, host)
        return partial(ports.is_listening, host, service.port)
    logger.debug("%s has no readiness check", service.name)
    return None


def await_ready(process: subprocess.Popen[bytes] | None, check: ReadinessCheck | None, seconds: int) -> str | None:
    """Wait for a service. Return None once it is ready, or else why it is not. `process` is its command, if any."""
    began = time.monotonic()
    while True:
        has_survived = not process or time.monotonic() - began > _SURVIVAL_SECONDS
        is_ready = check() if check else has_survived
        # Status 0 may be a server that has put itself into the background, which only a check can tell.
        if process and process.poll() is not None and (process.returncode or not check):
            return f"its command ended with status {process.returncode}"
        if is_ready:
            return None
        if time.monotonic() - began > max(seconds, _SURVIVAL_SECONDS):
            return f"it was not ready after {format_duration(seconds)}"
        time.sleep(_POLL_SECONDS)
