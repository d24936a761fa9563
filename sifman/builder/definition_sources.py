"""The files that a definition file copies from the host, found as the runtime finds them."""

from __future__ import annotations

import os
import re
import secrets
import shlex
from collections.abc import Iterator, Mapping, Sequence
from glob import glob
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.expansion import expand_variables
from sifman.base.log import logger
from sifman.base.text import excerpt
from sifman.builder.context import fingerprint_of
from sifman.builder.definition_file import Section

_FROM_STAGE = re.compile(r"\s+from\s", re.IGNORECASE)
_ALTERNATIVES = re.compile(r"\{([^{}]*,[^{}]*)\}")
_MOST_ALTERNATIVES = 1000


def copied_files(sections: Sequence[Section], environ: Mapping[str, str]) -> list[tuple[str, str]]:
    """Return the path and the hash of all that %files and %appfiles copy from the host.

    A source that cannot be found gets a hash that never comes again, so that no stored image stands in for its build.
    The runtime may still find it: %setup can make it, and a shell can compute its name.
    """
    on_host = [section for section in sections if section.name == "files" and not _FROM_STAGE.match(section.options)]
    on_host += [section for section in sections if section.name == "appfiles"]
    files = []
    for source in (_source_of(line) for section in on_host for line in section.lines):
        paths = _paths_of(source, environ)
        if not paths:
            logger.info("cannot tell what '%s' in %%files is, so the image is built again each time", excerpt(source))
            files.append((source, secrets.token_hex()))
        for path in paths:
            files += _hashes_through_links(path, hashed_folders=set(), outer_folders=())
    return files


def _source_of(line: str) -> str:
    try:
        return shlex.split(line)[0]
    except ValueError:  # a quote is not closed
        return line.split()[0]


def _paths_of(source: str, environ: Mapping[str, str]) -> list[str]:
    """Return the paths that the runtime's shell makes of a source, or none if a part of it matches nothing."""
    source = re.sub(r"^~(?=/|$)", "${HOME}", re.sub(r"\$\(pwd\)|`pwd`", "${PWD}", source))
    if "PWD" in source and os.path.realpath(environ.get("PWD", "/")) != os.getcwd():
        environ = {**environ, "PWD": os.getcwd()}
    patterns = _without_braces(expand_variables(source, environ))
    matches = [sorted(glob(pattern.replace("[^", "[!"))) for pattern in patterns]
    return [path for paths in matches for path in paths] if all(matches) else []


def _without_braces(pattern: str) -> list[str]:
    """Return a pattern for each alternative of one such as `data/{a,b}.txt`, or none if there are too many."""
    pending = [pattern]
    patterns: list[str] = []
    while pending and len(patterns) <= _MOST_ALTERNATIVES:
        pattern = pending.pop()
        if braces := _ALTERNATIVES.search(pattern):
            before, after = pattern[: braces.start()], pattern[braces.end() :]
            pending += [before + word + after for word in reversed(braces[1].split(","))]
        else:
            patterns.append(pattern)
    return [] if pending else patterns


def _hashes_through_links(
    path: str, *, hashed_folders: set[Path], outer_folders: tuple[Path, ...]
) -> Iterator[tuple[str, str]]:
    """Yield the hash of a file or folder, and that of each link's target outside it. The runtime follows every link.

    `outer_folders` hold the links that have led here. A dangling link has no hash, and the runtime will report it.
    """
    if not os.path.exists(path):
        yield path, ""
        return
    yield path, fingerprint_of(Path(path))
    top = Path(os.path.realpath(path))
    if top in hashed_folders:
        return
    hashed_folders.add(top)
    for link in _links_below(top):
        name, target = os.path.join(path, link.relative_to(top)), Path(os.path.realpath(link))
        folders = (*outer_folders, link.parent)
        if os.path.isdir(link) and any(folder.is_relative_to(target) for folder in folders):
            raise SifmanError(
                f"%files cannot copy {name}: it links to {target}, which leads to the link again",
                "remove the link, or name the files beside it one by one",
                code="symlink-loop",
            )
        next_step = Path(os.path.normpath(link.parent / os.readlink(link)))
        if not (target.is_relative_to(top) and next_step.is_relative_to(top)):
            yield from _hashes_through_links(name, hashed_folders=hashed_folders, outer_folders=folders)


def _links_below(top: Path) -> list[Path]:
    paths = (Path(folder, name) for folder, folders, files in os.walk(top) for name in (*folders, *files))
    return sorted(path for path in paths if path.is_symlink())
