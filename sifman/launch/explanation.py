"""A plan in words, and as a line to paste into a shell. Neither shows a secret."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator, Mapping

from sifman.launch.plan import Plan

_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASS|PWD|CREDENTIAL|AUTH|COOKIE|JWT|PRIVATE", re.IGNORECASE)
_SECRET_VALUE = re.compile(r"://[^/\s]+@|^(nvapi-|hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox.-|eyJ|AKIA)|PRIVATE KEY")


def is_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name) or _SECRET_VALUE.search(value))


def command_line(plan: Plan, environ: Mapping[str, str]) -> str:
    """For bash and zsh. A secret stands as a reference to the variable of its name."""
    removed = [f"-u {_quoted(name)}" for name, value in plan.changes.items() if value is None]
    assigned = []
    for name, value in plan.changes.items():
        if value is None:
            continue
        inner = name.removeprefix(f"{plan.runtime.prefix}ENV_")
        meant = plan.variables.injected[inner].value if inner in plan.variables.injected else value
        if is_secret(inner, meant):
            assigned.append(f'{name}="${{{inner}?}}"')
        elif name == "PATH" and value.endswith(f":{environ.get('PATH')}"):
            assigned.append(f'PATH={_quoted(value.removesuffix(environ["PATH"]))}"$PATH"')
        else:
            assigned.append(f"{name}={_quoted(value)}")
    return " ".join([*["env"] * bool(plan.changes), *removed, *assigned, *map(_quoted, plan.argv)])


def reasons(plan: Plan) -> Iterator[tuple[str, str, str]]:
    """What happens, to what, and why."""
    for mount in plan.view.mounts:
        route = mount.source if mount.source == mount.destination else f"{mount.source} as {mount.destination}"
        yield "mount", route + (", read-only" if "ro" in mount.options else ""), mount.reason
    for path, reason in plan.view.skipped.items():
        yield "skip", path, reason
    for name, reason in plan.variables.dropped.items():
        yield "drop", name, reason
    for entry, reason in plan.variables.dropped_entries.items():
        yield "drop", entry, reason
    for name in plan.variables.unset:
        yield "drop", name, "the image sets it, and the job does not"
    for name, item in {**plan.variables.replaced, **plan.variables.injected}.items():
        yield "set", f"{name}={'(hidden)' if is_secret(name, item.value) else item.value}", item.reason
    for name, item in plan.variables.prepended.items():
        yield "set", f"{name}={item.value}:${name}", item.reason


def _quoted(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    plain = (chr(byte) if 32 <= byte < 127 and byte not in b"'\\!" else f"\\{byte:03o}" for byte in os.fsencode(word))
    return f"$'{''.join(plain)}'"
