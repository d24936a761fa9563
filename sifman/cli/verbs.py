"""The list of verbs, each loaded when it is used, and how a command line reaches one."""

from __future__ import annotations

import os
from importlib import import_module
from keyword import iskeyword
from typing import NoReturn

import click

from sifman._launcher.call import Call
from sifman.base.pasted import PASTED_PROGRAMS
from sifman.base.text import nearest
from sifman.base.version import VERSION
from sifman.cli import output, process, verbosity
from sifman.cli.completion import offer_images, register
from sifman.cli.foreign import FOREIGN_VERBS

_FAILED = 1
_MISUSED = 2
_MODULES = {
    "build": ["build", "push"],
    "cleanup": ["rm", "gc", "hold", "verify"],
    "config": ["config"],
    "doctor": ["doctor"],
    "engines": ["shim", "links"],
    "find": ["search", "tags"],
    "gpus": ["check", "gpus"],
    "importing": ["import"],
    "jobs": ["jobs"],
    "listing": ["ls", "info", "path"],
    "login": ["login", "logout"],
    "modules": ["module", "kernel"],
    "project": ["init", "add", "remove", "lock", "sync"],
    "pull": ["pull"],
    "run": ["run", "shell"],
    "runtime": ["runtime"],
    "service": ["service"],
    "site": ["site"],
    "stage": ["stage"],
    "store": ["store"],
    "submit": ["submit"],
    "survey": ["survey"],
    "versions": ["update", "rollback", "history", "alias"],
}
"""The modules of `sifman.cli` that have verbs, each with its verbs."""
_MODULE_OF = {verb: module for module, verbs in _MODULES.items() for verb in verbs}
_SECTIONS = {
    "Run programs": "run shell submit jobs service gpus stage",
    "Your project": "init add remove lock sync",
    "Get images": "search tags check pull import build push",
    "Offer them": "module kernel shim",
    "Keep versions": "update rollback history alias",
    "Tend the store": "ls info path rm gc hold verify",
    "Set up": "doctor config login logout survey store site runtime",
}
"""The verbs that `--help` teaches. It leaves out `exec` and `links`, which `run` and `shim` serve for."""
_FIRST_STEPS = """\
Run a script in an NGC or Docker Hub image, on this node or as a batch job:
  sifman run pytorch:24.10-py3 python train.py
  sifman submit --gpus 1 pytorch:24.10-py3 python train.py
Add your project's packages to the image, and then write . for its name:
  sifman init --from pytorch:24.10-py3 && sifman add lightning
"""


class _Verbs(click.Group):
    """The top-level group, which imports only the module of the verb that is used."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULE_OF)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name == "exec":  # Apptainer's spelling of `run`
            return _load("run", "exec_", ctx)
        if cmd_name not in _MODULE_OF:
            if ctx.resilient_parsing:
                return None
            similar = [FOREIGN_VERBS[cmd_name]] if cmd_name in FOREIGN_VERBS else nearest(cmd_name, _MODULE_OF, 1)
            ctx.fail(f"there is no command '{cmd_name}'" + (f"; did you mean '{similar[0]}'?" if similar else ""))
        return _load(_MODULE_OF[cmd_name], f"{cmd_name}_" if iskeyword(cmd_name) else cmd_name, ctx)

    def format_help(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        self.format_usage(ctx, formatter)
        formatter.write_paragraph()
        formatter.write(_FIRST_STEPS)
        with formatter.section("Commands, each with its own --help"):
            formatter.write_dl([(title, "  ".join(verbs.split())) for title, verbs in _SECTIONS.items()])
        click.Command.format_options(self, ctx, formatter)  # a group's own would list the verbs again


def _load(module: str, function: str, context: click.Context) -> click.Command:
    command: click.Command = getattr(import_module(f"sifman.cli.{module}"), function)
    if context.resilient_parsing:
        offer_images(command)
    return command


@click.group(cls=_Verbs, invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, message="sifman %(version)s")
@click.option("-v", "--verbose", is_flag=True, help="Print a debug log of each step.")
@click.option("-q", "--quiet", is_flag=True, help="Print only results and errors.")
@click.option("--debug", is_flag=True, help="Show a traceback with an error.")
@click.pass_context
def sifman(context: click.Context, verbose: bool, quiet: bool, debug: bool) -> None:
    """Pull NGC and Docker Hub images into SIF files, and run them."""
    if verbose and quiet:
        raise click.UsageError("-v and -q exclude each other")
    verbosity.apply_flags(verbose=verbose, quiet=quiet)
    verbosity.log_surroundings(context.invoked_subcommand or "")
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


def run_command_line(arguments: list[str], call: Call | None) -> NoReturn:
    """Run the verb that the arguments name, and exit with its status. With a `call`, a start is recorded."""
    verb = next((word for word in arguments if not word.startswith("-")), "")
    before_verb = arguments[: arguments.index(verb)] if verb else arguments
    if verb in ("help", "version"):
        arguments = [*before_verb, *arguments[len(before_verb) + 1 :], f"--{verb}"]
    if verb in ("run", "exec", "shell"):  # their other statuses are the program's
        failed = misused = process.FAILED_TO_START
    else:
        failed, misused = _FAILED, _MISUSED
    process.guarded(
        lambda: _dispatch(verb, arguments, call, misused=misused),
        failure=failed,
        show_traceback="--debug" in before_verb,
    )


def _dispatch(verb: str, arguments: list[str], call: Call | None, *, misused: int) -> int | None:
    """Run the command line, and return the exit status. After wrong usage, that is `misused`."""
    if verb not in ("run", "exec", "submit", "service"):  # the words of these may be the program's own
        arguments = _without_pasted_command(arguments)
    if os.environ.get("_SIFMAN_COMPLETE"):
        register()
    try:
        status: int | None = sifman.main(arguments, "sifman", standalone_mode=False, obj=call)
    except click.Abort:
        output.fail("nothing was typed")
        return 1
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else "sifman"
        output.fail(error.format_message().splitlines()[0], f"{path} --help")
        return misused
    return status


def _without_pasted_command(arguments: list[str]) -> list[str]:
    """Return the arguments without a `docker pull`, which people paste along from NGC's copy button."""
    for index in range(1, len(arguments) - 2):
        if arguments[index] in PASTED_PROGRAMS and arguments[index + 1] == "pull":
            return _without_pasted_command(arguments[:index] + arguments[index + 2 :])
    return arguments
