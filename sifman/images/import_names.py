"""The names that an imported file gets: an alias always, and on request the name that its image has in a registry."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.log import ignoring
from sifman.base.reference import TAG, Reference, parse_reference
from sifman.images.aliases import require_alias_name
from sifman.sif.identity import read_identity
from sifman.store.layout import name_hash

_NAMESPACE = "imported"
"""Without a namespace, ubuntu.sif would take the name of Docker Hub's ubuntu."""
_LONGEST_NAME = 100
_HASH_LENGTH = 8
_WITH_HOST = re.compile(r"(localhost|[\w\[][^/]*[.:][^/]*)/")
"""How a name starts that has a host or a scheme, and so can be no alias."""
_SHPC_ENDING = re.compile(r"sha256:[0-9a-f]{64}\.sif$")
"""shpc keeps an image as REPOSITORY/TAG/...sha256:HEX.sif, and pulls it by that digest."""


@dataclass(frozen=True)
class ImportNames:
    """What an imported file is to be called."""

    alias: str
    reference: Reference | None = None
    """Its name in a registry."""
    registry_digest: str | None = None
    """The digest that it was pulled by, if that is known."""
    is_alias_chosen: bool = False
    """Whether the user has named the alias, so that it may be taken from another image."""
    is_reference_chosen: bool = False
    """Whether the same holds for the reference."""


def names_for(file: Path, *, folder: Path | None, name: str | None, from_file: bool) -> ImportNames:
    """Return the names of a file, which may have been found in a `folder`.

    `name` is the user's choice of an alias or a reference. With `from_file`, a pulled SIF's own reference counts.
    """
    if name and _WITH_HOST.match(name.strip()):
        reference = parse_reference(name)
        return ImportNames(
            alias=_alias_of([reference.host, *reference.path.split("/"), reference.version]),
            reference=reference,
            registry_digest=reference.digest,
            is_alias_chosen=True,
            is_reference_chosen=True,
        )
    pulled_as, digest = _pulled_as(file) if from_file else (None, None)
    return ImportNames(
        alias=require_alias_name(name or _default_alias(file, folder)),
        reference=pulled_as,
        registry_digest=digest,
        is_alias_chosen=bool(name),
    )


def _default_alias(file: Path, folder: Path | None) -> str:
    """Return the alias after a file's name, or after its path within the folder, where two may have one name."""
    stem = re.sub(r"(\.(sif|simg|img|sqsh|squashfs))+$", "", file.name.lower())
    if folder is None:
        return f"{_NAMESPACE}/{_as_name_part(stem)}"
    parts = list(file.parent.relative_to(folder).parts)
    if not parts or not _SHPC_ENDING.search(file.name):
        parts.append(stem)
    return _alias_of(parts)


def _alias_of(parts: list[str]) -> str:
    """Return the alias with these parts. One that is too long ends in a hash, which keeps it apart from others."""
    name = "/".join(map(_as_name_part, parts))
    if len(name) > _LONGEST_NAME:
        name = f"{name[: _LONGEST_NAME - _HASH_LENGTH]}{name_hash(name)[:_HASH_LENGTH]}"
    return f"{_NAMESPACE}/{name}"


def _as_name_part(text: str) -> str:
    return re.sub(r"[^a-z0-9_.]+", "-", text.lower()).strip("-._")[:_LONGEST_NAME] or "image"


def _pulled_as(file: Path) -> tuple[Reference | None, str | None]:
    """Return the reference that a SIF was pulled as, with a tag if that can be told, and the digest in it."""
    identity = read_identity(file)
    if not identity.made_from or not identity.is_plain_pull:
        return None, None
    with ignoring(SifmanError):
        source = identity.made_from.removeprefix("//")
        reference = parse_reference(source)
        before_digest = source.partition("@")[0]
        if ":" in before_digest.rpartition("/")[2]:
            return parse_reference(before_digest), reference.digest
        tag = file.absolute().parent.name
        if TAG.fullmatch(tag) and file.name.endswith(f"{tag}-{reference.digest}.sif"):
            return reference.tagged(tag), reference.digest
        return reference, reference.digest
    return None, None
