"""`sifman tags` and `sifman search`."""

from __future__ import annotations

from typing import Any

import click

from sifman.cli import options, output
from sifman.cli.gpus import verdict_fields
from sifman.cli.session import open_session
from sifman.container import check
from sifman.images.search import find_tags, search_catalogue


@click.command()
@click.argument("repository", metavar="REPO")
@click.option("--match", metavar="TEXT", multiple=True, help="Only tags that hold TEXT, or fit it if it has * or ?.")
@click.option("--fits", is_flag=True, help="Show for the newest tags whether they will run.")
@click.option("--last", type=click.IntRange(1), metavar="N", help="Only the newest N; with --fits, 10 by default.")
@options.node
@options.platform
@options.as_json
def tags(repository: str, match: tuple[str, ...], fits: bool, last: int | None, as_json: bool, **node: Any) -> None:
    """List a repository's tags, newest version first.

    \b
      sifman tags nvcr.io/nvidia/tensorflow --match tf2
      sifman tags pytorch --fits --driver 535.104.05 --gpu A100
    """
    session = open_session(node["platform"])
    if fits or options.describes_node(node):
        judged = list(check.recent_tags(repository, match, check.NodeSelector(**node), session, last or check.RECENT))
        found: list[object] = [{**vars(item), **verdict_fields(verdict)} for item, verdict in judged]
        rows: list[tuple[str, ...]] = [
            (item.tag, verdict.level, "stored" * item.stored, verdict.reasons[0].text) for item, verdict in judged
        ]
    else:
        listed = find_tags(repository, session, match)[:last]
        found, rows = [*listed], [(item.tag, "stored" * item.stored) for item in listed]
    if as_json:
        output.show_json(found)
    elif found:
        output.show_table(rows)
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
    found = search_catalogue(words, open_session())
    if as_json:
        output.show_json(found)
    elif found:
        rows = [(entry.name, str(entry.reference), entry.summary) for entry in found]
        output.show_table([("NAME", "IMAGE", "ABOUT"), *rows])
