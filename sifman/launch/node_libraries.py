"""The node's shared libraries in a container: those of presets come in, and those of `--nv` that fail give way."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sifman.base.errors import wrap_os_error
from sifman.base.files import sha256_hex
from sifman.base.folders import private_folder
from sifman.base.text import format_list
from sifman.launch.binds import Bind

_OWN_LIBRARIES = "/.sifman/own-libs"


@dataclass(frozen=True)
class LibraryMounts:
    """How libraries of the node get into a container."""

    binds: Sequence[Bind] = ()
    """They come after all other mounts, so that they can cover the files of a package layer too."""
    search_path: Sequence[str] = ()
    """The folders that go before the image's LD_LIBRARY_PATH."""
    folders: Sequence[str] = ()
    """The node's folders that should work under their own names, where that hides nothing."""

    def before(self, weaker: LibraryMounts) -> LibraryMounts:
        """Return the mounts of both. Where they differ, these win."""
        return LibraryMounts(
            binds=list({bind.destination: bind for bind in (*weaker.binds, *self.binds)}.values()),
            search_path=list(dict.fromkeys([*self.search_path, *weaker.search_path])),
            folders=[*weaker.folders, *self.folders],
        )


def prefer_own_libraries(own_copies: Mapping[str, str]) -> LibraryMounts:
    """Return the mounts with which the image's own copies of some libraries win over those that `--nv` brings.

    `own_copies` has the image's path for each name. Nothing can be mounted over what `--nv` brings, so a folder of
    links to those paths goes before it on the library path.
    """
    if not own_copies:
        return LibraryMounts()
    with wrap_os_error("leave out the driver's libraries that the image cannot load"):
        folder = private_folder(Path("/tmp")) / "own-libraries" / sha256_hex(ascii(sorted(own_copies.items())))[:16]
        folder.mkdir(parents=True, exist_ok=True)
        for name in own_copies.keys() - os.listdir(folder):
            with suppress(FileExistsError):  # another rank was quicker
                (folder / name).symlink_to(own_copies[name])
    reason = f"the image cannot load the node's {format_list(sorted(own_copies), 3)}"
    bind = Bind(source=str(folder), destination=_OWN_LIBRARIES, reason=reason, options=("ro",))
    return LibraryMounts(binds=[bind], search_path=[_OWN_LIBRARIES])
