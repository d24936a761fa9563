"""Calling py-rattler, which may be missing or old, is asynchronous, and has errors of its own."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import Any, TypeVar

from sifman.base.errors import SifmanError, UnsolvableError
from sifman.base.text import excerpt, format_list, without_login

T = TypeVar("T")

NETWORK_HINT = "a machine with internet access, or your site's mirror of conda-forge in --channel or conda_channel"


def carry_out(work: Callable[[], Coroutine[Any, Any, T]], specs: Sequence[str], channels: Sequence[str]) -> T:
    """Return the result of some work with rattler, whose errors become sifman's and name the specs and channels."""
    if not find_spec("rattler"):
        raise SifmanError(
            "conda packages need the py-rattler package",
            f"{sys.executable} -m pip install py-rattler",
            code="missing-package",
        )
    try:
        return _run(work())
    except SifmanError:
        raise
    except Exception as error:  # rattler's errors share no base class
        raise _failure(error, specs, channels) from error


def build_string(build: str) -> Any:
    """Return a package's build in the type that the installed py-rattler takes."""
    import rattler  # noqa: PLC0415

    return getattr(rattler, "BuildString", str)(build)  # older versions take text


def cause_of(error: Exception) -> str:
    """Return the text of one of rattler's errors, in one line and without any login."""
    return without_login(" ".join(str(error).split()))


def _run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Return the coroutine's result, also where the caller has an event loop running, as a notebook has."""
    if not _in_event_loop():
        return asyncio.run(coroutine)
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, coroutine).result()


def _in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _failure(error: Exception, specs: Sequence[str], channels: Sequence[str]) -> SifmanError:
    """Return the error to show for one of rattler's. Another network helps only if the specs are not at fault."""
    cause = cause_of(error)
    is_unsolvable = "Solver" in type(error).__name__ or "Spec" in type(error).__name__
    attempt = without_login(f"cannot install {format_list(specs, 4)} from {format_list(channels)}")
    message = f"{attempt}: {excerpt(cause, 600)}"
    if is_unsolvable:
        return UnsolvableError(message, explanation=cause, code="conda-failed")
    return SifmanError(message, NETWORK_HINT, code="conda-failed")
