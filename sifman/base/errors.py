"""The errors that sifman raises on purpose. Each has a type, a stable code, a message and often a remedy.

Programs, sifman's own included, tell errors apart by type or by code. The wording of a message may change in any
release. docs/errors.md lists the codes.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sifman.base.ulimits import EXHAUSTED, remedy_for_limits

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_CLOSED = (errno.EROFS, errno.EACCES)


class SifmanError(Exception):
    """A failure whose cause is known.

    `hint`, if it is set, says what to try next. `code` names the cause, and stays the same in later releases.
    """

    code = "failed"

    def __init__(self, message: str, hint: str | None = None, *, code: str | None = None) -> None:
        super().__init__(message)
        self.hint = hint
        self.code = code or self.code


class NotFoundError(SifmanError):
    """The registry or the store has no such image."""

    code = "not-found"


class PlatformError(NotFoundError):
    """The image exists, but not for this platform."""

    code = "wrong-platform"


class IncompatibleError(SifmanError):
    """The image is certain to fail on the node, wherever it comes from."""

    code = "incompatible"


class OfflineError(SifmanError):
    """The setting `offline` forbids the request."""

    code = "offline"


class RefusedError(SifmanError):
    """The site's policy or a withdrawal forbids the image, so no other source of it would help."""

    code = "policy-refused"


class NotSignedError(SifmanError):
    """The image lacks a signature that the site's policy or the user asks for."""

    code = "not-signed"


class CorruptBlobError(SifmanError):
    """A layer or another blob does not match its digest. It may have been damaged on the way."""

    code = "corrupt-blob"
    REMEDY = "again later; if it stays so, tell whoever runs the registry, or the proxy or mirror in between"

    def __init__(self, message: str, digest: str) -> None:
        super().__init__(message, self.REMEDY)
        self.digest = digest


class UnsolvableError(SifmanError):
    """No set of packages meets all the requirements. `explanation` is the solver's own account of why."""

    code = "unsolvable"

    def __init__(self, message: str, hint: str | None = None, *, explanation: str, code: str | None = None) -> None:
        super().__init__(message, hint, code=code)
        self.explanation = explanation


class RecipeError(SifmanError):
    """A recipe has several faults. `faults` has an error for each, which names its line."""

    def __init__(self, faults: Sequence[SifmanError]) -> None:
        is_only_unsupported = all(fault.code == "unsupported-recipe" for fault in faults)
        super().__init__("; ".join(map(str, faults)), code=faults[0].code if is_only_unsupported else "invalid-recipe")
        self.faults = faults


class StoreError(SifmanError):
    """The fault lies with the store, so no other source of the image would help."""


def code_of_os_error(error: OSError) -> str:
    """Return the code for a failed system call."""
    if error.errno in _FULL:
        return "no-space"
    if error.errno in _CLOSED:
        return "permission-denied"
    if error.errno in EXHAUSTED:
        return "ulimit-reached"
    return "os-error"


@contextmanager
def wrap_os_error(
    action: str, *, when_unusable: str | None = None, kind: type[SifmanError] = SifmanError
) -> Iterator[None]:
    """Turn an OSError into an error of type `kind` that reads "cannot ACTION: cause".

    `when_unusable` becomes its hint if the place is full or closed to this user.
    """
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else str(error)
        hint = None
        if error.errno in (*_FULL, *_CLOSED, errno.ENOTDIR):
            hint = when_unusable
        elif error.errno in EXHAUSTED:
            hint = remedy_for_limits()
        raise kind(f"cannot {action}: {cause}", hint, code=code_of_os_error(error)) from error
