"""The image's own command, its ENTRYPOINT and CMD, for a start in the user's folder.

Docker would start in the image's WORKDIR. So each relative path there is completed, if it names one of the image's
files. The user's own arguments stay as they are, since they mean the user's files.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence

from sifman.base.contents import PathKind
from sifman.launch.container_image import ContainerImage

_SHELL = re.compile(r"(ba|da|a|z)?sh")
INTERPRETER = re.compile(rf"{_SHELL.pattern}|python[0-9.]*|perl|ruby|node|julia|Rscript")
"""Matches the names of the usual programs that run a script."""
_WORD_IN_SCRIPT = re.compile(r"(?<![^\s;&|(])(?<!> )[\w./][\w./=+-]*(?![^\s;&|)])")
"""Matches a word without quotes or variables, unless it is the file of a redirection."""


def with_paths_in_workdir(words: Sequence[str], image: ContainerImage, workdir: str) -> list[str]:
    """Return the words of the image's own command, with an absolute path for each file that they name in `workdir`."""

    def completed(word: str, previous: str) -> str:
        option, path = word.split("=", 1) if word.startswith("-") and "=" in word else ("", word)
        # A bare word is a program on PATH or a subcommand, unless an interpreter is given it.
        is_path = "/" in path or (previous and ("." in path or INTERPRETER.fullmatch(os.path.basename(previous))))
        in_workdir = os.path.normpath(os.path.join("/", workdir, path))
        if not is_path or path.startswith(("/", "-")) or image.find(in_workdir) is not PathKind.FILE:
            return word
        return f"{option}={in_workdir}" if option else in_workdir

    def completed_script(script: str) -> str:
        def complete(match: re.Match[str]) -> str:
            earlier_words = re.split(r"[;&|(\n]", script[: match.start()])[-1].split()
            path = completed(match[0], earlier_words[-1] if earlier_words else "")
            return match[0] if path == match[0] else shlex.quote(path)

        chooses_folder_or_quotes = re.search(r"""\bcd\s|["'`]""", script)
        if chooses_folder_or_quotes:  # too much to follow, so it starts where Docker would start it
            names_file = any(complete(match) != match[0] for match in _WORD_IN_SCRIPT.finditer(script))
            return f"cd {shlex.quote(workdir or '/')} || exit; {script}" if names_file else script
        return _WORD_IN_SCRIPT.sub(complete, script)

    if len(words) > 2 and words[1] == "-c" and _SHELL.fullmatch(os.path.basename(words[0])):  # the shell form
        return [*words[:2], completed_script(words[2]), *words[3:]]
    return [completed(word, previous) for previous, word in zip(["", *words], words)]
