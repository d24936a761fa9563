"""Docker's grammar for image names: `[host[:port]/]path[:tag][@digest]`."""

from __future__ import annotations

import re
from dataclasses import dataclass

from sifman.base.errors import SifmanError
from sifman.base.text import excerpt

DOCKER_HUB = "docker.io"
_DOCKER_HUB_NAMES = {DOCKER_HUB, "index.docker.io", "registry-1.docker.io"}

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

    def at(self, digest: str) -> Reference:
        return Reference(self.host, self.path, digest=digest)

    def __str__(self) -> str:
        return f"{self.repository}{'@' if self.digest else ':'}{self.version}"


def parse_reference(text: str) -> Reference:
    def refuse(cause: str) -> SifmanError:
        return SifmanError(
            f"'{excerpt(text)}' is not an image reference: {cause}",
            "[HOST/]NAME[:TAG], such as nvcr.io/nvidia/pytorch:24.10-py3",
        )

    rest = text.strip()
    scheme, separator, after = rest.partition("://")
    if separator:
        if scheme.lower() != "docker":
            raise refuse(f"sifman cannot pull from {excerpt(scheme)}://")
        rest = after
    if not rest:
        raise refuse("it is empty")
    if re.fullmatch(r"[0-9a-f]{64}", rest):
        raise refuse("a digest needs its repository, as in NAME@sha256:DIGEST")

    rest, at, digest = rest.partition("@")
    if at and not DIGEST.fullmatch(digest):
        raise refuse("a digest is sha256: and 64 lower-case hex digits")
    host, rest = _split_host(rest)
    found = _HOST.fullmatch(host)
    if not found or not 0 < int(found["port"] or 1) < 65536:
        raise refuse(f"'{excerpt(host)}' is not a host name with an optional port")
    path, colon, tag = rest.partition(":")
    if colon and not TAG.fullmatch(tag):
        raise refuse("a tag is 1 to 128 letters, digits, '_', '.' and '-', and does not start with . or -")
    if len(path) > 255:
        raise refuse("the name is longer than 255 characters")
    if not path.isascii() or not all(_COMPONENT.fullmatch(part) for part in path.lower().split("/")):
        raise refuse("each part of a name is letters and digits, joined by '.', '_' or '-'")

    path = path.lower()
    if host == DOCKER_HUB and "/" not in path:
        path = f"library/{path}"
    return Reference(host, path, digest=digest) if at else Reference(host, path, tag=tag or "latest")


def canonical_host(host: str) -> str:
    return DOCKER_HUB if host.lower() in _DOCKER_HUB_NAMES else host.lower()


def _split_host(text: str) -> tuple[str, str]:
    # Docker also takes a first part with a capital for a host. Host names ignore case, so that form
    # could not be written back; and "NVIDIA/cuda" is far more often a slip of the shift key.
    first, slash, rest = text.partition("/")
    if slash and ("." in first or ":" in first or first.lower() == "localhost"):
        return canonical_host(first), rest
    return DOCKER_HUB, text
