"""`sifman ls`, `info`, `path` and `rm`."""

from __future__ import annotations

import shlex

import click

from sifman import stored
from sifman.base.oci import short_digest
from sifman.base.text import in_units
from sifman.cli import options, output


@click.command()
@options.as_json
def ls(as_json: bool) -> None:
    """List the stored images.

    \b
      sifman ls
    """
    images = stored.ls()
    if as_json:
        output.show_json(images)
    elif not images:
        output.say("the store is empty; sifman pull IMAGE adds to it")
    else:
        rows = [
            (
                image.name or "(no name)",
                short_digest(image.digest),
                image.platform.removeprefix("linux/"),
                in_units(image.size),
            )
            for image in images
        ]
        output.show_table([("IMAGE", "ID", "PLATFORM", "SIZE"), *rows])


@click.command()
@click.argument("image")
@options.platform
@options.as_json
def info(image: str, platform: str | None, as_json: bool) -> None:
    """Show a stored image's digest, command, variables and labels.

    \b
      sifman info nvcr.io/nvidia/tensorflow:21.12-tf2-py3
    """
    found = stored.info(image, platform=platform)
    if as_json:
        output.show_json(found)
        return
    facts = {
        "Names": found.names,
        "Digest": [found.digest],
        "Platform": [found.platform],
        "Path": [str(found.path)],
        "Size": [in_units(found.size)],
        "Created": [f"{found.created:%Y-%m-%d %H:%M} UTC"] if found.created else [],
        "Pulled": [f"{found.pulled:%Y-%m-%d %H:%M} UTC"],
        "Entrypoint": [shlex.join(found.entrypoint)],
        "Command": [shlex.join(found.cmd)],
        "Variables": [f"{name}={value}" for name, value in found.env.items()],
        "Labels": [f"{name}={value}" for name, value in found.labels.items()],
    }
    output.show_table(
        (title if number == 0 else "", line)
        for title, lines in facts.items()
        for number, line in enumerate(lines)
        if line
    )


@click.command()
@click.argument("image")
@options.platform
def path(image: str, platform: str | None) -> None:
    """Print the path of a stored image's SIF. It never pulls.

    \b
      apptainer inspect "$(sifman path ubuntu:24.04)"
    """
    output.show_path(stored.path(image, platform=platform))


@click.command()
@click.argument("images", metavar="IMAGE...", nargs=-1, required=True)
@click.option("--platform", metavar="PLATFORM", help="Remove the name for this platform only.")
@click.option("-f", "--force", is_flag=True, help="Remove an image although it was started in the last 14 days.")
def rm(images: tuple[str, ...], platform: str | None, force: bool) -> None:
    """Remove names, and the images that have no other name.

    An ID from `sifman ls` removes the image with all its names.

    \b
      sifman rm ubuntu:24.04
    """
    for image in images:
        removal = stored.rm(image, platform=platform, force=force)
        outcome = f"freed {in_units(removal.freed)}" if removal.digests else "the image stays, as it has another name"
        output.say(f"removed {', '.join(removal.names) or image}; {outcome}")
