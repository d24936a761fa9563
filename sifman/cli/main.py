"""The `sifman` command. Released job scripts name this module and its `main`, so neither may change."""

import sys

from sifman._launcher.replay import replay


def main() -> None:
    """Run the verb on the command line, and exit. The rest of sifman is loaded only if the launcher cannot do that."""
    arguments = sys.argv[1:]
    may_start_container = not {"run", "exec", "shell"}.isdisjoint(arguments[:3])
    call = replay("sifman", arguments) if may_start_container else None
    from sifman.cli.verbs import run_command_line  # noqa: PLC0415

    run_command_line(arguments, call)
