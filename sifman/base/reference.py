"""Where an image comes from: a name in Docker's grammar, `[host[:port]/]path[:tag][@digest]`, an archive or a file."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Union

from sifman.base import pasted
from sifman.base.errors import SifmanError
from sifman.base.text import address_without_login, excerpt

DOCKER_HUB = "docker.io"
NGC = "nvcr.io"
TAG = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
DIGEST = re.compile(r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}")

_DOCKER_HUB_NAMES = {DOCKER_HUB, "index.docker.io", "registry-1.docker.io", "registry.hub.docker.com"}
_HOST_NICKNAMES = {"ngc": NGC, "dockerhub": DOCKER_HUB, "hub.docker.com": DOCKER_HUB}
_SCHEMES = ("docker", "oras", "https", "http")
_ARCHIVE_KINDS = ("docker-archive", "oci-archive")
_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_HOST = re.compile(rf"(?:{_LABEL}(?:\.{_LABEL})*|\[[0-9a-f:]+\])(?::(?P<port>[0-9]{{1,5}}))?")
_COMPONENT = re.compile(r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*")
_LONGEST_PATH = 255
_HIGHEST_PORT = 65535
_WEB_ADDRESS = re.compile(r"(?i)(?P<scheme>https?)://(?P<host>[^/]+)(?P<path>/[!-~]{1,2000})")


@dataclass(frozen=True)
class Reference:
    """A normalised image name. It has a tag or a digest: where both were typed, the digest decides."""

    host: str
    path: str
    tag: str | None = None
    digest: str | None = None

    @property
    def repository(self) -> str:
        """The name without its tag or digest, as HOST/PATH."""
        return f"{self.host}/{self.path}"

    @property
    def version(self) -> str:
        """The digest or the tag for which the registry is asked."""
        return self.digest or self.tag or "latest"

    @property
    def is_pattern(self) -> bool:
        """Whether the tag has a wildcard, * or ?, and so may match several tags."""
        return bool(re.search("[*?]", self.tag or ""))

    def tagged(self, tag: str) -> Reference:
        """Return the reference to this tag in the same repository."""
        return Reference(host=self.host, path=self.path, tag=tag)

    def at(self, digest: str) -> Reference:
        """Return the reference to this digest in the same repository."""
        return Reference(host=self.host, path=self.path, digest=digest)

    def __str__(self) -> str:
        separator = "@" if self.digest else ":"
        return f"{self.repository}{separator}{self.version}"


@dataclass(frozen=True)
class Archive:
    """An image in a tar file, such as `docker save` writes."""

    kind: str
    """Either "docker-archive" or "oci-archive"."""
    path: Path
    selector: str = ""
    """The name or tag that chooses one of several images in the file."""

    def __str__(self) -> str:
        name = f"{self.kind}:{self.path}"
        return f"{name}:{self.selector}" if self.selector else name


@dataclass(frozen=True)
class WebAddress:
    """The address of a file on a plain web server: a SIF, or a source of a Dockerfile's ADD."""

    url: str

    def __str__(self) -> str:
        return address_without_login(self.url)


Source = Union[Reference, Archive, WebAddress]
"""Where an image can be had."""


def parse_web_address(text: str) -> WebAddress | None:
    """Return the text as a file's address, or None if it is no such address, or is one of Docker Hub's or NGC's."""
    match = _WEB_ADDRESS.fullmatch(text) if "://" in text else None
    if not match or not is_host(host := match["host"].lower()):
        return None
    if canonical_host(host) in (DOCKER_HUB, NGC) or pasted.from_page(host + match["path"]):
        return None
    return WebAddress(f"{match['scheme'].lower()}://{host}{match['path']}")


def parse_archive(text: str) -> Archive | None:
    """Return the archive that KIND:FILE[:NAME] means, or None if the text does not start with such a KIND."""
    kind, colon, rest = text.partition(":")
    if not colon or kind.lower() not in _ARCHIVE_KINDS:
        return None
    rest = "" if "\0" in rest else os.path.expanduser(rest.removeprefix("//"))
    file, selector = _split_selector(rest)
    if not file:
        raise SifmanError(f"'{excerpt(text)}' names no file", f"{kind}:FILE", code="invalid-reference")
    return Archive(kind=kind.lower(), path=Path(os.path.abspath(file)), selector=selector)


def parse_reference(text: str, *, patterns: bool = False) -> Reference:
    """Return the reference that a user has typed or pasted. With `patterns`, the tag may hold * and ?."""
    name = _bare_name(text)
    if not name:
        raise _invalid_reference(text, "it is empty")
    if re.fullmatch(r"[0-9a-f]{64}", name):
        raise _invalid_reference(text, "a digest needs its repository, as in NAME@sha256:DIGEST")

    name, at_sign, digest = name.partition("@")
    if at_sign and not DIGEST.fullmatch(digest):
        raise _invalid_reference(text, "a digest is sha256: and 64 lower-case hex digits")
    host, name = _split_host(name)
    if not is_host(host):
        raise _invalid_reference(text, f"'{excerpt(host)}' is not a host name with an optional port")
    path, colon, tag = name.partition(":")
    if colon and not TAG.fullmatch(re.sub("[*?]", "x", tag) if patterns else tag):
        raise _invalid_reference(
            text,
            "a tag is 1 to 128 letters, digits, '_', '.' and '-', and does not start with . or -",
        )
    if len(path) > _LONGEST_PATH:
        raise _invalid_reference(text, f"the name is longer than {_LONGEST_PATH} characters")
    if not path.isascii() or not all(_COMPONENT.fullmatch(part) for part in path.lower().split("/")):
        raise _invalid_reference(text, "each part of a name is letters and digits, joined by '.', '_' or '-'")

    path = path.lower()
    if host == DOCKER_HUB and "/" not in path:
        path = f"library/{path}"
    if digest:
        return Reference(host=host, path=path, digest=digest)
    return Reference(host=host, path=path, tag=tag or "latest")


def parse_origin(text: str) -> Source | None:
    """Return the reference, archive or address that a record names, or None if it names a file or a build."""
    with suppress(SifmanError):
        return (
            parse_archive(text) or parse_web_address(text) or (None if text.startswith("/") else parse_reference(text))
        )
    return None


def reference_in(text: str) -> Reference | None:
    """Return the reference that a record names, or None if it names anything else."""
    origin = parse_origin(text)
    return origin if isinstance(origin, Reference) else None


def is_host(text: str) -> bool:
    """Return whether the text is a lower-case host name or an address, with an optional port."""
    match = _HOST.fullmatch(text)
    if not match:
        return False
    return match["port"] is None or 0 < int(match["port"]) <= _HIGHEST_PORT


def parse_host(text: str) -> str:
    """Return a registry's host, from its name, its address or the name of an image in it."""
    without_scheme = pasted.strip_pasted(text).rpartition("://")[2]
    host = canonical_host(without_scheme.partition("/")[0])
    host = _HOST_NICKNAMES.get(host, host)
    if not is_host(host):
        raise SifmanError(
            f"'{excerpt(text)}' is not a registry's host name",
            "nvcr.io, docker.io or HOST[:PORT]",
            code="invalid-host",
        )
    return host


def canonical_host(host: str) -> str:
    """Return the one spelling that sifman uses for a host: lower case, and one name each for Docker Hub and NGC."""
    host = host.lower()
    without_https_port = host.removesuffix(":443")
    if without_https_port == NGC:
        return NGC
    return DOCKER_HUB if without_https_port in _DOCKER_HUB_NAMES else host


def _bare_name(text: str) -> str:
    """Return a name in Docker's grammar, from one that has a scheme, is a web page's address or is enroot's."""
    name = pasted.strip_pasted(text)
    scheme, separator, after_scheme = name.partition("://")
    if separator:
        if scheme.lower() not in _SCHEMES:
            raise _invalid_reference(text, f"sifman cannot pull from {excerpt(scheme)}://")
        name = after_scheme
    name = pasted.from_page(name) or pasted.from_enroot(name)
    return name.rstrip("/") if scheme.lower().startswith("http") else name


def _split_host(text: str) -> tuple[str, str]:
    """Return the host of a name, which is Docker Hub if it has none, and the rest of the name."""
    # Docker also takes a first part with a capital for a host. Host names ignore case, so that form
    # could not be written back; and "NVIDIA/cuda" is far more often a slip of the shift key.
    first, slash, rest = text.partition("/")
    if slash and ("." in first or ":" in first or first.lower() == "localhost"):
        return canonical_host(first), rest
    return DOCKER_HUB, text


def _split_selector(text: str) -> tuple[str, str]:
    """Split FILE[:NAME]. Both may hold colons, so what exists on disk decides. If nothing does, the first colon."""
    colons = [position for position, letter in enumerate(text) if letter == ":"]
    for end in (len(text), *colons):
        if os.path.isfile(text[:end]):
            return text[:end], text[end + 1 :]
    file, _, selector = text.partition(":")
    return file, selector


def _invalid_reference(text: str, cause: str) -> SifmanError:
    return SifmanError(
        f"'{excerpt(text)}' is not an image reference: {cause}",
        "[HOST/]NAME[:TAG], such as nvcr.io/nvidia/pytorch:24.10-py3",
        code="invalid-reference",
    )
