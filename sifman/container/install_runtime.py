"""Installing conda-forge's Apptainer into the user's own folder, for machines that have no runtime."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from sifman.base import rattler
from sifman.base.errors import wrap_os_error
from sifman.base.files import remove_tree
from sifman.base.log import logger
from sifman.base.process_id import owner_token
from sifman.base.text import without_login
from sifman.launch.discovery import is_own_helper_faulty, own_runtime_prefix
from sifman.launch.runtime import Runtime, identify_runtime

PACKAGES = ("apptainer", "squashfuse")
"""The helper is named too, or the solver would meet the constraint with an old Apptainer that has none."""
CONSTRAINTS = ("libfuse3 <3.18",)
"""With conda-forge's 3.18, `stat` and `uv` hang for ever on a file of the image."""


def install_runtime(environ: Mapping[str, str], *, channel: str = "conda-forge", force: bool = False) -> Runtime:
    """Return sifman's own copy of Apptainer, after installing it unless a sound one is there and `force` is off.

    An older copy stays on disk, because containers may still run from it.
    """
    current = own_runtime_prefix(environ)
    program = current / "bin/apptainer"
    if force or not os.path.exists(program) or is_own_helper_faulty(environ):
        logger.info("installing Apptainer from %s into %s", without_login(channel), current.parent)
        with wrap_os_error(f"install into {current.parent}", when_unusable="set XDG_DATA_HOME to a folder with room"):
            _install_and_link(current, channel, environ)
    else:
        logger.debug("%s is there already, and its FUSE helper is sound", program)
    return identify_runtime(str(program), {}, environ)


def _install_and_link(current: Path, channel: str, environ: Mapping[str, str]) -> None:
    """Install into a new prefix beside the link `current`, and point the link at it once its program works."""
    prefix = current.with_name(owner_token())
    cache, new_link = prefix.with_suffix(".cache"), prefix.with_suffix(".link")
    prefix.mkdir(parents=True)
    try:
        rattler.install(PACKAGES, prefix, channels=[channel], cache=cache, constraints=CONSTRAINTS)
        identify_runtime(str(prefix / "bin/apptainer"), {}, environ)
        new_link.symlink_to(prefix.name)
        os.replace(new_link, current)
    except BaseException:
        remove_tree(prefix)
        raise
    finally:
        remove_tree(cache)
