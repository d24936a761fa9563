"""Writing the record from which the launcher (`sifman/_launcher`) repeats a start.

A record must watch every file that the plan was made from. Python reports each file that is opened, each folder that is
listed and each program that is started, so those need no list that could fall out of date. What the planner only asks
the existence of is named in `_tested_paths`.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from sifman._launcher.call import Call
from sifman._launcher.files import links_in, shape_of, version_of
from sifman._launcher.paths import KERNEL_FOLDERS, SCANNED_ENTRIES, is_within
from sifman._launcher.record import Record, is_young, records_folder
from sifman.base.errors import SifmanError
from sifman.base.files import private_opener
from sifman.base.folders import private_folder
from sifman.base.log import ignoring
from sifman.base.project import PROJECT_FILE
from sifman.base.reference import Archive, parse_origin
from sifman.base.settings import site_file, user_file
from sifman.base.text import is_utf8
from sifman.container.prepare import Launch
from sifman.launch import literal, sandbox
from sifman.launch.host import Host
from sifman.launch.mount_method import helper_folders
from sifman.launch.mount_plan import working_directory
from sifman.launch.plan import Plan
from sifman.launch.request import ExecRequest
from sifman.launch.variables import INJECTORS
from sifman.store.store import StoredImage

_MOST_LINKS = 100
"""With more links in the working directory, as in a workflow's task folder, a record would cost more than it saves."""


class Recorder:
    """Watches what this process reads from now on, and then records its start.

    Only a process that is about to become the runtime may make one, because Python cannot remove an audit hook.
    """

    def __init__(self, call: Call) -> None:
        self._call = call
        self._versions: dict[str, tuple[int, ...]] = {}
        sys.addaudithook(self._notice)

    def record(
        self, launch: Launch, request: ExecRequest, *, arguments: int, is_shared: bool, usage: bytes | None = None
    ) -> None:
        """Write the record of a start, unless the launcher could not be sure of repeating it rightly.

        `arguments` is how many words at the end of the call are the program's arguments. `is_shared` says that the
        start has got its shared mount. `usage` is what the site is told of it.
        """
        name = self._call.record_names().get(len(self._call.words) - arguments)
        links = links_in(".", SCANNED_ENTRIES)
        if not name or len(links) > _MOST_LINKS or request.workdir or not _is_repeatable(launch):
            return
        with ignoring(OSError, SifmanError):  # without a record, the next start is planned too
            for path in _tested_paths(launch):
                self._watch(path)
            without_arguments = replace(request, command=request.command[: len(request.command) - arguments])
            record = self._describe(launch, without_arguments, links, is_shared=is_shared, usage=usage)
            if record:
                _write(name, record)

    def _describe(
        self, launch: Launch, request: ExecRequest, links: list[str], *, is_shared: bool, usage: bytes | None
    ) -> Record | None:
        """Return the record of a request that has no arguments, or None if its plan has something to say."""
        host = _WatchedHost(launch.setup.host)
        plan = replace(launch, setup=replace(launch.setup, host=host)).plan_for(request)
        if plan.notes or not all(map(is_utf8, request.command)):
            return None
        binds = plan.mount_plan.binds
        for path in (*map(str, _image_paths(launch)), *(bind.source for bind in binds)):
            host.resolve(path)

        shared_mount = plan.shared_mount if is_shared else None
        plan = plan.on_shared_mount() if shared_mount else plan
        changes, copies = _changes_and_copies(plan, self._call.environ)
        return Record(
            argv=plan.argv,
            takes_arguments=bool(request.command),
            changes=changes,
            copies=copies,
            shared_mount=(shared_mount.address, shared_mount.order.mount_point) if shared_mount else None,
            layer_keeper=shared_mount.layer.address if shared_mount and shared_mount.layer else None,
            uses=[_use_of(stored) for stored in launch.source.stored_files],
            versions=dict(self._versions),
            shapes=host.shapes,
            workdir=working_directory(launch.setup.environ),
            links=links,
            mounted=[*KERNEL_FOLDERS, *(bind.destination for bind in binds)],
            replaced=[bind.destination for bind in binds if bind.source != bind.destination],
            usage=usage,
        )

    def _notice(self, event: str, details: tuple[Any, ...]) -> None:
        """Take the version of a file just before it is read, so that no change between the two can be missed."""
        is_read = event == "open" and not details[2] & (os.O_WRONLY | os.O_RDWR | os.O_DIRECTORY)
        if (is_read or event in ("os.listdir", "subprocess.Popen")) and isinstance(details[0], (str, os.PathLike)):
            self._watch(os.fspath(details[0]))

    def _watch(self, path: str) -> None:
        if path not in self._versions and not _is_kernel_file(path):
            self._versions[path] = ()  # taking its version opens it, which is noticed too
            self._versions[path] = version_of(path)


class _WatchedHost(Host):
    """A fresh look at the node's files, which notes the shape of each path that it is asked about."""

    def __init__(self, earlier: Host) -> None:
        super().__init__(like=earlier)
        self.shapes: dict[str, str] = {}

    def exists(self, path: str) -> bool:
        self._note(path)
        return super().exists(path)

    def may_lead_elsewhere(self, folder: str, name: str) -> bool:
        self._note(f"{folder}/{name}")
        return super().may_lead_elsewhere(folder, name)

    def _note(self, path: str) -> None:
        self.probe([path])
        if path not in self.shapes and path not in self.unresponsive:
            self.shapes[path] = shape_of(path)


def _is_kernel_file(path: str) -> bool:
    """Return whether a path is a device or one of the kernel's reports. /dev/shm holds ordinary files, even images."""
    return any(is_within(path, folder) for folder in KERNEL_FOLDERS) and not is_within(path, "/dev/shm")


def _is_repeatable(launch: Launch) -> bool:
    """Return whether a record could tell when the image has changed, and would hold no variable's value in disguise."""
    source, runtime = launch.source, launch.plan.runtime
    return not (
        source.container.path.is_dir()
        or isinstance(parse_origin(source.name), Archive)
        or launch.setup.host.unresponsive
        or not all(literal.survives(variable.value, runtime) for variable in launch.plan.variables.injected.values())
    )


def _tested_paths(launch: Launch) -> Iterator[str]:
    """Yield the files and folders that a start depends on although the planner need not have opened them."""
    workdir, runtime, environ = Path.cwd(), launch.plan.runtime, launch.setup.environ
    yield from (str(site_file(environ)), str(user_file(environ)))
    yield from (str(folder / PROJECT_FILE) for folder in (workdir, *workdir.parents))
    # A program that appears in one of these, or a signal shim that vanishes, changes the folder.
    ahead_of_path, behind_path = helper_folders(runtime)
    yield from (folder or "." for folder in (*ahead_of_path, *os.get_exec_path(environ), *behind_path))
    yield from filter(None, [runtime.variable("CONFIG_FILE", environ)])
    yield from (str(path.with_name(sandbox.READY_FILE)) for path in _image_paths(launch) if path.is_dir())


def _image_paths(launch: Launch) -> list[Path]:
    """Return the file or sandbox of the image, and that of its package layer if it has one."""
    image = launch.image
    return [image.path, image.layer.path] if image.layer else [image.path]


def _use_of(image: StoredImage) -> tuple[str, str]:
    """Return a stored image's use marker, which is "" in a read-only store, and the folder of its removal's lease."""
    store, digest = image.store, image.record.digest
    marker = store.marker(digest, "started")
    return str(marker) if os.access(marker, os.W_OK) else "", str(store.removal_lease_folder(digest))


def _changes_and_copies(plan: Plan, caller_environ: Mapping[str, str]) -> tuple[dict[str, str | None], dict[str, str]]:
    """Return the fields of these names for a record."""
    environment = plan.environment
    changes: dict[str, str | None] = dict.fromkeys(caller_environ.keys() - environment.keys())
    copies = {}
    names_by_value = {value: name for name, value in caller_environ.items()}
    for name, value in environment.items() - caller_environ.items():
        if name.startswith(INJECTORS) and value in names_by_value:
            copies[name] = names_by_value[value]
        else:
            changes[name] = value
    return changes, copies


def _write(name: str, record: Record) -> None:
    """Write a record, and remove those that are too old to serve."""
    folder = Path(records_folder())
    private_folder(folder.parents[1])
    folder.mkdir(mode=0o700, exist_ok=True)
    with os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):  # many ranks may be doing this
                if not is_young(entry.stat()):
                    os.unlink(entry)
    draft = folder / f"{name}.{os.getpid()}"
    with open(draft, "wb", opener=private_opener) as file:  # it is not flushed, since it is void after a crash
        file.write(record.to_bytes())
    draft.replace(folder / name)
