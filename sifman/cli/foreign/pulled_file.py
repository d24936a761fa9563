"""The file that a line of `apptainer pull` asks for. `sifman pull` and the shim both need it."""

from __future__ import annotations

import os

from sifman.cli.foreign.flags import Line
from sifman.cluster.engine_files import apptainer_file_name


def pulled_file(line: Line, operand: str | None, *, default_folder: str = "") -> str:
    """Return the file's path. `--name` outranks the `operand` before the image, and that Apptainer's default name."""
    names, folders = line.values("--name"), line.values("--dir")
    name = names[-1] if names else operand or apptainer_file_name(line.operands[-1])
    return os.path.join(folders[-1] if folders else default_folder, name)
