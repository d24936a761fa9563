"""The options of every verb that talks to a scheduler."""

import click

from sifman.scheduler.table import SCHEDULERS

scheduler = click.option(
    "--scheduler",
    "scheduler_name",
    type=click.Choice([known.name for known in SCHEDULERS], case_sensitive=False),
    help="By default the one found.",
)
account = click.option("-A", "--account", metavar="NAME", help="The account to charge.")
