"""What sifman records of the modules that it has written, and finding them again.

DIR/NAME/VERSION[.lua]                    the module file
DIR/.sifman/NAME@VERSION/module.json      what it was made from; module systems skip a hidden folder
DIR/.sifman/NAME@VERSION/bin/COMMAND      the wrappers
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path

from sifman.base import client_cache, leases
from sifman.base.errors import NotFoundError, SifmanError, wrap_os_error
from sifman.base.files import write_json
from sifman.base.folders import WRAPPERS, personal_folder
from sifman.base.json_object import JsonObject
from sifman.base.log import ignoring, logger
from sifman.base.settings import Settings
from sifman.base.text import excerpt, nearest
from sifman.images.session import Session
from sifman.launch.plan import WrapperDefaults
from sifman.store.layout import hashed

_FORMAT = 1
_RECORD = "module.json"
_PART = r"[A-Za-z0-9_][A-Za-z0-9_.+-]{0,100}"


@dataclass(frozen=True)
class Module:
    name: str
    folder: Path
    image: str
    pinned: str
    commands: Sequence[str]
    syntax: str
    extras: WrapperDefaults

    @property
    def file(self) -> Path:
        return self.files[self.syntax == "lua"]

    @property
    def files(self) -> tuple[Path, Path]:
        return self.folder / self.name, self.folder / f"{self.name}.lua"

    @property
    def own(self) -> Path:
        return self.folder / WRAPPERS / self.name.replace("/", "@")

    @property
    def record(self) -> Path:
        return self.own / _RECORD

    def changing(self) -> AbstractContextManager[None]:
        """Return the claim under which the module's files and its hold change, so that all are of one image."""
        return leases.changing(self.folder / self.own.name, seconds=leases.LONG_WORK_SECONDS)

    @property
    def holder(self) -> str:
        return f"module {os.path.realpath(self.folder)}/{self.name}"


def modules(folder: str | None = None) -> list[Module]:
    """In one folder, or in all that this user has added to or has on MODULEPATH."""
    places = [Path(os.path.abspath(folder))] if folder else _known_folders(Session.open(os.environ).settings)
    return [module for place in places for module in _modules_in(place)]


def reread(module: Module) -> Module:
    """Return the module as its record has it now."""
    if not client_cache.modified_ns(module.record):
        raise NotFoundError(
            f"somebody has just removed the module {module.name}", "sifman module ls", code="no-such-module"
        )
    return _read_file(module.record, module.folder)


def require_name(name: str) -> str:
    if not re.fullmatch(rf"{_PART}(/{_PART}){{0,2}}", name) or name.endswith((".lua", "/default")):
        raise SifmanError(
            f"'{excerpt(name)}' cannot be a module's name",
            "--name NAME/VERSION, of letters, digits and _ . + -",
            code="invalid-name",
        )
    return name


def named(name: str, folder: str | None) -> list[Module]:
    every, name = modules(folder), name.strip().strip("/")
    found = [module for module in every if name in (module.name, module.name.rpartition("/")[0])]
    if not found:
        close = nearest(name, [module.name for module in every], 3)
        problem = f"sifman has made no module {excerpt(name)}" + (f"; the nearest is {close[0]}" if close else "")
        raise NotFoundError(problem, "sifman module ls, or --dir", code="no-such-module")
    return found


def save(module: Module) -> None:
    fields = {"format": _FORMAT, **asdict(module)}
    del fields["folder"]
    write_json(module.record, fields, mode=module.own.stat().st_mode & 0o664)
    _remember(module.folder)


def _modules_in(folder: Path) -> Iterator[Module]:
    for file in sorted((folder / WRAPPERS).glob(f"*/{_RECORD}")):
        try:
            yield _read_file(file, folder)
        except SifmanError as error:
            logger.warning("skipped a module: %s", error)


def _read_file(file: Path, folder: Path) -> Module:
    with wrap_os_error(f"read {file}"):
        record = JsonObject.parse(file.read_bytes(), str(file))
    if record.get("format", int) != _FORMAT:
        raise SifmanError(f"{record.what} is from a newer sifman", code="newer-format")
    name, image, pinned, syntax = (record.get(key, str) for key in ("name", "image", "pinned", "syntax"))
    extras = WrapperDefaults.read(record.child("extras"))
    return Module(require_name(name), folder, image, pinned, record.texts("commands"), syntax, extras)


def _remember(folder: Path) -> None:
    with ignoring(OSError):
        link = personal_folder(os.environ) / "module-folders" / hashed(str(folder))
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(folder)


def _known_folders(settings: Settings) -> list[Path]:
    links = (link for link in sorted(personal_folder(os.environ).glob("module-folders/*")) if link.is_symlink())
    on_path = (Path(item) for item in os.environ.get("MODULEPATH", "").split(":") if os.path.isabs(item))
    folders = [*on_path, settings.module_dir, *(Path(os.readlink(link)) for link in links)]
    return sorted({os.path.realpath(folder): folder for folder in folders}.values())
