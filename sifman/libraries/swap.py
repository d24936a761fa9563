"""Which of the node's libraries come into a container for a preset, and which of the image's files they cover.

They lie in one folder at the start of the library path. A program with an RPATH looks elsewhere first, so each is
also mounted over the image's own copies of it.
"""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from sifman.base.contents import PathKind
from sifman.base.text import format_list
from sifman.libraries import mpi
from sifman.libraries.image import ImageLibraries
from sifman.libraries.library import Library
from sifman.libraries.node import dependencies_of, find_libraries, plugin_folder_of
from sifman.libraries.symbols import lacking_versions, why_unloadable

_LIBRARY_FOLDER = "/.sifman/libs"
"""Where the node's libraries lie inside the container."""
_COMMUNICATION = re.compile(
    r"lib(mpi\w*|open-(pal|rte)|mca_\w+|pmix?2?|pals|fabric|uc[cmpst]|hcoll|sharp\w*|ibverbs|rdmacm|mlx[45]|efa|cxi"
    r"|psm\w*|xpmem|gdrapi)\.so.*"
)
"""Matches the libraries that must suit the node's hardware and launcher, however new the image's copies are."""
_GPU_DRIVER = re.compile(r"lib(cuda|nvidia-[\w-]+)\.so.*")


@dataclass(frozen=True)
class Mismatch:
    """A reason why the node's libraries are certain to fail in an image."""

    problem: str
    remedy: str


@dataclass
class LibrarySwap:
    """What it takes to give an image the node's libraries."""

    library_folder: str = _LIBRARY_FOLDER
    """The folder that must lead the library path."""
    mounts: dict[str, str] = field(default_factory=dict)
    """The node's file or folder for each path inside the container."""
    folders: list[str] = field(default_factory=list)
    """The node's folders that the libraries come from. Some look for their settings there."""
    mismatch: Mismatch | None = None
    doubts: list[str] = field(default_factory=list)
    """Why the libraries may fail or be passed over, although that is not certain."""


def plan_swap(listed: Sequence[Library], image: ImageLibraries | None, environ: Mapping[str, str]) -> LibrarySwap:
    """Return how the listed libraries and what they need get into an image. `image` is None if it cannot be read."""
    images_mpi = image.copies(mpi.is_mpi) if image else []
    listed = [*listed, *_bindings_beside(listed, images_mpi, environ)]
    dependencies = dependencies_of(listed, environ)
    linked = [*listed, *dependencies.libraries, *dependencies.plugins]
    needed = [library for library in dependencies.libraries if not _is_served_by_image(library, linked, image)]
    brought = [*listed, *needed]
    essential = _linked_from(listed, brought)
    # What only a plug-in needs is left out if it cannot be loaded, since it might hide the image's own copy.
    brought = [library for library in brought if library in essential or not (image and why_unloadable(library, image))]

    swap = LibrarySwap(folders=list(dict.fromkeys(os.path.dirname(library.path) for library in brought)))
    for library in brought:
        swap.mounts |= _mounts_of(library, _covered_by(library, image, images_mpi, is_listed=library in listed), image)
    if missing := [name for name in dependencies.missing if not (image and image.copies(name.__eq__))]:
        swap.doubts.append(f"its libraries need {format_list(missing)}, which neither this node nor the image has")
    if not image:
        swap.doubts.append("sifman cannot read the image's files, so its libraries are neither checked nor covered")
        return swap
    swap.mismatch = _mpi_mismatch(listed, images_mpi, image) or _glibc_mismatch(essential, image)
    swap.doubts += _doubts_about_other_mpi(listed, images_mpi)
    return swap


def _bindings_beside(
    listed: Sequence[Library], images_mpi: Sequence[Library], environ: Mapping[str, str]
) -> Iterator[Library]:
    """Yield the node's Fortran and C++ bindings for those that the image has. A binding works only with its own MPI."""
    bindings = [library for library in images_mpi if not mpi.family_of(library)]
    bindings = [binding for binding in bindings if not any(mpi.can_stand_in(library, binding) for library in listed)]
    for library in filter(mpi.family_of, listed if bindings else ()):
        for neighbour in find_libraries(f"{glob.escape(os.path.dirname(library.path))}/libmpi*.so.*", environ):
            if library.soname in neighbour.needed and any(mpi.can_stand_in(neighbour, it) for it in bindings):
                yield neighbour


def _is_served_by_image(dependency: Library, linked: Sequence[Library], image: ImageLibraries | None) -> bool:
    """Return whether the image's own copy of a library such as libstdc++ is to stay.

    Its programs were built for that copy, so the node's takes its place only if it is newer.
    """
    own = image.on_library_path(dependency.soname) if image else None
    if not image or not own or _COMMUNICATION.fullmatch(dependency.soname):
        return False
    if any(lacking_versions(library, own) for library in linked):
        return False
    return not _is_newer(dependency, own) or why_unloadable(dependency, image) is not None


def _linked_from(listed: Sequence[Library], brought: Sequence[Library]) -> list[Library]:
    """Return the listed libraries, and those of the brought ones that the loader opens together with them."""
    by_soname = {library.soname: library for library in brought}
    linked = list(listed)
    for library in linked:  # the list grows by what each one links to
        linked += [by_soname[name] for name in library.needed if name in by_soname and by_soname[name] not in linked]
    return linked


def _is_newer(library: Library, other: Library) -> bool:
    has_more_versions = set(library.defined_versions) > set(other.defined_versions)
    return has_more_versions or (library.release > other.release and len(other.release) > 1)


def _covered_by(
    library: Library, image: ImageLibraries | None, images_mpi: Sequence[Library], *, is_listed: bool
) -> list[Library]:
    """Return the image's libraries over which one of the node's is mounted."""
    if not image or _GPU_DRIVER.fullmatch(library.soname):  # the image's libcuda is for forward compatibility
        return []
    if mpi.is_mpi(library.soname):
        return [copy for copy in images_mpi if mpi.can_stand_in(library, copy)]
    copies = [copy for copy in image.copies(library.soname.__eq__) if copy.soname == library.soname]
    if is_listed or _COMMUNICATION.fullmatch(library.soname):
        return copies
    return [copy for copy in copies if _is_newer(library, copy)]


def _mounts_of(library: Library, covered: Sequence[Library], image: ImageLibraries | None) -> dict[str, str]:
    """Return the mounts for a library, and for its plug-ins, which it looks for beside itself or where it was built."""
    sonames = [library.soname, *(copy.soname for copy in covered)]
    mounts = {f"{_LIBRARY_FOLDER}/{soname}": library.path for soname in sonames}
    mounts |= {copy.path: library.path for copy in covered}
    if plugins := plugin_folder_of(library):
        name = os.path.basename(plugins)
        beside_copies = (f"{os.path.dirname(copy.path)}/{name}" for copy in covered)
        images_own = [folder for folder in beside_copies if image and image.contents.find(folder) is PathKind.FOLDER]
        mounts |= dict.fromkeys([f"{_LIBRARY_FOLDER}/{name}", plugins, *images_own], plugins)
    return mounts


def _mpi_mismatch(listed: Sequence[Library], images_mpi: Sequence[Library], image: ImageLibraries) -> Mismatch | None:
    """Return the mismatch if the node and the image both have an MPI, and no two of these are of one family."""
    ours, theirs = list(filter(mpi.family_of, listed)), list(filter(mpi.family_of, images_mpi))
    if not ours or not theirs or set(map(mpi.family_of, ours)) & set(map(mpi.family_of, theirs)):
        return None
    on_node, in_image = mpi.product_of(ours[0]), mpi.product_of(theirs[0], image.contents)
    return Mismatch(
        problem=f"the node has {on_node} ({os.path.basename(ours[0].path)}) and the image has {in_image} "
        f"({os.path.basename(theirs[0].path)}), whose binary interfaces differ",
        remedy=f"an image that is built with {on_node}, or a preset with the image's kind of MPI",
    )


def _glibc_mismatch(libraries: Sequence[Library], image: ImageLibraries) -> Mismatch | None:
    """Return the mismatch if one of the libraries needs a newer C library than the image has."""
    for library in libraries:
        if problem := why_unloadable(library, image):
            return Mismatch(problem=problem, remedy="an image whose distribution is at least as new as the node's")
    return None


def _doubts_about_other_mpi(listed: Sequence[Library], images_mpi: Sequence[Library]) -> list[str]:
    """Return a doubt for the MPI libraries of the image that stay, although the node's replaces another."""
    kept = [copy.path for copy in images_mpi if not any(mpi.can_stand_in(library, copy) for library in listed)]
    if not kept or len(kept) == len(images_mpi):
        return []
    return [f"it has no stand-in for the image's {format_list(kept, 3)}, so programs that use those may fail"]
