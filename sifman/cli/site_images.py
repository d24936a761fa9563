"""`sifman site withdraw` and `sifman site sign`."""

from __future__ import annotations

from collections.abc import Sequence

import click

from sifman.base.oci import short_digest
from sifman.base.text import format_list
from sifman.cli import options, output
from sifman.cli.session import open_session
from sifman.images.sign import sign_image
from sifman.images.withdraw import WithdrawnImage, list_withdrawals, restore_image, withdraw_image

_one_platform = click.option("--platform", metavar="PLATFORM", help="Only this platform's image, and not all of them.")


@click.command()
@click.argument("image", required=False)
@click.option("--reason", metavar="TEXT", help="What users are told when they start the image.")
@click.option("--undo", is_flag=True, help="Let the image be started again.")
@click.option("--list", "lists", is_flag=True, help="Show the withdrawn images.")
@_one_platform
@options.as_json
def withdraw(
    image: str | None, reason: str | None, undo: bool, lists: bool, platform: str | None, as_json: bool
) -> None:
    """Make every new start of an image fail.

    That holds for all who use the site's store, and covers the image's tags, its modules, users' own copies and what is
    built on it. Running jobs go on.

    \b
      sifman site withdraw ubuntu:22.04 --reason "a security fault; use ubuntu:24.04"
      sifman site withdraw ubuntu:22.04 --undo
      sifman site withdraw --list
    """
    if [reason is not None, undo, lists].count(True) != 1 or lists != (image is None):
        raise click.UsageError("give IMAGE with either --reason or --undo, or give --list")
    session = open_session(platform)
    if image is None:
        withdrawals = list_withdrawals(session)
    elif reason is None:
        withdrawals = restore_image(image, session, all_platforms=platform is None)
    else:
        withdrawals = withdraw_image(image, reason, session, all_platforms=platform is None)

    if as_json:
        output.show_json(withdrawals)
    elif lists:
        _show_withdrawals(withdrawals)
    else:
        for it in withdrawals:
            state = "no longer withdrawn" if undo else "withdrawn"
            names = f" ({format_list(it.names)})" if it.names else ""
            output.say(f"{short_digest(it.digest)}{names} is {state} for all who use {it.store}")


def _show_withdrawals(withdrawals: Sequence[WithdrawnImage]) -> None:
    if not withdrawals:
        output.say("no image is withdrawn")
        return
    rows = [
        (", ".join(it.names) or "(no name)", short_digest(it.digest), it.user, f"{it.time:%Y-%m-%d}", it.reason)
        for it in withdrawals
    ]
    output.show_table([("IMAGE", "ID", "BY", "WHEN (UTC)", "REASON"), *rows])


@click.command()
@click.argument("images", metavar="IMAGE...", nargs=-1, required=True)
@click.option("--keyidx", type=click.IntRange(0), metavar="N", help="Sign with this key of your PGP keyring.")
@_one_platform
def sign(images: tuple[str, ...], keyidx: int | None, platform: str | None) -> None:
    """Sign stored SIFs for the execution control list.

    `apptainer sign` signs a copy, which then takes the place of the SIF. Running jobs go on.

    \b
      sifman site sign nvcr.io/nvidia/pytorch:24.10-py3
    """
    session = open_session(platform)
    flags = [] if keyidx is None else ["--keyidx", str(keyidx)]
    for image in images:
        for signed in sign_image(image, flags, session, all_platforms=platform is None):
            output.show_path(signed.path)
