"""Executables that start a command in an image. `sifman/cli/wrapper.py` is their other half."""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Sequence
from dataclasses import asdict

from sifman.base.errors import SifmanError
from sifman.base.folders import WRAPPERS
from sifman.base.log import ignoring
from sifman.base.settings import Settings
from sifman.base.text import printable
from sifman.cluster.interpreter import interpreter
from sifman.images.local import LocalImage
from sifman.launch.discovery import find_runtime
from sifman.launch.plan import WrapperDefaults

FORMAT = 1
_SCRIPT = """\
#!/bin/sh
# {about}
case ${{APPTAINER_CONTAINER:-${{SINGULARITY_CONTAINER:-}}}} in *{key}* | {path})
    # Called inside its own container. No wrapper may stay on PATH, or this one would find itself.
    sifman_folders=$PATH PATH= IFS=:
    set -f
    for sifman_folder in $sifman_folders; do
        case $sifman_folder in */{wrappers}/*@*/bin) ;; *) PATH=${{PATH:+$PATH:}}$sifman_folder ;; esac
    done
    exec {inside}"$@"
esac
exec {start} \\
    {spec} \\
    {command}"$@"
"""


def wrapper(
    pinned: LocalImage, extras: WrapperDefaults, settings: Settings, command: Sequence[str] = (), *, shell: bool = False
) -> str:
    spec = {"format": FORMAT, "image": pinned.pinned_reference, "shell": shell, **asdict(extras)}
    if pinned.stored:
        spec["store"] = str(pinned.stored.store.root)
    with ignoring(SifmanError):  # a login node may have none
        spec["runtime"] = find_runtime(settings, os.environ).program

    def words(items: Sequence[str]) -> str:
        return "".join(f"{shlex.quote(word)} " for word in items)

    return _SCRIPT.format(
        about=printable(f"Starts {'a shell' if shell else ' '.join(command) or 'a command'} in {pinned.name}"),
        key=pinned.container.key,
        path=shlex.quote(str(pinned.container.path)),
        wrappers=WRAPPERS,
        inside=words(["/bin/sh"] if shell else command),
        start=shlex.join(interpreter().calling("sifman.cli.wrapper")),
        spec=shlex.quote(json.dumps(spec)),
        command=words(command),
    )
