"""What tells one step, or one whole Dockerfile, from every other. docs/formats.md lists the fields.

All that release 0.1.0 could not build goes under a step's "options", so that the keys of the rest stay as they were.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from sifman.builder.dockerfile.steps import (
    BindMount,
    CacheMount,
    Context,
    Download,
    FolderStep,
    GitCheckout,
    Mount,
    Origin,
    RunStep,
    SecretMount,
    Stage,
    Step,
)
from sifman.builder.keys import Fingerprint

Identify = Callable[[Stage], object]
"""Returns what stands for a stage in the fingerprint of a step that takes files from it."""


def in_written_order(stages: Sequence[Stage]) -> list[Stage]:
    """Return the stages in the file's order. An image that a stage copies from comes just before that stage."""
    starts = sorted(stage.instruction.line for stage in stages if not stage.is_image)

    def position(stage: Stage) -> tuple[int, bool, int]:
        line = stage.instruction.line
        return max(start for start in starts if start <= line), not stage.is_image, line

    return sorted(stages, key=position)


def dockerfile_fingerprint(stages: Sequence[Stage]) -> Fingerprint:
    """Return the fingerprint of the stages that a build needs, which are given in their written order."""
    return {"kind": "dockerfile", "stages": [_stage_fingerprint(stage, stages.index) for stage in stages]}


def _stage_fingerprint(stage: Stage, identify: Identify) -> dict[str, object]:
    config = stage.config
    return {
        "config": {
            "entrypoint": list(config.entrypoint),
            "cmd": list(config.cmd),
            "env": dict(config.env),
            "labels": dict(config.labels),
            "working_dir": config.working_dir,
            "fields": dict(config.fields),
        },
        "steps": [step_fingerprint(step, identify) for step in stage.steps],
        "parent": identify(stage.parent) if stage.parent else None,
        "name": stage.name,
        "user": config.fields.get("User") or "",
    }


def step_fingerprint(step: Step, identify: Identify) -> dict[str, object]:
    """Return the fingerprint of one step. The files that it starts from are no part of that."""
    if isinstance(step, FolderStep):
        return {"copy": [], "destination": step.path, "mode": None, "stage": None, "contents": []}
    if isinstance(step, RunStep):
        inherited = {"inherited": dict(step.inherited)} if step.inherited else {}
        return _with_options(
            {"run": list(step.command), "env": dict(step.env), "folder": step.workdir, **inherited},
            user=step.user,
            mounts=[_mount_fingerprint(mount, identify) for mount in step.mounts],
            offline=not step.has_network,
            script=bool(step.script),
        )
    origin, is_octal = step.origin, step.mode.isdigit()
    return _with_options(
        {
            "copy": list(step.sources),
            "destination": step.destination,
            "mode": int(step.mode, 8) if is_octal else None,
            "stage": identify(origin) if isinstance(origin, Stage) else None,
            "contents": list(origin.contents) if isinstance(origin, Context) else [],
        },
        origin=None if isinstance(origin, (Stage, Context)) else _origin_fingerprint(origin, identify),
        chmod="" if is_octal else step.mode,
        excludes=list(step.excludes),
        parents=step.keeps_parents,
        unpack=step.unpacks,
    )


def _with_options(fingerprint: dict[str, object], **options: object) -> dict[str, object]:
    given = {name: value for name, value in options.items() if value}
    return {**fingerprint, "options": given} if given else fingerprint


def _origin_fingerprint(origin: Origin, identify: Identify) -> list[object]:
    if isinstance(origin, Stage):
        return ["stage", identify(origin)]
    if isinstance(origin, Context):
        return ["context", *origin.contents]
    if isinstance(origin, Download):
        return ["download", origin.url, origin.version]
    if isinstance(origin, GitCheckout):
        return ["git", origin.url, origin.commit, origin.keeps_git_folder]
    return ["text", origin.text]


def _mount_fingerprint(mount: Mount, identify: Identify) -> list[object]:
    """Return a mount's fingerprint. As in Docker, it has neither a cache's content nor a secret's value."""
    if isinstance(mount, BindMount):
        return ["bind", mount.target, _origin_fingerprint(mount.origin, identify), mount.source, mount.is_writable]
    if isinstance(mount, CacheMount):
        return ["cache", mount.target, mount.id, mount.is_writable, mount.seed and identify(mount.seed), mount.source]
    if isinstance(mount, SecretMount):
        return ["secret", mount.target, mount.id, mount.variable, mount.mode]
    return ["tmpfs", mount.target]
