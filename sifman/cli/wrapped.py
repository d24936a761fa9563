"""Planning the start that the wrapper of a module or a kernel asks for. docs/formats.md describes its JSON."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from sifman._launcher.call import Call
from sifman.base.errors import SifmanError
from sifman.base.json_object import JsonObject
from sifman.base.settings import load_settings
from sifman.cli import output, process, verbosity
from sifman.cli.exec import record_and_exec
from sifman.cli.syncing import sync_first
from sifman.cluster.module_records import loaded_module_of
from sifman.container.prepare import ExecOptions, prepare
from sifman.container.recorder import Recorder
from sifman.container.usage import is_usage_recorded
from sifman.images.session import Session
from sifman.launch.request import ExecRequest, WrapperDefaults


def start_wrapped_command(arguments: list[str], call: Call | None) -> NoReturn:
    """Start a command in the image that the first argument describes. With a `call`, the start is recorded."""
    search_path = os.get_exec_path()  # the wrappers' folders are about to be dropped from it
    process.guarded(lambda: _start(arguments, call, search_path), failure=process.FAILED_TO_START)


def _start(arguments: list[str], call: Call | None, search_path: list[str]) -> NoReturn:
    recorder = Recorder(call) if call else None
    verbosity.log_surroundings("wrapper")
    description, words = JsonObject.parse(os.fsencode(arguments[0]), "the wrapper"), arguments[1:]
    if description.get("format", int) != 1:
        raise SifmanError("this wrapper is from a newer sifman", "sifman module refresh", code="newer-format")
    defaults, is_shell = WrapperDefaults.read(description), description.get("shell", bool, False)
    request = ExecRequest(
        command=["/bin/sh", *words] if is_shell and words else words,
        shell=is_shell and not words,
        entrypoint=defaults.entrypoint,
    )
    request = defaults.under(request)
    if site_config := description.get("site_config", str, ""):  # the site's presets lie beside it
        os.environ.setdefault("SIFMAN_SITE_CONFIG", site_config)
    settings = load_settings(os.environ)
    # These are the author's stores, which this user's settings need not name.
    stores = [Path(store) for key in ("store", "layer_store") if (store := description.get(key, str, ""))]
    settings = replace(settings, site_stores=(*settings.site_stores, *stores))
    session = Session.with_settings(settings, os.environ)
    options = ExecOptions(spare_runtime=description.get("runtime", str, "") or None)
    image = description.get("image", str)
    sync_first(image, session)
    launch = prepare(image, request, options, session, progress=output.progress)
    module = description.get("module", str, "") or None
    if not module and is_usage_recorded(settings):
        module = loaded_module_of(image, search_path)
    record_and_exec(launch, request, recorder, arguments=len(words[1:]), module=module)
