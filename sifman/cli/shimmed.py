"""What the shim calls, with its JSON, the real runtime's path, and then the arguments that were meant for the runtime.

Released shims name this module and its `main`, and docs/formats.md describes their JSON: neither may change.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn
from urllib.parse import urlsplit

from sifman._launcher.replay import become_runtime
from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.json_object import JsonObject
from sifman.base.reference import canonical_host, parse_archive
from sifman.base.settings import load_settings
from sifman.cli import output, process, verbosity
from sifman.cli.foreign import table
from sifman.cli.foreign.flags import Line, as_typed, declare, read_line
from sifman.cli.foreign.pulled_file import pulled_file
from sifman.cli.shim_rules import admit_call
from sifman.cluster.workflow_links import pull_as_link
from sifman.container.usage import usage_by_name
from sifman.images.pull import PullOptions, accept_any_image, ensure_pulled
from sifman.images.resolve import resolve
from sifman.images.session import Session

_FAILED = 255
"""The exit status of a runtime that has failed, which is what an engine expects."""
_STARTING_VERBS = ("exec", "run", "shell")
_IN_A_REGISTRY = ("docker://", "oras://")
_PULL_FLAGS = declare(
    as_typed,
    *("-F --force", "--name FILE", "--dir DIR", "--arch NAME", "--authfile FILE"),
    *("--no-https", "--nohttps", "--disable-cache", "--no-cleanup", "--tmpdir DIR", "-U --allow-unsigned"),
)
"""A pull with any other flag, such as `--sandbox`, is left to the runtime."""


def main() -> NoReturn:
    """Pull through the store, or become the runtime with an image from the store.

    Any other call passes unchanged, unless the site forbids its image.
    """
    spec, runtime, *words = sys.argv[1:]
    search_path = {name: value for name, value in os.environ.items() if name == "PATH"}
    process.guarded(lambda: _serve(spec, runtime, words, search_path), failure=_FAILED)


def _serve(spec: str, runtime: str, words: list[str], search_path: Mapping[str, str]) -> None:
    """Carry out a call. `search_path` holds the caller's PATH, from which sifman has since dropped the wrappers."""
    caller_environ = {**os.environ, **search_path}
    for name, value in _carried_variables(JsonObject.parse(os.fsencode(spec), "the shim")).items():
        os.environ.setdefault(name, value)
    general = read_line(words, table.APPTAINER_ITSELF, has_command=True)
    verbosity.apply_flags(verbose=bool(general.values("--debug")), quiet=bool(general.values("--quiet", "--silent")))
    verbosity.log_surroundings("shim")

    verb, *after_verb = general.operands or [""]
    if verb == "pull" and _is_pull_for_the_store(line := read_line(after_verb, _PULL_FLAGS, has_command=False)):
        _pull(line)
        return
    if verb in _STARTING_VERBS:
        line = read_line(after_verb, table.APPTAINER_EXEC, has_command=True)
        if line.operands and line.operands[0].startswith(_IN_A_REGISTRY) and not line.values("--docker-login"):
            words[-len(line.operands)], usage = _stored_path_and_usage(line)
            _become_runtime(runtime, words, caller_environ, usage)
    admit_call(verb, after_verb)
    _become_runtime(runtime, words, caller_environ, None)


def _carried_variables(spec: JsonObject) -> dict[str, str]:
    """Return the variables that the shim's author had. Those that lead to the author's home serve nobody else."""
    if spec.get("format", int) != 1:
        raise SifmanError("this shim is from a newer sifman", "sifman shim DIR again", code="newer-format")
    groups = ["env", "personal_env"] if spec.get("uid", int) == os.getuid() else ["env"]
    return {name: group.get(name, str) for group in map(spec.child, groups) for name in group.fields}


def _is_pull_for_the_store(line: Line) -> bool:
    if len(line.operands) not in (1, 2) or any(given.spelling not in _PULL_FLAGS for given in line.flags):
        return False
    image = line.operands[-1]
    return image.startswith((*_IN_A_REGISTRY, "https://", "http://")) or bool(parse_archive(image))


def _pull(line: Line) -> None:
    *files, image = line.operands
    folder = _runtime_variable("PULLDIR") or _runtime_variable("PULLFOLDER")
    link = Path(os.path.abspath(pulled_file(line, files[0] if files else None, default_folder=folder)))
    if link.exists() and not line.values("--force"):  # a link whose image is gone does not count
        raise SifmanError(f"{link} exists already", "--force, to replace it", code="unusable-output")
    if link.is_dir() or not link.parent.is_dir():
        raise SifmanError(f"{link} cannot be a file in a folder that exists", code="unusable-output")
    session = _session_for(image, line)
    pull_as_link(resolve(image, session), link, session, PullOptions(accept_any_image, progress=output.progress))


def _stored_path_and_usage(line: Line) -> tuple[str, bytes | None]:
    """Return the file of the image that a line starts, and what the site is told of that start."""
    image = line.operands[0]
    session = _session_for(image, line)
    options = PullOptions(accept_any_image, progress=output.progress)
    resolved = resolve(image, session)
    stored = ensure_pulled(resolved, session, options, use="started")
    digest = stored.record.digest
    return str(stored.path), usage_by_name(resolved.name or digest, digest, session.settings, session.environ)


def _session_for(image: str, line: Line) -> Session:
    """Return a session that heeds the runtime's flags about where and how to fetch an image."""
    environ = dict(os.environ)
    if authfiles := line.values("--authfile"):
        environ["REGISTRY_AUTH_FILE"] = authfiles[-1]
    settings = load_settings(environ)
    if line.values("--no-https", "--nohttps") or _runtime_variable("NOHTTPS").lower() in ("1", "true"):
        host = canonical_host(urlsplit(image).netloc.lower())
        settings = settings.with_flags(insecure_registries=(*settings.insecure_registries, host))
    return Session.with_settings(settings, environ, next(reversed(line.values("--arch")), None))


def _runtime_variable(name: str) -> str:
    return os.environ.get(f"APPTAINER_{name}") or os.environ.get(f"SINGULARITY_{name}", "")


def _become_runtime(
    program: str, words: Sequence[str], caller_environ: Mapping[str, str], usage: bytes | None
) -> NoReturn:
    """Replace this process with the runtime. If the shim has found no `program`, sifman looks for one."""
    if not program:
        from sifman.launch.discovery import find_runtime  # noqa: PLC0415  (most calls need none of it)

        runtime = find_runtime(load_settings(os.environ), os.environ)
        program, caller_environ = runtime.program, {**caller_environ, **runtime.environment}
    with wrap_os_error(f"start {program}"):
        become_runtime([program, *words], caller_environ, usage)
