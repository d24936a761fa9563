"""Choosing which of the node's folders to mount, so that a path that works outside works inside under the same name.

An inferred bind is the narrowest that serves. It is never a system folder, and never hides a file of the image.
Ten thousand paths may pass through here in one start, so nothing is logged: the finished plan is.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sifman._launcher.paths import KERNEL_FOLDERS, PathWalker, is_system_path, is_within
from sifman.base.contents import PathKind
from sifman.launch.bind_requests import BindRequest
from sifman.launch.binds import Bind, can_express
from sifman.launch.container_image import ContainerImage
from sifman.launch.host import Host
from sifman.launch.runtime import Runtime

_USUAL_SOFTWARE_FOLDERS = (
    r"(?s)/(opt|root|app|code|src|srv|venv|workspace|models|var/lib|scif|nix|(mini|ana)?conda3?)(/.*)?|/data"
)
_MOST_INFERRED_BINDS = 64
_MOST_ROUNDS = 16
_DEEPEST_SHORTCUT = 100


class PathPair(NamedTuple):
    """One file or folder, by the path that it should have in the container and by its real path on the host."""

    inside: str
    outside: str


class MountPlanner:
    """Infers the binds that make paths work inside, given the fixed binds, which happen anyway.

    Without `may_mount` it infers none, and only records the paths that would have needed one.
    """

    def __init__(self, host: Host, image: ContainerImage, runtime: Runtime, *, may_mount: bool = True) -> None:
        self._host = host
        self._image = image
        self._runtime = runtime
        self._may_mount = may_mount
        self._fixed = [Bind(source=path, destination=path, reason="") for path in KERNEL_FOLDERS]
        self._walker = PathWalker(
            resolve=host.resolve,
            link_target=self._link_target,
            is_mounted=self._is_covered,
            is_replaced=self._is_replaced,
        )
        self._mounted_folders: dict[str, str | None] = {}
        """The real path of each folder that was asked about. None for one that does not work inside yet."""
        self.inferred: list[Bind] = []
        """The binds that it has chosen so far."""
        self.skipped: dict[str, str] = {}
        """The paths that it has refused to mount, each with the reason."""

    def add_fixed(self, bind: Bind) -> None:
        """Take account of a bind that happens anyway: one of the runtime's own, or one that the user asked for."""
        self._fixed.append(bind)
        self._mounted_folders.clear()

    def grant(self, requests: Sequence[BindRequest]) -> None:
        """Add to `inferred` the binds that these paths need, and to `skipped` those that cannot be made."""
        # A new bind shows links that the container will follow, so go round until nothing changes.
        for _ in range(_MOST_ROUNDS):
            before = list(self.inferred)
            for request in requests:
                if self._needs_no_bind(request.path):
                    continue
                for place in self._unmounted_places(request.path, may_be_new=request.may_be_new):
                    self._bind(place, request.reason)
            if self.inferred == before:
                return

    def reaches(self, path: str) -> bool:
        """Return whether a path exists, and works inside with the binds that there are so far."""
        return self._host.resolve(path) is not None and not any(self._unmounted_places(path, may_be_new=False))

    def hidden_by(self, destination: str) -> str | None:
        """Return words for what a bind at `destination` would hide of the image, or None if it would hide nothing."""
        if software := self.software_under(destination):
            return software
        if self._image.find(destination) in (PathKind.FILE, PathKind.FOLDER):
            return f"the image's {destination}"
        return None

    def software_under(self, destination: str) -> str | None:
        """Return words for a folder on the image's PATH that a bind at `destination` would hide, or None."""
        for folder in self._image.search_path:
            if is_within(folder, destination) and self._image.find(folder) in (PathKind.FOLDER, None):
                return f"{folder}, which is on the image's PATH"
        return None

    # The shortcut for paths in a folder that is mounted already.

    def _needs_no_bind(self, path: str) -> bool:
        """Return whether the path is a plain entry, or a link to one from a mounted folder (a workflow's input)."""
        if self._plain_entry(path):
            return True
        folder, _, name = path.rpartition("/")
        real_folder = self._mounted_folders.get(folder)
        if not real_folder:
            return False
        link_target = self._link_target(f"{real_folder}/{name}")
        return bool(link_target and self._plain_entry(os.path.join(folder, link_target)))

    def _plain_entry(self, path: str) -> str | None:
        """Return the real path of an entry that is no link, in a folder that is mounted already; or else None.

        Such an entry needs nothing. This settles nearly all of ten thousand file names with one look at their folder.
        """
        folder, _, name = path.rpartition("/")
        if not folder or name == ".." or folder.count("/") > _DEEPEST_SHORTCUT:
            return None
        if folder not in self._mounted_folders:
            self._mounted_folders[folder] = self._plain_entry(folder) or self._real_path_if_mounted(folder)
        real_folder = self._mounted_folders[folder]
        if not real_folder or name in ("", "."):
            return real_folder
        return None if self._host.may_lead_elsewhere(real_folder, name) else f"{real_folder}/{name}"

    def _real_path_if_mounted(self, folder: str) -> str | None:
        if not self._is_covered(os.path.normpath(folder)):
            return None
        real_folder = self._host.resolve(folder)
        return real_folder if real_folder not in (None, "/") and self.reaches(folder) else None

    # Following a path, name by name.

    def _unmounted_places(self, path: str, *, may_be_new: bool) -> Iterator[PathPair]:
        """Follow a path as the container would, and return the places that it needs and that are not mounted yet."""
        return map(PathPair._make, self._walker.unmounted_places(path, may_be_new=may_be_new))

    def _link_target(self, path: str) -> str | None:
        return self._host.link_target(path) if self._host.exists(path) else None

    def _is_replaced(self, path: str) -> bool:
        """Return whether the user has bound something else at a path inside the container."""
        return any(bind.destination == path and bind.source != path for bind in self._fixed)

    def _is_covered(self, path: str) -> bool:
        """Return whether a path inside the container lies at or below the destination of a bind."""
        return any(is_within(path, bind.destination) for bind in (*self._fixed, *self.inferred))

    # Choosing the bind for a place.

    def _bind(self, place: PathPair, reason: str) -> None:
        """Infer the first bind for a place that is allowed, or else record why the place is skipped."""
        if self._is_covered(place.inside):
            return
        refusals = {}
        for candidate in self._candidates(place):
            refusal = self._refusal(candidate)
            if refusal is None:
                self._add_inferred(candidate, reason)
                return
            refusals[candidate] = refusal
        first_refusal = next(iter(refusals.values()), f"{self._runtime} cannot mount a path with these characters")
        self.skipped[place.inside] = refusals.get(place, first_refusal)

    def _add_inferred(self, place: PathPair, reason: str) -> None:
        """Add a bind, in the place of those that lie below it."""
        self.inferred = [bind for bind in self.inferred if not is_within(bind.destination, place.inside)]
        has_same_name = self._host.resolve(place.inside) == place.outside and can_express(place.inside, self._runtime)
        source = place.inside if has_same_name else place.outside
        self.inferred.append(Bind(source=source, destination=place.inside, reason=reason))
        self._mounted_folders.clear()

    def _candidates(self, place: PathPair) -> Iterator[PathPair]:
        """Yield what could be mounted for a place, the best first.

        A file comes with its folder, because programs look beside it and replace it by renaming.
        """
        preferred = [place]
        if not os.path.isdir(place.outside) and (folder := self._parent(place)):
            preferred.insert(0, folder)
        for candidate in preferred:
            if nearest := next(self._expressible_from(candidate), None):
                yield nearest
        if len(self.inferred) >= _MOST_INFERRED_BINDS:  # one bind of a folder further up can replace several
            yield from self._expressible_from(self._parent(place))

    def _expressible_from(self, place: PathPair | None) -> Iterator[PathPair]:
        """Yield a place and then the folders above it, except those whose names the runtime cannot be given."""
        while place:
            if can_express(place.inside, self._runtime):
                yield place
            place = self._parent(place)

    def _parent(self, place: PathPair) -> PathPair | None:
        """Return the folder that holds a place, or None if that is the root."""
        inside = os.path.dirname(place.inside)
        outside = os.path.dirname(place.outside)
        if self._host.resolve(place.inside) == place.outside:
            outside = self._host.resolve(inside) or outside
        return None if inside == "/" else PathPair(inside=inside, outside=outside)

    def _refusal(self, place: PathPair) -> str | None:
        """Return why a place may not be mounted, or None if it may."""
        inside = place.inside
        if not self._may_mount:
            return "the runtime's configuration allows no mounts of a user's choice"
        if is_system_path(inside):
            return "it is in a system folder"
        if hidden := self.hidden_by(inside):
            return f"it would hide {hidden}"
        if self._image.contents is None and re.fullmatch(_USUAL_SOFTWARE_FOLDERS, inside):
            return "images often keep files there, and sifman cannot look into this one"
        if self._image.find(inside) is PathKind.EMPTY_FOLDER and not os.path.isdir(place.outside):
            return "the image has a folder there"
        for bind in self._fixed:
            if is_within(bind.destination, inside) and not self._host.resolve(bind.destination):
                return f"it would leave no mount point for {bind.destination}"
        is_full = len(self.inferred) >= _MOST_INFERRED_BINDS
        if is_full and not any(is_within(bind.destination, inside) for bind in self.inferred):
            return f"there are {_MOST_INFERRED_BINDS} automatic mounts already"
        return None
