"""`sifman lock` and `sifman sync`."""

from __future__ import annotations

import click

from sifman.base.oci import short_digest
from sifman.base.text import format_count
from sifman.cli import options, output
from sifman.cli.pulling import pull_options
from sifman.cli.session import open_session
from sifman.images.lock import lock_project, release_project, sync_project


@click.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--update", is_flag=True, help="Follow the tags again: those of NAME, or all.")
@options.as_json
def lock(names: tuple[str, ...], update: bool, as_json: bool) -> None:
    """Pin the images of sifman.toml in sifman.lock.

    \b
      printf '[images]\\ntrain = "nvcr.io/nvidia/pytorch:24.10-py3"\\n' > sifman.toml
      sifman lock
    """
    if names and not update:
        raise click.UsageError("NAME goes with --update")
    entries = lock_project(open_session(), names, update=update)
    if as_json:
        output.show_json(
            [
                {"name": name, "image": entry.image, "reference": str(entry.reference), "digests": entry.digests}
                for name, entry in entries.items()
            ]
        )
    else:
        output.show_table(
            (name, str(entry.reference), platform, short_digest(digest))
            for name, entry in entries.items()
            for platform, digest in sorted(entry.digests.items())
        )


@click.command()
@options.platform
@options.share
@options.packing
@click.option("--release", is_flag=True, help="Fetch nothing, and let go of the project's images.")
def sync(platform: str | None, share: bool, jobs: int | None, compression: str | None, release: bool) -> None:
    """Fetch exactly the images of sifman.lock, and hold them.

    \b
      sifman sync && sifman run train python train.py
    """
    session = open_session(platform, jobs=jobs, compression=compression)
    if release:
        output.say(f"released {format_count(release_project(session), 'image')}")
        return
    for path in sync_project(session, pull_options(share=share)):
        output.show_path(path)
