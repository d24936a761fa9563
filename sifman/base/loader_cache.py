"""The node's shared libraries, as `ldconfig -p` lists them. The runtime's `--nv` looks there too."""

from __future__ import annotations

import re
import shutil
from collections.abc import Mapping

from sifman.base.programs import run_command

_ANSWER_SECONDS = 10


def cached_libraries(environ: Mapping[str, str]) -> list[tuple[str, str]] | None:
    """Return the name and the path of each library, or None if ldconfig does not answer.

    A name stands twice if the node also has that library for 32-bit programs.
    """
    ldconfig = shutil.which("ldconfig", path=f"{environ.get('PATH', '')}:/sbin:/usr/sbin")
    if not ldconfig:
        return None
    result = run_command([ldconfig, "-p"], _ANSWER_SECONDS, env=environ)
    return re.findall(r"(?m)^\s*(\S+) \(.*\) => (/.*)$", result.out) if result.status == 0 else None
