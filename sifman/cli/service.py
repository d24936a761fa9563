"""The verb `sifman service`, with its commands start, stop, ls, exec and logs."""

from __future__ import annotations

import os
import time
from dataclasses import replace
from typing import Any

import click

from sifman.cli import options, output, run_options
from sifman.cli.exec import exec_runtime
from sifman.cli.pulling import pull_options
from sifman.cli.session import open_session
from sifman.cli.syncing import sync_first
from sifman.container.prepare import ExecOptions
from sifman.container.service import services
from sifman.container.service.profiles import Profile, read_profile
from sifman.container.service.records import ServiceRecords
from sifman.launch.envfile import parse_assignment

_LOG_CHUNK_BYTES = 1 << 16
_FOLLOW_SECONDS = 0.2


@click.group()
def service() -> None:
    """Keep a container running under a name.

    \b
      sifman service start lab --profile jupyter pytorch:24.10-py3
      sifman service start web python:3 -- python -m http.server --bind {host} {port}
      sifman service exec lab nvidia-smi
    """


class _StartCommand(click.Command):
    """A command whose options may follow NAME, and end at IMAGE as those of `run` do."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Parse the arguments with a `--` before IMAGE, unless the user has put one there."""
        valued_flags = {flag for param in self.params if not getattr(param, "is_flag", True) for flag in param.opts}
        positionals = [
            index
            for index, (previous, word) in enumerate(zip(["", *args], args))
            if not word.startswith("-") and previous not in valued_flags
        ]
        if len(positionals) > 1:
            image_index = positionals[1]
            if "--" not in args[:image_index]:
                args = [*args[:image_index], "--", *args[image_index:]]
        return super().parse_args(ctx, args)


@service.command(cls=_StartCommand)
@click.argument("name")
@click.option(
    "--profile", "profile_name", metavar="FILE", help="A TOML file with any of these options, or sifman's jupyter."
)
@click.option(
    "--port", type=click.IntRange(0, 65535), metavar="N", help="For {port} in COMMAND; by default a free one."
)
@click.option("--host", metavar="ADDRESS", help="For {host} in COMMAND; by default 127.0.0.1.")
@click.option("--ready", metavar="CHECK", help="A /path or an address that must answer, or a line of shell.")
@click.option("--timeout", type=click.IntRange(1), metavar="SECONDS", help="How long it may take; by default 60.")
@click.option("--activate", metavar="SCRIPT", help="A script that COMMAND and exec source first.")
@run_options.bind
@run_options.env
@run_options.presets
@run_options.gpu
@run_options.check
@run_options.runtime_arg
@click.argument("image", required=False)
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def start(
    name: str,
    profile_name: str | None,
    binds: tuple[str, ...],
    env: tuple[str, ...],
    presets: tuple[str, ...],
    check: bool | None,
    runtime_args: tuple[str, ...],
    command: tuple[str, ...],
    **profile_fields: Any,
) -> int:
    """Start a service, and wait until it answers. Options go before IMAGE."""
    session = open_session()
    profile = read_profile(profile_name, session.environ) if profile_name else Profile()
    variables = dict(profile.env)
    for assignment in env:
        variables.update(parse_assignment(assignment, session.environ))
    _, command = run_options.split_command("", command)
    profile = replace(
        profile,
        command=command or profile.command,
        binds=[*profile.binds, *binds],
        env=variables,
        presets=[*profile.presets, *presets],
        **{key: value for key, value in profile_fields.items() if value is not None},
    )
    profile = replace(profile, gpu=session.settings.unless_fixed("gpu", profile.gpu))
    sync_first(profile.image, session)
    try:
        started = services.start(
            name,
            profile,
            session,
            pull_options(),
            exec_options=ExecOptions(check=check).under(session.settings),
            runtime_args=runtime_args,
        )
    except services.StartError as error:
        for line in error.log_lines:  # they belong to the error, so even -q shows them
            output.write_message(line, "  ")
        output.show_error(error)
        return 1

    tunnel = started.tunnel(session.environ)
    address = started.address(ServiceRecords(session.environ).log_file(name))
    if tunnel and address:
        output.say(f"{name} is ready; from your laptop, run the first line and open the second")
        output.show_line(tunnel)
        output.show_line(address)
    else:
        output.say(f"{name} is ready")
    return 0


@service.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
def stop(names: tuple[str, ...]) -> None:
    """Stop services. Their logs stay."""
    session = open_session()
    for name in names:
        services.stop(name, session)
        output.say(f"stopped {name}")


@service.command()
@options.as_json
def ls(as_json: bool) -> None:
    """List your services on this node."""
    session = open_session()
    listed = services.list_services(session)
    if as_json:
        records = ServiceRecords(session.environ)
        entries = [
            {
                "name": record.name,
                "image": record.image,
                "pinned": record.pinned,
                "port": record.port,
                "log": records.log_file(record.name),
                "tunnel": record.tunnel(session.environ),
                "state": state,
            }
            for record, state in listed
        ]
        output.show_json(entries)
    elif listed:
        rows = [(record.name, state, str(record.port or "-"), record.image) for record, state in listed]
        output.show_table([("SERVICE", "STATE", "PORT", "IMAGE"), *rows])
    else:
        output.say("you have no service on this node")


@service.command("exec", context_settings={"allow_interspersed_args": False})
@click.argument("name")
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def exec_(name: str, command: tuple[str, ...]) -> None:
    """Run a command in a service, or a shell, after its activation script."""
    _, command = run_options.split_command(name, command)
    exec_runtime(services.exec_plan(name, command, open_session()))


@service.command()
@click.argument("name")
@click.option("--follow", is_flag=True, help="Go on showing what is added.")
def logs(name: str, follow: bool) -> None:
    """Show what a service has printed."""
    # No session is opened, so that a faulty settings file does not keep anybody from a log.
    with ServiceRecords(os.environ).existing_log_file(name).open("rb") as log:
        while True:
            if data := log.read(_LOG_CHUNK_BYTES):
                output.show_bytes(data)
            elif follow:
                time.sleep(_FOLLOW_SECONDS)
            else:
                return
