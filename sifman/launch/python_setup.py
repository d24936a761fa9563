"""The variables that make `pip install` work in a read-only image, and that switch on a package layer."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from sifman.base.contents import PathKind
from sifman.base.settings import Settings
from sifman.launch.container_image import ContainerImage
from sifman.launch.package_layer import PackageLayer
from sifman.launch.variables import INJECTORS, Variables, VariableValue, is_ruled_by_user


def has_venv(image: ContainerImage) -> bool:
    """Return whether the image's own PATH has a virtual environment, whose Python ignores the user's packages."""
    if image.layer and not image.layer.user_sites:
        return False
    folders = (folder for folder in image.env.get("PATH", "").split(":") if folder.startswith("/"))
    return any(image.find(f"{os.path.dirname(folder.rstrip('/'))}/pyvenv.cfg") is PathKind.FILE for folder in folders)


def startup_folder(user_packages: Path) -> Path:
    """Return the folder whose sitecustomize.py, a copy of `user_site.py`, shows such a Python the user's packages."""
    return user_packages.with_name("startup")


def pip_defaults(image: ContainerImage, user_packages: Path, requested: Mapping[str, str]) -> dict[str, VariableValue]:
    """Return the variables for `pip install` that sifman sets unless the user or the image does."""
    defaults = {"PYTHONUSERBASE": VariableValue(str(user_packages), "keeps pip install --user apart for each image")}
    if "PYTHONUSERBASE" in image.env or "PYTHONUSERBASE" in requested:
        return defaults
    folders = [user_packages, image.layer.prefix] if image.layer and image.layer.user_sites else [user_packages]
    programs = ":".join(f"{folder}/bin" for folder in folders)
    defaults["APPEND_PATH"] = VariableValue(programs, "the programs of those packages")
    if _is_externally_managed(image):
        defaults["PIP_BREAK_SYSTEM_PACKAGES"] = VariableValue("1", "pip installs for you, and cannot change the image")
    return defaults


def add_startup_folder(
    variables: Variables, image: ContainerImage, user_packages: Path, environ: Mapping[str, str], settings: Settings
) -> None:
    """Add the start-up folder to PYTHONPATH, if the image needs it and the user has no rule for that variable."""
    own_base = variables.injected.get("PYTHONUSERBASE")
    if not own_base or own_base.value != str(user_packages) or not has_venv(image):
        return
    if is_ruled_by_user("PYTHONPATH", environ, settings):
        return
    # It goes first, because only one sitecustomize is loaded. It then loads any other, and leaves the path.
    entries = [str(startup_folder(user_packages))]
    is_known = image.converted or "PYTHONPATH" in variables.injected or image.find("/bin/sh") is PathKind.NOTHING
    table = variables.injected if is_known else variables.prepended
    if "PYTHONPATH" in table:
        entries.append(table["PYTHONPATH"].value)
    elif is_known and image.env.get("PYTHONPATH"):
        entries.append(image.env["PYTHONPATH"])
    table["PYTHONPATH"] = VariableValue(":".join(entries), "shows the image's virtual environment your pip packages")


def activate_layer(variables: Variables, layer: PackageLayer, environ: Mapping[str, str]) -> None:
    """Add a package layer's variables, except those that the user sets. Folders that the user prepends stay first."""
    reason = "the environment's packages"
    for name, value in layer.variables.items():
        if not any(prefix + name in environ for prefix in INJECTORS):
            variables.injected.setdefault(name, VariableValue(value, reason))
    if layer.search_path:
        users_variables = [f"{prefix}PREPEND_PATH" for prefix in INJECTORS if f"{prefix}PREPEND_PATH" in environ]
        folders = [*(environ[name] for name in users_variables[:1]), *layer.search_path]
        variables.injected["PREPEND_PATH"] = VariableValue(":".join(folders), reason)
        variables.dropped |= dict.fromkeys(users_variables, "merged into PATH")


def _is_externally_managed(image: ContainerImage) -> bool:
    """Return whether the system's Python forbids pip to install anything, even for one user, as Debian's does."""
    pythons = (
        (name for name in image.contents.names_in("/usr/lib") if name.startswith("python3")) if image.contents else ()
    )
    return any(image.find(f"/usr/lib/{name}/EXTERNALLY-MANAGED") is PathKind.FILE for name in pythons)
