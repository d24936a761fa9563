"""Installing conda packages without conda and without root, through py-rattler.

py-rattler is an optional extra, so it is imported only by the functions that use it.
"""

from __future__ import annotations

import asyncio
import json
import os
import re
import sys
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from sifman.base.errors import SifmanError, UnsolvableError
from sifman.base.log import logger
from sifman.base.text import excerpt, format_list

if TYPE_CHECKING:
    from rattler import GenericVirtualPackage, RepoDataRecord

T = TypeVar("T")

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


@dataclass(frozen=True)
class Package:
    """A conda package that the solver has chosen."""

    name: str
    version: str
    address: str
    """Where it is downloaded from, without any login."""
    size: int
    """The bytes of its download."""


@dataclass(frozen=True)
class PinnedPackage:
    """A conda package with all that it takes to install it without solving. It holds no address."""

    name: str
    version: str
    build: str
    channel: int
    """The position of its channel among those that were asked."""
    file: str
    """Its path within that channel."""
    sha256: str
    size: int
    noarch: str = ""
    site_packages: str = ""
    """For Python itself: where it keeps its packages, if that is not the usual place."""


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

    async def solve_and_install() -> list[Package]:
        records = await _solve(specs, channels=channels, cache=cache, constraints=constraints, target=target)
        packages = [_package_of(record) for record in records]
        on_solved(packages)
        await _install(records, prefix, cache=cache, relocated_to=target.prefix if target else None)
        return packages

    return _carry_out(solve_and_install, specs, channels)


def pin(
    specs: Sequence[str], *, channels: Sequence[str], cache: Path, constraints: Sequence[str], target: SolverTarget
) -> list[PinnedPackage]:
    """Solve for `specs` as `install` does, and return the packages by name without downloading them."""

    async def solve() -> list[PinnedPackage]:
        records = await _solve(specs, channels=channels, cache=cache, constraints=constraints, target=target)
        addresses = [without_login(address) for address in _addresses_of(channels)]
        return sorted((_pinned(record, addresses) for record in records), key=lambda package: package.name)

    return _carry_out(solve, specs, channels)


def install_pinned(
    packages: Sequence[PinnedPackage], prefix: Path, *, channels: Sequence[str], cache: Path, relocated_to: str
) -> None:
    """Install exactly these packages into `prefix`, for use at the path `relocated_to`. Each one's hash is checked."""

    async def download_and_install() -> None:
        addresses = _addresses_of(channels)
        records = [_record_of(package, addresses[package.channel]) for package in packages]
        await _install(records, prefix, cache=cache, relocated_to=relocated_to)
        for listing in prefix.glob("conda-meta/*.json"):  # each names the address that its package came from
            listing.write_text(_without_logins_of(addresses, listing.read_text("utf-8")), "utf-8")

    _carry_out(download_and_install, [package.name for package in packages], channels)


def _carry_out(work: Callable[[], Coroutine[Any, Any, T]], specs: Sequence[str], channels: Sequence[str]) -> T:
    """Return the result of some work with rattler, whose errors become sifman's."""
    if not find_spec("rattler"):
        raise SifmanError(
            "conda packages need the py-rattler package",
            f"{sys.executable} -m pip install py-rattler",
            code="missing-package",
        )
    try:
        return _run(work())
    except SifmanError:
        raise
    except Exception as error:  # rattler's errors share no base class
        raise _failure(error, specs, channels) from error


async def _install(records: list[RepoDataRecord], prefix: Path, *, cache: Path, relocated_to: str | None) -> None:
    import rattler  # noqa: PLC0415

    logger.debug("installing %d conda packages into %s", len(records), prefix)
    relocation: dict[str, Any] = {"alternative_target_prefix": relocated_to} if relocated_to else {}
    await rattler.install(
        records, prefix, cache_dir=cache / "packages", execute_link_scripts=False, show_progress=False, **relocation
    )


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
    subdirs: Any = [_SUBDIRS[target.machine], "noarch"] if target and target.machine in _SUBDIRS else None
    solve = partial(
        rattler.solve,
        list(channels),
        specs,
        gateway=gateway,
        platforms=subdirs,
        virtual_packages=_virtual_packages(target),
    )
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
        return rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), _build_string(build))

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


def _build_string(build: str) -> Any:
    import rattler  # noqa: PLC0415

    return getattr(rattler, "BuildString", str)(build)  # older versions take text


def _addresses_of(channels: Sequence[str]) -> list[str]:
    """Return the address of each channel, with any login in it and with a slash at its end."""
    import rattler  # noqa: PLC0415

    return [rattler.Channel(channel).base_url for channel in channels]


def _without_logins_of(addresses: Sequence[str], text: str) -> str:
    for address in addresses:
        text = text.replace(address, without_login(address))
    return text


def _pinned(record: RepoDataRecord, addresses: Sequence[str]) -> PinnedPackage:
    fields = json.loads(record.to_json())
    if not fields.get("sha256"):
        raise SifmanError(f"the channel of {record.file_name} gives no SHA-256 to lock it by", code="conda-failed")
    return PinnedPackage(
        name=record.name.normalized,
        version=str(record.version),
        build=fields["build"],
        channel=addresses.index(without_login(fields["channel"])),
        file=f"{record.subdir}/{record.file_name}",
        sha256=fields["sha256"],
        size=record.size or 0,
        noarch="generic" if fields.get("noarch") is True else fields.get("noarch") or "",
        site_packages=fields.get("python_site_packages_path") or "",
    )


def _record_of(package: PinnedPackage, channel_address: str) -> RepoDataRecord:
    import rattler  # noqa: PLC0415

    subdir, _, file_name = package.file.partition("/")
    noarch: Any = package.noarch or None
    record = rattler.PackageRecord(
        name=package.name,
        version=package.version,
        build=_build_string(package.build),
        build_number=0,
        subdir=subdir,
        noarch=noarch,
        sha256=bytes.fromhex(package.sha256),
        size=package.size,
        python_site_packages_path=package.site_packages or None,
    )
    return rattler.RepoDataRecord(record, file_name, channel_address + package.file, without_login(channel_address))


def _has_toolkit(records: Sequence[RepoDataRecord]) -> bool:
    return any(record.name.normalized in _TOOLKITS for record in records)


def _package_of(record: RepoDataRecord) -> Package:
    return Package(
        name=record.name.normalized,
        version=str(record.version),
        address=without_login(record.url),
        size=record.size or 0,
    )


def _run(coroutine: Coroutine[Any, Any, T]) -> T:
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
    message = f"cannot install {format_list(specs, 4)} from {without_login(format_list(channels))}"
    message += f": {excerpt(cause, 600)}"
    if is_unsolvable:
        return UnsolvableError(message, explanation=cause, code="conda-failed")
    hint = "a machine with internet access, or your site's mirror of conda-forge in --channel or conda_channel"
    return SifmanError(message, hint, code="conda-failed")


def without_login(text: str) -> str:
    """Return the text without the USER:PASSWORD@ and the /t/TOKEN of any channel's address in it."""
    return re.sub(r"(?<=://)[^/@\s]*@|/t/[^/\s]+", "", text)
