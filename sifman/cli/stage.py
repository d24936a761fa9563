"""`sifman stage`, which makes and removes sandboxes, and ends idle mounts."""

from __future__ import annotations

import click

from sifman.cli import output
from sifman.cli.pulling import pull_options
from sifman.cli.session import open_session
from sifman.cli.syncing import open_session_for
from sifman.container.stage import clean_sandboxes, end_idle_mounts, stage_image


@click.command()
@click.argument("image", required=False)
@click.option("--clean", is_flag=True, help="Remove your stages and idle mounts here, or only those of IMAGE.")
def stage(image: str | None, clean: bool) -> None:
    """Unpack an image on this node's local disk, for run --stage.

    \b
      sifman stage nvcr.io/nvidia/tensorflow:21.12-tf2-py3
      sifman stage --clean
    """
    if clean:
        _clean(image)
    elif image is None:
        raise click.UsageError("give an IMAGE, or --clean")
    else:
        output.show_path(stage_image(image, open_session_for(image), pull_options()))


def _clean(image: str | None) -> None:
    session = open_session()
    sandboxes, mounts = clean_sandboxes(image, session), end_idle_mounts(image, session)
    for root, is_removed in sandboxes:
        output.say(f"removed {root}" if is_removed else f"kept {root}: a container is using it")
    for file, has_ended in mounts:
        output.say(f"unmounted {file}" if has_ended else f"kept the mount of {file}: a container is using it")
    if not sandboxes and not mounts:
        output.say("there is no stage to remove, and no mount to end")
