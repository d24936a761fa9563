"""Binds, which show a path of the host inside a container: as users write them, and as each runtime takes them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from sifman.base.errors import SifmanError
from sifman.base.text import is_utf8
from sifman.launch.runtime import Runtime

BIND_VARIABLES = ("APPTAINER_BIND", "APPTAINER_BINDPATH", "SINGULARITY_BIND", "SINGULARITY_BINDPATH")
"""The runtimes' own variables that list binds."""
_OPTION = re.compile(r"r[ow]|(image-src|id)=.*")


@dataclass(frozen=True)
class Bind:
    """A path of the host, `source`, that is mounted in the container at `destination`."""

    source: str
    destination: str
    reason: str
    """Why it is mounted, in words for the user."""
    options: tuple[str, ...] = ()
    """The runtime's options for it, such as "ro"."""


def parse_bind(text: str, reason: str = "--bind") -> list[Bind]:
    """Return the binds in SRC[:DST[:ro]], or in several of these joined by commas.

    A comma or a colon may also be part of a path. What exists on disk decides which it is.
    """
    if bind := _parse_entry(text, reason):
        return [bind]
    binds = []
    for entry in _split_list(text) or [text]:
        bind = _parse_entry(entry, reason)
        if not bind:
            raise _invalid_bind(entry, reason)
        binds.append(bind)
    return binds


def binds_from_variables(environ: Mapping[str, str]) -> list[Bind]:
    """Return the binds that APPTAINER_BIND and its like ask for."""
    return [bind for name in BIND_VARIABLES if environ.get(name) for bind in parse_bind(environ[name], name)]


def can_express(path: str, runtime: Runtime) -> bool:
    """Return whether this runtime has a flag that can carry the path, with all the characters in its name."""
    return _is_plain(path) or (runtime.has_mount and is_utf8(path) and "\r" not in path)


def bind_flags(bind: Bind, runtime: Runtime) -> list[str]:
    """Return the runtime's flags for a bind: `--bind` if the paths are plain, and else `--mount`, which has quotes."""
    paths = (bind.source, bind.destination)
    if all(map(_is_plain, paths)):
        if bind.options:
            return ["--bind", ":".join([*paths, ",".join(bind.options)])]
        return ["--bind", bind.source if bind.source == bind.destination else ":".join(paths)]
    for path in paths:
        if not can_express(path, runtime):
            raise SifmanError(
                f"{runtime} cannot mount {path}: its name has a character that it does not take",
                "mount a folder above it",
                code="unusable-path",
            )
    fields = ["type=bind", f"src={bind.source}", f"dst={bind.destination}"]
    fields += [option for option in bind.options if option != "rw"]
    return ["--mount", ",".join('"' + field.replace('"', '""') + '"' for field in fields)]


def _is_plain(path: str) -> bool:
    """Return whether `--bind` passes the path on unchanged."""
    return is_utf8(path) and path == path.strip() and not re.search(r'[,:^"\\\n\r]', path)


def _split_list(text: str) -> list[str]:
    """Split a list of binds at its commas, except for an escaped one and for one between two options."""
    entries: list[str] = []
    for piece in filter(None, re.split(r"(?<!\\),", text)):
        if entries and _OPTION.fullmatch(piece):
            entries[-1] += "," + piece
        else:
            entries.append(re.sub(r"\\([,:])", r"\1", piece.strip()))
    return entries


def _parse_entry(text: str, reason: str) -> Bind | None:
    """Return the text as a single bind, or None if there is no way to read it so that the source exists."""
    options: tuple[str, ...] = ()
    paths, colon, last = text.rpartition(":")
    if colon and all(map(_OPTION.fullmatch, last.split(","))) and not os.path.exists(text):
        text, options = paths, tuple(last.split(","))

    readings = [(text, "")]
    readings += [(text[: match.start()], text[match.end() :]) for match in re.finditer(":(?=/|$)", text)]
    for source, destination in readings:
        source = os.path.expanduser(source)
        # A comma before a slash starts the next entry of a list, unless the source has such a name too.
        if os.path.exists(source) and (",/" not in destination or ",/" in source):
            return Bind(
                source=os.path.realpath(source) if ".." in source.split("/") else os.path.abspath(source),
                destination=os.path.normpath("/" + (destination or os.path.abspath(source)).lstrip("/")),
                reason=reason,
                options=options,
            )
    return None


def _invalid_bind(entry: str, reason: str) -> SifmanError:
    source = entry.partition(":")[0]
    cause = "write SRC[:DST[:ro]], with an absolute DST" if os.path.exists(source) else f"'{source}' does not exist"
    return SifmanError(f"{reason} {entry}: {cause}", code="invalid-bind")
