"""`sifman service`."""

from __future__ import annotations

import os
import time
from dataclasses import replace
from typing import Any

import click

from sifman.cli import options, output, run_options
from sifman.cli.exec import exec_runtime
from sifman.container.prepare import ExecOptions
from sifman.container.service import records, services
from sifman.container.service.profiles import Profile, read_profile
from sifman.launch.envfile import parse_assignment

_name = click.argument("name")


@click.group()
def service() -> None:
    """Keep a container running under a name.

    \b
      sifman service start lab --profile jupyter pytorch:24.10-py3
      sifman service start web python:3 -- python -m http.server --bind {host} {port}
      sifman service exec lab nvidia-smi
    """


class _Start(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Options may follow NAME, and end at IMAGE as those of `run` do."""
        takes_value = {flag for item in self.params if not getattr(item, "is_flag", True) for flag in item.opts}
        plain = [at for at, word in enumerate(args) if word[:1] != "-" and (not at or args[at - 1] not in takes_value)]
        if len(plain) > 1 and "--" not in args[: plain[1]]:
            args = [*args[: plain[1]], "--", *args[plain[1] :]]
        return super().parse_args(ctx, args)


@service.command(cls=_Start)
@_name
@click.option("--profile", metavar="FILE", help="A TOML file with any of these options, or sifman's jupyter.")
@click.option(
    "--port", type=click.IntRange(0, 65535), metavar="N", help="For {port} in COMMAND; by default a free one."
)
@click.option("--host", metavar="ADDRESS", help="For {host} in COMMAND; by default 127.0.0.1.")
@click.option("--ready", metavar="CHECK", help="A /path or an address that must answer, or a line of shell.")
@click.option("--timeout", type=click.IntRange(1), metavar="SECONDS", help="How long it may take; by default 60.")
@click.option("--activate", metavar="SCRIPT", help="A script that COMMAND and exec source first.")
@run_options.bind
@run_options.env
@run_options.gpu
@run_options.check
@run_options.runtime_arg
@click.argument("image", required=False)
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def start(
    name: str,
    profile: str | None,
    binds: tuple[str, ...],
    env: tuple[str, ...],
    check: bool | None,
    runtime_args: tuple[str, ...],
    command: tuple[str, ...],
    **given: Any,
) -> int:
    """Start a service, and wait until it answers. Options go before IMAGE."""
    wanted = read_profile(profile) if profile else Profile()
    values = {key: value for item in env for key, value in parse_assignment(item, os.environ).items()}
    command = run_options.split_command("", command)[1]
    wanted = replace(wanted, **{key: value for key, value in given.items() if value is not None})
    wanted = replace(
        wanted, command=command or wanted.command, binds=[*wanted.binds, *binds], env={**wanted.env, **values}
    )
    try:
        started = services.start(name, wanted, ExecOptions(check=check), runtime_args, output.progress)
    except services.StartError as error:
        for line in error.log:
            output.say(line, "  ")
        output.fail(str(error), f"sifman service logs {name}")
        return 1
    output.say(f"{name} is ready" + "; from your laptop, run the first line and open the second" * bool(started.port))
    for line in filter(None, (started.tunnel, started.address)):
        output.show_line(line)
    return 0


@service.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
def stop(names: tuple[str, ...]) -> None:
    """Stop services. Their logs stay."""
    for name in names:
        services.stop(name)
        output.say(f"stopped {name}")


@service.command()
@options.as_json
def ls(as_json: bool) -> None:
    """List your services on this node."""
    found = services.services()
    if as_json:
        keys = ("name", "image", "pinned", "port", "log", "tunnel")
        output.show_json([{**{key: getattr(item, key) for key in keys}, "state": state} for item, state in found])
    elif found:
        rows = [(item.name, state, str(item.port or "-"), item.image) for item, state in found]
        output.show_table([("SERVICE", "STATE", "PORT", "IMAGE"), *rows])
    else:
        output.say("you have no service on this node")


@service.command("exec", context_settings={"allow_interspersed_args": False})
@_name
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def exec_(name: str, command: tuple[str, ...]) -> None:
    """Run a command in a service, or a shell, after its activation script."""
    exec_runtime(services.exec_plan(name, run_options.split_command(name, command)[1]))


@service.command()
@_name
@click.option("--follow", is_flag=True, help="Go on showing what is added.")
def logs(name: str, follow: bool) -> None:
    """Show what a service has printed."""
    with records.log_of(name).open("rb") as log:
        while (data := log.read(1 << 16)) or follow:
            output.show_bytes(data)
            time.sleep(0 if data else 0.2)
