"""Image names as people paste them: from a copy button, a browser's address bar or another tool's manual."""

from __future__ import annotations

import re
from urllib.parse import parse_qs, unquote

PASTED_PROGRAMS = ("docker", "podman")
"""The programs whose `pull` command people paste along with a name."""

_PULL_COMMAND = r"(?i)(?:[$#]\s+)?(?:sudo\s+)?(?:docker|podman)\s+(?:image\s+)?pull\s+"
_SURROUNDING_SPACE = " \t\r\n\N{NO-BREAK SPACE}\N{ZERO WIDTH SPACE}\N{BYTE ORDER MARK}"
_END = r"(?:/(?:tags|layers|overview|security|general)\b.*|/)?"
"""The tabs of an image's web page, with which its address may end."""
_PAGES = (
    (
        rf"catalog\.ngc\.nvidia\.com/orgs/([^/]+)/(?:(?:teams/)?([^/]+)/)?containers/([^/]+)(?:/([^/]+))??{_END}",
        "nvcr.io",
    ),
    (rf"ngc\.nvidia\.com/(?:catalog/)?containers/([^/:]+):(?:([^/:]+):)?([^/:]+)(){_END}", "nvcr.io"),
    (rf"hub\.docker\.com/(?:r|repository/docker)/([^/]+)/()([^/]+)(){_END}", "docker.io"),
    (rf"hub\.docker\.com/_/()()([^/]+)(){_END}", "docker.io"),
    (r"hub\.docker\.com/layers/([^/]+)/()([^/]+)/([^/]+)/images/.*", "docker.io"),
)
"""The address of each kind of web page, with its registry. The groups are organisation, team, name and tag."""


def strip_pasted(text: str) -> str:
    """Return a name without the space around it, and without a `docker pull` before it."""
    text = text.strip(_SURROUNDING_SPACE)
    if "pull" in text.lower() and (command := re.match(_PULL_COMMAND, text)):
        return text[command.end() :]
    return text


def from_page(address: str) -> str | None:
    """Return the name of the image that a web page of NGC or Docker Hub is about, if any. `address` has no scheme."""
    path, _, query = address.partition("#")[0].partition("?")
    if ".com/" not in path.lower():  # compiling the patterns would slow every start
        return None
    for pattern, host in _PAGES:
        if match := re.fullmatch(rf"(?:www\.)?{pattern}", unquote(path), re.IGNORECASE):
            *names, tag = (None if part == "-" else part for part in match.groups())  # NGC writes "-" for no team
            repository = "/".join([host, *filter(None, names)])
            tag = tag or parse_qs(query).get("version", [""])[0]
            return f"{repository}:{tag}" if tag else repository
    return None


def from_enroot(name: str) -> str:
    """Return HOST/NAME for the [USER@]HOST#NAME that enroot and pyxis write. Any other name stays as it is."""
    return re.sub(r"^(?:[^/#@]+@)?([^/#@]+)#", r"\1/", name) if "#" in name else name
