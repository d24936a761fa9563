"""Explaining a plan: as a table, as a line to paste into a shell, and in the debug log. None of them shows a secret."""

from __future__ import annotations

import itertools
import logging
import os
import re
import shlex
from collections.abc import Iterator

from sifman.base.log import logger
from sifman.launch.binds import Bind
from sifman.launch.plan import Plan
from sifman.launch.variables import Variables

_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASS|PWD|CREDENTIAL|AUTH|COOKIE|JWT|PRIVATE", re.IGNORECASE)
_SECRET_VALUE = re.compile(r"://[^/\s]+@|^(nvapi-|hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox.-|eyJ|AKIA)|PRIVATE KEY")
_PLAIN_BYTES = frozenset(range(ord(" "), ord("~") + 1)) - frozenset(b"'\\!")
"""The bytes that stand for themselves in a shell's $'...'."""
_MOST_SKIPPED_PATHS_LOGGED = 20


def command_line(plan: Plan) -> str:
    """Return a line for bash or zsh that carries out the plan. A secret stands as a reference to its variable."""
    words = ["env"] if plan.changes else []
    words += [f"-u {pastable(name)}" for name, value in plan.changes.items() if value is None]
    words += [_assignment(name, value, plan) for name, value in plan.changes.items() if value is not None]
    return " ".join([*words, *map(pastable, plan.argv)])


def reasons(plan: Plan) -> Iterator[tuple[str, str, str]]:
    """Yield a row for each decision in the plan: the action, the path or variable that it concerns, and the reason."""
    for bind in (*plan.mount_plan.binds, *plan.last_binds):
        yield "mount", _describe_bind(bind), bind.reason
    for path, reason in plan.mount_plan.skipped.items():
        yield "skip", path, reason

    variables = plan.variables
    for name, reason in variables.dropped.items():
        yield "drop", name, reason
    for entry, reason in variables.dropped_entries.items():
        yield "drop", entry, reason
    for name in variables.unset:
        yield "drop", name, "the image sets it, and the job does not"
    for name, variable in {**variables.replaced, **variables.injected}.items():
        shown = "(hidden)" if _is_secret(name, variable.value) else variable.value
        yield "set", f"{name}={shown}", variable.reason
    for name, variable in variables.prepended.items():
        yield "set", f"{name}={variable.value}:${name}", variable.reason


def log_plan(plan: Plan) -> None:
    """Write the plan's binds, the first of its skipped paths, and the names of its variables to the debug log."""
    if not logger.isEnabledFor(logging.DEBUG):
        return
    for bind in (*plan.mount_plan.binds, *plan.library_binds):
        logger.debug("mount %s: %s", _describe_bind(bind), bind.reason)
    skipped = plan.mount_plan.skipped
    for path, reason in itertools.islice(skipped.items(), _MOST_SKIPPED_PATHS_LOGGED):
        logger.debug("skip %s: %s", path, reason)
    if len(skipped) > _MOST_SKIPPED_PATHS_LOGGED:
        logger.debug("skip %d more paths, which --dry-run lists", len(skipped) - _MOST_SKIPPED_PATHS_LOGGED)
    _log_variable_names(plan.variables)


def _log_variable_names(variables: Variables) -> None:
    dropped_by_reason: dict[str, list[str]] = {}
    for name, reason in variables.dropped.items():
        dropped_by_reason.setdefault(reason, []).append(name)
    for reason, names in dropped_by_reason.items():
        logger.debug("drop %s: %s", ", ".join(names), reason)

    # The reason for setting a variable may quote its value, so it is left out too.
    names_by_action = {
        "set": list(variables.injected),
        "replace": list(variables.replaced),
        "prepend to": list(variables.prepended),
        "unset": variables.unset,
    }
    for action, names in names_by_action.items():
        if names:
            logger.debug("%s %s", action, ", ".join(names))


def _describe_bind(bind: Bind) -> str:
    paths = bind.source if bind.source == bind.destination else f"{bind.source} as {bind.destination}"
    return f"{paths}, read-only" if "ro" in bind.options else paths


def _assignment(name: str, value: str, plan: Plan) -> str:
    """Return NAME=VALUE for a shell, with a reference in the place of a secret and of the caller's own PATH."""
    inner_name = name.removeprefix(f"{plan.runtime.prefix}ENV_")
    injected = plan.variables.injected.get(inner_name)
    if _is_secret(inner_name, injected.value if injected else value):  # `value` may be encoded
        return f'{name}="${{{inner_name}?}}"'
    environ = plan.caller_environ
    if name == "PATH" and value.endswith(f":{environ.get('PATH')}"):
        return f'PATH={pastable(value.removesuffix(environ["PATH"]))}"$PATH"'
    return f"{name}={pastable(value)}"


def _is_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name) or _SECRET_VALUE.search(value))


def pastable(word: str) -> str:
    """Return the word quoted for a shell, on one line and without control codes."""
    if word.isprintable():
        return shlex.quote(word)
    escaped = "".join(chr(byte) if byte in _PLAIN_BYTES else f"\\{byte:03o}" for byte in os.fsencode(word))
    return f"$'{escaped}'"
