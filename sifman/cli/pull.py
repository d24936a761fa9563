"""`sifman pull`."""

from __future__ import annotations

from typing import Any

import click

from sifman import api
from sifman.cli import options, output


@click.command()
@click.argument("images", metavar="IMAGE...", nargs=-1, required=True)
@options.platform
@click.option("-o", "--output", "copy", metavar="FILE", help="Also write a copy of the SIF to FILE.")
@options.share
@options.packing
@click.option("--fits", is_flag=True, help="Take the newest tag of the pattern that will run.")
@options.node
def pull(images: tuple[str, ...], copy: str | None, share: bool, fits: bool, **node: Any) -> None:
    """Convert images to SIFs in the store, and print their paths.

    An image that is stored already is not asked for again.

    \b
      sifman pull nvcr.io/nvidia/tensorflow:21.12-tf2-py3
      sifman pull 'nvcr.io/nvidia/tensorflow:*-tf2-py3'
      sifman pull --fits --driver 535.104.05 --gpu A100 'pytorch:??.??-py3'
      sifman pull -o ubuntu.sif ubuntu:24.04
    """
    if copy is not None and len(images) > 1:
        raise click.UsageError("-o takes a single image")
    if options.describes_node(node) and not fits:
        raise click.UsageError("the options that describe a node go with --fits")
    for image in images:
        platform = node["platform"]
        if fits:
            from sifman.container import check

            image, platform = check.newest_fit(image, check.NodeSelector(**node))
        output.show_path(api.pull(image, platform=platform, output=copy, progress=output.progress, share=share).path)
