"""`sifman runtime` and `sifman runtime install`."""

from __future__ import annotations

import click

from sifman.cli import options, output
from sifman.cli.session import open_session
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
    session = open_session()
    chosen = find_runtime(session.settings, session.environ)
    if as_json:
        output.show_json({"product": chosen.product, "version": chosen.version_text, "path": chosen.program})
    else:
        output.show_table([(str(chosen), chosen.program)])


@runtime.command()
@click.option("--channel", metavar="URL", help="A mirror of conda-forge.")
@click.option("-f", "--force", is_flag=True, help="Install the newest version, although one is there.")
def install(channel: str | None, force: bool) -> None:
    """Put conda-forge's Apptainer into your own folder, without root.

    It is used only where there is no other runtime. It cannot supply user namespaces or /dev/fuse.
    """
    session = open_session()
    channel = session.settings.with_flags(conda_channel=channel or None).conda_channel or "conda-forge"
    installed = install_runtime(session.environ, channel=channel, force=force)
    output.say(f"{installed} is installed")
    output.show_line(installed.program)
