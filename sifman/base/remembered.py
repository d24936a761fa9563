"""Results that are slow to work out and never change, kept in the user's cache folder."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TypeVar

from sifman.base.files import replacing, sha256_hex
from sifman.base.folders import cache_folder
from sifman.base.log import ignoring
from sifman.base.version import VERSION

T = TypeVar("T")


def remembered(topic: str, key: str | None, work_out: Callable[[], T], environ: Mapping[str, str]) -> T:
    """Return the result for a key, which must name all that it depends on. With the key None, nothing is kept.

    The result is kept as JSON, so a tuple in it comes back as a list.
    """
    if key is None:
        return work_out()
    file = cache_folder(environ) / topic / f"{sha256_hex(ascii((VERSION, key)))[:32]}.json"
    with ignoring(OSError, ValueError), suppress(FileNotFoundError):
        kept: T = json.loads(file.read_bytes())
        return kept
    result = work_out()
    with ignoring(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as output:
            output.write(json.dumps(result).encode())
    return result
