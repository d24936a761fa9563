"""The verbs for image files outside the store: `sifman import`, `sifman links` and `sifman shim`."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

import click

from sifman.base.errors import SifmanError
from sifman.base.text import format_list, format_size
from sifman.cli import options, output
from sifman.cli.pulling import pull_options
from sifman.cli.session import open_session
from sifman.cluster import workflow_links
from sifman.cluster.engine_files import FILE_NAMES
from sifman.cluster.shim import write_shim
from sifman.images import import_sif


@click.command("import")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--name", metavar="ALIAS", help="By default imported/ and the file's name.")
@click.option("--platform", metavar="PLATFORM", help="Of a .simg file, which does not say; by default this machine's.")
def import_(files: tuple[str, ...], name: str | None, platform: str | None) -> int:
    """Copy SIF and .simg files into the store, and print their new paths.

    A bad file does not stop the others, but makes the status 1.

    \b
      sifman import ~/images/*.sif
      sifman import tf.simg --name lab/tensorflow:1.12
    """
    if name and len(files) > 1:
        raise click.UsageError("--name takes a single file")
    session, failed = open_session(platform), []
    for file in files:
        try:
            image = import_sif.import_file(file, session, output.progress, name=name)
        except SifmanError as error:
            output.show_error(error)
            failed.append(file)
            continue
        output.say(f"{file} ({format_size(image.size)}) is {image.name}")
        output.show_path(image.path)
    if len(files) > 1:
        left_out = f"; not imported: {format_list(failed, 20)}" if failed else ""
        output.say(f"imported {len(files) - len(failed)} of {len(files)} files{left_out}")
    return 1 if failed else 0


@click.command()
@click.option("--for", "tool", required=True, type=click.Choice(list(FILE_NAMES), case_sensitive=False))
@click.argument("folder", metavar="DIR")
@click.argument("images", metavar="IMAGE...", nargs=-1, required=True)
@options.platform
def links(tool: str, folder: str, images: tuple[str, ...], platform: str | None) -> None:
    """Fill a workflow manager's image folder with links into the store.

    Write each IMAGE exactly as the workflow does.

    \b
      sifman links --for nextflow "$NXF_SINGULARITY_CACHEDIR" nvcr.io/nvidia/pytorch:24.10-py3
      sifman links --for snakemake .snakemake/singularity docker://ubuntu:24.04
    """
    session = open_session(platform)
    for image in images:
        output.show_path(workflow_links.link_image(image, session, pull_options(), tool=tool, folder=folder))


@click.command()
@click.argument("folder", metavar="DIR")
def shim(folder: str) -> None:
    """Let workflow engines use the store, and print the files written.

    DIR gets an `apptainer` and a `singularity`. With DIR first on PATH, what Nextflow, Snakemake, cwltool or miniwdl
    pulls comes from the store, and all else reaches the real runtime. Run it again after changing SIFMAN_* variables.

    \b
      sifman shim ~/shim
      PATH=~/shim:$PATH snakemake --sdm apptainer --cores 4
    """
    folder = os.path.abspath(folder)
    if os.pathsep in folder:
        raise SifmanError(f"{folder} cannot be on PATH, because its name has a colon", code="unusable-path")
    for file in write_shim(Path(folder), open_session()):
        output.show_path(file)
    output.say(f"to use it: export PATH={shlex.quote(folder)}:$PATH")
