"""The verbs `sifman build` and `sifman push`."""

from __future__ import annotations

import os
from dataclasses import replace

import click

from sifman.base.reference import parse_archive
from sifman.builder.build import build_image, preview_build
from sifman.builder.planning import NETWORKS, BuildOptions
from sifman.builder.secrets import parse_secret
from sifman.cli import options, output
from sifman.cli.foreign.lines import TranslatingCommand, translate_build
from sifman.cli.pull import pull
from sifman.cli.pulling import pull_options
from sifman.cli.session import open_session
from sifman.cli.syncing import sync_options
from sifman.container.node_selector import NodeSelector
from sifman.environments.whole import push_environment
from sifman.images.environments import find_environment
from sifman.images.pull import accept_any_image
from sifman.images.push import push_image
from sifman.launch.envfile import parse_assignment


@click.command(cls=TranslatingCommand, translate=translate_build)
@click.argument("recipe", required=False)
@click.option("--name", metavar="NAME", help="What to call the image; by default after the recipe.")
@click.option("--from", "base", metavar="IMAGE", help="The image to add packages or a conda environment to.")
@click.option("--pip", "packages", metavar="PACKAGE", multiple=True, help="A Python package to add.")
@click.option("--apt", "apt_packages", metavar="PACKAGE", multiple=True, help="A Debian or Ubuntu package to add.")
@click.option(
    "--build-arg", "arguments", metavar="NAME=VALUE", multiple=True, help="Set one of the recipe's arguments."
)
@click.option("--file", metavar="FILE", help="The recipe. A folder after it is the context.")
@click.option("--context", metavar="DIR", help="Where COPY looks; by default the Dockerfile's folder.")
@click.option("--target", metavar="STAGE", help="The Dockerfile's stage to build; by default its last.")
@click.option("--secret", "secrets", metavar="id=NAME,src=FILE", multiple=True, help="A secret for RUN --mount.")
@click.option("--network", type=click.Choice(NETWORKS), help="With none, RUN has no network.")
@click.option("--driver", metavar="VERSION", help="Solve a conda environment for this NVIDIA driver.")
@click.option("--for-partition", "partition", metavar="NAME", help="Or for that of a partition from sifman survey.")
@click.option("--channel", metavar="URL", help="A mirror of conda-forge.")
@click.option("--no-test", is_flag=True, help="Skip the %test section of a definition file.")
@click.option("-o", "--output", "copy", metavar="FILE", help="Also write a copy of the SIF to FILE.")
@click.option("-f", "--force", is_flag=True, help="Run every step, although nothing has changed.")
@click.option("--dry-run", is_flag=True, help="Show the steps, and which are cached; build nothing.")
@options.share
@options.packing
def build(
    recipe: str | None,
    name: str | None,
    base: str | None,
    packages: tuple[str, ...],
    apt_packages: tuple[str, ...],
    arguments: tuple[str, ...],
    file: str | None,
    context: str | None,
    target: str | None,
    secrets: tuple[str, ...],
    network: str | None,
    driver: str | None,
    partition: str | None,
    channel: str | None,
    no_test: bool,
    copy: str | None,
    force: bool,
    dry_run: bool,
    share: bool,
    jobs: int | None,
    compression: str | None,
) -> None:
    """Build an image from a recipe, and print its path.

    RECIPE is a requirements.txt, an environment.yml, a conda lock file, a definition file, a Dockerfile, or the name
    of one that ships with sifman: cuda-base, tensorflow, tensorflow-cpu, pytorch, conda-example.

    \b
      sifman build --from pytorch:24.10-py3 requirements.txt --name mine
      sifman build environment.yml --name tf_gpu --for-partition gpu
      sifman build Dockerfile --target runtime --dry-run
    """
    if file is not None:
        if recipe is not None and (context is not None or not os.path.isdir(recipe)):
            raise click.UsageError("--file names the recipe, so only one folder, the context, can go with it")
        recipe, context = file, context or recipe
    if copy is not None and recipe and ("://" in recipe or parse_archive(recipe)):  # as in `apptainer build`
        if dry_run:
            raise click.UsageError(f"--dry-run shows a recipe's steps, and {recipe} is an image")
        pull_flags = {"copy": copy, "share": share, "jobs": jobs, "compression": compression}
        click.get_current_context().invoke(pull, images=(recipe,), **pull_flags)
        return
    if not recipe and not packages and not apt_packages:
        raise click.UsageError("give a RECIPE, or --from IMAGE with --pip PACKAGE or --apt PACKAGE")
    argument_values: dict[str, str] = {}
    for assignment in arguments:
        argument_values.update(parse_assignment(assignment, os.environ, "--build-arg"))
    build_options = BuildOptions(
        recipe=recipe,
        name=name,
        base=base,
        packages=packages,
        apt_packages=apt_packages,
        arguments=argument_values,
        context=context,
        target=target,
        secrets=dict(parse_secret(secret, os.environ) for secret in secrets),
        has_network=network != "none",
        nodes=NodeSelector(driver=driver, partition=partition),
        channel=channel,
        runs_tests=not no_test,
        output=copy,
        force=force,
        share=share,
    )
    session = open_session(jobs=jobs, compression=compression)
    # A build uses no GPU, so it does not matter whether a base suits this node's.
    base_pull_options = replace(pull_options(share=share), on_manifest=accept_any_image, on_contents=None)
    if dry_run:
        steps = preview_build(build_options, session, base_pull_options)
        output.show_table([("LINE", "ACTION", "STEP"), *((str(it.line or ""), it.action, it.text) for it in steps)])
        return
    image = build_image(build_options, session, base_pull_options, echo=lambda line: output.say(line, "  "))
    output.show_path(image.path)


@click.command()
@click.argument("image")
@click.argument("destination", metavar="oras://REGISTRY/NAME:TAG")
@options.platform
def push(image: str, destination: str, platform: str | None) -> None:
    """Upload an image to a registry as a SIF, and print its digest.

    \b
      sifman push mine oras://registry.example.org/ml/mine:1
    """
    session = open_session(platform)
    if spec := find_environment(image, session):
        pushed = push_environment(spec, destination, session, sync_options(), output.progress)
    else:
        pushed = push_image(image, destination, session, output.progress)
    output.show_line(f"oras://{pushed}")
