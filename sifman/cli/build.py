"""`sifman build` and `sifman push`."""

from __future__ import annotations

import os
from typing import Any

import click

from sifman.build import build as building
from sifman.cli import options, output
from sifman.cli.session import open_session
from sifman.container.check import NodeSelector
from sifman.images.push import push_image
from sifman.launch.envfile import parse_assignment


@click.command()
@click.argument("recipe", required=False)
@click.option("--name", metavar="NAME", help="What to call the image; by default after the recipe.")
@click.option("--from", "base", metavar="IMAGE", help="The image to add packages or a conda environment to.")
@click.option("--pip", "packages", metavar="PACKAGE", multiple=True, help="A Python package to add.")
@click.option(
    "--build-arg", "arguments", metavar="NAME=VALUE", multiple=True, help="Set one of the recipe's arguments."
)
@click.option("--context", metavar="DIR", help="Where COPY looks; by default the Dockerfile's folder.")
@click.option("--driver", metavar="VERSION", help="Solve a conda environment for this NVIDIA driver.")
@click.option("--for-partition", "partition", metavar="NAME", help="Or for that of a partition from sifman survey.")
@click.option("--channel", metavar="URL", help="A mirror of conda-forge.")
@click.option("-f", "--force", is_flag=True, help="Build although nothing has changed.")
@options.share
@options.packing
def build(
    arguments: tuple[str, ...],
    driver: str | None,
    partition: str | None,
    jobs: int | None,
    compression: str | None,
    **order: Any,
) -> None:
    """Build an image from a recipe, and print its path.

    RECIPE is a requirements.txt, an environment.yml, a definition file, a Dockerfile, or the name of one that
    ships with sifman: cuda-base, tensorflow, tensorflow-cpu, pytorch, conda-example.

    \b
      sifman build --from pytorch:24.10-py3 requirements.txt --name mine
      sifman build environment.yml --name tf_gpu --for-partition gpu
    """

    if not order["recipe"] and not order["packages"]:
        raise click.UsageError("give a RECIPE, or --from IMAGE and --pip PACKAGE")
    values = {
        key: value for item in arguments for key, value in parse_assignment(item, os.environ, "--build-arg").items()
    }
    wanted = building.BuildOptions(**order, arguments=values, where=NodeSelector(driver, partition=partition))
    output.show_path(
        building.build(
            wanted,
            open_session(jobs=jobs, compression=compression),
            output.progress,
            lambda line: output.say(line, "  "),
        ).path
    )


@click.command()
@click.argument("image")
@click.argument("destination", metavar="oras://REGISTRY/NAME:TAG")
@options.platform
def push(image: str, destination: str, platform: str | None) -> None:
    """Upload an image to a registry as a SIF, and print its digest.

    \b
      sifman push mine oras://registry.example.org/ml/mine:1
    """

    output.show_line(f"oras://{push_image(image, destination, open_session(platform), output.progress)}")
