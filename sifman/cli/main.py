"""The `sifman` command."""

from __future__ import annotations

import sys
from typing import NoReturn

from sifman.cli import process


def main() -> NoReturn:
    arguments = sys.argv[1:]
    verb = next((word for word in arguments if not word.startswith("-")), "")
    debug = "--debug" in (arguments[: arguments.index(verb)] if verb else arguments)
    starts_program = verb in ("run", "shell")

    def work() -> int | None:
        # With no option there is nothing to parse, and loading click would make the start a tenth slower.
        if arguments[:1] == ["run"] and len(arguments) > 1 and not arguments[1].startswith("-"):
            from sifman.cli.exec import run_plainly

            run_plainly(*arguments[1:])
        from sifman.cli.verbs import dispatch

        return dispatch(verb, arguments, misused=process.FAILED_TO_START if starts_program else 2)

    process.guarded(work, failure=process.FAILED_TO_START if starts_program else 1, debug=debug)
