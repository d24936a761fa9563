"""Installing conda packages without conda and without root, through py-rattler.

py-rattler is an optional extra, so it is imported only by the functions that use it.
"""

from __future__ import annotations

import asyncio
import os
import re
import sys
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sifman.base.errors import SifmanError
from sifman.base.log import logger
from sifman.base.text import excerpt, format_list

if TYPE_CHECKING:
    from rattler import GenericVirtualPackage, RepoDataRecord

_TOOLKITS = ("cuda-version", "cudatoolkit")


@dataclass(frozen=True)
class SolverTarget:
    """The image in which the packages will run, if they are not for this machine."""

    prefix: str
    """Where the environment will lie in that image."""
    glibc: str
    cuda: str | None
    """The newest CUDA version that the nodes' driver runs, or None for nodes without a GPU."""


@dataclass(frozen=True)
class Package:
    """A conda package that the solver has chosen."""

    name: str
    version: str
    address: str
    """Where it is downloaded from, without any login."""
    size: int
    """The bytes of its download."""


def install(
    specs: Sequence[str],
    prefix: Path,
    *,
    channels: Sequence[str],
    cache: Path,
    constraints: Sequence[str] = (),
    target: SolverTarget | None = None,
    on_solved: Callable[[Sequence[Package]], object] = lambda packages: None,
) -> list[Package]:
    """Solve for `specs`, install the packages into `prefix`, and return them.

    The prefix is written into the programs: that of the `target`, if there is one. `constraints` limit the versions
    of packages without asking for them. `on_solved` is shown the packages before they are downloaded.
    """
    try:
        import rattler  # noqa: PLC0415
    except ImportError as error:
        raise SifmanError(
            "conda packages need the py-rattler package",
            f"{sys.executable} -m pip install py-rattler",
            code="missing-package",
        ) from error

    async def solve_and_install() -> list[Package]:
        records = await _solve(specs, channels=channels, cache=cache, constraints=constraints, target=target)
        packages = [_package_of(record) for record in records]
        on_solved(packages)
        logger.debug("installing %d conda packages into %s", len(packages), prefix)
        relocation: dict[str, Any] = {"alternative_target_prefix": target.prefix} if target else {}
        await rattler.install(
            records,
            prefix,
            cache_dir=cache / "packages",
            execute_link_scripts=False,
            show_progress=False,
            **relocation,
        )
        return packages

    try:
        return _run(solve_and_install())
    except SifmanError:
        raise
    except Exception as error:  # rattler's errors share no base class
        raise _failure(error, specs, channels) from error


async def _solve(
    specs: Sequence[str],
    *,
    channels: Sequence[str],
    cache: Path,
    constraints: Sequence[str],
    target: SolverTarget | None,
) -> list[RepoDataRecord]:
    import rattler.exceptions  # noqa: PLC0415

    # Neither the channels nor the specs are logged: either may hold an address with a login.
    logger.debug("solving %d specs from %d channels for %s", len(specs), len(channels), target or "this machine")
    gateway = rattler.Gateway(cache_dir=cache / "index")
    solve = partial(rattler.solve, list(channels), specs, gateway=gateway, virtual_packages=_virtual_packages(target))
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
        build_type: Any = getattr(rattler, "BuildString", str)  # older versions take text
        return rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), build_type(build))

    detected = [package.into_generic() for package in rattler.VirtualPackage.detect()]
    if not target:
        return detected
    packages = [package for package in detected if package.name.normalized in ("__unix", "__linux")]
    packages.append(virtual("__glibc", target.glibc))
    # This asks for the plainest processor, because the compute nodes' may be older than this one.
    packages.append(virtual("__archspec", "1", os.uname().machine))
    if target.cuda:
        packages.append(virtual("__cuda", target.cuda))
    return packages


def _has_toolkit(records: Sequence[RepoDataRecord]) -> bool:
    return any(record.name.normalized in _TOOLKITS for record in records)


def _package_of(record: RepoDataRecord) -> Package:
    return Package(
        name=record.name.normalized,
        version=str(record.version),
        address=without_login(record.url),
        size=record.size or 0,
    )


def _run(coroutine: Coroutine[Any, Any, list[Package]]) -> list[Package]:
    """Return the coroutine's result, also where the caller has an event loop running, as a notebook has."""
    if not _in_event_loop():
        return asyncio.run(coroutine)
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, coroutine).result()


def _in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _failure(error: Exception, specs: Sequence[str], channels: Sequence[str]) -> SifmanError:
    """Return the error to show for one of rattler's. Another network helps only if the specs are not at fault."""
    cause = without_login(" ".join(str(error).split()))
    is_unsolvable = "Solver" in type(error).__name__ or "Spec" in type(error).__name__
    return SifmanError(
        f"cannot install {format_list(specs, 4)} from {without_login(format_list(channels))}: {excerpt(cause, 600)}",
        None
        if is_unsolvable
        else "a machine with internet access, or --channel with your site's mirror of conda-forge",
        code="conda-failed",
    )


def without_login(text: str) -> str:
    """Return the text without the USER:PASSWORD@ and the /t/TOKEN of any channel's address in it."""
    return re.sub(r"(?<=://)[^/@\s]*@|/t/[^/\s]+", "", text)
