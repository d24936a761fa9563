"""The errors that sifman raises on purpose."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from sifman.base.ulimits import EXHAUSTED, remedy_for_limits


class SifmanError(Exception):
    """A failure whose cause is known. `hint`, if set, says what to try next."""

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.hint = hint


class NotFoundError(SifmanError):
    """The registry or the store has no such image."""


class PlatformError(NotFoundError):
    """The image exists, but not for this platform."""


class IncompatibleError(SifmanError):
    """The image is certain to fail on the node, wherever it comes from."""


class OfflineError(SifmanError):
    """The settings forbid the request."""


class CorruptBlobError(SifmanError):
    """A layer or another blob is not what its digest says. That may have happened on the way."""

    REMEDY = "again later; if it stays so, tell whoever runs the registry, or the proxy or mirror in between"

    def __init__(self, message: str, digest: str) -> None:
        super().__init__(message, self.REMEDY)
        self.digest = digest


class StoreError(SifmanError):
    """The fault lies with the store, so no other source of the image would help."""


@contextmanager
def wrap_os_error(
    action: str, *, when_unusable: str | None = None, kind: type[SifmanError] = SifmanError
) -> Iterator[None]:
    """Turn an OSError into "cannot ACTION: cause", with a hint if the place is full or closed to us."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else str(error)
        unusable = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR)
        hint = when_unusable if error.errno in unusable else None
        if error.errno in EXHAUSTED:
            hint = remedy_for_limits()
        raise kind(f"cannot {action}: {cause}", hint) from error
