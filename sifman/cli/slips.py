"""Noticing the usual slips in a line that has options, an IMAGE and a command, before anything is pulled for it."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence

import click

from sifman.base.errors import SifmanError
from sifman.base.log import logger
from sifman.base.project import PROJECT_FILE, find_project
from sifman.base.text import excerpt
from sifman.images.environments import find_environment
from sifman.images.resolve import resolve_alias
from sifman.images.session import Session

_SCRIPT = re.compile(r"[^:@]+\.(py|sh|bash|R|r|jl|pl|ipynb)")
_SMALL_NUMBER = re.compile(r"[0-9]{1,2}")
_USUAL_PROGRAMS = ("python", "python3", "ipython", "pip", "pytest", "torchrun", "jupyter", "bash", "sh")


def require_image(verb: str, image: str, session: Session) -> None:
    """Raise an error if IMAGE looks like something else, unless the user has given an image that name."""
    error = _error_for(verb, image)
    if not error or find_environment(image, session) or resolve_alias(image, session):
        return
    project = find_project()
    if not project or image not in project.images:
        raise error


def require_options_first(verb: click.Command, command: Sequence[str]) -> None:
    """Refuse a command that starts with one of the verb's own options, which no container could run."""
    option = command[0].partition("=")[0] if command else ""
    spellings = {spelling for parameter in verb.params for spelling in (*parameter.opts, *parameter.secondary_opts)}
    if option.startswith("-") and option in spellings and not os.path.exists(command[0]):
        raise SifmanError(
            f"{option} stands after the image, where your command belongs",
            f"sifman {verb.name} {option} ... IMAGE COMMAND, with the options first",
            code="invalid-argument",
        )


def warn_of_last_option(command: Sequence[str]) -> None:
    """Warn of a job's command that ends in a flag of `submit`. It may be the program's own, so it is let pass."""
    if command and command[0] != "--" and command[-1] in ("--dry-run", "--wait"):
        logger.warning("%s goes to your command, because sifman's own options stand before the image", command[-1])


def _error_for(verb: str, image: str) -> SifmanError | None:
    """Return the error for a word in the place of IMAGE that looks like something else, or None if it does not."""
    word = excerpt(image)
    if _SMALL_NUMBER.fullmatch(image):
        problem = f"{word} seems to be a value, but the option before it takes none"
        hint = f"--gpus {word}, if you meant that many GPUs"
    elif _is_script(image):
        problem = f"{word} is a script, and the image to run it in comes first"
        where = "." if _has_environment() else "IMAGE"
        hint = f"sifman {verb} {where} {shlex.quote(word)}; sifman ls lists the images that you have"
    elif image in _USUAL_PROGRAMS and _has_environment():
        problem = f"{word} is a program, and a dot for your project's environment comes first"
        hint = f"sifman {verb} . {word} ...; or {word}:latest, if you meant Docker Hub's image"
    elif project_file := _project_file_at(image):
        problem = f"{word} is a project, and not one of its environments"
        hint = f"sifman {verb} {shlex.quote(excerpt(project_file))}:default ..."
    else:
        return None
    return SifmanError(f"an image is missing: {problem}", hint, code="image-missing")


def _is_script(word: str) -> bool:
    """Return whether a word is a script's name. A registry may have an image such as `owner/tool.py`, which is none."""
    return bool(_SCRIPT.fullmatch(word)) and not os.path.isdir(word) and ("/" not in word or os.path.isfile(word))


def _has_environment() -> bool:
    project = find_project()
    return bool(project and project.environments)


def _project_file_at(word: str) -> str | None:
    """Return the project file that a path is or holds. An unpacked image may have one too, but it also has /etc."""
    if os.path.basename(word) == PROJECT_FILE:
        return word if os.path.isfile(word) else None
    file = os.path.join(word, PROJECT_FILE)
    is_path = word.startswith(("/", "./", "../"))
    return file if is_path and os.path.isfile(file) and not os.path.isdir(os.path.join(word, "etc")) else None
