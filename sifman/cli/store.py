"""`sifman store`."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import Any

import click

from sifman.base.text import format_duration, format_size
from sifman.cli import options, output
from sifman.cli.session import open_session
from sifman.images import store_setup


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
    if as_json:
        output.show_json(store_setup.summaries(open_session()))
    else:
        _show(store_setup.summaries(open_session()))


@store.command()
@click.argument("folder", metavar="DIR")
@click.option("--group", metavar="GROUP", help="Let this Unix group read and write.")
@click.option("--site", is_flag=True, help="Let everybody read.")
@click.option("--quota", type=options.SIZE, help="Refuse pulls beyond this size; 0 for none.")
@click.option("--grace", type=options.PERIOD, help="Longer than the longest job; at first 14d.")
@click.option("--reuse/--no-reuse", default=None, help="Whether pulls take layers from other members' images.")
def init(folder: str, **rules: Any) -> None:
    """Make a store, or change the rules of one."""
    made = store_setup.init_store(folder, **rules)
    _show([made])
    path = shlex.quote(str(made.path))
    output.say(f"to pull into it: sifman config set store {path}")
    if made.kind == "site":
        output.say(f"for all users to search it: sifman config set --site site_stores {path}")


def _show(summaries: Sequence[store_setup.Summary]) -> None:
    rows = [
        (
            *(str(item.path), item.kind + ("" if item.writable else ", read-only"), str(item.images)),
            *(format_size(item.size), format_size(item.quota) if item.quota else "-", format_duration(item.grace)),
        )
        for item in summaries
    ]
    output.show_table([("STORE", "KIND", "IMAGES", "SIZE", "QUOTA", "GRACE"), *rows])
