"""`sifman site usage`, which shows what the site's users start."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from datetime import date
from typing import BinaryIO

import click

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.settings import Settings
from sifman.cli import options, output
from sifman.cli.session import open_session
from sifman.cluster.module_records import list_modules
from sifman.cluster.usage_records import UsageRecord, read_folder, read_log
from sifman.cluster.usage_report import UsageRow, usage_rows
from sifman.images.listing import utc_time


@click.command()
@click.option("--since", type=options.PERIOD, default="90d", help="How far to look back; by default 90d.")
@click.option("--dir", "folder", metavar="DIR", help="The folder of the modules, as for `module use`.")
@click.option(
    "--log",
    "logs",
    type=click.File("rb"),
    metavar="FILE",
    multiple=True,
    help="Read lines of the system log, and not the usage folder; - is standard input.",
)
@options.as_json
def usage(since: int, folder: str | None, logs: tuple[BinaryIO, ...], as_json: bool) -> None:
    """Show each module's users and starts, and what nobody uses.

    Starts are recorded only if the site's settings have usage_dir, or usage = "syslog".

    \b
      sifman site usage --since 30d --dir /sw/modules
      journalctl -t sifman -o json | sifman site usage --log -
    """
    session = open_session()
    first_day = utc_time(max(time.time() - since, 0)).date()
    records = _read_records(logs, session.settings, first_day)
    rows = usage_rows(records, list_modules(folder, session), session)
    if as_json:
        output.show_json(rows)
    elif rows:
        output.show_table([("MODULE", "USERS", "STARTS", "IN JOBS", "LAST USE", "IMAGE"), *map(_cells, rows)])
    if not any(row.starts for row in rows):
        output.say(f"no start is recorded since {first_day}")


def _read_records(logs: Sequence[BinaryIO], settings: Settings, first_day: date) -> Iterator[UsageRecord]:
    if logs:
        for log in logs:
            with wrap_os_error(f"read {log.name}"):
                yield from read_log(log, first_day)
    elif settings.usage_dir:
        yield from read_folder(settings.usage_dir, first_day)
    elif settings.usage == "syslog":
        raise SifmanError(
            "the records of starts are in the system log, so --log must name its lines",
            "journalctl -t sifman -o json | sifman site usage --log -",
            code="missing-option",
        )
    else:
        raise SifmanError(
            "starts are not recorded, because neither of the settings usage_dir and usage is set",
            "sifman config set --site usage_dir FOLDER",
            code="missing-option",
        )


def _cells(row: UsageRow) -> tuple[str, ...]:
    last_use = str(row.last_used.date()) if row.last_used else "-"
    return row.module or "-", str(row.users), str(row.starts), str(row.starts_in_jobs), last_use, row.image
