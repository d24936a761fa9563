"""The addresses of packages. Their logins are kept out of lock files and messages, and put back for a download."""

from __future__ import annotations

import re
from collections.abc import Iterable
from urllib.parse import urlsplit

_LOGIN = re.compile(r"(?i)(https?://)[^/\s]*@")
_QUERY = re.compile(r"(?i)(https?://[^\s?#]*)\?[^\s#]*")


def without_secrets(text: str) -> str:
    """Return the text without the login and the query of any web address in it. A query may hold a token."""
    return _QUERY.sub(r"\1", _LOGIN.sub(r"\1", text))


def has_login(address: str) -> bool:
    """Return whether a web address holds a user name or a password."""
    return bool(_LOGIN.search(address))


def with_secrets(address: str, declared: Iterable[str]) -> str:
    """Return a lock file's address with the login and the query that the project gives the same file or repository."""
    parts = urlsplit(address)
    for original in declared:
        if is_same_place(original, address):
            return parts._replace(netloc=urlsplit(original).netloc, query=urlsplit(original).query).geturl()
    return address


def is_same_place(address: str, other: str) -> bool:
    """Return whether two addresses lead to the same file or repository, whatever their logins and revisions."""
    places = {(parts.hostname, parts.path.partition("@")[0]) for parts in map(urlsplit, (address, other))}
    return len(places) == 1


def in_subdirectory(address: str, subdirectory: str) -> str:
    """Return the address of a package that lies in a folder of an archive or a repository, if it does."""
    return f"{address}#subdirectory={subdirectory}" if subdirectory else address


def at_commit(repository: str, commit: str) -> str:
    """Return a repository's address with a commit in the place of any branch or tag."""
    parts = urlsplit(repository)
    return repository.replace(parts.path, f"{parts.path.partition('@')[0]}@{commit}", 1)
