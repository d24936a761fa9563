"""The verbs for workflow engines: `sifman shim`, and the older `sifman links`."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

import click

from sifman.base.errors import SifmanError
from sifman.cli import options, output
from sifman.cli.pulling import pull_options
from sifman.cli.session import open_session
from sifman.cluster import workflow_links
from sifman.cluster.engine_files import FILE_NAMES
from sifman.cluster.shim import write_shim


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


@click.command()
@click.option("--for", "tool", required=True, type=click.Choice(list(FILE_NAMES), case_sensitive=False))
@click.argument("folder", metavar="DIR")
@click.argument("images", metavar="IMAGE...", nargs=-1, required=True)
@options.platform
def links(tool: str, folder: str, images: tuple[str, ...], platform: str | None) -> None:
    """Fill a workflow manager's image folder with links into the store.

    Write each IMAGE exactly as the workflow does. sifman shim serves more engines, and needs no list of images.

    \b
      sifman links --for nextflow "$NXF_SINGULARITY_CACHEDIR" nvcr.io/nvidia/pytorch:24.10-py3
      sifman links --for snakemake .snakemake/singularity docker://ubuntu:24.04
    """
    session = open_session(platform)
    for image in images:
        output.show_path(workflow_links.link_image(image, session, pull_options(), tool=tool, folder=folder))
