"""`sifman config`."""

from __future__ import annotations

import os
from pathlib import Path

import click

from sifman.base import settings_file
from sifman.base.settings import site_file, user_file
from sifman.cli import options, output

_site = click.option("--site", is_flag=True, help="Change the site's file, not your own.")


@click.group(invoke_without_command=True)
@options.as_json
@click.pass_context
def config(context: click.Context, as_json: bool) -> None:
    """Show each setting with its origin, or change one.

    \b
      sifman config
      sifman config set store /scratch/$USER/sifman
    """
    if context.invoked_subcommand:
        return
    shown = settings_file.show_settings(os.environ)
    if as_json:
        output.show_json(shown)
    else:
        rows = [(item.key, " ".join(_words(item.value)) or "-", item.origin) for item in shown]
        output.show_table([("SETTING", "VALUE", "ORIGIN"), *rows])


@config.command()
@click.argument("key")
def get(key: str) -> None:
    """Print one value; a list has one item a line."""
    output.show_table([word] for word in _words(settings_file.show_settings(os.environ, key)[0].value))


@config.command("set")
@click.argument("key")
@click.argument("values", metavar="VALUE...", nargs=-1, required=True)
@_site
def set_(key: str, values: tuple[str, ...], site: bool) -> None:
    """Set a value in your settings file."""
    output.say(f"set {key} in {settings_file.set_setting(_file(site), key, values)}")


@config.command()
@click.argument("key")
@_site
def unset(key: str, site: bool) -> None:
    """Remove a value from your settings file."""
    output.say(f"{key} is not set in {settings_file.unset_setting(_file(site), key)} any more")


def _file(site: bool) -> Path:
    return site_file(os.environ) if site else user_file(os.environ)


def _words(value: object) -> list[str]:
    if isinstance(value, bool):
        return [str(value).lower()]
    return [str(item) for item in (value if isinstance(value, tuple) else [value]) if item is not None]
