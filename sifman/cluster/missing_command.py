"""Refusing a job whose program is certain not to be in its container, before it has waited in the queue."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

from sifman._launcher.paths import is_within
from sifman.base.errors import SifmanError
from sifman.base.folders import user_packages_of
from sifman.base.text import excerpt, nearest
from sifman.container.presets.files import Preset, default_presets, named_presets
from sifman.images.local import LocalImage
from sifman.images.session import Session
from sifman.launch.binds import BIND_VARIABLES
from sifman.launch.host import Host
from sifman.launch.plan import runtime_verb_and_command
from sifman.launch.request import ExecRequest
from sifman.launch.variables import is_ruled_by_user

_SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin")
"""What is in these folders comes from the image, unless the user mounts something there."""
_BROUGHT_WITH_GPUS = re.compile(r"nvidia-.*|rocm.*")


def require_program(image: LocalImage, request: ExecRequest, session: Session) -> None:
    """Raise an error if the command cannot start. Whatever might still bring its program lets the job pass."""
    container, request = image.container, image.defaults.under(request)
    if not request.command or not container.contents:
        return
    # This also refuses a script that is saved in a way that its interpreter cannot read.
    program = runtime_verb_and_command(request, container, Host())[1][0]
    folder, name = os.path.split(program)
    folders = [folder] if folder else container.search_path
    presets = [*default_presets(request.presets, session.environ), *named_presets(request.presets, session.environ)]
    if any(preset.runtime_args or _is_path_changed(preset.env, session) for preset in presets):
        return
    if _may_come_from_elsewhere(program, image, request, session):
        return
    if _may_be_mounted(folders, request, presets, session):
        return
    known = [known for searched in folders for known in container.contents.names_in(searched)]
    if name in known:
        return

    if program != request.command[0]:
        remedy = f"another interpreter in the first line of {excerpt(request.command[0])}"
    elif os.path.isfile(program) and not folder:
        remedy = f"./{excerpt(program)}, with a first line such as #!/bin/sh if it is a script"
    elif similar := nearest(name, known, 1):
        remedy = excerpt(os.path.join(folder, similar[0]))
    elif container.config and container.config.entrypoint:
        remedy = "--entrypoint, if the image's entrypoint sets it up"
    else:
        remedy = "another image"
    raise SifmanError(
        f"{image.name} has no command '{excerpt(program)}'",
        f"{remedy}; --no-check submits it all the same",
        code="missing-in-image",
    )


def _may_come_from_elsewhere(program: str, image: LocalImage, request: ExecRequest, session: Session) -> bool:
    """Return whether the program may be found in a place that is not among the image's files."""
    container = image.container
    if request.entrypoint or request.runtime_args or _BROUGHT_WITH_GPUS.fullmatch(os.path.basename(program)):
        return True
    if "/" in program:  # any other path may be on the node, or be written by an earlier job
        return not _is_in_system_folder(os.path.normpath(program))
    # The start-up scripts of an image that sifman did not convert may change PATH.
    if not container.converted or _is_path_changed(request.env, session):
        return True
    if any(folder and not folder.startswith("/") for folder in container.env.get("PATH", "").split(":")):
        return True
    user_base = container.env.get("PYTHONUSERBASE") or user_packages_of(container.key, session.environ)
    on_host = [folder for folder in container.search_path if not _is_in_system_folder(folder)]
    return any(os.path.lexists(f"{folder}/{program}") for folder in (f"{user_base}/bin", *on_host)) or (
        program in container.bound_programs(request.binds)
    )


def _is_path_changed(requested: Mapping[str, str], session: Session) -> bool:
    names = ("PATH", "PREPEND_PATH", "APPEND_PATH", "PYTHONUSERBASE")
    return any(name in requested or is_ruled_by_user(name, session.environ, session.settings) for name in names)


def _may_be_mounted(folders: list[str], request: ExecRequest, presets: Sequence[Preset], session: Session) -> bool:
    """Return whether a bind may put a program into one of the folders. The editable packages have been looked at."""
    destinations = [bind.destination for bind in request.binds if not bind.destination.startswith("/sifman")]
    entries = [*map(str, session.settings.site_mounts or ()), *(bind for preset in presets for bind in preset.binds)]
    entries += [entry for name in BIND_VARIABLES for entry in session.environ.get(name, "").split(",")]
    destinations += [path for entry in entries for path in entry.split(":") if path.startswith("/")]
    return any(is_within(path, folder) or is_within(folder, path) for path in destinations for folder in folders)


def _is_in_system_folder(path: str) -> bool:
    return any(is_within(path, folder) for folder in _SYSTEM_FOLDERS)
