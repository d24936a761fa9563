"""What the wrappers of modules and kernels call, with a JSON description and then the command.

Released wrappers name this module and its `main`, and docs/formats.md describes their JSON: neither may change.
"""

import sys

from sifman._launcher.replay import replay


def main() -> None:
    """Start the wrapper's command in its image. The rest of sifman is loaded only if the launcher cannot do that."""
    call = replay("wrapper", sys.argv[1:])
    from sifman.cli.wrapped import start_wrapped_command  # noqa: PLC0415

    start_wrapped_command(sys.argv[1:], call)
