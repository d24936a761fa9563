"""`sifman module` and `sifman kernel`."""

from __future__ import annotations

import shlex
from typing import Any

import click

from sifman.base.errors import SifmanError
from sifman.cli import options, output, run_options
from sifman.cluster import kernels, module_records, modules
from sifman.launch.plan import WrapperDefaults

_extras = options.together(run_options.bind, run_options.env, run_options.entrypoint)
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
@_extras
@options.share
def add_module(image: str, binds: tuple[str, ...], env: tuple[str, ...], entrypoint: bool, **rest: Any) -> None:
    """Write a module, and print the line that makes it visible. Tcl serves both module systems."""
    made = modules.add_module(image, **rest, extras=_read(binds, env, entrypoint), progress=output.progress)
    output.say(f"module load {made.name} gives {', '.join(sorted(path.name for path in made.own.glob('bin/*')))}")
    output.show_line(f"module use {shlex.quote(str(made.folder))}")


@module.command("ls")
@_modules_dir
@options.as_json
def list_modules(folder: str | None, as_json: bool) -> None:
    """List the modules that sifman has written."""
    found = module_records.modules(folder)
    if as_json:
        keys = ("name", "image", "pinned", "commands", "folder", "file")
        output.show_json([{key: getattr(item, key) for key in keys} for item in found])
    elif found:
        output.show_table([("MODULE", "IMAGE", "DIR"), *((item.name, item.image, str(item.folder)) for item in found)])
    else:
        output.say("there are no modules; sifman module add IMAGE makes one")


@module.command("rm")
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@_modules_dir
def remove_modules(names: tuple[str, ...], folder: str | None) -> None:
    """Remove modules. Their images stay."""
    for name in names:
        output.say(f"removed {modules.remove_module(name, folder).file}")


@module.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@_modules_dir
@click.option("--keep-image", is_flag=True, help="Leave each module pinned as it is.")
def refresh(names: tuple[str, ...], folder: str | None, keep_image: bool) -> int:
    """Write modules again: for this sifman, and for what their image's name means in the store now."""
    failed = False
    for old, new in modules.refresh_modules(names, folder, keep_image=keep_image, progress=output.progress):
        if isinstance(new, SifmanError):
            output.show_error(new, about=old.name)
            failed = True
        else:
            output.show_table([(old.name, "same image" if new.pinned == old.pinned else f"now {new.pinned}")])
    return int(failed)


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
@_extras
def add_kernel(image: str, binds: tuple[str, ...], env: tuple[str, ...], entrypoint: bool, **rest: Any) -> None:
    """Register a kernel, and print its folder."""
    made = kernels.add_kernel(image, **rest, extras=_read(binds, env, entrypoint), progress=output.progress)
    output.say(f"Jupyter now has the kernel {made.name}")
    output.show_path(made.folder)


@kernel.command("ls")
@_kernels_dir
@options.as_json
def list_kernels(folder: str | None, as_json: bool) -> None:
    """List the kernels that sifman has written."""
    found = kernels.kernels(folder)
    if as_json:
        output.show_json(found)
    elif found:
        output.show_table([("KERNEL", "IMAGE"), *((item.name, item.image) for item in found)])
    else:
        output.say("there are no kernels; sifman kernel add IMAGE makes one")


@kernel.command("rm")
@click.argument("name")
@_kernels_dir
def remove_kernel(name: str, folder: str | None) -> None:
    """Remove a kernel. Its image stays."""
    output.say(f"removed {kernels.remove_kernel(name, folder).folder}")


def _read(binds: tuple[str, ...], env: tuple[str, ...], entrypoint: bool) -> WrapperDefaults:
    request, _ = run_options.read(binds=binds, env=env)
    return WrapperDefaults(request.binds, request.env, entrypoint)
