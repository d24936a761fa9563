"""Choosing the commands of an image that a module puts on PATH."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from sifman.base.contents import PathKind
from sifman.base.errors import SifmanError
from sifman.base.folders import user_packages_of
from sifman.base.log import logger
from sifman.base.text import excerpt, format_list
from sifman.images.local import LocalImage
from sifman.images.session import Session
from sifman.launch.request import WrapperDefaults
from sifman.registry import catalogue


def choose_commands(image: LocalImage, asked: Sequence[str], defaults: WrapperDefaults, session: Session) -> list[str]:
    """Return the commands that the user has asked for, or else those that the catalogue names for the image.

    A project's environment adds `python` and the project's own console scripts. A module never gets all that the
    image has, because its mpirun or ssh would shadow the site's.
    """
    words = (word.strip() for text in asked for word in text.split(","))
    commands = list(dict.fromkeys(word for word in words if word))
    if commands:
        _require_usable(commands, image, defaults, session)
        return commands
    usual = dict.fromkeys([*_catalogue_commands(image, session), *_project_commands(image)])
    commands = [name for name in usual if not is_missing(name, image, defaults, session)]
    if not commands:
        logger.warning(
            "the catalogue names no commands for %s; --command, or commands in a site file, adds them", image.name
        )
    return commands


def require_command_name(command: str) -> None:
    """Raise an error unless a text can be a command's name, or its absolute path in an image."""
    if not re.fullmatch(r"(/.*/|/)?[\w+][\w.+@-]*", command):
        raise SifmanError(
            f"'{excerpt(command)}' is not a command's name or its absolute path in the image", code="invalid-name"
        )


def _require_usable(commands: Sequence[str], image: LocalImage, defaults: WrapperDefaults, session: Session) -> None:
    for command in commands:
        require_command_name(command)
        if is_missing(command, image, defaults, session):
            raise SifmanError(
                f"{image.name} has no command {command}",
                "--entrypoint, if that puts it on PATH",
                code="missing-in-image",
            )
    if len({os.path.basename(command) for command in commands}) < len(commands):
        raise SifmanError(f"two of these commands have the same name: {format_list(commands)}", code="ambiguous-name")


def _catalogue_commands(image: LocalImage, session: Session) -> list[str]:
    reference = image.facts.reference
    if not reference:
        return []
    entries = catalogue.load(session.settings.catalogues).values()
    commands = (name for entry in entries if entry.repository == reference.repository for name in entry.commands)
    return list(dict.fromkeys(commands))


def _project_commands(image: LocalImage) -> list[str]:
    return ["python", *image.container.bound_programs(image.defaults.binds)] if image.environment else []


def is_missing(command: str, image: LocalImage, defaults: WrapperDefaults, session: Session) -> bool:
    """Return whether it is certain that neither the image nor the user's pip packages for it have a command."""
    container = image.container
    # An entrypoint may change PATH, and so may the scripts of an image that sifman did not convert.
    if defaults.entrypoint or not (container.contents and container.config and container.converted):
        return False
    is_in_image = container.find(command) is PathKind.FILE if "/" in command else container.which(command) is not None
    if is_in_image or command in container.bound_programs(image.defaults.binds):
        return False
    return not (user_packages_of((container.layer or container).key, session.environ) / "bin" / command).exists()
