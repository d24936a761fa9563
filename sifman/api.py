"""The public functions. Each opens a session from the caller's environment, and hands the work to a lower layer."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sifman.base.environment_spec import EnvironmentSpec
from sifman.base.errors import SifmanError
from sifman.base.log import logger
from sifman.base.oci import Progress, no_progress
from sifman.container.prepare import ExecOptions
from sifman.container.pull_warning import pull_with_warnings
from sifman.container.run import run_and_wait
from sifman.images.environments import find_environment, why_out_of_date
from sifman.images.export import pull_and_export
from sifman.images.listing import Image, ImageInfo, describe, image_info, image_path, list_images
from sifman.images.pull import PullOptions, pull_image
from sifman.images.remove import Removal, remove_each
from sifman.images.session import Session
from sifman.launch.binds import parse_bind
from sifman.launch.envfile import require_variable_name
from sifman.launch.request import ExecRequest

if TYPE_CHECKING:
    from sifman.environments.sync import SyncOptions

__all__ = ["Image", "ImageInfo", "Removal", "info", "ls", "path", "pull", "rm", "run"]


def pull(
    image: str,
    *,
    platform: str | None = None,
    output: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
    share: bool = False,
) -> Image:
    """Make sure that `image` is in a store, and return it.

    No request is made for an image that is stored already, unless its tag is a pattern.

    `output` names a file for a copy. `progress` is called with the bytes downloaded and the bytes in all.
    `share` lets an image that needs a login into a store that others can read.
    """
    session = Session.open(os.environ, platform)
    options = pull_with_warnings(progress or no_progress, share=share)
    environment = _synced_environment(image, session, options)
    if environment and output is not None:
        from sifman.environments.whole import export_environment  # noqa: PLC0415

        export_environment(environment, output, session, _sync_options(options))
    if environment or output is None:
        stored, name = pull_image(image, session, options)
    else:
        stored, name = pull_and_export(image, output, session, options)
    return describe(stored, name)


def run(
    image: str | os.PathLike[str],
    command: Sequence[str | os.PathLike[str]] = (),
    *,
    binds: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    gpu: bool | None = None,
    cuda_compat: bool | None = None,
    check: bool | None = None,
    entrypoint: bool = False,
    clean_env: bool = False,
    stage: bool = False,
    runtime_args: Sequence[str] = (),
    input: str | bytes | None = None,
    capture_output: bool = False,
    text: bool = False,
) -> subprocess.CompletedProcess[Any]:
    """Run `command` in `image`, which is pulled first if need be, and wait for it.

    The options are those of `sifman run`; the last three are those of `subprocess.run`. A program that fails
    is no error: its status is in the result.
    """
    for name, value in (("command", command), ("binds", binds), ("runtime_args", runtime_args)):
        if isinstance(value, (str, bytes)):
            raise TypeError(f"{name} must be a list of words, not one string")
    words = [os.fspath(word) for word in command]
    if any("\0" in word for word in (os.fspath(image), *words, *binds, *runtime_args, *(env or {}).values())):
        raise SifmanError("an argument or a variable cannot hold a NUL character", code="invalid-argument")
    request = ExecRequest(
        command=words,
        entrypoint=entrypoint,
        binds=[bind for specification in binds for bind in parse_bind(specification)],
        env=dict(env or {}),
        clean_env=clean_env,
        runtime_args=runtime_args,
    )
    for name in request.env:
        require_variable_name(name)
    options = ExecOptions(gpu=gpu, compat=cuda_compat, check=check, stage=stage)
    session = Session.open(os.environ)
    _synced_environment(image, session, pull_with_warnings())
    return run_and_wait(image, request, options, session, input=input, capture_output=capture_output, text=text)


def ls() -> list[Image]:
    """Return the stored images: one entry for each name and platform, and then those that have no name."""
    return list_images(Session.open(os.environ))


def info(image: str, *, platform: str | None = None) -> ImageInfo:
    """Return all that the stores know of an image. It is never pulled."""
    return image_info(image, Session.open(os.environ, platform))


def path(image: str, *, platform: str | None = None) -> Path:
    """Return the path of a stored image's SIF. It is never pulled."""
    return image_path(image, Session.open(os.environ, platform))


def rm(image: str, *, platform: str | None = None, force: bool = False) -> Removal:
    """Remove a name (for all platforms, unless one is given), and its image if that has no other name.

    An ID removes the image with all its names. An image that is held, or that a job may be reading, needs `force`.
    """
    session = Session.open(os.environ, platform)
    ((_, removal),) = remove_each([image], session, all_platforms=platform is None, force=force)
    return removal


def _synced_environment(
    image: str | os.PathLike[str], session: Session, options: PullOptions
) -> EnvironmentSpec | None:
    """Return the project's environment that `image` names, if it names one, after syncing it if need be."""
    spec = find_environment(image, session)
    if spec and why_out_of_date(spec, session):
        from sifman.environments.sync import sync_if_out_of_date  # noqa: PLC0415  (most calls need none of it)

        sync_if_out_of_date(spec, session, _sync_options(options))
    return spec


def _sync_options(options: PullOptions) -> SyncOptions:
    from sifman.environments.sync import SyncOptions  # noqa: PLC0415

    return SyncOptions(pull=options, echo=lambda line: logger.info("%s", line))
