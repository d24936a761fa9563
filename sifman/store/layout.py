"""Where things lie in a store of format 1. docs/formats.md describes each file.

store.json                       the format, and the store's configuration
survey.json                      what the cluster's partitions have
images/sha256-HEX/image.sif      the folder appears and disappears by one rename
images/sha256-HEX/record.json
images/sha256-HEX/TIME.old.sif   the SIF as it was before it was signed, for the jobs that are reading it
names/NAME.HASH.json             one for each name and platform
aliases/NAME.HASH.json
indexes/HASH.json                which image an index has for a platform
contents/KEY.PART.json           the packages and the GPU software that an image holds
steps/HASH                       the build cache: what one step of a Dockerfile has changed
holds/sha256-HEX.HASH.json
signatures/sha256-HEX.KEY.json   a cosign signature of the image, which has been checked with that key
withdrawn/sha256-HEX[.UUID].json why the image may not be started; UUID is that of its SIF
used/sha256-HEX.USE              a use marker: it is empty, and its modification time counts
claims/KEY/OWNER                 a lease: who is at work; the modification time is a heartbeat
tmp/                             writers' private files and workspaces
"""

from __future__ import annotations

import os
import re
from pathlib import Path

from sifman.base.files import sha256_hex

FORMAT = 1

MARKER = "store.json"
SURVEY = "survey.json"
SIF = "image.sif"
RECORD = "record.json"

TMP = "tmp"
IMAGES = "images"
NAMES = "names"
ALIASES = "aliases"
INDEXES = "indexes"
CONTENTS = "contents"
STEPS = "steps"
HOLDS = "holds"
SIGNATURES = "signatures"
WITHDRAWN = "withdrawn"
USED = "used"
LEASES = "claims"
FOLDERS = (TMP, IMAGES, NAMES, ALIASES, INDEXES, CONTENTS, STEPS, HOLDS, SIGNATURES, WITHDRAWN, USED, LEASES)

_LONGEST_READABLE_NAME = 120
_HASH_LENGTH = 32


def readable_name(text: str) -> str:
    """Return the NAME part of a file name. It has no colon or comma, because runtimes take those for separators."""
    return re.sub(r"[^A-Za-z0-9_.+=@-]", "-", text.replace("/", "+").replace(":", "="))[:_LONGEST_READABLE_NAME]


def name_hash(*parts: str) -> str:
    """Return the HASH part of a file name or a lease's key.

    It keeps apart the names that `readable_name` makes equal, and those that differ only in letter case, which some
    file systems ignore.
    """
    return sha256_hex("\n".join(parts))[:_HASH_LENGTH]


def folder_of(digest: str) -> str:
    """Return the name of an image's folder. The names of its holds and use markers start with it too."""
    return digest.replace(":", "-")


def record_file(digest: str) -> str:
    """Return the path, within a store, of an image's record."""
    return f"{IMAGES}/{folder_of(digest)}/{RECORD}"


def marker_file(digest: str, use: str) -> str:
    """Return the path, within a store, of one of an image's use markers."""
    return f"{USED}/{folder_of(digest)}.{use}"


def index_file(index: str, platform: str) -> str:
    """Return the path, within a store, of the record that says which image `index` stands for on a platform."""
    return f"{INDEXES}/{name_hash(index, platform)}.json"


def digest_in(entry: str) -> str | None:
    """Return the digest of the image that a folder, a hold or a use marker is named after, if any."""
    match = re.match(r"sha256-([0-9a-f]{64})(\.|$)", entry)
    return f"sha256:{match[1]}" if match else None


def digest_of_sif(path: Path) -> str | None:
    """Return the digest of the image whose SIF has this path in some store, if it is such a path. No file is read."""
    return digest_in(path.parent.name) if path.name == SIF else None


def is_store(folder: Path) -> bool:
    """Return whether a folder is a store, whoever uses it."""
    return os.path.isfile(folder / MARKER) and os.path.isdir(folder / IMAGES)
