"""The Python values that callers give for an image, a command, binds and variables, as the text that sifman uses."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from numbers import Number
from typing import Union

from sifman.base.errors import SifmanError
from sifman.base.folders import current_folder
from sifman.base.project import split_qualified_name
from sifman.images.listing import Image
from sifman.launch.binds import parse_bind
from sifman.launch.envfile import require_variable_name
from sifman.launch.request import ExecRequest

AnyPath = Union[str, "os.PathLike[str]"]
AnyImage = Union[AnyPath, Image]
Word = Union[AnyPath, int, float]
Binds = Union[Sequence[AnyPath], Mapping[str, AnyPath], Mapping["os.PathLike[str]", AnyPath]]


def image_text(image: AnyImage) -> str:
    """Return IMAGE for a name, a path or an `Image`. That stays the same image, although its tag may have moved."""
    if isinstance(image, Image):
        return image.name if image.name and split_qualified_name(image.name) else image.digest
    text = text_of(image, "image")
    return text if isinstance(image, str) or os.path.isabs(text) else os.path.join(current_folder(), text)


def text_of(value: object, subject: str) -> str:
    """Return a text, a path or a number as text. `subject` is what an error calls the value."""
    if isinstance(value, Number):
        return str(value)
    if not isinstance(value, (str, bytes, os.PathLike)):
        raise TypeError(f"{subject} must be a text, a path or a number, not {type(value).__name__}")
    text = os.fsdecode(value)
    if "\0" in text:
        raise SifmanError("an argument or a variable cannot hold a NUL character", code="invalid-argument")
    return text


def texts_of(values: Iterable[object], subject: str) -> list[str]:
    """Return each of several values as text. One string is refused, since it would fall into its letters."""
    if isinstance(values, (str, bytes)):
        raise TypeError(f"{subject} must be a list of words, not one string")
    return [text_of(value, f"each word of {subject}") for value in values]


def variables_of(values: Mapping[str, Word] | None, subject: str) -> dict[str, str]:
    """Return variables with their values as text."""
    for name in values or {}:
        require_variable_name(name)
    return {name: text_of(value, f"{subject}['{name}']") for name, value in (values or {}).items()}


def request_of(
    command: Sequence[Word],
    *,
    binds: Binds,
    env: Mapping[str, Word] | None,
    entrypoint: bool,
    clean_env: bool,
    runtime_args: Sequence[str],
    presets: Sequence[str],
) -> ExecRequest:
    """Return the request for the arguments that `run` and `submit` share."""
    if isinstance(binds, Mapping):
        binds = [f"{text_of(src, 'a key of binds')}:{text_of(dst, 'a value of binds')}" for src, dst in binds.items()]
    return ExecRequest(
        command=texts_of(command, "command"),
        entrypoint=entrypoint,
        binds=[bind for text in texts_of(binds, "binds") for bind in parse_bind(text)],
        env=variables_of(env, "env"),
        clean_env=clean_env,
        runtime_args=texts_of(runtime_args, "runtime_args"),
        presets=texts_of(presets, "presets"),
    )
