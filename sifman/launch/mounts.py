"""Which of the node's folders to mount, so that a path that works outside works inside under the same name."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sifman.base.contents import PathKind
from sifman.launch.binds import Bind, can_express
from sifman.launch.container_image import ContainerImage
from sifman.launch.host import Host, within
from sifman.launch.runtime import Runtime

_KERNEL = ("/dev", "/proc", "/sys")
_SYSTEM = ("/bin", "/boot", "/etc", "/lib", "/lib32", "/lib64", "/libx32", "/sbin", "/usr", "/.singularity.d")
# Schedulers keep job folders deeper down in these.
_SYSTEM_ITSELF = ("/", "/run", "/var", "/var/lib", "/var/run")
_USUAL_SOFTWARE = (
    r"(?s)/(opt|root|app|code|src|srv|venv|workspace|models|var/lib|scif|nix|(mini|ana)?conda3?)(/.*)?|/data"
)
_MOST_MOUNTS = 64
_DEEPEST_SHORTCUT = 100


@dataclass(frozen=True)
class BindRequest:
    """A path that should work inside."""

    path: str
    reason: str
    may_be_new: bool = False
    """Whether it may be an output, whose folder is then what counts."""


class PathPair(NamedTuple):
    inside: str
    outside: str


class MountPlanner:
    def __init__(
        self, host: Host, target: ContainerImage, runtime: Runtime, fixed: Sequence[Bind], *, may_mount: bool = True
    ) -> None:
        """`fixed` are the mounts that happen anyway: the runtime's own and those that the user asked for."""
        self._may_mount = may_mount
        self._mounted_folders: dict[str, str | None] = {}
        self._host = host
        self._target = target
        self._runtime = runtime
        self._fixed = [*(Bind(path, path, "") for path in _KERNEL), *fixed]
        self.inferred: list[Bind] = []
        self.skipped: dict[str, str] = {}
        """Paths that stay unmounted, with the reason."""

    def grant(self, wishes: Sequence[BindRequest]) -> None:
        # A new mount shows links that the container will follow, so go round until nothing changes.
        for _ in range(16):
            before = list(self.inferred)
            for wish in wishes:
                if self._needs_no_mount(wish.path):
                    continue
                for place in self._unmounted(wish.path, wish.may_be_new):
                    self._mount(place, wish.reason)
            if self.inferred == before:
                return

    def add(self, mount: Bind) -> None:
        self._fixed.append(mount)
        self._mounted_folders.clear()

    def reaches(self, path: str) -> bool:
        return self._host.resolve(path) is not None and not any(self._unmounted(path, False))

    def hidden_by(self, destination: str) -> str | None:
        """What of the image a mount there would cover, as the end of a sentence."""
        occupied = self._target.find(destination) in (PathKind.FILE, PathKind.FOLDER)
        return self.software_under(destination) or (f"the image's {destination}" if occupied else None)

    def software_under(self, destination: str) -> str | None:
        for folder in self._target.search_path:
            if within(folder, destination) and self._target.find(folder) in (PathKind.FOLDER, None):
                return f"{folder}, which is on the image's PATH"
        return None

    def _plain_entry(self, path: str) -> str | None:
        """Return the real path of an entry that is no link, in a folder that is mounted already. It needs nothing.

        This settles nearly all of ten thousand file names with one look at their folder.
        """
        folder, _, name = path.rpartition("/")
        if not folder or name == ".." or folder.count("/") > _DEEPEST_SHORTCUT:
            return None
        if folder not in self._mounted_folders:
            self._mounted_folders[folder] = self._plain_entry(folder) or self._real_if_mounted(folder)
        real = self._mounted_folders[folder]
        if real and name in ("", "."):
            return real
        return f"{real}/{name}" if real and not self._host.may_lead_elsewhere(real, name) else None

    def _needs_no_mount(self, path: str) -> bool:
        """Return whether the path is a plain entry, or a link to one from a mounted folder (a workflow's input)."""
        if self._plain_entry(path):
            return True
        folder, _, name = path.rpartition("/")
        real = self._mounted_folders.get(folder)
        target = self._host.link(f"{real}/{name}") if real and self._host.exists(f"{real}/{name}") else None
        return bool(target and self._plain_entry(os.path.join(folder, target)))

    def _real_if_mounted(self, folder: str) -> str | None:
        real = self._host.resolve(folder) if self._covering(os.path.normpath(folder)) else None
        return real if real != "/" and real and self.reaches(folder) else None

    def _unmounted(self, path: str, may_be_new: bool) -> Iterator[PathPair]:
        """Follow a path as the container would, and yield what it needs that is not mounted yet."""
        here = PathPair("/", "/")
        pending = [name for name in reversed(path.split("/")) if name not in ("", ".")]
        for _ in range(4096):
            if not pending:
                break
            name = pending.pop()
            if name == "..":
                yield from self._if_unmounted(here)
                here = PathPair(os.path.dirname(here.inside), os.path.dirname(here.outside))
                continue
            inside, outside = (os.path.join(folder, name) for folder in here)
            if any(mount.destination == inside != mount.source for mount in self._fixed):
                return  # the user put something else there
            target = self._host.link(outside) if self._host.exists(outside) else None
            if target and self._covering(here.inside):
                if within(inside, "/proc"):
                    return
                here = PathPair("/", "/") if target.startswith("/") else here
                pending += [name for name in reversed(target.split("/")) if name not in ("", ".")]
            elif real := self._host.resolve(outside):
                here = PathPair(inside, real)
            elif target and may_be_new and not self._covering(here.inside):
                break  # a link to an output that does not exist yet shows once its folder is mounted
            elif may_be_new and os.path.isdir(here.outside) and os.access(here.outside, os.W_OK):
                break
            else:
                return
        yield from self._if_unmounted(here)

    def _if_unmounted(self, place: PathPair) -> Iterator[PathPair]:
        if place.inside != "/" and not self._covering(place.inside):
            yield place

    def _mount(self, place: PathPair, reason: str) -> None:
        if self._covering(place.inside):
            return
        refusals = {}
        for candidate in self._candidates(place):
            refusal = refusals[candidate] = self._refusal(candidate)
            if refusal is None:
                self.inferred = [item for item in self.inferred if not within(item.destination, candidate.inside)]
                same = self._host.resolve(candidate.inside) == candidate.outside
                plain = same and can_express(candidate.inside, self._runtime)
                self.inferred.append(Bind(candidate.inside if plain else candidate.outside, candidate.inside, reason))
                self._mounted_folders.clear()
                return
        refusal = refusals.get(place) or next(iter(refusals.values()), None)
        self.skipped[place.inside] = refusal or f"{self._runtime} cannot mount a path with these characters"

    def _candidates(self, place: PathPair) -> Iterable[PathPair]:
        """A file comes with its folder, because programs look beside it and replace it by renaming."""
        places = [place]
        if not os.path.isdir(place.outside) and (parent := self._parent(place)):
            places.insert(0, parent)
        for candidate in places:
            above: PathPair | None = candidate
            while above and not can_express(above.inside, self._runtime):
                above = self._parent(above)
            if above:
                yield above
        # At the limit, one mount of a folder further up can take the place of several.
        above = self._parent(place) if len(self.inferred) >= _MOST_MOUNTS else None
        while above:
            if can_express(above.inside, self._runtime):
                yield above
            above = self._parent(above)

    def _parent(self, place: PathPair) -> PathPair | None:
        inside = os.path.dirname(place.inside)
        outside = os.path.dirname(place.outside)
        if self._host.resolve(place.inside) == place.outside:
            outside = self._host.resolve(inside) or outside
        return None if inside == "/" else PathPair(inside, outside)

    def _refusal(self, place: PathPair) -> str | None:
        inside = place.inside
        if not self._may_mount:
            return "the runtime's configuration allows no mounts of a user's choice"
        if inside in _SYSTEM_ITSELF or any(within(inside, folder) for folder in _SYSTEM):
            return "it is in a system folder"
        if hidden := self.hidden_by(inside):
            return f"it would hide {hidden}"
        if self._target.contents is None and re.fullmatch(_USUAL_SOFTWARE, inside):
            return "images often keep files there, and sifman cannot look into this one"
        if self._target.find(inside) is PathKind.EMPTY_FOLDER and not os.path.isdir(place.outside):
            return "the image has a folder there"
        for mount in self._fixed:
            if within(mount.destination, inside) and not self._host.resolve(mount.destination):
                return f"it would leave no mount point for {mount.destination}"
        if len(self.inferred) >= _MOST_MOUNTS and not any(within(item.destination, inside) for item in self.inferred):
            return f"there are {_MOST_MOUNTS} automatic mounts already"
        return None

    def _covering(self, path: str) -> bool:
        return any(within(path, mount.destination) for mount in (*self._fixed, *self.inferred))
