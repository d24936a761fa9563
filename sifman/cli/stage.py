"""`sifman stage`, which makes and removes sandboxes."""

from __future__ import annotations

import click

from sifman.cli import output
from sifman.cli.session import open_session, pull_options
from sifman.container.stage import clean_sandboxes, stage_image


@click.command()
@click.argument("image", required=False)
@click.option("--clean", is_flag=True, help="Remove your stages on this node, or only that of IMAGE.")
def stage(image: str | None, clean: bool) -> None:
    """Unpack an image on this node's local disk, for run --stage.

    \b
      sifman stage nvcr.io/nvidia/tensorflow:21.12-tf2-py3
      sifman stage --clean
    """
    if clean:
        outcomes = clean_sandboxes(image, open_session())
        for root, is_removed in outcomes:
            output.say(f"removed {root}" if is_removed else f"kept {root}: a container is using it")
        if not outcomes:
            output.say("there is no stage to remove")
    elif image is None:
        raise click.UsageError("give an IMAGE, or --clean")
    else:
        output.show_path(stage_image(image, open_session(), pull_options()))
