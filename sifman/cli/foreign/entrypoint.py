"""Telling Docker's `--entrypoint PROGRAM IMAGE` from sifman's `--entrypoint IMAGE`, which has no value."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

import click

from sifman.base.errors import SifmanError
from sifman.base.log import logger
from sifman.base.text import excerpt
from sifman.cli.foreign.flags import Flags, Given, Line, read_line
from sifman.cli.foreign.table import DOCKER_RUN
from sifman.launch.image_command import INTERPRETER
from sifman.sif.reader import open_image

_SURELY_AN_IMAGE = re.compile(r"(docker|oras)://.+|.+\.sif|[a-z][\w./:-]*:\w[\w.-]*|.+@sha256:\w+")


def with_docker_entrypoint(line: Line, flags: Flags) -> tuple[Line, bool]:
    """Return the line with the PROGRAM of Docker's `--entrypoint` at the start of its command, and whether it has one.

    `line` has been read with sifman's flag, so that a PROGRAM in a word of its own has ended up as the image.
    """
    if line.flags and _is_entrypoint(line.flags[-1]) and not line.flags[-1].has_value and line.operands:
        line = _with_value_if_dockers(line, flags)
    programs = [given for given in line.flags if _is_entrypoint(given) and given.has_value]
    if not programs or not line.operands:
        return line, False
    image, *arguments = line.operands
    command = [programs[-1].value, *arguments] if programs[-1].value else arguments
    if not command:
        raise programs[-1].refusal("an empty entrypoint leaves nothing to run", "a command after the image")
    other_flags = [given for given in line.flags if not _is_entrypoint(given)]
    return Line(flags=other_flags, operands=[image, *command]), True


def _is_entrypoint(given: Given) -> bool:
    return given.spelling == "--entrypoint"


def _with_value_if_dockers(line: Line, flags: Flags) -> Line:
    """Return the line with its first operand as the value of its last flag, if that operand cannot be the image."""
    word = line.operands[0]
    try:
        rest = read_line(line.operands[1:], flags, has_command=True)
    except click.UsageError:
        return line
    if not rest.operands:
        return line
    image_follows = bool(_SURELY_AN_IMAGE.fullmatch(rest.operands[0]))
    is_dockers = (
        not word
        or any(given.spelling in DOCKER_RUN for given in line.flags)
        or _is_path_but_no_image(word)
        or (image_follows and INTERPRETER.fullmatch(word))
    )
    if is_dockers:
        valued = Given(flag=line.flags[-1].flag, spelling="--entrypoint", value=word, has_value=True)
        return Line(flags=[*line.flags[:-1], valued, *rest.flags], operands=rest.operands)
    if image_follows and re.fullmatch(r"[\w-]+", word):
        name = excerpt(word)
        logger.warning("%s is taken as the image; for Docker's meaning, write --entrypoint=%s", name, name)
    return line


def _is_path_but_no_image(word: str) -> bool:
    """Return whether a word is the path of a program. It need not exist, since it is meant for the container."""
    if not word.startswith(("/", "./")) or word.endswith((".sif", ".simg", ".img")) or ":" in word:
        return False
    if os.path.isdir(word) or word.endswith(".toml"):  # a sandbox, or a project
        return False
    with suppress(SifmanError):
        return not (os.path.isfile(word) and open_image(Path(word)))
    return True
