"""A script of the user's as COMMAND: it runs with the image's interpreter, and needs no run bit."""

from __future__ import annotations

import codecs
import os
import re
import shlex
from collections.abc import Sequence

from sifman.base.contents import PathKind
from sifman.base.errors import SifmanError, wrap_os_error
from sifman.launch.container_image import ContainerImage

_PYTHONS = ("python3", "python")
_BY_SUFFIX = {
    ".py": _PYTHONS,
    ".sh": ("bash", "sh"),
    ".bash": ("bash",),
    ".r": ("Rscript",),
    ".pl": ("perl",),
    ".jl": ("julia",),
}
_SHELLS = ("sh", "bash", "dash", "ash", "ksh", "zsh", "csh", "tcsh")


def with_interpreter(command: Sequence[str], target: ContainerImage, real: str | None) -> list[str]:
    """The command to start. `real` is what its first word leads to on the host, if anything."""
    script = command[0]
    in_image = (
        target.find(script) is PathKind.FILE if script.startswith("/") else "/" not in script and target.which(script)
    )
    if in_image or not real or not os.path.isfile(real):
        return list(command)
    suffix = os.path.splitext(script)[1].lower()
    if target.contents is None and suffix not in _BY_SUFFIX and not script.startswith("."):
        return list(command)  # it may well be the image's own program
    with wrap_os_error(f"read {script}"), open(real, "rb") as file:
        head = file.read(1 << 16)
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise SifmanError(
            f"{script} is saved as UTF-16, which interpreters cannot read", "save it as UTF-8", code="unreadable-script"
        )

    first_line = os.fsdecode(head.removeprefix(codecs.BOM_UTF8).partition(b"\n")[0])
    if first_line.startswith("#!") and first_line[2:].strip():
        interpreter = _from_first_line(first_line[2:].strip(), target)
    elif suffix in _BY_SUFFIX:
        interpreter = [_first_of(_BY_SUFFIX[suffix], target)]
    else:
        return list(command)
    if any(os.path.basename(word) in _SHELLS for word in interpreter):
        _require_unix_text(script, head)
    return [*interpreter, f"./{script}" if script.startswith("-") else script, *command[1:]]


def _from_first_line(line: str, target: ContainerImage) -> list[str]:
    program, *rest = line.split(None, 1)
    if os.path.basename(program) == "env" and rest:
        try:
            program, *rest = shlex.split(re.sub(r"^-S\s*", "", rest[0]))
        except ValueError:
            return [program, *rest]
        if program.startswith("-") or "=" in program:
            return ["env", program, *rest]
    name = os.path.basename(program)
    if program.startswith("/") and target.find(program) is PathKind.FILE:
        return [program, *rest]
    # Any other path is the host's, such as that of a conda environment.
    if re.fullmatch(r"python(3[.0-9]*)?", name) and target.contents and not target.which(name):
        name = target.which(*_PYTHONS) or name
    return [name, *rest]


def _first_of(names: Sequence[str], target: ContainerImage) -> str:
    if names == _PYTHONS:  # the image's PATH knows which Python is meant
        return target.which(*names) or names[0]
    return next((name for name in names if target.which(name)), names[0])


def _require_unix_text(script: str, head: bytes) -> None:
    if head.partition(b"\n")[0].endswith(b"\r") or head.count(b"\r") > head.count(b"\n") / 2:
        raise SifmanError(
            f"{script} has Windows line ends, which a shell cannot read",
            f"sed -i 's/\\r$//' {shlex.quote(script)}",
            code="unreadable-script",
        )
    if head.startswith(codecs.BOM_UTF8):
        raise SifmanError(
            f"{script} starts with a byte-order mark, which a shell cannot read",
            f"sed -i '1s/^\\xef\\xbb\\xbf//' {shlex.quote(script)}",
            code="unreadable-script",
        )
