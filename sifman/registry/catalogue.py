"""Short names for common images, from `registry_index.json`."""

from __future__ import annotations

import re
from pathlib import Path

from sifman.base.documents import Document

_INDEX = Path(__file__).parent.parent / "registry_index.json"


def expand(text: str) -> str:
    """Write out a catalogue name, keeping its tag or digest. Other text comes back as it is."""
    found = re.fullmatch(r"([\w-]+)([:@][^/]*)?", text)
    if not found:
        return text
    entry = Document.parse(_INDEX.read_bytes(), str(_INDEX)).child("images").child(found[1].lower())
    return entry.get("repository", str) + (found[2] or "") if entry.fields else text
