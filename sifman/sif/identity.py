"""What a SIF says about which image it is. A copy says the same, also after it has been signed or exported."""

from __future__ import annotations

import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.limits import TEXT_FILE_BYTES
from sifman.base.log import ignoring
from sifman.sif import sif_format

_FROM_A_REGISTRY = re.compile(rb"(?i)\s*bootstrap:[ \t]*(?P<agent>docker|oras)\s+from:[ \t]*(?P<image>\S+)")
_SECOND_STAGE = re.compile(rb"(?i)\nbootstrap:")


@dataclass(frozen=True)
class SifIdentity:
    """The marks by which a SIF can be recognised. They are the file's own word, and prove nothing."""

    uuid: str | None = None
    """The UUID in its header, in hex digits."""
    made_from: str | None = None
    """The image that its definition names as its source."""
    is_plain_pull: bool = False
    """Whether it is that Docker image and nothing more, as the runtime's own `pull` writes it."""


def read_identity(path: Path) -> SifIdentity:
    """Return the marks of a SIF. A folder, a file of another kind and one that cannot be read have none."""
    with ignoring(OSError, SifmanError):
        if path.is_file():
            return _identity_of(path)
    return SifIdentity()


def _identity_of(path: Path) -> SifIdentity:
    with open(path, "rb") as file:
        header = sif_format.read_header(file)
        found = next((it for it in header.descriptors if it.type == sif_format.DEFINITION), None)
        definition = sif_format.read_object(file, found) if found and found.size <= TEXT_FILE_BYTES else b""
    uuid = header.uuid.hex() if any(header.uuid) else None  # all reproducible builds have zeros
    source = _FROM_A_REGISTRY.match(definition)
    if not source or _SECOND_STAGE.search(definition, source.end()):
        return SifIdentity(uuid=uuid)
    builds_on_it = bool(definition[source.end() :].strip())
    return SifIdentity(
        uuid=uuid,
        made_from=os.fsdecode(source["image"]),
        is_plain_pull=source["agent"].lower() == b"docker" and not builds_on_it and _definition_tells_all(header),
    )


def _definition_tells_all(header: sif_format.SifHeader) -> bool:
    """Return whether a SIF has nothing that its definition leaves out.

    A second partition is an overlay. A generic object is sifman's own, whose builds have their base's definition.
    """
    counts = Counter(descriptor.type for descriptor in header.descriptors)
    return counts[sif_format.DEFINITION] == counts[sif_format.PARTITION] == 1 and not counts[sif_format.GENERIC]
