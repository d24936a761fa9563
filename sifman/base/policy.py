"""A site's policy: where images may come from, who must have signed them, and which settings nobody may change.

docs/policy.md describes it, and `policy_file` reads it.
"""

from __future__ import annotations

import os
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Union
from urllib.parse import unquote

from sifman.base.errors import RefusedError
from sifman.base.public_key import PublicKey
from sifman.base.reference import Archive, Reference, Source, WebAddress, canonical_host
from sifman.base.text import format_list

Provenance = Union[Source, Path]
"""Where an image comes from: a registry, a web server, an archive, or an image file or folder."""

_ASK_ADMINISTRATOR = "an image from one of those places, or ask the site's administrator"


@dataclass(frozen=True)
class Scope:
    """What a rule is about: a host with the start of a path, or a folder of this machine. "" stands for everything."""

    text: str

    @property
    def is_folder(self) -> bool:
        """Whether the scope is about files, and not about a registry or a web server."""
        return self.text.startswith("/")

    def covers(self, provenance: Provenance | None) -> bool:
        """Return whether a provenance lies in the scope. Only whole segments of a path match."""
        if not self.text or provenance is None:
            return not self.text
        if isinstance(provenance, (Reference, WebAddress)):
            return f"{location_in_network(provenance)}/".startswith(f"{self.text}/")
        path = provenance.path if isinstance(provenance, Archive) else provenance
        return self.is_folder and Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self.text))


@dataclass(frozen=True)
class SignatureRule:
    """The demand that the images in a scope are signed with one of some keys."""

    scope: Scope
    keys: Sequence[PublicKey]
    origin: str
    """What messages call the rule, with its file."""


@dataclass(frozen=True)
class PolicyFile:
    """The rules in one policy.toml."""

    path: Path
    allow: Sequence[Scope] | None = None
    """Where images may come from. None allows every place."""
    signatures: Sequence[SignatureRule] = ()
    settings: Mapping[str, object] = field(default_factory=dict)
    """The checked value of each setting that it fixes. None fixes a setting at its default."""

    def allows(self, provenance: Provenance | None) -> bool:
        """Return whether images may come from there. None stands for a place that no scope can name."""
        return self.allow is None or any(scope.covers(provenance) for scope in self.allow)


@dataclass(frozen=True)
class Policy:
    """The rules of all policy files together. An image must satisfy each of the files."""

    files: Sequence[PolicyFile] = ()
    """The files that exist. Where two fix the same setting, the first counts."""
    own_rules: Sequence[SignatureRule] = ()
    """What the user asks for beside those, with --key."""
    own_folders: Sequence[Scope] = ()
    """The folders in which this command writes images for its own use. No rule is about those."""

    @property
    def limits_images(self) -> bool:
        """Whether there is any rule about images."""
        return bool(self.own_rules) or any(file.allow is not None or file.signatures for file in self.files)

    def require_allowed(self, provenance: Provenance | None, subject: str) -> None:
        """Raise an error that names the rule and its file, unless images may come from there.

        `subject` starts the message. None stands for a place that no scope can name, such as library://.
        """
        if any(folder.covers(provenance) for folder in self.own_folders):
            return
        if file := next((file for file in self.files if not file.allows(provenance)), None):
            places = [scope.text for scope in file.allow or ()]
            listed = f"lists only {format_list(places)}" if places else "lists nothing"
            raise RefusedError(
                f"{subject} is not allowed here: the rule 'allow' in {file.path} {listed}",
                _ASK_ADMINISTRATOR if places else None,
            )

    def signature_rules(self, provenance: Provenance | None) -> list[SignatureRule]:
        """Return the rules that an image from there must all satisfy. Of each file, the narrowest one counts."""
        rules = list(self.own_rules)
        for file in self.files:
            if covering := [rule for rule in file.signatures if rule.scope.covers(provenance)]:
                rules.append(max(covering, key=lambda rule: len(rule.scope.text)))
        return rules

    def file_that_fixes(self, key: str) -> PolicyFile | None:
        """Return the policy file that decides a setting, if one does."""
        return next((file for file in self.files if key in file.settings), None)

    def requiring(self, keys: Sequence[PublicKey]) -> Policy:
        """Return the policy with the further rule that every image is signed with one of these keys."""
        return replace(self, own_rules=[*self.own_rules, SignatureRule(scope=Scope(""), keys=keys, origin="--key")])

    def with_own_folder(self, folder: Path) -> Policy:
        """Return the policy for a command that writes images into this folder, and then starts them."""
        return replace(self, own_folders=[*self.own_folders, Scope(str(folder))])


def location_in_network(source: Reference | WebAddress) -> str:
    """Return HOST/PATH in the one spelling in which scopes are compared."""
    if isinstance(source, Reference):
        host, path = source.host, source.path
    else:
        host, _, path = str(source).partition("://")[2].partition("/")
        path = unquote(path.partition("#")[0].partition("?")[0])
    segments = filter(None, posixpath.normpath(f"/{path}").lower().split("/"))
    return "/".join([canonical_host(host).removesuffix(":443"), *segments])
