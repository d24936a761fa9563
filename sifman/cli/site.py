"""`sifman site`: the verbs with which administrators run a site's software tree."""

from __future__ import annotations

import click

from sifman.cli import site_images


@click.group(commands=[site_images.withdraw, site_images.sign])
def site() -> None:
    """Run a site's software tree.

    \b
      sifman site withdraw IMAGE --reason "a security fault"
    """
