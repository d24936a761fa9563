"""`sifman update`, `rollback`, `history` and `alias`."""

from __future__ import annotations

from collections.abc import Sequence

import click

from sifman.base.oci import short_digest
from sifman.cli import options, output
from sifman.cli.mixups import if_packages_are_meant
from sifman.cli.pulling import pull_options
from sifman.cli.session import open_session
from sifman.images import aliases
from sifman.images.update import NameChange, roll_back, update_all, update_tag


@click.command()
@click.argument("images", metavar="[IMAGE]...", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Every tag in the store.")
@click.option("--check", is_flag=True, help="Only say which tags have moved.")
@options.platform
@options.share
@options.packing
@options.as_json
def update(
    images: tuple[str, ...],
    everything: bool,
    check: bool,
    platform: str | None,
    share: bool,
    jobs: int | None,
    compression: str | None,
    as_json: bool,
) -> int:
    """Follow tags that have moved. The old images stay.

    \b
      sifman update tensorflow/tensorflow:latest-gpu
      sifman update --all --check
    """
    if (images and everything) or not (images or everything or check):
        raise click.UsageError("give either IMAGE or --all")
    session = open_session(platform, jobs=jobs, compression=compression)
    if images:
        with if_packages_are_meant(images, suggest="lock --update"):
            changes = [update_tag(image, session, pull_options(share=share), check=check) for image in images]
    else:
        changes = update_all(session, pull_options(share=share), all_platforms=platform is None, check=check)
    _show_changes(changes, as_json)
    return 1 if any(change.status == "failed" for change in changes) else 0


@click.command()
@click.argument("image")
@options.platform
@options.as_json
def rollback(image: str, platform: str | None, as_json: bool) -> None:
    """Return a tag or an alias to the image that it had before.

    \b
      sifman rollback tensorflow/tensorflow:latest-gpu
    """
    _show_changes([roll_back(image, open_session(platform), pull_options())], as_json)


@click.command()
@click.argument("image")
@options.platform
@options.as_json
def history(image: str, platform: str | None, as_json: bool) -> None:
    """Show who changed a tag or an alias, when, and to what.

    \b
      sifman history ml/production
    """
    _show_steps(aliases.history_of(image, open_session(platform)), as_json)


@click.group(invoke_without_command=True)
@options.as_json
@click.pass_context
def alias(context: click.Context, as_json: bool) -> None:
    """Give images names of your own, pinned by digest.

    \b
      sifman alias set ml/testing nvcr.io/nvidia/pytorch:24.10-py3
      sifman alias set ml/production ml/testing
    """
    if not context.invoked_subcommand:
        context.invoke(ls, as_json=as_json)


# `alias history` is released. It still works, but the help teaches only `sifman history`.
alias.add_command(click.Command("history", callback=history.callback, params=history.params, hidden=True))


@alias.command()
@options.as_json
def ls(as_json: bool) -> None:
    """List the aliases, and the image that each one is pinned to."""
    _show_steps(aliases.list_aliases(open_session()), as_json)


@alias.command("set")
@click.argument("name")
@click.argument("image")
@options.platform
@options.share
def set_(name: str, image: str, platform: str | None, share: bool) -> None:
    """Pin NAME to the image that IMAGE is now, and hold that image."""
    step = aliases.set_alias(name, image, open_session(platform), pull_options(share=share))
    output.say(f"{step.name} is {step.source or short_digest(step.digest)}")


@alias.command()
@click.argument("name")
@click.option("--platform", metavar="PLATFORM", help="Remove it for this platform only.")
def rm(name: str, platform: str | None) -> None:
    """Remove an alias. Its image stays."""
    aliases.remove_alias(name, open_session(platform), all_platforms=platform is None)
    output.say(f"removed the alias {name}")


def _show_changes(changes: Sequence[NameChange], as_json: bool) -> None:
    if as_json:
        output.show_json(changes)
        return
    if not changes:
        output.say("the store has no tag to update")
    output.show_table((change.name, change.platform, change.status, _old_and_new(change)) for change in changes)


def _old_and_new(change: NameChange) -> str:
    if change.new and change.new != change.old:
        return f"{short_digest(change.old)} -> {short_digest(change.new)}"
    return short_digest(change.old)


def _show_steps(steps: Sequence[aliases.HistoryStep], as_json: bool) -> None:
    if as_json:
        output.show_json(steps)
    elif steps:
        rows = [
            (
                step.name,
                step.platform.removeprefix("linux/"),
                short_digest(step.digest),
                step.action,
                step.user,
                f"{step.time:%Y-%m-%d %H:%M}",
                (step.source or "").partition("@")[0] or step.origin or "",
            )
            for step in steps
        ]
        output.show_table([("NAME", "PLATFORM", "ID", "ACTION", "BY", "WHEN (UTC)", "FROM"), *rows])
    else:
        output.say("there are no aliases; sifman alias set NAME IMAGE makes one")
