"""`sifman runtime`."""

from __future__ import annotations

import os

import click

from sifman.base.settings import load_settings
from sifman.cli import options, output
from sifman.container.install_runtime import install_runtime
from sifman.launch.discovery import find_runtime


@click.group(invoke_without_command=True)
@options.as_json
@click.pass_context
def runtime(context: click.Context, as_json: bool) -> None:
    """Show which runtime starts the containers, or install one.

    \b
      sifman runtime
      sifman runtime install
    """
    if context.invoked_subcommand:
        return
    found = find_runtime(load_settings(os.environ), os.environ)
    if as_json:
        output.show_json(
            {"product": found.product, "version": ".".join(map(str, found.version)), "path": found.program}
        )
    else:
        output.show_table([(str(found), found.program)])


@runtime.command()
@click.option("--channel", metavar="URL", help="A mirror of conda-forge.")
@click.option("-f", "--force", is_flag=True, help="Install the newest version, although one is there.")
def install(channel: str | None, force: bool) -> None:
    """Put conda-forge's Apptainer into your own folder, without root.

    It is used only where there is no other runtime. It cannot supply user namespaces or /dev/fuse.
    """
    installed = install_runtime(
        channel=channel or load_settings(os.environ).conda_channel or "conda-forge", force=force
    )
    output.say(f"{installed} is installed")
    output.show_line(installed.program)
