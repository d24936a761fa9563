"""`sifman pull`."""

from __future__ import annotations

import os
from pathlib import Path

import click

from sifman.base.platform import Platform
from sifman.base.public_key import read_public_keys
from sifman.cli import options, output
from sifman.cli.foreign.lines import TranslatingCommand, translate_pull
from sifman.cli.pulling import pull_options
from sifman.cli.session import open_session
from sifman.cli.syncing import sync_first, sync_options
from sifman.container.check import newest_fit
from sifman.container.node_selector import NodeSelector
from sifman.images.environments import find_environment
from sifman.images.export import pull_and_export
from sifman.images.pull import pull_image


@click.command(cls=TranslatingCommand, translate=translate_pull)
@click.argument("images", metavar="IMAGE...", nargs=-1, required=True)
@options.platform
@click.option("-o", "--output", "copy", metavar="FILE", help="Also write a copy of the SIF to FILE.")
@options.share
@options.packing
@click.option("--fits", is_flag=True, help="Take the newest tag of the pattern that will run.")
@click.option("--key", "key_file", metavar="FILE", help="Require a cosign signature by this public key.")
@options.node
def pull(
    images: tuple[str, ...],
    platform: str | None,
    copy: str | None,
    share: bool,
    jobs: int | None,
    compression: str | None,
    fits: bool,
    key_file: str | None,
    driver: str | None,
    gpu: str | None,
    cpu: str | None,
    partition: str | None,
) -> None:
    """Convert images to SIFs in the store, and print their paths.

    An image that is stored already is not asked for again. With -o, a project's environment becomes one SIF.

    \b
      sifman pull nvcr.io/nvidia/tensorflow:21.12-tf2-py3
      sifman pull 'nvcr.io/nvidia/tensorflow:*-tf2-py3'
      sifman pull --fits --driver 535.104.05 --gpu A100 'pytorch:??.??-py3'
      sifman pull -o ubuntu.sif ubuntu:24.04
      sifman pull --key cosign.pub ghcr.io/team/tool:1.2
    """
    if copy is not None and len(images) > 1:
        raise click.UsageError("-o takes a single image")
    node = NodeSelector(driver=driver, gpu=gpu, cpu=cpu, partition=partition, platform=platform)
    if node.describes_node and not fits:
        raise click.UsageError("the options that describe a node go with --fits")
    session = open_session(platform, jobs=jobs, compression=compression)
    if key_file is not None:
        session = session.with_policy(session.policy.requiring(read_public_keys(Path(os.path.abspath(key_file)))))
    for image in images:
        image_session = session
        if fits:
            image, node_platform = newest_fit(image, node, session)
            image_session = session.for_platform(Platform.read(node_platform))
        if copy is not None and (spec := find_environment(image, image_session)):
            from sifman.environments.whole import export_environment  # noqa: PLC0415

            output.show_path(export_environment(spec, copy, image_session, sync_options(share=share)))
            continue
        sync_first(image, image_session, share=share)
        if copy is None:
            stored, _ = pull_image(image, image_session, pull_options(share=share))
        else:
            stored, _ = pull_and_export(image, copy, image_session, pull_options(share=share))
        output.show_path(stored.path)
