"""`sifman store`: showing the stores in use, and setting one up."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

import click

from sifman.base.text import format_duration, format_size
from sifman.cli import options, output
from sifman.cli.session import open_session
from sifman.images.store_setup import StoreSummary, init_store, list_stores


@click.group(invoke_without_command=True)
@options.as_json
@click.pass_context
def store(context: click.Context, as_json: bool) -> None:
    """Show the stores in use, or set one up for a group or a site.

    \b
      sifman store
      sifman store init /project/ml/sifman --group ml --quota 2TB
    """
    if context.invoked_subcommand:
        return
    summaries = list_stores(open_session())
    if as_json:
        output.show_json(summaries)
    else:
        _show_table(summaries)


@store.command()
@click.argument("folder", metavar="DIR")
@click.option("--group", metavar="GROUP", help="Let this Unix group read and write.")
@click.option("--site", is_flag=True, help="Let everybody read.")
@click.option("--quota", type=options.SIZE, help="Refuse pulls beyond this size; 0 for none.")
@click.option("--grace", type=options.PERIOD, help="Longer than the longest job; at first 14d.")
@click.option("--reuse/--no-reuse", default=None, help="Whether pulls take layers from other members' images.")
def init(folder: str, group: str | None, site: bool, quota: int | None, grace: int | None, reuse: bool | None) -> None:
    """Make a store, or change the rules of one."""
    summary = init_store(folder, group=group, site=site, quota=quota, grace=grace, reuse=reuse)
    _show_table([summary])
    path = shlex.quote(str(summary.path))
    output.say(f"to pull into it: sifman config set store {path}")
    if summary.kind == "site":
        output.say(f"for all users to search it: sifman config set --site site_stores {path}")


def _show_table(summaries: Sequence[StoreSummary]) -> None:
    rows = [
        (
            str(summary.path),
            summary.kind if summary.writable else f"{summary.kind}, read-only",
            str(summary.images),
            format_size(summary.size),
            format_size(summary.quota) if summary.quota else "-",
            format_duration(summary.grace),
        )
        for summary in summaries
    ]
    output.show_table([("STORE", "KIND", "IMAGES", "SIZE", "QUOTA", "GRACE"), *rows])
