"""The `WWW-Authenticate` header, by which a registry says where to get a token."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import parse_qsl, urlencode, urlsplit

_SCHEME_OR_PARAMETER = re.compile(r'([\w.-]+)(?:\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,"]*)))?')
"""A lone word, which is a scheme; or NAME="QUOTED" or NAME=BARE, which is a parameter of the last scheme."""


@dataclass(frozen=True)
class Challenge:
    """A registry's demand for authorisation. Its scheme is "bearer" or "basic"."""

    scheme: str
    parameters: Mapping[str, str]

    def token_url(self, scope: str) -> str:
        """Return the URL at which to ask for a token for `scope`."""
        realm = urlsplit(self.parameters["realm"])
        query = dict(parse_qsl(realm.query))  # the realm may bring a query of its own
        if scope:
            query["scope"] = scope
        if "service" in self.parameters:  # nvcr.io names none
            query["service"] = self.parameters["service"]
        return realm._replace(query=urlencode(query)).geturl()


def parse_challenge(header: str) -> Challenge | None:
    """Return the header's Bearer challenge if it has a usable one, else its Basic one, else None."""
    by_scheme: dict[str, dict[str, str]] = {}
    parameters: dict[str, str] = {}
    for match in _SCHEME_OR_PARAMETER.finditer(header):
        name, quoted, bare = match.groups()
        if quoted is not None:
            parameters[name.lower()] = re.sub(r"\\(.)", r"\1", quoted)
        elif bare is not None:
            parameters[name.lower()] = bare
        else:
            parameters = {}
            by_scheme[name.lower()] = parameters
    if by_scheme.get("bearer", {}).get("realm"):
        return Challenge("bearer", by_scheme["bearer"])
    if "basic" in by_scheme:
        return Challenge("basic", by_scheme["basic"])
    return None
