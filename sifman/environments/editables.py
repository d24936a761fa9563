"""Installing the project itself and its other folders. They belong to one checkout, so they are no part of a layer.

Each installation is a few small files in a folder of the checkout, which only `sync --reinstall` replaces. Any other
change makes a new folder beside it, because a queued job or a module may still name the old one.
"""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from sifman.base.errors import wrap_os_error
from sifman.base.files import DRAFT_PREFIX, discard_dead_drafts, discard_tree, set_mode, sha256_hex
from sifman.base.log import logger
from sifman.base.process_id import owner_token
from sifman.base.text import format_list
from sifman.environments import venv
from sifman.environments.dependencies import Dependency, absolute_path
from sifman.environments.folder import environment_folder, make_environment_folder
from sifman.environments.installers.choice import choose_installer
from sifman.environments.installers.protocol import Installation
from sifman.environments.local_projects import build_hash
from sifman.environments.lock import PlatformLock
from sifman.environments.workspace import Workspace
from sifman.images.local import LocalImage
from sifman.launch.binds import Bind


def local_folders(workspace: Workspace, lock: PlatformLock) -> dict[str, Path]:
    """Return the folder of each package that is installed from disk, keyed by the package's name."""
    folders = {folder.name: absolute_path(folder.path, workspace.spec.root) for folder in lock.editable}
    project = workspace.declaration.project
    return {**folders, project.name: project.path} if project and project.path else folders


def ensure_editables(workspace: Workspace, lock: PlatformLock, image: LocalImage, *, reinstall: bool) -> list[Bind]:
    """Return the binds that bring the editable packages into the environment `image`, after installing them."""
    folders = local_folders(workspace, lock)
    if not folders:
        return []
    identity = {
        "base": workspace.base.container.key,
        "python": next((package.version for package in lock.conda if package.name == "python"), ""),
        "folders": {str(folder): build_hash(folder, workspace.files) for folder in folders.values()},
    }
    key = sha256_hex(json.dumps(identity, sort_keys=True))[:16]
    target = environment_folder(workspace.spec) / f"editable-{key}"
    if reinstall or not target.is_dir():
        logger.info("installing %s as editable", format_list(sorted(folders)))
        installed = install_folders(workspace, image, folders, editable=True)
        with wrap_os_error(f"write {target}"):
            make_environment_folder(workspace.spec)
            _move_into_place(installed, target)
    sources = [Bind(str(folder), str(folder), "an editable package") for folder in folders.values()]
    return [Bind(str(target), venv.project_prefix(workspace.prefix), "the editable packages", ("ro",)), *sources]


def install_folders(workspace: Workspace, image: LocalImage, folders: Mapping[str, Path], *, editable: bool) -> Path:
    """Build the packages inside the finished environment, and return the scratch folder into which they went."""
    steps = replace(workspace.steps, image=image, project_paths=[*workspace.steps.project_paths, *folders.values()])
    python = steps.probe_environment() if workspace.declaration.conda else workspace.base_python
    installed = steps.new_folder("project")
    venv.make_prefix(installed, python)
    installer = choose_installer(steps, python)
    # setuptools leaves a folder `build`, from which a later copy would take modules that have since been deleted.
    litter = [path / "build" for path in folders.values() if not editable and not (path / "build").exists()]
    try:
        for is_isolated in (True, False):
            names = [name for name in folders if steps.indexes.builds_without_isolation(name) != is_isolated]
            lines = [Dependency(path=folders[name]).line() if editable else folders[name].as_uri() for name in names]
            if lines:
                installer.install(
                    Installation(
                        lines, steps.indexes, into=installed, is_isolated=is_isolated, rebuilt=list(filter(None, names))
                    )
                )
    finally:
        for folder in litter:
            discard_tree(folder)
    return installed


def _move_into_place(installed: Path, target: Path) -> None:
    """Copy a folder beside its target, and rename it. Whoever can read the target's parent can read all of it."""
    discard_dead_drafts(target.parent)
    draft, old = target.with_name(owner_token(DRAFT_PREFIX)), target.with_name(owner_token(DRAFT_PREFIX))
    try:
        _copy_tree(installed, draft, allowed_bits=target.parent.stat().st_mode & 0o2775)
        if target.exists():
            target.rename(old)
        draft.rename(target)
    finally:
        if old.exists() and not target.exists():  # a queued job may still name it
            old.rename(target)
        discard_tree(draft)
        discard_tree(old)


def _copy_tree(source: Path, target: Path, *, allowed_bits: int) -> None:
    """Copy a folder without uv's lock. `shutil.copytree` would go on after an error, and hide its cause in a list."""
    for path in (source, *source.rglob("*")):
        copy = target / path.relative_to(source)
        if path.is_symlink():
            copy.symlink_to(os.readlink(path))
        elif path.is_dir():
            copy.mkdir()
            set_mode(copy, allowed_bits)
        elif path.name != ".lock":
            shutil.copy2(path, copy)
            set_mode(copy, allowed_bits & (0o775 if os.access(copy, os.X_OK) else 0o664))
