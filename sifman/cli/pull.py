"""`sifman pull`."""

from __future__ import annotations

import click

from sifman import pulling
from sifman.cli import options, output


@click.command()
@click.argument("images", metavar="IMAGE...", nargs=-1, required=True)
@options.platform
@click.option("-o", "--output", "copy", metavar="FILE", help="Also write a copy of the SIF to FILE.")
@options.share
def pull(images: tuple[str, ...], platform: str | None, copy: str | None, share: bool) -> None:
    """Convert images to SIFs in the store, and print their paths.

    An image that is stored already is not asked for again.

    \b
      sifman pull nvcr.io/nvidia/tensorflow:21.12-tf2-py3
      sifman pull 'nvcr.io/nvidia/tensorflow:*-tf2-py3'
      sifman pull -o ubuntu.sif ubuntu:24.04
    """
    if copy is not None and len(images) > 1:
        raise click.UsageError("-o takes a single image")
    for image in images:
        output.show_path(
            pulling.pull(image, platform=platform, output=copy, progress=output.progress, share=share).path
        )
