"""`sifman import`, which puts SIF files into the store."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import click

from sifman.base.errors import NotFoundError, SifmanError
from sifman.base.text import format_list, format_size
from sifman.cli import output
from sifman.cli.session import open_session
from sifman.images.import_folder import image_files_in
from sifman.images.import_sif import ImportOptions, import_file, plan_import
from sifman.images.session import Session


@click.command("import")
@click.argument("files", metavar="FILE|DIR...", nargs=-1, required=True)
@click.option("--name", metavar="NAME", help="An alias, or the image's name in a registry, with its host.")
@click.option("--registry-names", is_flag=True, help="Give each pulled SIF the name that it was pulled as.")
@click.option("--link", is_flag=True, help="Make hard links, not copies; the originals become read-only.")
@click.option("--move", is_flag=True, help="Remove each original once it is in the store.")
@click.option("--platform", metavar="PLATFORM", help="Of a .simg file, which does not say; by default this machine's.")
@click.option("--dry-run", is_flag=True, help="Show the files and their names; import nothing.")
def import_(
    files: tuple[str, ...],
    name: str | None,
    registry_names: bool,
    link: bool,
    move: bool,
    platform: str | None,
    dry_run: bool,
) -> int:
    """Put SIF and .simg files into the store, and print their new paths.

    Each gets the alias imported/ and its file's name. A folder is searched with all below it. A bad file does not stop
    the others, but makes the status 1.

    \b
      sifman import ~/images/*.sif
      sifman import tf.simg --name lab/tensorflow:1.12
      sifman import pytorch.sif --name nvcr.io/nvidia/pytorch:24.10-py3
      sifman import --link --registry-names /sw/shpc/containers
    """
    if name and (len(files) > 1 or os.path.isdir(files[0])):
        raise click.UsageError("--name takes a single file")
    if link and move:
        raise click.UsageError("--link and --move exclude each other")
    chosen = ImportOptions(name=name, registry_name=registry_names)
    if link or move:
        chosen = replace(chosen, transfer="link" if link else "move")
    session, failed = open_session(platform), []
    found, search_errors = _files_to_import(files)
    for error in search_errors:
        output.show_error(error)
    if move:  # a symbolic link may lead to another of the files, and must be read before that has gone
        found.sort(key=lambda pair: not os.path.islink(pair[0]))
    for file, folder in found:
        try:
            _import_one(file, session, replace(chosen, folder=folder), dry_run=dry_run)
        except SifmanError as error:
            output.show_error(error)
            failed.append(str(file))
    if len(found) > 1:
        left_out = f"; not imported: {format_list(failed, 20)}" if failed else ""
        verb = "would import" if dry_run else "imported"
        output.say(f"{verb} {len(found) - len(failed)} of {len(found)} files{left_out}")
    return 1 if failed or search_errors else 0


def _import_one(file: Path, session: Session, chosen: ImportOptions, *, dry_run: bool) -> None:
    if dry_run:
        planned = plan_import(file, session, chosen).names
        output.show_table([(str(file), str(planned.reference or ""), planned.alias)])
        return
    imported = import_file(file, session, output.progress, chosen)
    names = " and ".join(dict.fromkeys([imported.name, imported.alias]))
    output.say(f"{file} ({format_size(imported.image.record.size)}) is {names}")
    output.show_path(imported.image.path)


def _files_to_import(arguments: Sequence[str]) -> tuple[list[tuple[Path, Path | None]], list[SifmanError]]:
    """Return each file once, with the folder in which it was found if any; and the errors of that search."""
    found: dict[str, tuple[Path, Path | None]] = {}
    errors: list[SifmanError] = []
    for argument in arguments:
        path = Path(argument)
        folder = path if os.path.isdir(argument) else None  # to Path, an unset variable's "" is the working directory
        files = list(image_files_in(folder, errors.append)) if folder else [path]
        if not files:
            errors.append(NotFoundError(f"found no SIF or .simg file in {path}", code="no-such-file"))
        for file in files:
            found.setdefault(os.path.abspath(file), (file, folder))
    return list(found.values()), errors
