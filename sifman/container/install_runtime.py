"""Installing conda-forge's Apptainer into the user's own folder, for machines that have no runtime."""

from __future__ import annotations

import os

from sifman.base import rattler
from sifman.base.errors import wrap_os_error
from sifman.base.files import remove_tree
from sifman.base.log import logger
from sifman.base.process_id import owner_token
from sifman.launch.discovery import is_own_helper_faulty, own_runtime
from sifman.launch.runtime import Runtime, identify

PACKAGES = ("apptainer", "squashfuse")
"""The helper is named too, or the solver would meet the constraint with an old Apptainer that has none."""
CONSTRAINTS = ("libfuse3 <3.18",)
"""With conda-forge's 3.18, `stat` and `uv` hang for ever on a file of the image."""


def install_runtime(*, channel: str = "conda-forge", force: bool = False) -> Runtime:
    """Install it unless a sound one is there. An older copy stays on disk, because containers may still run from it."""
    current = own_runtime(os.environ)
    program = current / "bin/apptainer"
    if force or not os.path.exists(program) or is_own_helper_faulty(os.environ):
        prefix = current.with_name(owner_token())
        cache, link = prefix.with_suffix(".cache"), prefix.with_suffix(".link")
        logger.info("installing Apptainer from %s into %s", channel, current.parent)
        with wrap_os_error(f"install into {current.parent}", when_unusable="set XDG_DATA_HOME to a folder with room"):
            prefix.mkdir(parents=True)
            try:
                rattler.install(PACKAGES, prefix, channels=[channel], cache=cache, constraints=CONSTRAINTS)
                identify(str(prefix / "bin/apptainer"), {}, os.environ)
                link.symlink_to(prefix.name)
                os.replace(link, current)
            except BaseException:
                remove_tree(prefix)
                raise
            finally:
                remove_tree(cache)
    return identify(str(program), {}, os.environ)
