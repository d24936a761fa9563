"""Bind mounts: as users write them, and as each runtime takes them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from sifman.base.errors import SifmanError
from sifman.base.text import is_utf8
from sifman.launch.runtime import Runtime

BIND_VARIABLES = ("APPTAINER_BIND", "APPTAINER_BINDPATH", "SINGULARITY_BIND", "SINGULARITY_BINDPATH")
_OPTION = re.compile(r"r[ow]|(image-src|id)=.*")


@dataclass(frozen=True)
class Bind:
    source: str
    destination: str
    reason: str
    options: tuple[str, ...] = ()


def parse_bind(text: str, reason: str = "--bind") -> list[Bind]:
    """Read SRC[:DST[:ro]], or several joined by commas. What exists on disk tells a path from a separator."""
    if mount := _parse_one(text, reason):
        return [mount]
    pieces: list[str] = []
    for piece in filter(None, re.split(r"(?<!\\),", text)):
        if pieces and _OPTION.fullmatch(piece):
            pieces[-1] += "," + piece
        else:
            pieces.append(re.sub(r"\\([,:])", r"\1", piece.strip()))
    mounts = []
    for piece in pieces or [text]:
        mount = _parse_one(piece, reason)
        if not mount:
            source = piece.partition(":")[0]
            cause = (
                "write SRC[:DST[:ro]], with an absolute DST" if os.path.exists(source) else f"'{source}' does not exist"
            )
            raise SifmanError(f"{reason} {piece}: {cause}", code="invalid-bind")
        mounts.append(mount)
    return mounts


def binds_from_variables(environ: Mapping[str, str]) -> list[Bind]:
    return [mount for name in BIND_VARIABLES if environ.get(name) for mount in parse_bind(environ[name], name)]


def can_express(path: str, runtime: Runtime) -> bool:
    return _is_plain(path) or (runtime.has_mount and is_utf8(path) and "\r" not in path)


def bind_flags(mount: Bind, runtime: Runtime) -> list[str]:
    paths = (mount.source, mount.destination)
    if all(map(_is_plain, paths)):
        spec = [*paths, ",".join(mount.options)] if mount.options else dict.fromkeys(paths)
        return ["--bind", ":".join(spec)]
    for path in paths:
        if not can_express(path, runtime):
            raise SifmanError(
                f"{runtime} cannot mount {path}: its name has a character that it does not take",
                "mount a folder above it",
                code="unusable-path",
            )
    fields = ["type=bind", f"src={mount.source}", f"dst={mount.destination}"]
    fields += [option for option in mount.options if option != "rw"]
    return ["--mount", ",".join('"' + field.replace('"', '""') + '"' for field in fields)]


def _is_plain(path: str) -> bool:
    return is_utf8(path) and path == path.strip() and not re.search(r'[,:^"\\\n\r]', path)


def _parse_one(text: str, reason: str) -> Bind | None:
    options: tuple[str, ...] = ()
    before, colon, last = text.rpartition(":")
    if colon and all(map(_OPTION.fullmatch, last.split(","))) and not os.path.exists(text):
        text, options = before, tuple(last.split(","))
    splits = [(text, ""), *((text[: found.start()], text[found.end() :]) for found in re.finditer(":(?=/|$)", text))]
    for source, destination in splits:
        source = os.path.expanduser(source)
        # A comma before a slash starts the next entry of a list, unless the source has such a name too.
        if os.path.exists(source) and (",/" not in destination or ",/" in source):
            inside = os.path.normpath("/" + (destination or os.path.abspath(source)).lstrip("/"))
            outside = os.path.abspath(source) if ".." not in source.split("/") else os.path.realpath(source)
            return Bind(outside, inside, reason, options)
    return None
