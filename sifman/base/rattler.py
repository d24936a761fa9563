"""Installing conda packages without conda and without root, through py-rattler.

py-rattler is an optional extra, so it is imported only by the functions that use it, here and in `conda_solver`,
`conda_archive` and `rattler_calls`.
"""

from __future__ import annotations

import asyncio
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sifman.base.conda_archive import ListedPackage, fetch_record
from sifman.base.conda_relocation import relocate
from sifman.base.conda_solver import SolverTarget, solve_specs
from sifman.base.errors import SifmanError
from sifman.base.log import logger
from sifman.base.rattler_calls import build_string, carry_out
from sifman.base.text import without_login

if TYPE_CHECKING:
    from rattler import RepoDataRecord

_DOWNLOADS_AT_ONCE = 8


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
        records = await solve_specs(specs, channels=channels, cache=cache, constraints=constraints, target=target)
        packages = _packages_of(records)
        on_solved(packages)
        await _install(records, prefix, cache=cache, relocated_to=target.prefix if target else None)
        _remove_logins(prefix, _addresses_of(channels))
        return packages

    return carry_out(solve_and_install, specs, channels)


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
                return await fetch_record(package, cache / "archives" / str(number), client)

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
    return carry_out(download_and_install, [name for _, _, name in places], folders)


def pin(
    specs: Sequence[str], *, channels: Sequence[str], cache: Path, constraints: Sequence[str], target: SolverTarget
) -> list[PinnedPackage]:
    """Solve for `specs` as `install` does, and return the packages by name without downloading them."""

    async def solve() -> list[PinnedPackage]:
        records = await solve_specs(specs, channels=channels, cache=cache, constraints=constraints, target=target)
        addresses = [without_login(address) for address in _addresses_of(channels)]
        return sorted((_pinned(record, addresses) for record in records), key=lambda package: package.name)

    return carry_out(solve, specs, channels)


def install_pinned(
    packages: Sequence[PinnedPackage], prefix: Path, *, channels: Sequence[str], cache: Path, relocated_to: str
) -> None:
    """Install exactly these packages into `prefix`, for use at the path `relocated_to`. Each one's hash is checked."""

    async def download_and_install() -> None:
        addresses = _addresses_of(channels)
        records = [_record_of(package, addresses[package.channel]) for package in packages]
        await _install(records, prefix, cache=cache, relocated_to=relocated_to)
        _remove_logins(prefix, addresses)

    carry_out(download_and_install, [package.name for package in packages], channels)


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


def _addresses_of(channels: Sequence[str]) -> list[str]:
    """Return the address of each channel, with any login in it and with a slash at its end."""
    import rattler  # noqa: PLC0415

    return [rattler.Channel(channel).base_url for channel in channels]


def _remove_logins(prefix: Path, channel_addresses: Sequence[str]) -> None:
    _replace_addresses(prefix, {address: without_login(address) for address in channel_addresses})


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
        build=build_string(package.build),
        build_number=0,
        subdir=subdir,
        noarch=noarch,
        sha256=bytes.fromhex(package.sha256),
        size=package.size,
        python_site_packages_path=package.site_packages or None,
    )
    return rattler.RepoDataRecord(record, file_name, channel_address + package.file, without_login(channel_address))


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
