"""`sifman site`: the verbs with which administrators run a site's software tree."""

from __future__ import annotations

import os
from pathlib import Path

import click

from sifman.base.errors import SifmanError
from sifman.base.text import printable
from sifman.cli import options, output, site_images, site_usage
from sifman.cli.pulling import pull_options
from sifman.cluster.site.applying import Change, apply_site_file
from sifman.cluster.site.file import read_site_file
from sifman.cluster.site.shpc import find_shpc_files, read_shpc_file


@click.group(commands=[site_images.withdraw, site_images.sign, site_usage.usage])
def site() -> None:
    """Run a site's software tree.

    \b
      sifman site apply site.toml
      sifman site withdraw ubuntu:22.04 --reason "a security fault"
      sifman site usage --since 90d
    """


@site.command()
@click.argument("file", type=Path)
@click.option("-n", "--dry-run", is_flag=True, help="Print the same, and change nothing.")
@options.as_json
def apply(file: Path, dry_run: bool, as_json: bool) -> int:
    """Make a store and its modules match FILE.

    It prints what has changed. One image that fails does not stop the others. The exit status is then 1.

    \b
      sifman site apply --dry-run site.toml
    """

    def show_error(name: str, error: SifmanError) -> None:
        output.show_error(error, about=name)

    changes = []
    for change in apply_site_file(
        read_site_file(file, os.environ), os.environ, pull_options(), show_error, dry_run=dry_run
    ):
        changes.append(change)
        if not as_json and change.action != "failed":
            output.show_line(_describe(change))
    if as_json:
        output.show_json(changes)
    return 1 if any(change.action == "failed" for change in changes) else 0


@site.command("import")
@click.argument("paths", metavar="FILE...", nargs=-1, required=True)
@click.option(
    "--installed",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="Take only the tags that are installed in DIR, shpc's module_base.",
)
def import_(paths: tuple[str, ...], installed: Path | None) -> int:
    """Print entries of a site file for shpc's container.yaml files.

    A folder stands for all such files below it. The exit status is 1 if one of them cannot be used.

    \b
      sifman site import --installed /sw/shpc/modules shpc-registry >> site.toml
    """
    status, names = 0, set()
    for file in find_shpc_files(paths):
        try:
            entry = read_shpc_file(file, installed)
        except SifmanError as error:
            output.show_error(error)
            status = 1
            continue
        if entry and entry.name in names:
            output.say(f"left out {file}: an earlier file describes {entry.name}")
        elif entry:
            names.add(entry.name)
            output.show_line(f"\n{entry.as_toml().rstrip()}")
    if not names and not status:
        raise SifmanError(
            "found no container.yaml" + (f" of a module in {installed}" if installed else ""), code="no-such-file"
        )
    return status


def _describe(change: Change) -> str:
    """Return a change as a line of its own. The lines appear as the work goes on, so they are not in columns."""
    text = "  ".join(filter(None, (change.action.ljust(len("rewritten")), change.module, change.image)))
    return printable(f"{text}  ({change.detail})" if change.detail else text)
