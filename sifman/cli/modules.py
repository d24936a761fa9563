"""The verbs that offer an image to other tools: `sifman module` and `sifman kernel`."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from functools import partial
from typing import Any

import click

from sifman.base.errors import SifmanError
from sifman.cli import options, output, run_options
from sifman.cli.pulling import pull_options
from sifman.cli.session import open_session
from sifman.cli.syncing import open_session_for, sync_first
from sifman.cluster import kernels, module_records, modules
from sifman.launch.request import WrapperDefaults

_wrapper_options = options.together(run_options.bind, run_options.env, run_options.presets, run_options.entrypoint)
_modules_dir = click.option("--dir", "folder", metavar="DIR", help="The folder for `module use`.")
_kernels_dir = click.option("--dir", "folder", metavar="DIR", help="By default ~/.local/share/jupyter/kernels.")


@click.group()
def module() -> None:
    """Put an image's commands behind `module load`.

    \b
      sifman module add tensorflow:21.12-tf2-py3 --dir ~/modules
      module use ~/modules && module load tensorflow/21.12-tf2-py3
    """


@module.command("add")
@click.argument("image")
@click.option("--name", metavar="NAME/VERSION", help="By default the image's name and tag.")
@_modules_dir
@click.option("--command", "commands", metavar="CMD", multiple=True, help="By default those of the catalogue.")
@click.option("--format", "syntax", type=click.Choice(["tcl", "lua"], case_sensitive=False), default="tcl")
@_wrapper_options
@options.share
def add_module(
    image: str,
    name: str | None,
    folder: str | None,
    commands: tuple[str, ...],
    syntax: str,
    share: bool,
    **wrapper_flags: Any,
) -> None:
    """Write a module, and print the line that makes it visible. Tcl serves both module systems."""
    added = modules.add_module(
        image,
        open_session_for(image),
        pull_options(share=share),
        name=name,
        folder=folder,
        commands=commands,
        syntax=syntax,
        defaults=_wrapper_defaults(wrapper_flags),
    )
    wrapper_names = sorted(path.name for path in added.bin_folder.glob("*"))
    output.say(f"module load {added.name} gives {', '.join(wrapper_names)}")
    output.show_line(f"module use {shlex.quote(str(added.folder))}")


@module.command("ls")
@_modules_dir
@options.as_json
def list_modules(folder: str | None, as_json: bool) -> None:
    """List the modules that sifman has written."""
    records = module_records.list_modules(folder, open_session())
    if as_json:
        keys = ("name", "image", "pinned", "commands", "folder", "file")
        output.show_json([{key: getattr(record, key) for key in keys} for record in records])
    elif records:
        rows = [(record.name, record.image, str(record.folder)) for record in records]
        output.show_table([("MODULE", "IMAGE", "DIR"), *rows])
    else:
        output.say("there are no modules; sifman module add IMAGE makes one")


@module.command("rm")
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@_modules_dir
def remove_modules(names: tuple[str, ...], folder: str | None) -> None:
    """Remove modules. Their images stay."""
    session = open_session()
    for name in names:
        removed = modules.remove_module(name, folder, session)
        output.say(f"removed {removed.file}")


@module.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@_modules_dir
@click.option("--keep-image", is_flag=True, help="Leave each module pinned as it is.")
def refresh(names: tuple[str, ...], folder: str | None, keep_image: bool) -> int:
    """Write modules again: for this sifman, and for what their image's name means in the store now."""
    status = 0
    session = open_session()
    sync = partial(sync_first, session=session)
    for result in modules.refresh_modules(names, folder, session, pull_options(), keep_image=keep_image, sync=sync):
        before, outcome = result.before, result.outcome
        if isinstance(outcome, SifmanError):
            output.show_error(outcome, about=before.name)
            status = 1
        else:
            change = "same image" if outcome.pinned == before.pinned else f"now {outcome.pinned}"
            output.show_table([(before.name, change)])
    return status


@click.group()
def kernel() -> None:
    """Offer an image as a Jupyter kernel.

    \b
      sifman kernel add pytorch:24.10-py3
    """


@kernel.command("add")
@click.argument("image")
@click.option("--name", metavar="NAME", help="By default the image's name and tag.")
@click.option("--title", metavar="TEXT", help="What Jupyter shows.")
@_kernels_dir
@_wrapper_options
def add_kernel(
    image: str,
    name: str | None,
    title: str | None,
    folder: str | None,
    **wrapper_flags: Any,
) -> None:
    """Register a kernel, and print its folder."""
    added = kernels.add_kernel(
        image,
        open_session_for(image),
        pull_options(),
        name=name,
        title=title,
        folder=folder,
        defaults=_wrapper_defaults(wrapper_flags),
    )
    output.say(f"Jupyter now has the kernel {added.name}")
    output.show_path(added.folder)


@kernel.command("ls")
@_kernels_dir
@options.as_json
def list_kernels(folder: str | None, as_json: bool) -> None:
    """List the kernels that sifman has written."""
    records = kernels.list_kernels(folder, open_session())
    if as_json:
        output.show_json(records)
    elif records:
        output.show_table([("KERNEL", "IMAGE"), *((record.name, record.image) for record in records)])
    else:
        output.say("there are no kernels; sifman kernel add IMAGE makes one")


@kernel.command("rm")
@click.argument("name")
@_kernels_dir
def remove_kernel(name: str, folder: str | None) -> None:
    """Remove a kernel. Its image stays."""
    removed = kernels.remove_kernel(name, folder, open_session())
    output.say(f"removed {removed.folder}")


def _wrapper_defaults(flags: Mapping[str, Any]) -> WrapperDefaults:
    request, _ = run_options.read(**flags)
    return WrapperDefaults(binds=request.binds, env=request.env, entrypoint=request.entrypoint, presets=request.presets)
