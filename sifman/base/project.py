"""A project's `sifman.toml`, which names its images and environments, and its `sifman.lock`, which pins them."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from sifman.base.environment_spec import EnvironmentSpec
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

T = TypeVar("T")

PROJECT_FILE = "sifman.toml"
IMAGE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
"""What a project may call one of its images or environments."""
DEFAULT_ENVIRONMENT = "default"

_LOCK_FORMAT = 1
_SECTIONS = ("images", "environments")
_QUALIFIED_NAME = re.compile(
    rf"((?:\.{{0,2}}/|/.*/|\.\.?/.*/){re.escape(PROJECT_FILE)})(?::({IMAGE_NAME.pattern}))?", re.DOTALL
)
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
    """A project file, with the images and the environments that it names."""

    file: Path
    images: Mapping[str, str]
    """Each image as the file spells it, keyed by the project's own name for it."""
    environments: Mapping[str, object] = field(default_factory=dict)
    """The table of each environment. It is checked when it is used, so that a fault in it stops no other command."""

    def environment(self, name: str | None = None) -> EnvironmentSpec:
        """Return the environment of this name. Without a name, that is the default one or the only one."""
        names = list(self.environments)
        if not names:
            raise SifmanError(f"{self.file} has no environment", "sifman init --from IMAGE", code="no-environment")
        name = name or (names[0] if len(names) == 1 else DEFAULT_ENVIRONMENT)
        if name not in names:
            raise SifmanError(
                f"{self.file} has no environment '{excerpt(name)}'; it has {format_list(list(map(excerpt, names)))}",
                "one of these names",
                code="not-in-project",
            )
        require_image_name(name, f"{self.file}: ")
        if name in self.images:
            raise SifmanError(f"{self.file} has both an image and an environment '{name}'", code="invalid-project")
        return EnvironmentSpec.read(self.environments[name], name, self.file)

    def base_of(self, environment: EnvironmentSpec) -> str:
        """Return the name of an environment's base. One of the project's [images] stands for what that line names."""
        return self.images.get(environment.base, environment.base)

    @property
    def lock_file(self) -> Path:
        """The path of the project's lock file, which need not exist."""
        return self.file.with_suffix(".lock")

    def locked(self) -> dict[str, LockEntry]:
        """Return the lock file's entries for images, by name."""
        return self.read_lock("images", LockEntry.read)

    def read_lock(self, section: str, read: Callable[[JsonObject], T]) -> dict[str, T]:
        """Return what `read` makes of each entry in a section of the lock file, by name.

        There are none if the file is missing, or is a stranger's.
        """
        if not os.path.lexists(self.lock_file) or not _is_trusted(self.lock_file):
            return {}
        try:
            lock = JsonObject.parse(read_text(self.lock_file).encode(), str(self.lock_file))
            lock_format = lock.get("format", int)
            if lock_format == _LOCK_FORMAT:
                lock.get("images", dict)  # raises if it is missing: every lock file has this section, even if empty
                entries = lock.child(section)
                return {name: read(entries.child(name)) for name in entries.fields}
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
        """Replace the lock file's entries for images by these."""
        self.write_lock("images", {name: entry.fields() for name, entry in entries.items()})

    def write_lock(self, section: str, entries: Mapping[str, Mapping[str, object]]) -> None:
        """Replace one section of the lock file. The caller has the file's lease."""
        sections = {name: self.read_lock(name, lambda entry: entry.fields) for name in _SECTIONS}
        fields: dict[str, object] = {"format": _LOCK_FORMAT, "images": {}}
        for name, section_entries in {**sections, section: entries}.items():
            if section_entries:
                fields[name] = {key: section_entries[key] for key in sorted(section_entries)}
        with wrap_os_error(f"write {self.lock_file}"):
            mode = self.file.stat().st_mode & 0o664  # whoever can read the project must be able to read its lock file
            write_json(self.lock_file, fields, mode=mode)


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
            return read_project(file)
    return None


def require_project() -> Project:
    """Return the nearest project, or raise an error that says how to start one."""
    if project := find_project():
        return project
    raise SifmanError(
        f"there is no {PROJECT_FILE} in {current_folder()} or above it",
        f"sifman init --from IMAGE; or write one with {_EXAMPLE}",
        code="no-project",
    )


def split_qualified_name(text: str) -> tuple[Path, str | None] | None:
    """Return the project file and the environment's name in FOLDER/sifman.toml[:NAME], or None for any other text."""
    match = _QUALIFIED_NAME.fullmatch(text) if PROJECT_FILE in text else None
    if not match:
        return None
    return Path(os.path.realpath(os.path.dirname(match[1])), PROJECT_FILE), match[2]


def require_image_name(name: str, location: str = "") -> None:
    """Raise an error unless a project may call an image or an environment so. `location` starts the message."""
    if not IMAGE_NAME.fullmatch(name) or name.endswith((".sif", ".simg")):
        raise SifmanError(
            f"{location}'{excerpt(name)}' is not a name: use letters, digits, '_', '.' and '-'",
            code="invalid-project",
        )


def _is_trusted(file: Path) -> bool:
    """Return whether to obey a file. A stranger's file in /tmp must not decide what `sifman run ubuntu` starts."""
    if file.parent.stat().st_mode & stat.S_IWOTH and file.lstat().st_uid not in (0, os.getuid()):
        logger.warning("ignored %s: it is not yours, and anybody can write to its folder", file)
        return False
    return True


def read_project(file: Path) -> Project:
    """Return the project that a file describes."""
    text = read_text(file)
    tables = parse_toml(text, file)
    for key, value in tables.items():
        if key not in _SECTIONS or not isinstance(value, dict):
            raise SifmanError(
                f"{location_of(key, text, file)}a project has [images] and [environments] only, not '{excerpt(key)}'",
                _EXAMPLE,
                code="invalid-project",
            )
    images = {
        name: _check_image(name, image, location=location_of(name, text, file))
        for name, image in tables.get("images", {}).items()
    }
    return Project(file=file, images=images, environments=tables.get("environments", {}))


def _check_image(name: str, image: object, *, location: str) -> str:
    """Return the image of one line under [images]. An error's message starts with `location`."""
    if not isinstance(image, str):
        raise SifmanError(
            f"{location}'{excerpt(name)}' should be an image's name in quotes; [images] can name images only",
            'put a name with a dot in quotes too: "tf2.15" = "..."',
            code="invalid-project",
        )
    require_image_name(name, location)
    try:
        parse_reference(image, patterns=True)
    except SifmanError as error:
        raise SifmanError(
            f"{location}{error}",
            "a project's images come from registries",
            code="invalid-project",
        ) from error
    return image.strip()
