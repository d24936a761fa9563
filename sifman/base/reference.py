"""Where an image comes from: a name in Docker's grammar, `[host[:port]/]path[:tag][@digest]`, or an archive."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

from sifman.base import pasted
from sifman.base.errors import SifmanError
from sifman.base.text import excerpt

DOCKER_HUB = "docker.io"
NGC = "nvcr.io"
_DOCKER_HUB_NAMES = {DOCKER_HUB, "index.docker.io", "registry-1.docker.io", "registry.hub.docker.com"}

_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_HOST = re.compile(rf"(?:{_LABEL}(?:\.{_LABEL})*|\[[0-9a-f:]+\])(?::(?P<port>[0-9]{{1,5}}))?")
_COMPONENT = re.compile(r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*")
TAG = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
DIGEST = re.compile(r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}")


@dataclass(frozen=True)
class Reference:
    """A normalised image name. It has a tag or a digest: where both were typed, the digest decides."""

    host: str
    path: str
    tag: str | None = None
    digest: str | None = None

    @property
    def repository(self) -> str:
        return f"{self.host}/{self.path}"

    @property
    def version(self) -> str:
        """What the registry is asked for."""
        return self.digest or self.tag or "latest"

    @property
    def is_pattern(self) -> bool:
        return bool(re.search("[*?]", self.tag or ""))

    def tagged(self, tag: str) -> Reference:
        return Reference(self.host, self.path, tag=tag)

    def at(self, digest: str) -> Reference:
        return Reference(self.host, self.path, digest=digest)

    def __str__(self) -> str:
        return f"{self.repository}{'@' if self.digest else ':'}{self.version}"


@dataclass(frozen=True)
class Archive:
    kind: str
    path: Path
    selector: str = ""
    """The name or tag of one of several images in it."""

    def __str__(self) -> str:
        return f"{self.kind}:{self.path}" + (f":{self.selector}" if self.selector else "")


def parse_archive(text: str) -> Archive | None:
    """KIND:FILE[:NAME]. What exists on disk tells a colon in FILE from the one before NAME."""
    kind, colon, rest = text.partition(":")
    if not colon or kind.lower() not in ("docker-archive", "oci-archive"):
        return None
    rest = "" if "\0" in rest else os.path.expanduser(rest.removeprefix("//"))
    ends = [len(rest), *(at for at, letter in enumerate(rest) if letter == ":")]
    end = next((end for end in ends if os.path.isfile(rest[:end])), min(ends))
    if not end:
        raise SifmanError(f"'{excerpt(text)}' names no file", f"{kind}:FILE", code="invalid-reference")
    return Archive(kind.lower(), Path(os.path.abspath(rest[:end])), rest[end + 1 :])


def parse_reference(text: str, *, patterns: bool = False) -> Reference:
    """With `patterns`, the tag may hold * and ?."""

    def refuse(cause: str) -> SifmanError:
        return SifmanError(
            f"'{excerpt(text)}' is not an image reference: {cause}",
            "[HOST/]NAME[:TAG], such as nvcr.io/nvidia/pytorch:24.10-py3",
            code="invalid-reference",
        )

    rest = pasted.tidy(text)
    scheme, separator, after = rest.partition("://")
    if separator:
        if scheme.lower() not in ("docker", "oras", "https", "http"):
            raise refuse(f"sifman cannot pull from {excerpt(scheme)}://")
        rest = after
    rest = pasted.from_page(rest) or pasted.from_enroot(rest)
    rest = rest.rstrip("/") if scheme.lower().startswith("http") else rest
    if not rest:
        raise refuse("it is empty")
    if re.fullmatch(r"[0-9a-f]{64}", rest):
        raise refuse("a digest needs its repository, as in NAME@sha256:DIGEST")

    rest, at, digest = rest.partition("@")
    if at and not DIGEST.fullmatch(digest):
        raise refuse("a digest is sha256: and 64 lower-case hex digits")
    host, rest = _split_host(rest)
    if not is_host(host):
        raise refuse(f"'{excerpt(host)}' is not a host name with an optional port")
    path, colon, tag = rest.partition(":")
    if colon and not TAG.fullmatch(re.sub("[*?]", "x", tag) if patterns else tag):
        raise refuse("a tag is 1 to 128 letters, digits, '_', '.' and '-', and does not start with . or -")
    if len(path) > 255:
        raise refuse("the name is longer than 255 characters")
    if not path.isascii() or not all(_COMPONENT.fullmatch(part) for part in path.lower().split("/")):
        raise refuse("each part of a name is letters and digits, joined by '.', '_' or '-'")

    path = path.lower()
    if host == DOCKER_HUB and "/" not in path:
        path = f"library/{path}"
    return Reference(host, path, digest=digest) if at else Reference(host, path, tag=tag or "latest")


def is_host(text: str) -> bool:
    found = _HOST.fullmatch(text)
    return bool(found and 0 < int(found["port"] or 1) < 65536)


def parse_host(text: str) -> str:
    """A registry's host, from its name, its address or the name of an image in it."""
    host = canonical_host(pasted.tidy(text).rpartition("://")[2].partition("/")[0])
    host = {"ngc": NGC, "dockerhub": DOCKER_HUB, "hub.docker.com": DOCKER_HUB}.get(host, host)
    if not is_host(host):
        raise SifmanError(
            f"'{excerpt(text)}' is not a registry's host name", "nvcr.io, docker.io or HOST[:PORT]", code="invalid-host"
        )
    return host


def canonical_host(host: str) -> str:
    host = host.lower()
    host = NGC if host == f"{NGC}:443" else host
    return DOCKER_HUB if host.removesuffix(":443") in _DOCKER_HUB_NAMES else host


def _split_host(text: str) -> tuple[str, str]:
    # Docker also takes a first part with a capital for a host. Host names ignore case, so that form
    # could not be written back; and "NVIDIA/cuda" is far more often a slip of the shift key.
    first, slash, rest = text.partition("/")
    if slash and ("." in first or ":" in first or first.lower() == "localhost"):
        return canonical_host(first), rest
    return DOCKER_HUB, text
