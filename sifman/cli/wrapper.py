"""What the wrappers of modules and kernels call, with a JSON description and then the command.

Released wrappers name this module and its `main`, and docs/formats.md describes their JSON: neither may change.
It starts for every command of a module, so it does without click.
"""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import NoReturn

from sifman.base.errors import SifmanError
from sifman.base.frozen import replace
from sifman.base.json_object import JsonObject
from sifman.base.platform import host_platform
from sifman.base.settings import load_settings
from sifman.cli import exec, process
from sifman.container.prepare import ExecOptions
from sifman.images.resolve import Session
from sifman.launch.plan import ExecRequest, WrapperDefaults
from sifman.store.stores import Stores


def main() -> NoReturn:
    process.guarded(_start, failure=process.FAILED_TO_START)


def _start() -> NoReturn:
    spec, words = JsonObject.parse(os.fsencode(sys.argv[1]), "the wrapper"), sys.argv[2:]
    if spec.get("format", int) != 1:
        raise SifmanError("this wrapper is from a newer sifman", "sifman module refresh")
    extras, is_shell = WrapperDefaults.read(spec), spec.get("shell", bool, False)
    command = ["/bin/sh", *words] if is_shell and words else words
    request = ExecRequest(command, is_shell and not words, extras.entrypoint, extras.binds, extras.env)
    settings = load_settings()
    if store := spec.get("store", str, ""):
        settings = replace(settings, site_stores=(*settings.site_stores, Path(store)))
    session = Session(settings, Stores(settings), host_platform())
    options = ExecOptions(spare_runtime=spec.get("runtime", str, "") or None)
    exec.start(spec.get("image", str), request, options, session)
