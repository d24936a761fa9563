"""Reading pip's requirements files, and their part of a build key. The recipes of pip and of conda both have them."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.limits import INCLUDES
from sifman.base.textfile import read_text
from sifman.builder.context import fingerprint_of


def own_requirement_lines(file: Path) -> list[str]:
    """Return the lines of one requirements file, without comments and extra spaces."""
    raw_lines = read_text(file).replace("\\\n", "").split("\n")
    return list(filter(None, (" ".join(re.sub(r"(^|\s)#.*", "", line).split()) for line in raw_lines)))


def require_few_includes(count: int, file: Path) -> None:
    """Raise an error if `file` is one include too many. Files that include each other twice multiply the work."""
    if count > INCLUDES:
        raise SifmanError(f"{file}: the requirements are over the limit of {INCLUDES} includes", code="over-limit")


def requirement_lines(file: Path) -> Iterator[str]:
    """Yield the lines of a requirements file and of the files that it includes, without comments and extra spaces."""
    includes = itertools.count(1)

    def lines_of(file: Path, including_files: tuple[Path, ...]) -> Iterator[str]:
        for line in own_requirement_lines(file):
            yield line
            if include := re.fullmatch(r"(?:-r|-c|--requirement|--constraint)[ =]*(.+)", line):
                included = Path(os.path.realpath(file.parent / include[1]))
                if included.is_file() and included not in including_files:
                    require_few_includes(next(includes), included)
                    yield from lines_of(included, (*including_files, included))

    return lines_of(file, ())


def requirements_fingerprint(lines: Sequence[str], folder: Path) -> list[dict[str, str]]:
    """Return each line with the hash of the wheel or project on disk that it names, which may change under its name."""
    entries = []
    for line in lines:
        entry = {"line": line}
        path = re.sub(r"^(\S+ @ )?(file://)?|\[.*\]$", "", line)
        if re.search(r"^\.|/|\.(whl|zip|tar\.gz)$", path) and os.path.exists(folder / path):
            entry["content"] = fingerprint_of(folder / path)
        entries.append(entry)
    return entries
