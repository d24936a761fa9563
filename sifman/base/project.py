"""A project's `sifman.toml`, which names its images, and its `sifman.lock`, which pins them to digests."""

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
from sifman.base.toml import location_of, parse_toml

PROJECT_FILE = "sifman.toml"
IMAGE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
"""What a project may call one of its images."""

_LOCK_FORMAT = 1
_EXAMPLE = 'a line [images], and under it lines such as train = "nvcr.io/nvidia/pytorch:24.10-py3"'


@dataclass(frozen=True)
class LockEntry:
    """One image's entry in a lock file."""

    image: str
    """The image as the project file named it when it was locked."""
    reference: Reference
    digests: Mapping[str, str]
    """The image's digest for each platform. A SIF in a registry has the one platform "any"."""

    @classmethod
    def read(cls, entry: JsonObject) -> LockEntry:
        """Return the entry that a lock file's JSON object describes."""
        digests = {platform: entry.child("digests").get(platform, str) for platform in entry.get("digests", dict)}
        if not digests or not all(map(DIGEST.fullmatch, digests.values())):
            raise entry.invalid("digests", "a digest for each platform")
        return cls(
            image=entry.get("image", str), reference=parse_reference(entry.get("reference", str)), digests=digests
        )

    def fields(self) -> dict[str, object]:
        """Return the entry as a lock file holds it."""
        return {"image": self.image, "reference": str(self.reference), "digests": dict(sorted(self.digests.items()))}

    def pinned(self, name: str, platform: Platform) -> Reference:
        """Return the reference by the digest that suits the platform best. `name` is the project's, for an error."""
        ranked = []
        for offered, offered_digest in self.digests.items():
            rank = Platform.read(offered).rank_for(platform)
            if rank is not None:
                ranked.append((rank, offered_digest))
        digest = min(ranked)[1] if ranked else self.digests.get("any")
        if not digest:
            raise SifmanError(
                f"the project's {name} is locked for {format_list(list(self.digests))}, not for {platform}",
                code="wrong-platform",
            )
        return self.reference.at(digest)


@dataclass(frozen=True)
class Project:
    """A project file and the images that it names."""

    file: Path
    images: Mapping[str, str]
    """Each image as the file spells it, keyed by the project's own name for it."""

    @property
    def lock_file(self) -> Path:
        """The path of the project's lock file, which need not exist."""
        return self.file.with_suffix(".lock")

    def locked(self) -> dict[str, LockEntry]:
        """Return the entries of the lock file by name. There are none if it is missing, or is a stranger's."""
        if not os.path.lexists(self.lock_file) or not _is_trusted(self.lock_file):
            return {}
        try:
            lock = JsonObject.parse(read_text(self.lock_file).encode(), str(self.lock_file))
            lock_format = lock.get("format", int)
            if lock_format == _LOCK_FORMAT:
                return {name: LockEntry.read(lock.child("images").child(name)) for name in lock.get("images", dict)}
        except SifmanError as error:
            raise SifmanError(
                str(error),
                "restore the file, or remove it and run sifman lock",
                code=error.code,
            ) from error
        raise SifmanError(
            f"{self.lock_file} has format {lock_format}, and this sifman knows only {_LOCK_FORMAT}",
            "upgrade sifman",
            code="newer-format",
        )

    def lock(self, entries: Mapping[str, LockEntry]) -> None:
        """Replace the lock file by one with these entries."""
        images = {name: entries[name].fields() for name in sorted(entries)}
        with wrap_os_error(f"write {self.lock_file}"):
            mode = self.file.stat().st_mode & 0o664  # whoever can read the project must be able to read its lock file
            write_json(self.lock_file, {"format": _LOCK_FORMAT, "images": images}, mode=mode)


def find_project() -> Project | None:
    """Return the nearest project in or above the working directory, if there is one."""
    try:
        workdir = Path.cwd()
    except OSError as error:
        logger.debug("no project is looked for, because the working directory is unknown: %s", error)
        return None
    for folder in (workdir, *workdir.parents):
        file = folder / PROJECT_FILE
        if os.path.isfile(file) and _is_trusted(file):
            logger.debug("the project is %s", file)
            return _read_project(file)
    return None


def require_project() -> Project:
    """Return the nearest project, or raise an error that says how to start one."""
    if project := find_project():
        return project
    raise SifmanError(
        f"there is no {PROJECT_FILE} in {current_folder()} or above it",
        f"write one with {_EXAMPLE}",
        code="no-project",
    )


def _is_trusted(file: Path) -> bool:
    """Return whether to obey a file. A stranger's file in /tmp must not decide what `sifman run ubuntu` starts."""
    if file.parent.stat().st_mode & stat.S_IWOTH and file.lstat().st_uid not in (0, os.getuid()):
        logger.warning("ignored %s: it is not yours, and anybody can write to its folder", file)
        return False
    return True


def _read_project(file: Path) -> Project:
    text = read_text(file)
    tables = parse_toml(text, file)
    for key, value in tables.items():
        if key != "images" or not isinstance(value, dict):
            raise SifmanError(
                f"{location_of(key, text, file)}a project can name images only, not '{excerpt(key)}'",
                _EXAMPLE,
                code="invalid-project",
            )
    images = {
        name: _check_image(name, image, location=location_of(name, text, file))
        for name, image in tables.get("images", {}).items()
    }
    return Project(file=file, images=images)


def _check_image(name: str, image: object, *, location: str) -> str:
    """Return the image of one line under [images]. An error's message starts with `location`."""
    if not isinstance(image, str):
        raise SifmanError(
            f"{location}'{excerpt(name)}' should be an image's name in quotes; a project can name images only",
            'put a name with a dot in quotes too: "tf2.15" = "..."',
            code="invalid-project",
        )
    if not IMAGE_NAME.fullmatch(name) or name.endswith((".sif", ".simg")):
        raise SifmanError(
            f"{location}'{excerpt(name)}' is not a name: use letters, digits, '_', '.' and '-'",
            code="invalid-project",
        )
    try:
        parse_reference(image, patterns=True)
    except SifmanError as error:
        raise SifmanError(
            f"{location}{error}",
            "a project's images come from registries",
            code="invalid-project",
        ) from error
    return image.strip()
