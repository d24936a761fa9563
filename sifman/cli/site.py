"""`sifman site`: the verbs with which administrators run a site's software tree."""

from __future__ import annotations

import click

from sifman.cli import site_usage


@click.group(commands=[site_usage.usage])
def site() -> None:
    """Run a site's software tree.

    \b
      sifman site usage --since 90d
    """
