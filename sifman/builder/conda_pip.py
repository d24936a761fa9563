"""The Python packages that pip adds to a conda image. Editable ones are installed into the image like any other."""

from __future__ import annotations

import itertools
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.utils import canonicalize_name

from sifman.base.errors import SifmanError
from sifman.base.expansion import expand_variables
from sifman.base.log import logger
from sifman.base.text import excerpt
from sifman.builder.conda_prefix import CondaPrefix
from sifman.builder.conda_projects import LocalProject
from sifman.builder.executor import BUILD_FOLDER, build_bind
from sifman.builder.pip_origins import direct_origins, reported_origins
from sifman.builder.pip_requirements import (
    own_requirement_lines,
    require_few_includes,
    requirement_lines,
    requirements_fingerprint,
)
from sifman.gpu.tables import parse_version
from sifman.launch.binds import Bind

_EDITABLE = re.compile(r"(?:-e|--editable)[\s=]*(?P<target>.+?)(?P<options>\s+--\w.*)?")
_FILE_OPTION = re.compile(r"(-r|-c|-f|--requirement|--constraint|--find-links)[\s=]*(?:file:(?://)?)?(.+)")
_PLACE = re.compile(r"(?:[\w.-]+(?:\[[^]]*\])?\s*@\s*)?(?P<place>[^;#[]*?)\s*(?:[;#[].*|\s--\w.*)?")
"""Matches the path or the address in a requirement, between any name and any extras, marker or options."""
_ADDRESS = re.compile(r"[a-z][a-z0-9+]*://", re.IGNORECASE)
_ORIGINALS = "/.sifman/projects"
"""Where pip sees the user's own projects, read-only. Under their usual paths it sees copies."""
_FIRST_PIP_WITH_REPORT = (22, 2)


@dataclass(frozen=True)
class PipSection:
    """What pip is to install, and from which folder."""

    written: Sequence[str]
    """The lines as the recipe has them."""
    lines: Sequence[str]
    """The lines for pip. They hold those of included files, and none is editable."""
    folder: Path
    projects: Sequence[LocalProject]
    """The folders that the lines name, except those within another of them."""
    is_locked: bool
    """Whether the lines name every package, so that pip must add none."""

    @classmethod
    def read(
        cls, written: Sequence[str], folder: Path, environ: Mapping[str, str], *, is_locked: bool = False
    ) -> PipSection:
        """Return the section that has these lines, whose paths start at `folder`."""
        lines, folders = [], set()
        for written_line in _with_included(written, folder, including_files=(), includes=itertools.count(1)):
            line = _without_editable(written_line, environ)
            path = _path_in(line, folder, environ)
            if path and os.path.isdir(path):
                folders.add(path)
            elif path and line != written_line:
                raise SifmanError(f"'{excerpt(written_line)}' names {path}, which is no folder", code="no-such-file")
            lines.append(line)
        outermost = [path for path in sorted(folders) if not folders.intersection(path.parents)]
        projects = [LocalProject.scan(path, folders, environ) for path in outermost]
        return cls(written=written, lines=lines, folder=folder, projects=projects, is_locked=is_locked)

    def fingerprint(self) -> list[dict[str, str]]:
        """Return the section's part of a build key."""
        lines = list(self.written)
        for option, file in filter(None, (_file_option(line, self.folder) for line in self.written)):
            if option in ("-r", "-c"):
                lines += requirement_lines(file)
        if not self.is_locked and not any(map(_EDITABLE.fullmatch, lines)):
            return requirements_fingerprint(lines, self.folder)  # as in the keys of released versions

        entries = [{"line": "projects", "content": " ".join(project.fingerprint() for project in self.projects)}]
        for line in lines:
            path = _path_in(line, self.folder, {})
            entries += (
                [{"line": line}] if path and os.path.isdir(path) else requirements_fingerprint([line], self.folder)
            )
        return entries

    def install(self, prefix: CondaPrefix) -> list[str]:
        """Install the packages, and return all that pip then lists. Each that it has added comes with its address."""
        work = prefix.build_folder
        (work / "requirements.txt").write_bytes(os.fsencode("".join(f"{line}\n" for line in self.lines)))
        options = ["--no-deps"] if self.is_locked else []
        if parse_version(prefix.versions.get("pip", "")) >= _FIRST_PIP_WITH_REPORT:
            options += ["--report", f"{BUILD_FOLDER}/report.json"]
        install = f'cd "$1" && python -m pip install {" ".join(options)} -r {BUILD_FOLDER}/requirements.txt'
        script = f"{install} && cd / && python -m pip list --format=freeze > {BUILD_FOLDER}/frozen"

        origins_from_conda = direct_origins(prefix.folder)
        prefix.run("pip install", script, [str(self.folder)], binds=self._copy_projects(prefix))
        origins = {**direct_origins(prefix.folder), **reported_origins(work / "report.json")}
        listing = []
        for pin in (work / "frozen").read_text().splitlines():
            name = canonicalize_name(pin.partition("==")[0])
            is_from_pip = name in origins and origins[name] != origins_from_conda.get(name)
            listing.append(f"{pin} @ {origins[name]}" if is_from_pip else pin)
        return listing

    def _copy_projects(self, prefix: CondaPrefix) -> list[Bind]:
        """Copy the projects, and return the binds that put each copy in its original's place."""
        prefix.executor.require_space(sum(project.size for project in self.projects))
        binds = []
        for number, project in enumerate(self.projects):
            logger.info("installing a copy of %s into the image", project.folder)
            copy, original = prefix.executor.new_folder(f"project-{number}"), f"{_ORIGINALS}/{number}"
            project.copy_to(copy, original=original)
            binds += [build_bind(project.folder, original, is_writable=False), build_bind(copy, str(project.folder))]
        return binds


# Reading the lines.


def _with_included(
    lines: Sequence[str], folder: Path, *, including_files: tuple[Path, ...], includes: Iterator[int]
) -> Iterator[str]:
    """Yield the lines with each `-r FILE` replaced by that file's. No option then depends on where it is written."""
    for line in lines:
        option, file = _file_option(line, folder) or ("", folder)
        if option != "-r":
            yield f"{option} {shlex.quote(str(file))}" if option and os.path.exists(file) else line
        elif (real_file := Path(os.path.realpath(file))) not in including_files:
            require_few_includes(next(includes), file)
            included = own_requirement_lines(file)
            yield from _with_included(
                included, file.parent, including_files=(*including_files, real_file), includes=includes
            )


def _file_option(line: str, folder: Path) -> tuple[str, Path] | None:
    """Return the short name and the path of `-r`, `-c` or `-f`, or None for a web address and for any other line."""
    option = _FILE_OPTION.fullmatch(line)
    if not option or _ADDRESS.match(option[2]) or "${" in option[2]:
        return None
    return f"-{option[1].lstrip('-')[0]}", folder / option[2].strip("\"'")


def _without_editable(line: str, environ: Mapping[str, str]) -> str:
    """Return the line that installs the same package for good. An editable one would stay outside the image."""
    editable = _EDITABLE.fullmatch(line)
    if not editable:
        return line
    target = editable["target"].strip("\"'")
    if egg := re.fullmatch(r"([^#]+)#(?:(.*)&)?egg=([^&]+)(?:&(.*))?", target):
        place, fragment = egg[1], "&".join(filter(None, (egg[2], egg[4])))
        if _ADDRESS.match(place):
            target = f"{egg[3]} @ {place}{'#' if fragment else ''}{fragment}"
        else:
            target = place + "".join(re.findall(r"\[.*\]", egg[3]))
    target = re.sub(r"^file:(?!/)", "", target)
    if target.startswith("~/"):
        target = environ.get("HOME", "~") + target[1:]
    if not re.match(r"[./$]|[^/]*[:@]", target):  # pip would take a folder's bare name for a package's
        target = f"./{target}"
    return target + (editable["options"] or "")


def _path_in(line: str, folder: Path, environ: Mapping[str, str]) -> Path | None:
    """Return the file or folder that a requirement names, or None if its package comes from elsewhere."""
    requirement = _PLACE.fullmatch(expand_variables(line, environ))
    place = requirement["place"] if requirement and not line.startswith("-") else ""
    if place.startswith("file:"):
        place = unquote(urlsplit(place).path)
    elif ":" in place or not re.search(r"^\.|/", place):
        return None
    return Path(os.path.normpath(folder / place))
