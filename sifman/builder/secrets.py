"""Secrets: reading the values of --secret, and keeping what may be one out of a built image's record."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.text import excerpt, format_size, without_login

_LARGEST_SECRET = 500 << 10
"""Docker has the same limit."""
_SECRET_NAME = re.compile(
    r"(?i)token|secret|passw|pass$|pwd|key$|key_id|_keys?_|credential|auth$|auth_|(^|_)pat$|licen[cs]e"
)


def parse_secret(text: str, environ: Mapping[str, str]) -> tuple[str, bytes]:
    """Return the id and the value that id=NAME[,src=FILE|,env=VARIABLE] stands for.

    With neither, the value is that of the variable NAME, or else the content of the file NAME.
    """
    options = {key.strip().lower(): value for key, _, value in (part.partition("=") for part in text.split(","))}
    name, kind = options.get("id"), options.get("type")
    if not name or set(options) - {"id", "type", "src", "source", "env"} or kind not in (None, "file", "env"):
        # The text is not shown, because a user who has mistaken the form may have put the secret itself there.
        raise SifmanError("--secret takes id=NAME,src=FILE or id=NAME,env=VARIABLE", code="invalid-secret")
    source = options.get("src") or options.get("source")
    if not (options.get("env") or kind == "env" or (not kind and not source and name in environ)):
        return name, read_secret(source or name)
    variable = options.get("env") or source or name
    if variable not in environ:
        raise SifmanError(f"the variable of the secret {excerpt(name)} is not set", code="invalid-secret")
    return name, os.fsencode(environ[variable])


def read_secret(file: str) -> bytes:
    """Return the content of a secret's file, which may be a pipe."""
    with wrap_os_error(f"read the secret {excerpt(file)}"), open(os.path.expanduser(file), "rb") as stream:
        value = stream.read(_LARGEST_SECRET + 1)
    if len(value) > _LARGEST_SECRET:
        limit = format_size(_LARGEST_SECRET)
        raise SifmanError(f"the secret {excerpt(file)} is over the limit of {limit}", code="over-limit")
    return value


def without_secrets(arguments: Mapping[str, str]) -> dict[str, str]:
    """Return build arguments without the logins in addresses, and with *** for a value whose name suggests a secret."""
    return {name: "***" if _SECRET_NAME.search(name) else without_login(value) for name, value in arguments.items()}
