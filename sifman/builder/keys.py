"""Build keys: the digests under which a store remembers the image that each recipe gave.

A key is the hash of explicit JSON, so it does not change when sifman's classes do. docs/formats.md lists the fields.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sifman.base.oci import digest_of

Fingerprint = Mapping[str, Any]
"""JSON that tells a recipe from every other, its bases aside. It has a `kind`, and that kind's fields."""

_BUILDER = 1
"""Goes up when the same recipe should be built again. The key of release 0.1.0 then has to go."""


def build_key(fingerprint: Fingerprint, bases: Sequence[str], *, private: bool) -> str:
    """Return the key of a recipe on these bases, each of which is given by its digest or its file's key."""
    fields = {"builder": _BUILDER, "recipe": fingerprint, "bases": bases, "private": private}
    return digest_of(json.dumps(fields, sort_keys=True).encode())


def first_release_key(fingerprint: Fingerprint, bases: Sequence[str], *, private: bool) -> str | None:
    """Return the key that release 0.1.0 gave the same build, or None for a recipe that it could not build.

    That release hashed a repr() of its classes. The functions below spell it out, so their text must never change.
    """
    notations: dict[str, Callable[[Fingerprint], str]] = {
        "pip": _pip_repr,
        "conda": _conda_repr,
        "definition": _definition_repr,
        "dockerfile": _dockerfile_repr,
    }
    recipe_repr = notations.get(fingerprint["kind"])
    steps = [step for stage in fingerprint.get("stages", ()) for step in stage["steps"]]
    if not recipe_repr or not all(_is_as_in_first_release(step, steps) for step in steps):
        return None
    return digest_of(f"(1, {recipe_repr(fingerprint)}, {list(bases)!a}, {private})".encode())


def _is_as_in_first_release(step: Mapping[str, Any], all_steps: Sequence[Mapping[str, Any]]) -> bool:
    """Return whether the old key of a Dockerfile can stand for this step.

    That release handed no ARG on to a later stage. Its image is still right if the command does not name the ARG, and
    its key still follows the ARG's value if another step has that.
    """
    return "options" not in step and all(
        name not in " ".join(step["run"]) and any(other.get("env", {}).get(name) == value for other in all_steps)
        for name, value in step.get("inherited", {}).items()
    )


def _pip_repr(fingerprint: Fingerprint) -> str:
    return ascii(("pip", _requirements(fingerprint["requirements"])))


def _conda_repr(fingerprint: Fingerprint) -> str:
    packages = fingerprint["channels"], fingerprint["specs"], _requirements(fingerprint["pip"])
    return ascii(("conda", *packages, sorted(fingerprint["variables"].items()), fingerprint["cuda"]))


def _requirements(requirements: Sequence[Mapping[str, str]]) -> list[object]:
    return [(entry["line"], entry["content"]) if "content" in entry else entry["line"] for entry in requirements]


def _definition_repr(fingerprint: Fingerprint) -> str:
    return ascii(("definition", fingerprint["lines"], list(map(tuple, fingerprint["files"]))))


def _dockerfile_repr(fingerprint: Fingerprint) -> str:
    return f"('dockerfile', [{', '.join(map(_stage_repr, fingerprint['stages']))}])"


def _stage_repr(stage: Mapping[str, Any]) -> str:
    config = stage["config"]
    config_repr = (
        f"Config(entrypoint={tuple(config['entrypoint'])!a}, cmd={tuple(config['cmd'])!a}, env={config['env']!a}, "
        f"labels={config['labels']!a}, working_dir={config['working_dir']!a}, fields={config['fields']!a})"
    )
    shell = config["fields"].get("Shell") or ("/bin/sh", "-c")
    return (
        f"Stage(config={config_repr}, steps=[{', '.join(map(_step_repr, stage['steps']))}], "
        f"parent={stage['parent']}, name={stage['name']!a}, shell={shell!a}, user={stage['user']!a})"
    )


def _step_repr(step: Mapping[str, Any]) -> str:
    if "run" in step:
        return f"Run(command={step['run']!a}, env={step['env']!a}, folder={step['folder']!a})"
    is_from_context = step["copy"] and step["stage"] is None
    return (
        f"Copy(sources={step['copy'] or ()!a}, destination={step['destination']!a}, mode={step['mode']}, "
        f"stage={step['stage']}, fingerprints={step['contents'] if is_from_context else ()!a})"
    )
