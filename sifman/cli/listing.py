"""`sifman ls`, `info` and `path`."""

from __future__ import annotations

import shlex
import time

import click

from sifman.base.oci import short_digest
from sifman.base.text import format_age, format_size
from sifman.cli import options, output
from sifman.cli.session import open_session
from sifman.images.listing import image_info, image_path, list_images


@click.command()
@options.as_json
def ls(as_json: bool) -> None:
    """List the stored images.

    \b
      sifman ls
    """
    images = list_images(open_session())
    if as_json:
        output.show_json(images)
    elif not images:
        output.say("the store is empty; sifman pull IMAGE adds to it")
    else:
        has_several_stores = len({image.store for image in images}) > 1
        rows = [
            (
                image.name or "(no name)",
                short_digest(image.digest),
                image.platform.removeprefix("linux/"),
                format_size(image.size),
                image.cuda or "-",
                format_age(time.time() - image.last_used.timestamp()),
                f"{image.owner} (private)" if image.private else image.owner,
                ", ".join(image.holds) or "-",
                str(image.store) if has_several_stores else "",
            )
            for image in images
        ]
        titles = (
            "IMAGE",
            "ID",
            "PLATFORM",
            "SIZE",
            "CUDA",
            "LAST USE",
            "OWNER",
            "HELD BY",
            "STORE" if has_several_stores else "",
        )
        output.show_table([titles, *rows])


@click.command()
@click.argument("image")
@options.platform
@options.as_json
def info(image: str, platform: str | None, as_json: bool) -> None:
    """Show a stored image's digest, command, variables and labels.

    \b
      sifman info nvcr.io/nvidia/tensorflow:21.12-tf2-py3
    """
    details = image_info(image, open_session(platform))
    if as_json:
        output.show_json(details)
        return
    facts = {
        "Names": details.names,
        "Digest": [details.digest],
        "Base": [details.base or ""],
        "Platform": [details.platform],
        "Path": [str(details.path)],
        "Size": [format_size(details.size)],
        "CUDA": [details.cuda or ""],
        "Created": [f"{details.created:%Y-%m-%d %H:%M} UTC"] if details.created else [],
        "Pulled": [f"{details.pulled:%Y-%m-%d %H:%M} UTC by {details.owner}"],
        "Last use": [f"{details.last_used:%Y-%m-%d %H:%M} UTC"],
        "Held by": details.holds,
        "Packages" if details.base else "Your pip packages": details.added_packages,
        "Entrypoint": [shlex.join(details.entrypoint)],
        "Command": [shlex.join(details.cmd)],
        "Variables": [f"{name}={value}" for name, value in details.env.items()],
        "Labels": [f"{name}={value}" for name, value in details.labels.items()],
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
    output.show_path(image_path(image, open_session(platform)))
