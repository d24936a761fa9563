"""The `sifman` command: finds the verb, and turns errors into messages and exit statuses."""

from __future__ import annotations

import os
import signal
import sys
import traceback
from importlib import import_module
from keyword import iskeyword
from types import FrameType
from typing import NoReturn

import click

from sifman.base.errors import SifmanError
from sifman.base.text import nearest
from sifman.base.version import VERSION
from sifman.cli import output

_SECTIONS = {
    "Find images": {"search": "find", "tags": "find", "check": "gpus"},
    "Get and run them": {"pull": "pull", "run": "run", "shell": "run", "stage": "stage", "gpus": "gpus"},
    "Keep versions": {"update": "versions", "rollback": "versions", "history": "versions", "alias": "versions"}
    | {"lock": "project", "sync": "project"},
    "Look after the store": {"ls": "listing", "info": "listing", "path": "listing"}
    | {"rm": "cleanup", "gc": "cleanup", "hold": "cleanup", "verify": "cleanup", "import": "files", "links": "files"},
    "Set up": {"doctor": "doctor", "config": "config", "login": "login", "logout": "login"}
    | {"store": "store", "runtime": "runtime"},
}
_MODULES = {verb: module for verbs in _SECTIONS.values() for verb, module in verbs.items()}
_FAILED_TO_START = 125


class _Verbs(click.Group):
    """Loads only the verb that is used."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            if ctx.resilient_parsing:
                return None
            similar = ["run"] if cmd_name == "exec" else nearest(cmd_name, _MODULES, 1)
            ctx.fail(f"there is no command '{cmd_name}'" + (f"; did you mean '{similar[0]}'?" if similar else ""))
        module = import_module(f"sifman.cli.{_MODULES[cmd_name]}")
        command: click.Command = getattr(module, f"{cmd_name}_" if iskeyword(cmd_name) else cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, verbs in _SECTIONS.items():
            commands = {verb: self.get_command(ctx, verb) for verb in verbs}
            with formatter.section(title):
                formatter.write_dl(
                    [(verb.ljust(8), item.get_short_help_str(66)) for verb, item in commands.items() if item]
                )


@click.group(cls=_Verbs, invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, message="sifman %(version)s")
@click.option("--debug", is_flag=True, help="Show a traceback with an error.")
@click.pass_context
def sifman(context: click.Context, debug: bool) -> None:
    """Pull NGC and Docker Hub images into SIF files, and run them.

    \b
      sifman run nvcr.io/nvidia/tensorflow:21.12-tf2-py3 python train.py
    """
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


class _Stopped(BaseException):
    """A signal arrived. Unwinding removes what was half written."""


def _stop(number: int, frame: FrameType | None) -> NoReturn:
    raise _Stopped(number)


def main() -> NoReturn:
    arguments = sys.argv[1:]
    verb = next((word for word in arguments if not word.startswith("-")), "")
    debug = "--debug" in (arguments[: arguments.index(verb)] if verb else arguments)
    starts_program = verb in ("run", "shell")
    if verb != "run":  # whose arguments are the program's
        arguments = _without_pasted_command(arguments)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _stop)
    output.start()

    try:
        status = sifman.main(arguments, "sifman", standalone_mode=False)
        sys.stdout.flush()
    except _Stopped as stopped:
        output.fail("interrupted" if stopped.args[0] == signal.SIGINT else "stopped by a signal")
        _die_of(stopped.args[0])
    except click.Abort:
        output.fail("nothing was typed")
        status = 1
    except BrokenPipeError:
        _die_of(signal.SIGPIPE)
    except click.UsageError as error:
        output.fail(
            error.format_message().splitlines()[0], f"{error.ctx.command_path if error.ctx else 'sifman'} --help"
        )
        status = _FAILED_TO_START if starts_program else 2
    except Exception as error:
        if debug:
            traceback.print_exc()
        if isinstance(error, SifmanError):
            output.fail(str(error), error.hint)
        elif isinstance(error, OSError):
            output.fail(str(error))
        else:
            output.fail(f"internal error: {error!r}", "sifman --debug ..., and report the traceback")
        status = _FAILED_TO_START if starts_program else 1
    sys.exit(status or 0)


def _without_pasted_command(arguments: list[str]) -> list[str]:
    """NGC's copy button gives `docker pull IMAGE`, and people paste all three words."""
    for at in range(1, len(arguments) - 2):
        if arguments[at] in ("docker", "podman") and arguments[at + 1] == "pull":
            return _without_pasted_command(arguments[:at] + arguments[at + 2 :])
    return arguments


def _die_of(number: int) -> NoReturn:
    """So that a calling script's loop stops too."""
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    os._exit(128 + number)
