"""Turning the words after `run`, `exec`, `shell`, `pull` and `build` into sifman's own.

A verb's own flags always keep their meaning, except in `exec`, which is Apptainer's verb.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import click

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.log import logger
from sifman.base.project import PROJECT_FILE
from sifman.base.reference import parse_archive
from sifman.base.text import excerpt
from sifman.cli.foreign import meanings, table
from sifman.cli.foreign.entrypoint import with_docker_entrypoint
from sifman.cli.foreign.expansion import LITERAL_FLAGS, refuse_expansion
from sifman.cli.foreign.flags import Flag, Flags, Line, as_typed, read_line
from sifman.cli.foreign.pulled_file import pulled_file

Translate = Callable[[Sequence[str], Flags], list[str]]
"""Is given the words after a verb and the verb's own flags, and returns words that click can parse."""


class TranslatingCommand(click.Command):
    """A verb that takes foreign lines too."""

    def __init__(self, *, translate: Translate, **attributes: Any) -> None:
        super().__init__(**attributes)
        self._translate = translate

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Parse the words after turning them into sifman's own."""
        if not ctx.resilient_parsing:  # the Tab key must make no folder
            args = self._translate(args, _own_flags(self.get_params(ctx)))
        return super().parse_args(ctx, args)


def _own_flags(parameters: Iterable[click.Parameter]) -> Flags:
    return {
        spelling: Flag(name=max(spellings, key=len), takes_value=not option.is_flag, meaning=as_typed)
        for option in parameters
        if isinstance(option, click.Option)
        for spellings in (option.opts, option.secondary_opts)
        for spelling in spellings
    }


# Starting a container.


def translate_run(words: Sequence[str], own: Flags) -> list[str]:
    """Return the words for a line of `docker run`. Apptainer's long flags work too, unless Docker has them."""
    apptainers = {spelling: flag for spelling, flag in table.APPTAINER_EXEC.items() if spelling.startswith("--")}
    flags = {**apptainers, **table.DOCKER_RUN, **own}
    line, has_own_program = with_docker_entrypoint(read_line(words, flags, has_command=True), flags)
    _refuse_unclear_workdir(line)
    own_words = line.in_own_words()
    if any(given.spelling in table.DOCKER_RUN for given in line.flags) and not has_own_program:
        own_words.append("--entrypoint")
    for given in line.flags:
        if given.flag.meaning is meanings.volume:
            _make_missing_folder(meanings.split_volume(given)[0])
    return [*own_words, "--", *line.operands]


def translate_shell(words: Sequence[str], own: Flags) -> list[str]:
    """Return the words for a line of `apptainer shell`."""
    line = read_line(words, {**table.APPTAINER_EXEC, **own}, has_command=False)
    _refuse_unclear_workdir(line)
    return [*line.in_own_words(), "--", *line.operands]


def translate_exec(words: Sequence[str], own: Flags) -> list[str]:
    """Return the words for a line of `apptainer exec`. A flag that is in no table goes to the runtime."""
    line = read_line(words, {**own, **table.APPTAINER_EXEC}, has_command=True, unknown=meanings.to_runtime)
    own_words = line.in_own_words()
    if not line.values(*LITERAL_FLAGS):
        refuse_expansion(line.values("--env"))
    image, command = [_as_apptainer_reads(image) for image in line.operands[:1]], line.operands[1:]
    return [*own_words, "--", *image, *command]


def _refuse_unclear_workdir(line: Line) -> None:
    """Refuse sifman's `--workdir` beside a flag with which Apptainer's, a folder for scratch files, is meant."""
    for given in line.flags:
        if given.spelling == "--workdir" and line.values("--contain", "--containall", "--scratch"):
            raise given.refusal(
                "this is where the program starts, but in Apptainer it is a folder for scratch files",
                "--pwd for the first, or sifman exec for the second",
            )


def _make_missing_folder(source: str) -> None:
    """Make the source of a `-v`, as Docker does. Lines often name a folder for results that is not there yet."""
    if not os.path.lexists(source):
        with wrap_os_error(f"make the folder {source} for -v"):
            os.makedirs(source, exist_ok=True)
        logger.info("made the folder %s, which -v names", source)


def _as_apptainer_reads(image: str) -> str:
    """Return IMAGE as sifman spells it. To Apptainer, a bare name is a file or a sandbox."""
    if image.startswith("instance://"):
        name = excerpt(image.removeprefix("instance://"))
        raise SifmanError("sifman calls an instance a service", f"sifman service exec {name} ...", code="foreign-flag")
    is_path = os.path.isfile(image) or os.path.isdir(os.path.join(image, ".singularity.d"))
    return os.path.join(".", image) if is_path else image


# Making an image.


def translate_pull(words: Sequence[str], own: Flags) -> list[str]:
    """Return the words for a line of `apptainer pull`, which may name a file for the image."""
    line = read_line(words, {**table.APPTAINER_PULL, **own}, has_command=False)
    own_words = line.in_own_words()
    file, line = _take_file(line)
    if line.operands and (file or line.values("--name", "--dir")):
        file = pulled_file(line, file)
        _refuse_to_overwrite(file, line)
        own_words += ["--output", file]
    return [*own_words, "--", *line.operands]


def translate_build(words: Sequence[str], own: Flags) -> list[str]:
    """Return the words for a line of `apptainer build FILE RECIPE`, or of `docker build -f FILE DIR`."""
    line = read_line(words, {**table.APPTAINER_BUILD, **table.DOCKER_BUILD, **own}, has_command=False)
    own_words = line.in_own_words()
    tags = [given for given in line.flags if given.flag.name == "--tag"]
    if len(tags) > 1:
        raise tags[1].refusal("a build gets one name", "sifman alias set afterwards")
    file, line = _take_file(line)
    if file:
        _refuse_to_overwrite(file, line)
        own_words += ["--output", file]
    folders_first = sorted(line.operands, key=os.path.isdir, reverse=True)
    if len(folders_first) == 2 and os.path.isdir(folders_first[0]) and not os.path.isdir(folders_first[1]):
        return [*own_words, "--file", folders_first[1], "--", folders_first[0]]
    return [*own_words, "--", *line.operands]


def _take_file(line: Line) -> tuple[str | None, Line]:
    """Return the image file that stands first of two operands, if one does, and the line without it."""
    if len(line.operands) == 2:
        file, source = line.operands
        # `pull` takes several images, and a registry may have one whose name ends in .img.
        could_be_file = file.endswith(".img") or (file.startswith(("/", "./", "../")) and PROJECT_FILE not in file)
        is_sif = file.endswith((".sif", ".simg")) and not parse_archive(file)
        is_apptainers_source = "://" in source or source.endswith(".def")
        if "://" not in file and (is_sif or (could_be_file and is_apptainers_source and not os.path.isdir(file))):
            return file, replace(line, operands=[source])
    return None, line


def _refuse_to_overwrite(file: str, line: Line) -> None:
    """Refuse a file that exists, as Apptainer does. Its `-f` is `--fakeroot`, so that spelling allows nothing."""
    is_forced = any(given.spelling in ("-F", "--force") and not given.is_switched_off for given in line.flags)
    if os.path.exists(file) and not is_forced:
        raise SifmanError(f"{file} exists already", "--force, to replace it", code="unusable-output")
