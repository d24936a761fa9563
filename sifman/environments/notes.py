"""What a user is told about a new lock, where it is not simply the newest of all that they asked for."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

from sifman.base.text import format_list
from sifman.environments.installers.protocol import Candidate
from sifman.environments.interpreter import Python
from sifman.environments.lock import LockedPackage


def on_replaced(packages: Sequence[LockedPackage], earlier: Sequence[LockedPackage], python: Python) -> Iterator[str]:
    """Yield a note for each of the base's packages that is newly replaced, with those that wanted the old version."""
    known = {(package.name, package.version, package.replaces) for package in earlier}
    added = {package.name for package in packages}
    for package in packages:
        if package.replaces and (package.name, package.version, package.replaces) not in known:
            note = f"{package.name} {package.version} replaces the base's {package.replaces}"
            broken = python.broken_by(package.name, package.version)
            wishes = [f"{other} wants {wish.name}{wish.specifier}" for other, wish in broken if other not in added]
            yield f"{note}, although the base's {format_list(wishes, 3)}" if wishes else note


def on_held_back(
    asked: Collection[str],
    newest: Mapping[str, Candidate],
    chosen: Mapping[str, Candidate],
    protected: Mapping[str, str],
) -> Iterator[str]:
    """Yield a note if packages that were asked for have other versions so that the `protected` ones can stay."""
    names = sorted(name for name in asked if name in newest and name in chosen and name not in protected)
    older = [
        f"{name} is {chosen[name].version} and not {newest[name].version}"
        for name in names
        if chosen[name].version != newest[name].version
    ]
    if older:
        staying = format_list([f"{name} {version}" for name, version in protected.items()])
        yield f"{format_list(older)}, so that the base's {staying} can stay"


def on_uv_lock(packages: Sequence[LockedPackage], pins: Mapping[str, str], updated: Collection[str]) -> Iterator[str]:
    """Yield a note if the versions in uv.lock could not be honoured, or if they keep a package from being updated."""
    moved = [package for package in packages if pins.get(package.name, package.version) != package.version]
    if moved:
        versions = format_list([f"{package.name} {package.version} (not {pins[package.name]})" for package in moved])
        yield f"uv.lock no longer fits the project, so the environment has {versions}"
    if held := sorted(name for name in updated if name in pins):
        yield f"uv.lock pins {format_list(held)}; uv lock --upgrade-package moves that"
