"""`sifman config`: showing the settings and changing them.

These commands open no session, because they must work while a setting is wrong.
"""

from __future__ import annotations

import os
from pathlib import Path

import click

from sifman.base import settings_file
from sifman.base.settings import site_file, user_file
from sifman.cli import options, output

_site_option = click.option("--site", is_flag=True, help="Change the site's file, not your own.")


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
    settings = settings_file.show_settings(os.environ)
    if as_json:
        output.show_json(settings)
    else:
        rows = [(setting.key, " ".join(_words(setting.value)) or "-", setting.origin) for setting in settings]
        output.show_table([("SETTING", "VALUE", "ORIGIN"), *rows])


@config.command()
@click.argument("key")
def get(key: str) -> None:
    """Print one value; a list has one item a line."""
    (setting,) = settings_file.show_settings(os.environ, key)
    output.show_table([word] for word in _words(setting.value))


@config.command("set")
@click.argument("key")
@click.argument("values", metavar="VALUE...", nargs=-1, required=True)
@_site_option
def set_(key: str, values: tuple[str, ...], site: bool) -> None:
    """Set a value in your settings file."""
    file = settings_file.set_setting(_file_to_change(site=site), key, values)
    output.say(f"set {key} in {file}")
    settings_file.warn_if_fixed(key, os.environ)


@config.command()
@click.argument("key")
@_site_option
def unset(key: str, site: bool) -> None:
    """Remove a value from your settings file."""
    file = settings_file.unset_setting(_file_to_change(site=site), key)
    output.say(f"{key} is not set in {file} any more")


def _file_to_change(*, site: bool) -> Path:
    return site_file(os.environ) if site else user_file(os.environ)


def _words(value: object) -> list[str]:
    """Return a setting's value as a user would type it: one word for each entry, and none if it is not set."""
    if value is None:
        return []
    if isinstance(value, bool):
        return [str(value).lower()]
    if isinstance(value, tuple):
        return [str(entry) for entry in value]
    return [str(value)]
