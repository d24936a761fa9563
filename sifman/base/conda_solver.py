"""Choosing conda packages with py-rattler's solver, for this machine or for an image and its nodes' driver."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sifman.base.log import logger
from sifman.base.rattler_calls import build_string

if TYPE_CHECKING:
    from rattler import GenericVirtualPackage, RepoDataRecord


_SUBDIRS = {"x86_64": "linux-64", "aarch64": "linux-aarch64", "ppc64le": "linux-ppc64le"}
_TOOLKITS = ("cuda-version", "cudatoolkit")


@dataclass(frozen=True)
class SolverTarget:
    """The image in which the packages will run, if they are not for this machine."""

    prefix: str
    """Where the environment will lie in that image."""
    glibc: str
    cuda: str | None
    """The newest CUDA version that the nodes' driver runs, or None for nodes without a GPU."""
    machine: str = os.uname().machine
    """The processor, as `uname -m` calls it."""


def own_subdir() -> str:
    """Return conda's name for this machine's platform, such as linux-64."""
    machine = os.uname().machine
    return _SUBDIRS.get(machine, f"linux-{machine}")


async def solve_specs(
    specs: Sequence[str],
    *,
    channels: Sequence[str],
    cache: Path,
    constraints: Sequence[str],
    target: SolverTarget | None,
) -> list[RepoDataRecord]:
    """Return the records of the packages that meet the specs on the `target`, or else on this machine."""
    import rattler.exceptions  # noqa: PLC0415

    # Neither the channels nor the specs are logged: either may hold an address with a login.
    logger.debug("solving %d specs from %d channels for %s", len(specs), len(channels), target or "this machine")
    gateway = rattler.Gateway(cache_dir=cache / "index")
    subdirs: Any = [_SUBDIRS[target.machine], "noarch"] if target and target.machine in _SUBDIRS else None
    solve = partial(
        rattler.solve,
        list(channels),
        # Given text, rattler would refuse forms that conda allows, such as numpy=2.1.* and numpy=2.1.3=py312_0.
        [rattler.MatchSpec(spec, strict=False) for spec in specs],
        gateway=gateway,
        platforms=subdirs,
        virtual_packages=_virtual_packages(target),
    )
    try:
        records = await solve(constraints=constraints)
    except rattler.exceptions.SolverError:
        if len(channels) == 1:
            raise
        # Like conda and micromamba, take a package from a later channel if no version in an earlier one will do.
        logger.debug("no solution keeps to the order of the channels")
        priority = getattr(rattler.ChannelPriority, "Flexible", rattler.ChannelPriority.Disabled)  # it is new
        solve = partial(solve, channel_priority=priority)
        records = await solve(constraints=constraints)
    if not target or not target.cuda or not _has_toolkit(records):
        return records

    # Conda takes any toolkit of the driver's major version. One that the driver knows can also compile PTX.
    major, minor = target.cuda.split(".")[:2]
    known_toolkits = [f"{name} <{major}.{int(minor) + 1}" for name in _TOOLKITS]
    try:
        older_records = await solve(constraints=[*constraints, *known_toolkits])
    except rattler.exceptions.SolverError:  # its text may hold a channel's login
        logger.debug("no solution has a toolkit up to CUDA %s, so a newer one stays", target.cuda)
        return records
    return older_records if _has_toolkit(older_records) else records


def _virtual_packages(target: SolverTarget | None) -> list[GenericVirtualPackage]:
    """Return the description of the target, or of this machine, in the solver's terms."""
    import rattler  # noqa: PLC0415

    def virtual(name: str, version: str, build: str = "0") -> GenericVirtualPackage:
        return rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), build_string(build))

    detected = [package.into_generic() for package in rattler.VirtualPackage.detect()]
    if not target:
        return detected
    packages = [package for package in detected if package.name.normalized in ("__unix", "__linux")]
    packages.append(virtual("__glibc", target.glibc))
    # This asks for the plainest processor, because the compute nodes' may be older than this one.
    packages.append(virtual("__archspec", "1", target.machine))
    if target.cuda:
        packages.append(virtual("__cuda", target.cuda))
    return packages


def _has_toolkit(records: Sequence[RepoDataRecord]) -> bool:
    return any(record.name.normalized in _TOOLKITS for record in records)
