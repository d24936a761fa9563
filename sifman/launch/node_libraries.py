"""The node's shared libraries in a container: mounting those of presets, and hiding those of `--nv` that would fail."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sifman.base.errors import wrap_os_error
from sifman.base.files import replacing
from sifman.base.folders import private_folder
from sifman.launch.binds import Bind
from sifman.launch.literal import GPU_LIBRARY_FOLDER

_FOREIGN_LIBRARY = b"\x7fELF\x01".ljust(1024, b"\0")
"""The start of a 32-bit library. The loader passes over such a file, whereas an empty one would be an error."""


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


def hide_driver_libraries(reasons: Mapping[str, str]) -> LibraryMounts:
    """Return the mounts that take libraries of `--nv` away again. `reasons` says why, for each library's name."""
    if not reasons:
        return LibraryMounts()
    with wrap_os_error("hide the driver's libraries that the image cannot load"):
        stand_in = private_folder(Path("/tmp")) / "no-library"
        if not stand_in.exists():
            with replacing(stand_in) as file:
                file.write(_FOREIGN_LIBRARY)
    binds = [
        Bind(
            source=str(stand_in), destination=f"{GPU_LIBRARY_FOLDER}/{name}", reason=f"left out: {why}", options=("ro",)
        )
        for name, why in reasons.items()
    ]
    return LibraryMounts(binds=binds)
