"""Building an environment's package layer from its lock. Nothing is resolved here.

Each Python package is a segment of its own. A new layer borrows the segments that an earlier one has, so after
`sifman add` only the new packages are installed, compiled and compressed.
"""

from __future__ import annotations

import csv
import json
import os
import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name

from sifman.base.errors import SifmanError
from sifman.base.expansion import expand_variables
from sifman.base.files import sha256_hex
from sifman.base.leases import LONG_WORK_SECONDS
from sifman.base.log import logger
from sifman.base.oci import ImageConfig, OciImage, digest_of
from sifman.base.text import format_count, format_list, format_size
from sifman.builder.conda_file import conda_name
from sifman.environments import venv
from sifman.environments.addresses import with_secrets
from sifman.environments.installers.choice import choose_installer
from sifman.environments.installers.protocol import Installation, Installer
from sifman.environments.interpreter import Python
from sifman.environments.lock import LockedPackage, PlatformLock
from sifman.environments.workspace import Workspace
from sifman.images.ingest import add_package_layer, packing_for
from sifman.images.reuse import stored_segments
from sifman.launch.package_layer import COMMANDS_LABEL, PACKAGES_LABEL, PREFIX_LABEL
from sifman.sif.borrowing import DamagedSegmentError
from sifman.sif.package_layer import LayerFiles
from sifman.sif.segments import Segment
from sifman.store.layout import name_hash
from sifman.store.store import StoredImage

_BUILDER = 1
"""Goes up when the same lock should be built again."""
_COMMAND_NAME = re.compile(r"\w[\w.+-]*", re.ASCII)


def find_layer(workspace: Workspace, lock: PlatformLock) -> StoredImage | None:
    """Return the stored layer for this lock on this base, whoever has built it, if there is one."""
    stores, platform = workspace.session.stores, str(workspace.session.platform)
    keys = [_layer_key(workspace, lock, private=private) for private in {False, workspace.is_private}]
    for store in stores.all:
        for key in keys:
            if layer := stores.built_image(store, key, platform):
                return layer
    return None


def ensure_layer(workspace: Workspace, lock: PlatformLock) -> StoredImage:
    """Return the layer for a lock, after building it if need be. Of many who want the same one, one builds it."""
    if layer := find_layer(workspace, lock):
        return layer
    session, key = workspace.session, _layer_key(workspace, lock, private=workspace.is_private)
    store = session.stores.privacy.destination_for(private=workspace.is_private)
    activity = f"building the environment {workspace.spec.name}"
    with store.disk.lease(
        f"building-{name_hash(key)}", activity, seconds=LONG_WORK_SECONDS, until=lambda: find_layer(workspace, lock)
    ):
        if layer := find_layer(workspace, lock):
            return layer
        began = time.monotonic()
        layer = _build(workspace, lock)
        store.record_index(key, str(session.platform), layer.record.digest)
    count, size = format_count(len(lock.versions), "package"), format_size(layer.record.size)
    logger.info("stored %s in one file of %s, in %.1f s", count, size, time.monotonic() - began)
    return layer


def _build(workspace: Workspace, lock: PlatformLock) -> StoredImage:
    if workspace.declaration.conda:
        return _build_conda(workspace, lock)
    if lock.packages or workspace.declaration.paths or workspace.base.container.which("python3", "python"):
        return _build_venv(workspace, lock)
    folder = workspace.steps.new_folder("environment")  # a project may want only apt packages, variables or binds
    (folder / "bin").mkdir()
    return _commit(workspace, lock, LayerFiles(folder, workspace.prefix, {}), {}, {}, [])


def _layer_key(workspace: Workspace, lock: PlatformLock, *, private: bool) -> str:
    conda = workspace.declaration.conda
    fields = {
        "kind": "environment",
        "builder": _BUILDER,
        "base": workspace.base.pinned_reference.rpartition("@")[2],
        "packages": [_segment_name(workspace, package) for package in lock.packages],
        "conda": [package.sha256 for package in lock.conda],
        "variables": conda.variables if conda else {},
        "private": private,
    }
    return digest_of(json.dumps(fields, sort_keys=True).encode())


def _segment_name(workspace: Workspace, package: LockedPackage) -> str:
    """Return what identifies a package's installed files. It can never be the digest of an image's layer."""
    identity = [_BUILDER, workspace.base.container.key, package.name, package.version, package.hashes, package.url]
    return f"package:{sha256_hex(json.dumps(identity))}"


# A virtual environment over the base's Python.


def _build_venv(workspace: Workspace, lock: PlatformLock, damaged: Collection[Path] = ()) -> StoredImage:
    session, python, steps = workspace.session, workspace.base_python, workspace.new_venv()
    folder = steps.environment
    assert folder
    names = {package.name: _segment_name(workspace, package) for package in lock.packages}
    deflate = packing_for(session).deflate
    borrowed = stored_segments(names.values(), session.stores, deflate, private=workspace.is_private, skip=damaged)
    missing = [package for package in lock.packages if names[package.name] not in borrowed]
    if any(package.compiles and steps.indexes.builds_without_isolation(package.name) for package in missing):
        borrowed, missing = {}, list(lock.packages)  # such a build may import any of the others
    if missing:
        _install(workspace, choose_installer(steps, python), lock, missing, into=folder)

    owned = _files_by_package(folder, python)
    if lost := [package.name for package in missing if package.name not in owned]:
        raise SifmanError(f"the installer did not install {format_list(lost)}", code="build-step-failed")
    present = {*(path for paths in owned.values() for path in paths), *_paths_in(borrowed, workspace.prefix)}
    commands = [os.path.basename(path) for path in present if os.path.dirname(path) == "bin"]
    commands += ["python", "python3", "pip", *venv.adopt_base_files(folder, workspace.prefix, python, present)]
    files = LayerFiles(folder, workspace.prefix, {names[package.name]: owned[package.name] for package in missing})
    try:
        return _commit(workspace, lock, files, borrowed, {"VIRTUAL_ENV": workspace.prefix}, commands)
    except DamagedSegmentError as error:
        logger.warning("%s, so nothing is taken from it", error)
        return _build_venv(workspace, lock, [*damaged, error.file])


def _install(
    workspace: Workspace, installer: Installer, lock: PlatformLock, packages: Sequence[LockedPackage], into: Path | None
) -> None:
    """Install some of a lock's packages in as few calls as will do: first the wheels, then what must be compiled."""
    indexes = workspace.steps.indexes.opening({package.index for package in lock.packages if package.index})
    environ = workspace.session.environ
    declared = [expand_variables(dependency.url, environ) for dependency in workspace.declaration.dependencies]
    groups: dict[tuple[bool, bool, bool], list[str]] = defaultdict(list)
    for package in packages:
        sees_environment = package.compiles and indexes.builds_without_isolation(package.name)
        address = (workspace.spec.root / package.path).as_uri() if package.path else with_secrets(package.url, declared)
        requirement = (
            f"{package.name} @ {address}" if package.path or package.url else f"{package.name}=={package.version}"
        )
        line = " ".join([requirement, *(f"--hash={digest}" for digest in package.hashes)])
        groups[sees_environment, package.compiles, package.is_from_repository].append(line)

    logger.info("installing %s", format_list([f"{package.name} {package.version}" for package in packages]))
    if compiled := [package.name for package in packages if package.compiles]:
        logger.info("there is no wheel of %s, so it is built inside the base", format_list(compiled))
    for (sees_environment, _, _), lines in sorted(groups.items()):
        installer.install(Installation(lines=lines, indexes=indexes, into=into, is_isolated=not sees_environment))


def _files_by_package(folder: Path, python: Python) -> dict[str, set[str]]:
    """Return the files of each installed package with their bytecode, relative to the folder and keyed by its name."""
    site_packages = folder / python.site_packages
    owned: dict[str, set[str]] = {}
    bytecode = defaultdict(list)
    for file in site_packages.rglob("*.pyc"):
        bytecode[f"{file.parent.parent}/{file.name.partition('.')[0]}.py"].append(str(file))
    for record in site_packages.glob("*.dist-info/RECORD"):
        with open(record, encoding="utf-8", newline="") as rows:
            listed = [os.path.normpath(site_packages / row[0]) for row in csv.reader(rows) if row]
        paths = (path for source in listed for path in (source, *bytecode.get(source, ())))
        name = canonicalize_name(record.parent.name.partition("-")[0])
        owned[name] = {path.removeprefix(f"{folder}/") for path in paths if _is_file_in(path, folder)}
    return owned


def _is_file_in(path: str, folder: Path) -> bool:
    return path.startswith(f"{folder}/") and os.path.isfile(path) and not os.path.islink(path)


def _paths_in(segments: Mapping[str, Segment], prefix: str) -> Iterator[str]:
    for segment in segments.values():
        yield from (os.fsdecode(entry.path)[len(prefix) :] for entry in segment.listing.entries)


# A conda environment, which has its own Python if it has any.


def _build_conda(workspace: Workspace, lock: PlatformLock) -> StoredImage:
    conda, prefix = workspace.declaration.conda, workspace.conda_prefix(lock.conda)
    assert conda
    folder = prefix.folder
    commands = list(_conda_commands(folder, conda.specs))
    if (folder / "bin/python").exists():
        steps = replace(workspace.steps, environment=folder)
        python = steps.probe_environment()
        if lock.packages:
            before = set(os.listdir(folder / "bin"))
            _install(workspace, choose_installer(steps, python), lock, lock.packages, into=None)
            commands += set(os.listdir(folder / "bin")) - before
        venv.write_startup(folder, workspace.prefix, python, sees_base=False)
        commands += ["python", "python3"]
    prefix.compile_modules()

    variables = {**prefix.variables(), **conda.variables}
    own_folders = [path for path in variables["PATH"].split(":") if path not in workspace.base.container.search_path]
    files = LayerFiles(folder, workspace.prefix, {})
    return _commit(workspace, lock, files, {}, {**variables, "PATH": ":".join(own_folders)}, commands)


def _conda_commands(folder: Path, specs: Sequence[str]) -> Iterator[str]:
    """Yield the programs of the packages that were asked for. Their dependencies bring hundreds more."""
    asked = set(map(conda_name, specs))
    for listing in folder.glob("conda-meta/*.json"):
        if listing.name.rsplit("-", 2)[0] in asked:
            paths = json.loads(listing.read_bytes()).get("files", ())
            yield from (os.path.basename(path) for path in paths if os.path.dirname(path) == "bin")


def _commit(
    workspace: Workspace,
    lock: PlatformLock,
    files: LayerFiles,
    borrowed: Mapping[str, Segment],
    variables: Mapping[str, str],
    commands: Sequence[str],
) -> StoredImage:
    base, prefix, session = workspace.base, workspace.prefix, workspace.session
    assert base.stored
    search_path = f"{venv.project_prefix(prefix)}/bin:{variables.get('PATH') or f'{prefix}/bin'}"
    labels = {
        PREFIX_LABEL: prefix,
        PACKAGES_LABEL: " ".join(f"{name}=={version}" for name, version in sorted(lock.versions.items())),
        COMMANDS_LABEL: " ".join(sorted(set(filter(_COMMAND_NAME.fullmatch, commands)))),
    }
    description = OciImage.built_now(
        origin=base.stored.record.origin,
        digest=base.stored.record.digest,
        platform=session.platform,
        config=ImageConfig().changed(env={**variables, "PATH": search_path}, Labels=labels),
    )
    private = workspace.is_private
    return add_package_layer(session, description, files, borrowed, base=base.pinned_reference, private=private)
