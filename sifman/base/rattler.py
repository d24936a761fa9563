"""Installing conda packages without conda and without root, through py-rattler."""

from __future__ import annotations

import asyncio
import os
import re
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from sifman.base.errors import SifmanError
from sifman.base.log import ignoring
from sifman.base.text import excerpt, format_list

_TOOLKITS = ("cuda-version", "cudatoolkit")


@dataclass(frozen=True)
class SolverTarget:
    """Where the packages will run, if that is not here."""

    glibc: str
    cuda: str | None


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    address: str
    size: int


def install(
    specs: Sequence[str],
    prefix: Path,
    *,
    channels: Sequence[str],
    cache: Path,
    constraints: Sequence[str] = (),
    inside: tuple[str, SolverTarget] | None = None,
    solved: Callable[[Sequence[Package]], object] = lambda packages: None,
) -> list[Package]:
    """Solve and install. The prefix, or the one `inside` an image, is written into the programs.

    `constraints` limit the versions of packages without asking for them.
    """
    try:
        import rattler.exceptions  # noqa: PLC0415  (an optional extra)
    except ImportError as error:
        raise SifmanError(
            "conda packages need the py-rattler package",
            f"{sys.executable} -m pip install py-rattler",
            code="missing-package",
        ) from error

    def virtual(name: str, version: str, build: str = "0") -> rattler.GenericVirtualPackage:
        kind: Any = getattr(rattler, "BuildString", str)  # older versions take text
        return rattler.GenericVirtualPackage(rattler.PackageName(f"__{name}"), rattler.Version(version), kind(build))

    async def work() -> list[Package]:
        gateway = rattler.Gateway(cache_dir=cache / "index")
        machine = [item.into_generic() for item in rattler.VirtualPackage.detect()]
        if inside:
            # The plainest processor, because the compute nodes' may be older than this one.
            machine = [item for item in machine if item.name.normalized in ("__unix", "__linux")]
            machine += [virtual("glibc", inside[1].glibc), virtual("archspec", "1", os.uname().machine)]
            machine += [virtual("cuda", inside[1].cuda)] if inside[1].cuda else []
        solve = partial(rattler.solve, list(channels), specs, gateway=gateway, virtual_packages=machine)
        records = await solve(constraints=constraints)
        if inside and inside[1].cuda and any(item.name.normalized in _TOOLKITS for item in records):
            # Conda takes any toolkit of the driver's major. One that the driver knows can also compile PTX.
            major, minor = inside[1].cuda.split(".")[:2]
            with ignoring(rattler.exceptions.SolverError):
                known = [f"{name} <{major}.{int(minor) + 1}" for name in _TOOLKITS]
                older = await solve(constraints=[*constraints, *known])
                records = older if any(item.name.normalized in _TOOLKITS for item in older) else records
        packages = [
            Package(item.name.normalized, str(item.version), _without_login(item.url), item.size or 0)
            for item in records
        ]
        solved(packages)
        elsewhere: dict[str, Any] = {"alternative_target_prefix": inside[0]} if inside else {}
        await rattler.install(
            records, prefix, cache_dir=cache / "packages", execute_link_scripts=False, show_progress=False, **elsewhere
        )
        return packages

    try:
        if _in_event_loop():  # as in a notebook
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(asyncio.run, work()).result()
        return asyncio.run(work())
    except SifmanError:
        raise
    except Exception as error:  # rattler's errors share no base class
        cause = _without_login(" ".join(str(error).split()))
        unsolvable = "Solver" in type(error).__name__ or "Spec" in type(error).__name__
        raise SifmanError(
            f"cannot install {format_list(specs, 4)} from {_without_login(format_list(channels))}: "
            f"{excerpt(cause, 600)}",
            None
            if unsolvable
            else "a machine with internet access, or --channel with your site's mirror of conda-forge",
            code="conda-failed",
        ) from error


def _without_login(text: str) -> str:
    return re.sub(r"(?<=://)[^/@\s]*@|/t/[^/\s]+", "", text)


def _in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
