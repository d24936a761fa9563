"""`sifman tags` and `sifman search`."""

from __future__ import annotations

from collections.abc import Sequence

import click

from sifman.cli import options, output
from sifman.cli.gpus import verdict_fields
from sifman.cli.session import open_session
from sifman.container.check import RECENT_TAGS, check_recent_tags
from sifman.container.node_selector import NodeSelector
from sifman.images.search import Tag, find_tags, search_catalogue


@click.command()
@click.argument("repository", metavar="REPO")
@click.option("--match", metavar="TEXT", multiple=True, help="Only tags that hold TEXT, or fit it if it has * or ?.")
@click.option("--fits", is_flag=True, help="Show for the newest tags whether they will run.")
@click.option("--last", type=click.IntRange(1), metavar="N", help="Only the newest N; with --fits, 10 by default.")
@options.node
@options.platform
@options.as_json
def tags(
    repository: str,
    match: tuple[str, ...],
    fits: bool,
    last: int | None,
    driver: str | None,
    gpu: str | None,
    cpu: str | None,
    partition: str | None,
    platform: str | None,
    as_json: bool,
) -> None:
    """List a repository's tags, newest version first.

    \b
      sifman tags nvcr.io/nvidia/tensorflow --match tf2
      sifman tags pytorch --fits --driver 535.104.05 --gpu A100
    """
    session = open_session(platform)
    selector = NodeSelector(driver=driver, gpu=gpu, cpu=cpu, partition=partition, platform=platform)
    records: Sequence[object]
    rows: Sequence[Sequence[str]]
    if fits or selector.describes_node:
        checked = check_recent_tags(repository, match, selector, session, limit=last or RECENT_TAGS)
        records = [{**vars(tag), **verdict_fields(verdict)} for tag, verdict in checked]
        rows = [(tag.tag, verdict.level, _stored_cell(tag), verdict.reasons[0].text) for tag, verdict in checked]
    else:
        newest = find_tags(repository, session, match)[:last]
        records = newest
        rows = [(tag.tag, _stored_cell(tag)) for tag in newest]

    if as_json:
        output.show_json(records)
    elif rows:
        output.show_table(rows)
    else:
        output.say("no tag matches" if match else "there is no tag to show")


def _stored_cell(tag: Tag) -> str:
    return "stored" if tag.stored else ""


@click.command()
@click.argument("words", metavar="[WORD]...", nargs=-1)
@options.as_json
def search(words: tuple[str, ...], as_json: bool) -> None:
    """Search the catalogue of short names. It needs no network.

    \b
      sifman search tensorflow
    """
    entries = search_catalogue(words, open_session())
    if as_json:
        output.show_json(entries)
    elif entries:
        rows = [(entry.name, str(entry.reference), entry.summary) for entry in entries]
        output.show_table([("NAME", "IMAGE", "ABOUT"), *rows])
