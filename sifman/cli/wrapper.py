"""What the wrappers of modules and kernels call, with a JSON description and then the command.

Released wrappers name this module and its `main`, and docs/formats.md describes their JSON: neither may change.
"""

from __future__ import annotations

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from sifman.base.errors import SifmanError
from sifman.base.json_object import JsonObject
from sifman.base.settings import load_settings
from sifman.cli import output, process, verbosity
from sifman.cli.exec import exec_runtime
from sifman.container.prepare import ExecOptions, prepare
from sifman.images.session import Session
from sifman.launch.plan import ExecRequest, WrapperDefaults


def main() -> NoReturn:
    """Start the wrapper's command in its image."""
    process.guarded(_start, failure=process.FAILED_TO_START)


def _start() -> NoReturn:
    verbosity.log_surroundings("wrapper")
    description, words = JsonObject.parse(os.fsencode(sys.argv[1]), "the wrapper"), sys.argv[2:]
    if description.get("format", int) != 1:
        raise SifmanError("this wrapper is from a newer sifman", "sifman module refresh", code="newer-format")
    defaults, is_shell = WrapperDefaults.read(description), description.get("shell", bool, False)
    request = ExecRequest(
        command=["/bin/sh", *words] if is_shell and words else words,
        shell=is_shell and not words,
        entrypoint=defaults.entrypoint,
        binds=defaults.binds,
        env=defaults.env,
    )
    settings = load_settings(os.environ)
    if store := description.get("store", str, ""):  # the author's, which this user's settings need not name
        settings = replace(settings, site_stores=(*settings.site_stores, Path(store)))
    session = Session.with_settings(settings, os.environ)
    options = ExecOptions(spare_runtime=description.get("runtime", str, "") or None)
    exec_runtime(prepare(description.get("image", str), request, options, session, progress=output.progress).plan)
