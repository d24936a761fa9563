"""The user's script that a job runs: its directives for the scheduler, and what it expects of a cluster's node."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from sifman.base.errors import SifmanError
from sifman.base.limits import TEXT_FILE_BYTES
from sifman.base.log import ignoring, logger
from sifman.base.textfile import read_start
from sifman.launch.container_image import ContainerImage
from sifman.launch.image_command import INTERPRETER
from sifman.launch.scripts import require_readable_by, script_text

_START_OF_COMMAND = r"(?:^|[;&|({`]|\b(?:then|do|else|time|exec)\s)\s*"
_REMEDY_BY_PROGRAM = {
    "srun": "leave it out, and give sifman submit --tasks N to start the script N times",
    "module": "leave it out, because the software comes from the image",
}


@dataclass(frozen=True)
class UserScript:
    """A text file on this machine that a command runs, directly or through an interpreter."""

    position: int
    """Which word of the command names it."""
    name: str
    text: str

    def warn_of_node_programs(self, image: ContainerImage) -> None:
        """Warn of each program that a shell script calls, and that a cluster's nodes have but the image lacks."""
        lines = self.text.split("\n")
        if not re.match(r"#!.*\b(ba|da|a|k|z|t?c)?sh\b", lines[0]) and not self.name.endswith((".sh", ".bash")):
            return
        for program, remedy in _REMEDY_BY_PROGRAM.items():
            call = re.compile(rf"{_START_OF_COMMAND}{program}\s")
            numbers = [number for number, line in enumerate(lines, 1) if call.search(line.partition("#")[0])]
            if numbers and not image.which(program):
                logger.warning(
                    "%s, line %d: the script runs in the container, which has no %s; %s",
                    *(self.name, numbers[0], program, remedy),
                )


def find_user_script(command: Sequence[str]) -> UserScript | None:
    """Return the script that a command runs, as in `job.sh` or `bash job.sh`, if there is one."""
    position = 1 if len(command) > 1 and INTERPRETER.fullmatch(os.path.basename(command[0])) else 0
    if not command or not os.path.isfile(command[position]):
        return None
    name = command[position]
    with ignoring(OSError), open(name, "rb") as file:
        head = read_start(file, TEXT_FILE_BYTES)
        text = script_text(name, head)
        if "\0" not in text.partition("\n")[0]:
            if position:
                _warn_if_unreadable(command[0], name, head)
            return UserScript(position=position, name=name, text=text)
    return None


def _warn_if_unreadable(interpreter: str, name: str, head: bytes) -> None:
    """Warn of a script that its interpreter may fail on. A launch checks only a script that is the first word."""
    try:
        require_readable_by([interpreter], name, head)
    except SifmanError as error:
        logger.warning("%s; this mends it: %s", error, error.hint)
