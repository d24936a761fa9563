"""The `WWW-Authenticate` header, by which a registry says where to get a token."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import parse_qsl, urlencode, urlsplit

_PIECE = re.compile(r'([\w.-]+)(?:\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,"]*)))?')


@dataclass(frozen=True)
class Challenge:
    scheme: str
    parameters: Mapping[str, str]

    def token_url(self, scope: str) -> str:
        """The realm may bring a query of its own, and nvcr.io names no service."""
        realm = urlsplit(self.parameters["realm"])
        query = {**dict(parse_qsl(realm.query)), **({"scope": scope} if scope else {})}
        if "service" in self.parameters:
            query["service"] = self.parameters["service"]
        return realm._replace(query=urlencode(query)).geturl()


def parse_challenge(header: str) -> Challenge | None:
    """The Bearer challenge if there is one, else the Basic one."""
    found: dict[str, dict[str, str]] = {}
    parameters: dict[str, str] = {}
    for piece in _PIECE.finditer(header):
        name, quoted, bare = piece.groups()
        if quoted is None and bare is None:
            parameters = found[name.lower()] = {}
        else:
            parameters[name.lower()] = bare if quoted is None else re.sub(r"\\(.)", r"\1", quoted)
    if found.get("bearer", {}).get("realm"):
        return Challenge("bearer", found["bearer"])
    return Challenge("basic", found["basic"]) if "basic" in found else None
