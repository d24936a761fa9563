"""The `sifman` command. Released job scripts name this module and its `main`, so neither may change."""

from __future__ import annotations

import sys
from typing import NoReturn

from sifman.cli import process
from sifman.cli.verbs import dispatch

_FAILED = 1
_MISUSED = 2


def main() -> NoReturn:
    """Run the verb on the command line, and exit with its status."""
    arguments = sys.argv[1:]
    verb = next((word for word in arguments if not word.startswith("-")), "")
    before_verb = arguments[: arguments.index(verb)] if verb else arguments
    if verb in ("run", "shell"):  # their other statuses are the program's
        failed = misused = process.FAILED_TO_START
    else:
        failed, misused = _FAILED, _MISUSED
    process.guarded(
        lambda: dispatch(verb, arguments, misused=misused), failure=failed, show_traceback="--debug" in before_verb
    )
