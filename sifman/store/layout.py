"""Where things lie in a store of format 1. docs/formats.md describes each file.

store.json                       the format, and the store's rules
survey.json                      what the cluster's partitions have
images/sha256-HEX/image.sif      the folder appears and disappears by one rename
images/sha256-HEX/record.json
names/NAME.HASH.json             one for each name and platform
aliases/NAME.HASH.json
indexes/HASH.json                which image an index has for a platform
holds/sha256-HEX.HASH.json
used/sha256-HEX.USE              empty; the modification time counts
claims/KEY/OWNER                 who is at work; the modification time is a heartbeat
tmp/                             writers' private files and folders
"""

from __future__ import annotations

import re

from sifman.base.files import sha256_hex

FORMAT = 1
MARKER = "store.json"
SURVEY = "survey.json"
SIF = "image.sif"
RECORD = "record.json"
FOLDERS = TMP, IMAGES, NAMES, ALIASES, INDEXES, HOLDS, USED, LEASES = (
    "tmp",
    "images",
    "names",
    "aliases",
    "indexes",
    "holds",
    "used",
    "claims",
)


def readable(text: str) -> str:
    """Without the colons and commas that runtimes take for separators."""
    return re.sub(r"[^A-Za-z0-9_.+=@-]", "-", text.replace("/", "+").replace(":", "="))[:120]


def hashed(*parts: str) -> str:
    """Keeps apart what `readable` confuses, and letter case on file systems that ignore it."""
    return sha256_hex("\n".join(parts))[:32]


def folder_of(digest: str) -> str:
    return digest.replace(":", "-")


def digest_in(entry: str) -> str | None:
    """The image that a folder, a hold or a use marker is named after."""
    found = re.match(r"sha256-([0-9a-f]{64})(\.|$)", entry)
    return f"sha256:{found[1]}" if found else None
