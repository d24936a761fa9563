"""`init`, `add` and `remove`: the changes that sifman makes to a project's own files."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

import tomlkit

from sifman.base.environment_spec import EnvironmentSpec
from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.folders import current_folder
from sifman.base.leases import changing
from sifman.base.log import logger
from sifman.base.pasted import strip_pasted
from sifman.base.project import PROJECT_FILE, read_project, require_image_name
from sifman.base.text import excerpt
from sifman.base.textfile import with_plain_spaces
from sifman.environments.files import ProjectFiles, toml_document
from sifman.environments.lists import pyproject
from sifman.environments.lists.table import kind_of, read_declaration
from sifman.environments.locking import require_usable_base
from sifman.environments.sync import Changes, SyncOptions, sync_environment
from sifman.images.session import Session

_OTHER_LISTS = ("requirements.txt", "environment.yml", "environment.yaml")
_NEW_PYPROJECT = '[project]\nname = "{name}"\nversion = "0.1.0"\ndependencies = []\n'


def init_environment(base: str, session: Session, *, name: str, packages: str | None) -> EnvironmentSpec:
    """Declare an environment in the working directory's project file, and return it. Nothing is downloaded."""
    folder, base, files = current_folder(), strip_pasted(base), ProjectFiles()
    file = folder / PROJECT_FILE
    require_image_name(name)
    with changing(file), wrap_os_error(f"write {file}"):
        project = read_project(file) if file.exists() else None
        if project and (name in project.environments or name in project.images):
            raise SifmanError(
                f"{file} has '{name}' already", "edit it there; or --name, for a second one", code="already-in-project"
            )
        require_usable_base(project.images.get(base, base) if project else base, session)
        package_list = Path(os.path.abspath(packages)) if packages else _find_package_list(folder, files)
        if package_list:
            read_declaration(EnvironmentSpec(file, name, base, packages=package_list), files)
        else:
            package_list = _new_package_list(folder, files)

        document = toml_document(files.read_if_there(file), file)
        environments = document.setdefault("environments", tomlkit.table(is_super_table=True))
        environments[name] = {"base": base, "packages": os.path.relpath(package_list, folder)}
        files.edit(file, tomlkit.dumps(document))
        is_list_new = not package_list.exists()
        files.save_edits()
    if is_list_new:
        logger.info("wrote %s, because the project had no list of packages", package_list.name)
    return read_project(file).environment(name)


def add_packages(
    spec: EnvironmentSpec, requirements: Sequence[str], session: Session, options: SyncOptions, *, for_pip: bool
) -> Changes:
    """Add requirements to an environment's package list, and sync. `for_pip` picks an environment.yml's pip section."""

    def edit(spec: EnvironmentSpec, files: ProjectFiles) -> None:
        file = _package_list_of(spec)
        kind = kind_of(file)
        add = kind.add_for_pip if for_pip and kind.add_for_pip else kind.add
        for typed in requirements:
            requirement = with_plain_spaces(typed)
            if not requirement.strip() or not requirement.isprintable():
                raise SifmanError(f"'{excerpt(typed)}' is not a requirement", code="invalid-requirement")
            files.edit(file, add(files.read(file), requirement, file))

    return sync_environment(spec, session, options, edit)


def remove_packages(spec: EnvironmentSpec, names: Sequence[str], session: Session, options: SyncOptions) -> Changes:
    """Remove packages from an environment's package list, and sync."""

    def edit(spec: EnvironmentSpec, files: ProjectFiles) -> None:
        file = _package_list_of(spec)
        for name in names:
            text = files.read(file)
            shorter = kind_of(file).remove(text, name, file)
            if shorter == text:
                raise SifmanError(
                    f"{file} does not list '{excerpt(name)}' among its own dependencies",
                    "edit the file, if it is in an extra, a group or an included file",
                    code="not-in-project",
                )
            files.edit(file, shorter)

    return sync_environment(spec, session, options, edit)


def _package_list_of(spec: EnvironmentSpec) -> Path:
    if not spec.packages:
        raise SifmanError(
            f"the environment {spec.name} has no list of packages",
            f'a line packages = "requirements.txt" in {spec.project_file}',
            code="invalid-project",
        )
    return spec.packages


def _find_package_list(folder: Path, files: ProjectFiles) -> Path | None:
    """Return the file that lists the project's packages. A pyproject.toml that lists none comes last."""
    by_name = {path.name.lower(): path for path in sorted(folder.iterdir()) if path.is_file()}
    other = next((by_name[name] for name in _OTHER_LISTS if name in by_name), None)
    file = folder / pyproject.FILE_NAME
    tables = files.tables(file)
    if tables.child("project").texts("dependencies"):
        return file
    return other or (file if {"project", "build-system"} & set(tables.fields) else None)


def _new_package_list(folder: Path, files: ProjectFiles) -> Path:
    """Add an empty list of packages to the edits. A pyproject.toml that only configures tools is left alone."""
    file = folder / pyproject.FILE_NAME
    if file.exists() or (folder / "setup.py").exists():
        file, text = folder / _OTHER_LISTS[0], "-e .\n" if (folder / "setup.py").exists() else ""
    else:
        text = _NEW_PYPROJECT.format(name=re.sub(r"[^a-z0-9]+", "-", folder.name.lower()).strip("-") or "project")
    files.edit(file, text)
    return file
