"""`sifman.build`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from sifman.api.arguments import AnyImage, AnyPath, Word, image_text, text_of, texts_of, variables_of
from sifman.api.syncing import log_line
from sifman.base.errors import SifmanError
from sifman.builder.build import build_image
from sifman.builder.planning import BuildOptions
from sifman.builder.secrets import read_secret
from sifman.container.node_selector import NodeSelector
from sifman.images.listing import Image
from sifman.images.pull import PullOptions, accept_any_image
from sifman.images.session import Session


def build(
    recipe: AnyPath | None = None,
    *,
    name: str | None = None,
    base: AnyImage | None = None,
    pip: Sequence[str] = (),
    apt: Sequence[str] = (),
    build_args: Mapping[str, Word] | None = None,
    context: AnyPath | None = None,
    target: str | None = None,
    secrets: Mapping[str, AnyPath | bytes] | None = None,
    network: bool = True,
    test: bool = True,
    driver: str | None = None,
    partition: str | None = None,
    channel: str | None = None,
    output: AnyPath | None = None,
    force: bool = False,
    share: bool = False,
) -> Image:
    """Build an image from a recipe, or from `base` and the packages in `pip` and `apt`, and return it.

    The options are those of `sifman build`, where `base` is --from and `partition` is --for-partition. A secret is
    given as the path of its file, or as bytes. What the steps print goes to the log.
    """
    options = BuildOptions(
        recipe=None if recipe is None else text_of(recipe, "recipe"),
        name=name,
        base=None if base is None else image_text(base),
        packages=texts_of(pip, "pip"),
        apt_packages=texts_of(apt, "apt"),
        arguments=variables_of(build_args, "build_args"),
        context=None if context is None else text_of(context, "context"),
        target=target,
        secrets={
            secret_id: secret if isinstance(secret, bytes) else read_secret(text_of(secret, "secrets"))
            for secret_id, secret in (secrets or {}).items()
        },
        has_network=network,
        runs_tests=test,
        nodes=NodeSelector(driver=driver, partition=partition),
        channel=channel,
        output=None if output is None else text_of(output, "output"),
        force=force,
        share=share,
    )
    if not options.recipe and not options.packages and not options.apt_packages:
        raise SifmanError("give a recipe, or a base and packages for pip or apt", code="missing-option")
    return build_image(options, Session.open(os.environ), PullOptions(accept_any_image, share=share), log_line)
