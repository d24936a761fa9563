"""A script of the user's as the command: it runs with the image's interpreter, and needs no run bit."""

from __future__ import annotations

import codecs
import os
import re
import shlex
from collections.abc import Sequence

from sifman.base.contents import PathKind
from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.log import logger
from sifman.base.textfile import with_plain_newlines, with_plain_spaces
from sifman.launch.container_image import ContainerImage

_PYTHONS = ("python3", "python")
_INTERPRETERS_BY_SUFFIX = {
    ".py": _PYTHONS,
    ".sh": ("bash", "sh"),
    ".bash": ("bash",),
    ".r": ("Rscript",),
    ".pl": ("perl",),
    ".jl": ("julia",),
}
_SHELLS = ("sh", "bash", "dash", "ash", "ksh", "zsh", "csh", "tcsh")
_HEAD_BYTES = 64 << 10


def with_interpreter(command: Sequence[str], image: ContainerImage, host_path: str | None) -> list[str]:
    """Return the command with an interpreter before it if its first word is a script on the host, and else as it is.

    `host_path` is the real path that the first word leads to on the host, if there is one.
    """
    script = command[0]
    if _is_in_image(script, image) or not host_path or not os.path.isfile(host_path):
        return list(command)
    suffix = os.path.splitext(script)[1].lower()
    if image.contents is None and suffix not in _INTERPRETERS_BY_SUFFIX and not script.startswith("."):
        return list(command)  # it may well be the image's own program

    with wrap_os_error(f"read {script}"), open(host_path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    first_line = script_text(script, head).partition("\n")[0]
    shebang = with_plain_spaces(first_line[2:]).strip() if first_line.startswith("#!") else ""
    if shebang:
        interpreter = _interpreter_from_shebang(shebang, image)
    elif suffix in _INTERPRETERS_BY_SUFFIX:
        interpreter = [_first_installed(_INTERPRETERS_BY_SUFFIX[suffix], image)]
    else:
        return list(command)
    logger.debug("the command is a script on the host, so the image's %s runs it", interpreter[0])
    require_readable_by(interpreter, script, head)
    return [*interpreter, f"./{script}" if script.startswith("-") else script, *command[1:]]


def script_text(script: str, head: bytes) -> str:
    """Return a script's first bytes as text with plain newlines, or raise an error if no interpreter can read it.

    `read_text` would refuse what an interpreter runs all the same, such as a comment in another encoding.
    """
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise SifmanError(
            f"{script} is saved as UTF-16, which interpreters cannot read",
            "save it as UTF-8",
            code="unreadable-script",
        )
    return with_plain_newlines(os.fsdecode(head.removeprefix(codecs.BOM_UTF8)))


def require_readable_by(interpreter: Sequence[str], script: str, head: bytes) -> None:
    """Raise an error, with the command that mends the script, if the interpreter would stumble over how it is saved."""
    names = [os.path.basename(word) for word in interpreter]
    is_python = any(name.startswith("python") for name in names)
    has_bare_returns = b"\r" in head.partition(b"\n")[0].rstrip()
    # Python takes them for line ends. To a shell or to Perl, a comment in the first line would hide the whole script.
    if has_bare_returns and not is_python and (head.startswith(b"#") or b"\n" not in head.rstrip()):
        raise SifmanError(
            f"{script} has bare carriage returns as line ends, so its interpreter would see a single line",
            f"sed -i 's/\\r$//; s/\\r/\\n/g' {shlex.quote(script)}",
            code="unreadable-script",
        )
    if any(name in _SHELLS for name in names):
        _require_unix_text(script, head)


def _is_in_image(program: str, image: ContainerImage) -> bool:
    """Return whether the image is known to have a program, by its absolute path or by its bare name on PATH."""
    if program.startswith("/"):
        return image.find(program) is PathKind.FILE
    return "/" not in program and bool(image.which(program))


def _interpreter_from_shebang(shebang: str, image: ContainerImage) -> list[str]:
    """Return the image's counterpart of the interpreter that the text after `#!` names, with its options."""
    program, *options = shebang.split(None, 1)
    if os.path.basename(program) == "env" and options:
        try:
            program, *options = shlex.split(re.sub(r"^-S\s*", "", options[0]))
        except ValueError:
            logger.debug("the script's #! line cannot be split into words, so env gets it as it is")
            return [program, *options]
        if program.startswith("-") or "=" in program:
            return ["env", program, *options]
    if program.startswith("/") and image.find(program) is PathKind.FILE:
        return [program, *options]
    # Any other path is the host's, such as that of a conda environment.
    name = os.path.basename(program)
    if re.fullmatch(r"python(3[.0-9]*)?", name) and image.contents and not image.which(name):
        name = image.which(*_PYTHONS) or name
    return [name, *options]


def _first_installed(names: Sequence[str], image: ContainerImage) -> str:
    """Return the first of these interpreters that the image has, or else the very first."""
    if names == _PYTHONS:  # the order of the image's PATH tells which Python is meant
        return image.which(*names) or names[0]
    return next((name for name in names if image.which(name)), names[0])


def _require_unix_text(script: str, head: bytes) -> None:
    """Raise an error, with the command that mends the script, if a shell would stumble over the way it is saved."""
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
