"""What sifman records of the modules that it has written, and finding them again.

DIR/NAME/VERSION[.lua]                    the module file
DIR/.sifman/NAME@VERSION/module.json      what it was made from; module systems skip a hidden folder
DIR/.sifman/NAME@VERSION/site.json        only if it belongs to a site file
DIR/.sifman/NAME@VERSION/bin/COMMAND      the wrappers
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from sifman.base import client_cache, leases
from sifman.base.errors import NotFoundError, SifmanError, wrap_os_error
from sifman.base.files import in_subfolders, write_json
from sifman.base.folders import WRAPPERS, is_wrappers_folder, personal_folder
from sifman.base.json_object import JsonObject
from sifman.base.log import ignoring, logger
from sifman.base.text import excerpt, nearest
from sifman.images.session import Session
from sifman.launch.request import WrapperDefaults
from sifman.store.layout import name_hash

_FORMAT = 1
_RECORD = "module.json"
SITE_RECORD = "site.json"
_MOST_NAME_PARTS = 8
_LONGEST_NAME = 240
_FOLDER_LINKS = "module-folders"
"""The folder, in the user's own, with a link to each folder to which they have added a module."""
_NAME_PART = r"[A-Za-z0-9_][A-Za-z0-9_.+-]{0,100}"


@dataclass(frozen=True)
class Module:
    """A module that sifman writes. All its fields but `folder` are stored in module.json under these names."""

    name: str
    """The name for `module load`, such as pytorch/24.10."""
    folder: Path
    """The folder for `module use`."""
    image: str
    """The image's name, which a refresh looks up again."""
    pinned: str
    """The reference by which the wrappers start that very image."""
    commands: Sequence[str]
    syntax: str
    """The language of the module file: "tcl" or "lua"."""
    extras: WrapperDefaults
    environment: WrapperDefaults = field(default_factory=WrapperDefaults)
    """For a project's environment: the binds and variables that it had when it was pinned."""
    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """More commands, each with the program and the first arguments that it stands for."""
    description: str = ""
    """What the image says about itself."""
    is_from_shpc: bool = False
    """Whether it takes the place of a module of shpc, whose users also have the command NAME-run."""

    @property
    def family(self) -> str:
        """The module's name without its version."""
        return self.name.rpartition("/")[0]

    @property
    def version(self) -> str:
        """The last part of the module's name."""
        return self.name.rpartition("/")[2]

    @property
    def stem(self) -> str:
        """How the names of the module's own commands start, as in STEM-exec."""
        return self.family.rpartition("/")[2]

    @property
    def words_by_command(self) -> dict[str, Sequence[str]]:
        """What each of the image's commands starts, keyed by the name that users type."""
        return {**{os.path.basename(command): [command] for command in self.commands}, **self.aliases}

    @property
    def wrapper_names(self) -> list[str]:
        """The names of all the commands that the module offers."""
        own = ["exec", "shell", "run"] if self.is_from_shpc else ["exec", "shell"]
        return list(dict.fromkeys([*self.words_by_command, *(f"{self.stem}-{verb}" for verb in own)]))

    @property
    def file(self) -> Path:
        """The module file in the language that the user chose."""
        return self.lua_file if self.syntax == "lua" else self.tcl_file

    @property
    def tcl_file(self) -> Path:
        """Where the module file in Tcl is, if there is one."""
        return self.folder / self.name

    @property
    def lua_file(self) -> Path:
        """Where the module file in Lua is, if there is one."""
        return self.folder / f"{self.name}.lua"

    @property
    def hidden_folder(self) -> Path:
        """The folder with the module's record and its wrappers."""
        return self.folder / WRAPPERS / self.name.replace("/", "@")

    @property
    def bin_folder(self) -> Path:
        """The folder of the wrappers, which the module puts on PATH."""
        return self.hidden_folder / "bin"

    @property
    def record_file(self) -> Path:
        """The path of the module's record, module.json."""
        return self.hidden_folder / _RECORD

    @property
    def site_record_file(self) -> Path:
        """The path of site.json, which exists if `site apply` looks after the module."""
        return self.hidden_folder / SITE_RECORD

    @property
    def holder(self) -> str:
        """The name under which the module holds its image. Stores record its hash, so it must never change."""
        return f"module {os.path.realpath(self.folder)}/{self.name}"

    def changing(self) -> AbstractContextManager[None]:
        """Return the lease under which the module's files and its hold change, so that all are of one image."""
        return leases.changing(self.folder / self.hidden_folder.name, seconds=leases.LONG_WORK_SECONDS)


def list_modules(folder: str | None, session: Session) -> list[Module]:
    """Return the modules in one folder, or else in all that this user has added to or has on MODULEPATH."""
    folders = [Path(os.path.abspath(folder))] if folder else _known_folders(session)
    return [module for modules_folder in folders for module in _modules_in(modules_folder)]


def find_modules(name: str, folder: str | None, session: Session) -> list[Module]:
    """Return the modules that have a name, of which there is at least one. A name without a version fits them all."""
    all_modules, name = list_modules(folder, session), name.strip().strip("/")
    if matching := [module for module in all_modules if name in (module.name, module.family)]:
        return matching
    problem = f"sifman has made no module {excerpt(name)}"
    if similar := nearest(name, [module.name for module in all_modules], 3):
        problem += f"; the nearest is {similar[0]}"
    raise NotFoundError(problem, "sifman module ls, or --dir", code="no-such-module")


def loaded_module_of(pinned: str, search_path: Sequence[str]) -> str | None:
    """Return the name of the first loaded module that starts an image. The wrappers of release 0.1.0 name none."""
    for folder in filter(is_wrappers_folder, map(Path, search_path)):
        with ignoring(SifmanError):
            module = _read_record(folder.with_name(_RECORD), folder.parents[2])
            if module.pinned == pinned:
                return module.name
    return None


def reread(module: Module) -> Module:
    """Return the module as its record has it now."""
    if not client_cache.modified_ns(module.record_file):
        raise NotFoundError(
            f"somebody has just removed the module {module.name}", "sifman module ls", code="no-such-module"
        )
    return _read_record(module.record_file, module.folder)


def require_module_name(name: str, *, option: str = "") -> str:
    """Return the name if both module systems can take it. If not, raise an error, which names any `option` for it."""
    is_well_formed = re.fullmatch(rf"{_NAME_PART}(/{_NAME_PART}){{0,{_MOST_NAME_PARTS - 1}}}", name)
    if not is_well_formed or len(name) > _LONGEST_NAME or name.endswith((".lua", "/default")):
        raise SifmanError(
            f"'{excerpt(name)}' cannot be a module's name",
            f"{option} NAME/VERSION, of letters, digits and _ . + -".lstrip(),
            code="invalid-name",
        )
    return name


def save_record(module: Module, session: Session) -> None:
    """Write the module's record, and remember its folder, so that later commands find it without `--dir`."""
    fields = {"format": _FORMAT, **asdict(module)}
    del fields["folder"]
    if not (module.environment.binds or module.environment.env):
        del fields["environment"]
    for key in ("aliases", "description", "is_from_shpc"):
        if not fields[key]:
            del fields[key]
    write_json(module.record_file, fields, mode=module.hidden_folder.stat().st_mode & 0o664)
    with ignoring(OSError):
        link = personal_folder(session.environ) / _FOLDER_LINKS / name_hash(str(module.folder))
        link.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            link.symlink_to(module.folder)


def _modules_in(folder: Path) -> Iterator[Module]:
    for file in in_subfolders(folder / WRAPPERS, _RECORD):
        try:
            yield _read_record(file, folder)
        except SifmanError as error:
            logger.warning("skipped a module: %s", error)


def _read_record(file: Path, folder: Path) -> Module:
    with wrap_os_error(f"read {file}"):
        record = JsonObject.parse(file.read_bytes(), str(file))
    if record.get("format", int) != _FORMAT:
        raise SifmanError(f"{file} is from a newer sifman", code="newer-format")
    return Module(
        name=require_module_name(record.get("name", str)),
        folder=folder,
        image=record.get("image", str),
        pinned=record.get("pinned", str),
        commands=record.texts("commands"),
        syntax=record.get("syntax", str),
        extras=WrapperDefaults.read(record.child("extras")),
        environment=WrapperDefaults.read(record.child("environment")),
        aliases={name: record.child("aliases").texts(name) for name in record.child("aliases").fields},
        description=record.get("description", str, ""),
        is_from_shpc=record.get("is_from_shpc", bool, False),
    )


def _known_folders(session: Session) -> list[Path]:
    """Return the folders on MODULEPATH, the setting's, and those that the user has added to, each of them once."""
    on_module_path = [Path(entry) for entry in session.environ.get("MODULEPATH", "").split(":") if os.path.isabs(entry)]
    links = sorted(personal_folder(session.environ).glob(f"{_FOLDER_LINKS}/*"))
    remembered = [link.readlink() for link in links if link.is_symlink()]
    folders = [*on_module_path, session.settings.module_dir, *remembered]
    return sorted({os.path.realpath(folder): folder for folder in folders}.values())
