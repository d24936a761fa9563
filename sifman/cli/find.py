"""`sifman tags` and `sifman search`."""

from __future__ import annotations

import click

from sifman import browsing
from sifman.cli import options, output


@click.command()
@click.argument("repository", metavar="REPO")
@click.option("--match", metavar="TEXT", multiple=True, help="Only tags that hold TEXT, or fit it if it has * or ?.")
@options.platform
@options.as_json
def tags(repository: str, match: tuple[str, ...], platform: str | None, as_json: bool) -> None:
    """List a repository's tags, newest version first.

    \b
      sifman tags nvcr.io/nvidia/tensorflow --match tf2
    """
    found = browsing.tags(repository, match, platform=platform)
    if as_json:
        output.show_json(found)
    elif found:
        output.show_table((item.tag, "stored" * item.stored) for item in found)
    else:
        output.say("no tag matches" if match else "there is no tag to show")


@click.command()
@click.argument("words", metavar="[WORD]...", nargs=-1)
@options.as_json
def search(words: tuple[str, ...], as_json: bool) -> None:
    """Search the catalogue of short names. It needs no network.

    \b
      sifman search tensorflow
    """
    found = browsing.search(words)
    if as_json:
        output.show_json(found)
    elif found:
        rows = [(entry.name, str(entry.reference), entry.summary) for entry in found]
        output.show_table([("NAME", "IMAGE", "ABOUT"), *rows])
