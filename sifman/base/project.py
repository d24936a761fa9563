"""A project's `sifman.toml`, which names its images, and its `sifman.lock`, which pins them."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.files import write_json
from sifman.base.folders import current_folder
from sifman.base.json_object import JsonObject
from sifman.base.log import logger
from sifman.base.platform import Platform
from sifman.base.reference import DIGEST, Reference, parse_reference
from sifman.base.text import excerpt, format_list
from sifman.base.textfile import read_text
from sifman.base.toml import line_of, parse_toml

PROJECT_FILE = "sifman.toml"
NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
_FORMAT = 1
_EXAMPLE = 'a line [images], and under it lines such as train = "nvcr.io/nvidia/pytorch:24.10-py3"'


@dataclass(frozen=True)
class Locked:
    image: str
    """As the project file had it."""
    reference: Reference
    digests: Mapping[str, str]
    """By platform. A SIF in a registry has "any"."""

    def pinned(self, name: str, platform: Platform) -> Reference:
        ranks = ((Platform.read(offered).rank_for(platform), digest) for offered, digest in self.digests.items())
        best = min(((rank, digest) for rank, digest in ranks if rank), default=(None, self.digests.get("any")))[1]
        if not best:
            raise SifmanError(
                f"the project's {name} is locked for {format_list(list(self.digests))}, not for {platform}",
                code="wrong-platform",
            )
        return self.reference.at(best)


@dataclass(frozen=True)
class Project:
    file: Path
    images: Mapping[str, str]

    @property
    def lock_file(self) -> Path:
        return self.file.with_suffix(".lock")

    def locked(self) -> dict[str, Locked]:
        if not os.path.lexists(self.lock_file) or not _is_trusted(self.lock_file):
            return {}
        try:
            lock = JsonObject.parse(read_text(self.lock_file).encode(), str(self.lock_file))
            if (found := lock.get("format", int)) == _FORMAT:
                return {name: _locked(lock.child("images").child(name)) for name in lock.get("images", dict)}
        except SifmanError as error:
            raise SifmanError(
                str(error), "restore the file, or remove it and run sifman lock", code=error.code
            ) from error
        raise SifmanError(
            f"{self.lock_file} has format {found}, and this sifman knows only {_FORMAT}",
            "upgrade sifman",
            code="newer-format",
        )

    def lock(self, entries: Mapping[str, Locked]) -> None:
        images = {
            name: {"image": item.image, "reference": str(item.reference), "digests": dict(sorted(item.digests.items()))}
            for name, item in sorted(entries.items())
        }
        with wrap_os_error(f"write {self.lock_file}"):  # whoever can read the project must be able to read this
            write_json(self.lock_file, {"format": _FORMAT, "images": images}, mode=self.file.stat().st_mode & 0o664)


def find_project() -> Project | None:
    """The nearest one in or above the working directory."""
    try:
        here = Path.cwd()
    except OSError:
        return None
    files = (folder / PROJECT_FILE for folder in (here, *here.parents))
    file = next((file for file in files if os.path.isfile(file) and _is_trusted(file)), None)
    return _read(file) if file else None


def require_project() -> Project:
    if project := find_project():
        return project
    raise SifmanError(
        f"there is no {PROJECT_FILE} in {current_folder()} or above it", f"write one with {_EXAMPLE}", code="no-project"
    )


def _is_trusted(file: Path) -> bool:
    """A stranger's file in /tmp must not decide what `sifman run ubuntu` starts."""
    if file.parent.stat().st_mode & stat.S_IWOTH and file.lstat().st_uid not in (0, os.getuid()):
        logger.warning("ignored %s: it is not yours, and anybody can write to its folder", file)
        return False
    return True


def _read(file: Path) -> Project:
    text = read_text(file)
    tables = parse_toml(text, file)
    for key, value in tables.items():
        if key != "images" or not isinstance(value, dict):
            raise SifmanError(
                f"{line_of(key, text, file)}a project can name images only, not '{excerpt(key)}'",
                _EXAMPLE,
                code="invalid-project",
            )
    images = {}
    for name, image in tables.get("images", {}).items():
        where = line_of(name, text, file)
        if not isinstance(image, str):
            raise SifmanError(
                f"{where}'{excerpt(name)}' should be an image's name in quotes; a project can name images only",
                'put a name with a dot in quotes too: "tf2.15" = "..."',
                code="invalid-project",
            )
        if not NAME.fullmatch(name) or name.endswith((".sif", ".simg")):
            raise SifmanError(
                f"{where}'{excerpt(name)}' is not a name: use letters, digits, '_', '.' and '-'", code="invalid-project"
            )
        try:
            parse_reference(image, patterns=True)
        except SifmanError as error:
            raise SifmanError(
                f"{where}{error}", "a project's images come from registries", code="invalid-project"
            ) from error
        images[name] = image.strip()
    return Project(file, images)


def _locked(entry: JsonObject) -> Locked:
    digests = {platform: entry.child("digests").get(platform, str) for platform in entry.get("digests", dict)}
    if not digests or not all(map(DIGEST.fullmatch, digests.values())):
        raise entry.invalid("digests", "a digest for each platform")
    return Locked(entry.get("image", str), parse_reference(entry.get("reference", str)), digests)
