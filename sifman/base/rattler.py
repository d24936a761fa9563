"""Installing conda packages without conda and without root, through py-rattler.

py-rattler is an optional extra, so it is imported only by the functions that use it.
"""

from __future__ import annotations

import asyncio
import hashlib
import inspect
import json
import os
import shutil
import sys
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import unquote, urlsplit

from sifman.base.conda_archive import read_index
from sifman.base.conda_relocation import relocate
from sifman.base.errors import SifmanError, UnsolvableError, wrap_os_error
from sifman.base.files import read_range
from sifman.base.log import logger
from sifman.base.text import excerpt, format_list, without_login

if TYPE_CHECKING:
    from rattler import Client, GenericVirtualPackage, RepoDataRecord

T = TypeVar("T")

_SUBDIRS = {"x86_64": "linux-64", "aarch64": "linux-aarch64", "ppc64le": "linux-ppc64le"}
_TOOLKITS = ("cuda-version", "cudatoolkit")
_DOWNLOADS_AT_ONCE = 8
_NETWORK_HINT = "a machine with internet access, or your site's mirror of conda-forge in --channel or conda_channel"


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
    """A conda package that is about to be installed."""

    name: str
    version: str
    address: str
    """Where it is downloaded from, without any login."""
    size: int
    """The bytes of its download."""
    sha256: str
    md5: str
    """Either hash is "" if the channel does not give it."""


@dataclass(frozen=True)
class ListedPackage:
    """A conda package that is known only by its file's address, and perhaps by a hash of that file."""

    address: str
    sha256: str = ""
    md5: str = ""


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
        packages = _packages_of(records)
        on_solved(packages)
        await _install(records, prefix, cache=cache, relocated_to=target.prefix if target else None)
        _replace_addresses(prefix, {address: without_login(address) for address in _addresses_of(channels)})
        return packages

    return _carry_out(solve_and_install, specs, channels)


def install_listed(
    listed: Sequence[ListedPackage],
    prefix: Path,
    *,
    cache: Path,
    relocated_to: str,
    on_downloaded: Callable[[Sequence[Package]], object],
) -> list[Package]:
    """Install these files into `prefix`, for use at the path `relocated_to`, and return their packages.

    No channel is asked for its index. `on_downloaded` is shown the packages once their hashes have been checked.
    """

    async def download_and_install() -> list[Package]:
        import rattler  # noqa: PLC0415

        client, turns = rattler.Client.default_client(), asyncio.Semaphore(_DOWNLOADS_AT_ONCE)

        async def download(number: int, package: ListedPackage) -> RepoDataRecord:
            async with turns:
                return await _download(package, cache / "archives" / str(number), client)

        records = await asyncio.gather(*(download(number, package) for number, package in enumerate(listed)))
        addresses = {record.url: without_login(package.address) for record, package in zip(records, listed)}
        by_name = {record.name.normalized: addresses[record.url] for record in records}
        packages = [replace(package, address=by_name[package.name]) for package in _packages_of(records)]
        on_downloaded(packages)
        await _install(records, prefix, cache=cache, relocated_to=relocated_to)
        _replace_addresses(prefix, addresses)
        return packages

    places = [package.address.rpartition("/") for package in listed]
    folders = list(dict.fromkeys(folder for folder, _, _ in places))
    return _carry_out(download_and_install, [name for _, _, name in places], folders)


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
        _replace_addresses(prefix, {address: without_login(address) for address in addresses})

    _carry_out(download_and_install, [package.name for package in packages], channels)


def own_subdir() -> str:
    """Return conda's name for this machine's platform, such as linux-64."""
    machine = os.uname().machine
    return _SUBDIRS.get(machine, f"linux-{machine}")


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
    can_relocate = "alternative_target_prefix" in inspect.signature(rattler.install).parameters
    relocation: dict[str, Any] = {"alternative_target_prefix": relocated_to} if relocated_to and can_relocate else {}
    await rattler.install(
        records, prefix, cache_dir=cache / "packages", execute_link_scripts=False, show_progress=False, **relocation
    )
    if relocated_to and not can_relocate:
        relocate(prefix, relocated_to)


async def _download(package: ListedPackage, folder: Path, client: Client) -> RepoDataRecord:
    """Bring a package's file into a new folder, check it, and return the record that installs it from there."""
    import rattler.package_streaming  # noqa: PLC0415

    address, shown = urlsplit(package.address), without_login(package.address)
    archive = folder / os.path.basename(unquote(address.path))
    folder.mkdir(parents=True)
    if address.scheme in ("", "file"):
        with wrap_os_error(f"read {shown}"):
            shutil.copyfile(unquote(address.path), archive)
    else:
        try:
            await rattler.package_streaming.download_to_path(client, package.address, archive)
        except Exception as error:  # rattler's errors share no base class
            raise SifmanError(
                f"cannot download {shown}: {_cause_of(error)}", _NETWORK_HINT, code="conda-failed"
            ) from error

    size, sha256, md5 = archive.stat().st_size, hashlib.sha256(), hashlib.md5(usedforsecurity=False)
    with open(archive, "rb") as file:
        for chunk in read_range(file, 0, size):
            sha256.update(chunk)
            md5.update(chunk)
    for listed, found in ((package.sha256, sha256.hexdigest()), (package.md5, md5.hexdigest())):
        if listed and listed != found:
            raise SifmanError(
                f"{shown} has the hash {found}, but the list of packages says {listed}",
                "again later; if it stays so, the file or the list has been changed",
                code="hash-mismatch",
            )

    (index := folder / "index.json").write_bytes(read_index(archive, shown))  # only it tells how to link the package
    record = rattler.PackageRecord.from_index_json(index, size=size, sha256=sha256.hexdigest(), md5=md5.hexdigest())
    return rattler.RepoDataRecord(record, archive.name, archive.as_uri(), shown.rsplit("/", 2)[0])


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


def _replace_addresses(prefix: Path, replacements: Mapping[str, str]) -> None:
    """Change the addresses in conda's own records of the installed packages, which say where each came from."""
    changes = {old: new for old, new in replacements.items() if old != new}
    for listing in prefix.glob("conda-meta/*.json") if changes else ():
        text = listing.read_text("utf-8")
        for old, new in changes.items():
            text = text.replace(old, new)
        listing.write_text(text, "utf-8")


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


def _packages_of(records: Sequence[RepoDataRecord]) -> list[Package]:
    """Return the packages, each after those that it depends on."""
    import rattler  # noqa: PLC0415

    by_name = {record.name.normalized: record for record in records}
    if len(by_name) < len(records):
        twice = next(record.name.normalized for record in records if record is not by_name[record.name.normalized])
        raise SifmanError(f"the package {twice} is listed twice", code="invalid-recipe")
    in_order = rattler.PackageRecord.sort_topologically([by_name[name] for name in sorted(by_name)])
    return [_package_of(by_name[record.name.normalized]) for record in in_order]


def _package_of(record: RepoDataRecord) -> Package:
    return Package(
        name=record.name.normalized,
        version=str(record.version),
        address=without_login(record.url),
        size=record.size or 0,
        sha256=(record.sha256 or b"").hex(),
        md5=(record.md5 or b"").hex(),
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
    cause = _cause_of(error)
    is_unsolvable = "Solver" in type(error).__name__ or "Spec" in type(error).__name__
    attempt = without_login(f"cannot install {format_list(specs, 4)} from {format_list(channels)}")
    message = f"{attempt}: {excerpt(cause, 600)}"
    if is_unsolvable:
        return UnsolvableError(message, explanation=cause, code="conda-failed")
    return SifmanError(message, _NETWORK_HINT, code="conda-failed")


def _cause_of(error: Exception) -> str:
    return without_login(" ".join(str(error).split()))
