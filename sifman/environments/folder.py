"""The folder in a checkout that makes an environment look like any other, to editors and to plain shells.

.sifman/.gitignore                keeps all of it out of version control
.sifman/NAME/bin/python           a wrapper, like one for each console script
.sifman/NAME/bin/activate
.sifman/NAME/editable-KEY/        see `editables.py`
"""

from __future__ import annotations

import json
import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from sifman.base.environment_spec import EnvironmentSpec
from sifman.base.errors import wrap_os_error
from sifman.base.folders import WRAPPERS
from sifman.base.log import logger
from sifman.cluster import generated
from sifman.cluster.interpreter import find_interpreter
from sifman.cluster.wrappers import WrapperTemplate
from sifman.images.local import LocalImage
from sifman.images.session import Session
from sifman.launch.binds import Bind
from sifman.launch.package_layer import COMMANDS_LABEL
from sifman.launch.request import WrapperDefaults

_ACTIVATE = """\
# Source this file in sh, bash or zsh. Python and the project's commands then run in the environment.
if [ -n "${{_sifman_old_path+set}}" ]; then deactivate; fi
_sifman_old_path=$PATH _sifman_old_prompt=${{PS1-}}
PATH={folder}:$PATH
PS1={label}${{PS1-}}
deactivate() {{
    PATH=$_sifman_old_path PS1=$_sifman_old_prompt
    unset _sifman_old_path _sifman_old_prompt
    unset -f deactivate
}}
"""


def environment_folder(spec: EnvironmentSpec) -> Path:
    """Return an environment's folder in its checkout."""
    return spec.root / WRAPPERS / spec.name


def make_environment_folder(spec: EnvironmentSpec) -> None:
    """Make the folder, as open to others as the project is, and keep it out of git."""
    folder = environment_folder(spec)
    generated.make_folders(spec.root, folder / "bin")
    _write_if_changed(folder.parent / ".gitignore", "*\n", executable=False)


def write_commands(image: LocalImage, editables: Sequence[Bind], session: Session) -> None:
    """Write a wrapper for each command of an environment and its editable packages, and remove any others."""
    spec, layer = image.environment, image.container.layer
    assert spec
    assert layer
    folder = environment_folder(spec) / "bin"
    if not os.access(next(path for path in (folder, *folder.parents) if path.exists()), os.W_OK):
        logger.debug("%s is left as it is, because this user cannot write to it", folder)
        return
    commands = {*layer.config.labels[COMMANDS_LABEL].split(), *image.container.bound_programs(editables)} - {"activate"}
    if _has_wrappers(folder, commands, facts=(sys.executable, image.container.key, json.dumps(spec.qualified_name))):
        return
    template = WrapperTemplate(
        image=image,
        defaults=WrapperDefaults(),
        interpreter=find_interpreter(session.environ),
        session=session,
        follows_project=True,
    )
    with wrap_os_error(f"write {folder}"):
        make_environment_folder(spec)
        for command in commands:
            _write_if_changed(folder / command, template.for_command(command), executable=True)
        activate = _ACTIVATE.format(folder=shlex.quote(str(folder)), label=shlex.quote(f"({spec.name}) "))
        _write_if_changed(folder / "activate", activate, executable=False)
        for file in folder.iterdir():
            if file.name not in (*commands, "activate") and generated.is_ours(file):
                file.unlink()


def _has_wrappers(folder: Path, commands: set[str], facts: Sequence[str]) -> bool:
    """Return whether the folder has these commands alone, and each names the facts. New wrappers cost a trial start."""
    with suppress(OSError):
        if set(os.listdir(folder)) == {*commands, "activate"}:
            texts = (os.fsdecode((folder / command).read_bytes()) for command in commands)
            return all(fact in text for text in texts for fact in facts)
    return False


def _write_if_changed(file: Path, text: str, *, executable: bool) -> None:
    """Write a file unless it has that text already, or is the user's own."""
    is_ours = generated.is_ours(file)
    if not os.path.lexists(file) or (is_ours and not file.read_bytes().startswith(os.fsencode(text))):
        generated.write(file, text, executable=executable)
