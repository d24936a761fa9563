"""MPI libraries and their ABI families. A program runs with any library of the family that it was built for."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sifman.base.contents import ImageContents
from sifman.libraries.library import Library

_SONAME = re.compile(
    r"libmpi(?:ch)?(?P<binding>fort|cxx|_cxx|_mpifh|_usempi\w*?)?(?P<vendor>_(?:abi|cray|gnu|intel|nvidia|amd|aocc)\w*)?"
    r"\.so\.(?P<number>[0-9]+)"
)
_VERSION_MACROS = {
    "I_MPI_VERSION": "Intel MPI",
    "CRAY_MPICH_VERSION": "Cray MPICH",
    "MVAPICH2?_VERSION": "MVAPICH",
    "MPICH_VERSION": "MPICH",
    "OMPI_(?:MAJOR|MINOR|RELEASE)_VERSION": "Open MPI",
}
"""How mpi.h names each product. Those that are derived from MPICH have its macro too, so they come first."""


@dataclass(frozen=True)
class Family:
    """A binary interface that several MPI libraries share. MPICH's is also that of Intel MPI, Cray's and MVAPICH."""

    name: str
    number: int
    """The number at the end of the C library's soname, which changes with the interface."""


def is_mpi(soname: str) -> bool:
    """Return whether this is the name of an MPI library, or of one of its bindings for Fortran and C++."""
    return bool(_SONAME.fullmatch(soname))


def family_of(library: Library) -> Family | None:
    """Return the family of MPI's C library, or None for any other library."""
    match = _SONAME.fullmatch(library.soname)
    if not match or match["binding"]:
        return None
    if match["vendor"] == "_abi":
        name = "MPI's standard ABI"
    elif any(needed.startswith("libopen-pal") for needed in library.needed):  # Open MPI 1.10 has MPICH's soname
        name = "Open MPI"
    else:
        name = "MPICH"
    return Family(name=name, number=int(match["number"]))


def can_stand_in(replacement: Library, original: Library) -> bool:
    """Return whether an MPI library serves the programs that ask for another, such as libmpi for Debian's libmpich."""
    offered, wanted = _SONAME.fullmatch(replacement.soname), _SONAME.fullmatch(original.soname)
    if not offered or not wanted:
        return False
    is_same_part = offered.group("binding", "number") == wanted.group("binding", "number")
    return is_same_part and family_of(replacement) == family_of(original)


def product_of(library: Library, image: ImageContents[Any] | None = None) -> str:
    """Return the name and the version of an image's MPI, or else the node's, such as "MPICH 4.2.3".

    Only its header tells them. Without that, the name of its family must do.
    """
    path = os.path.join(os.path.dirname(library.path), "../include/mpi.h")
    header = ""
    with suppress(OSError):
        header = image.read_text(path) if image else Path(path).read_text(encoding="utf-8", errors="replace")
    for macro, product in _VERSION_MACROS.items():
        if parts := re.findall(rf'(?m)^#define {macro}\s+"?([0-9][0-9.]{{0,20}})', header):
            return f"{product} {'.'.join(parts)}"
    family = family_of(library)
    return family.name if family else library.soname
