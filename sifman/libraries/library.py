"""A shared library, on the node or in an image, with what its ELF file says about linking it."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import IO

from elftools.elf.constants import VER_FLAGS
from elftools.elf.dynamic import DynamicSection
from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerDefSection, GNUVerNeedSection

from sifman.base.elf import SIGNS_OF_BAD_ELF, section_headers
from sifman.base.log import ignoring

_LINKING_SECTIONS = ("SHT_DYNAMIC", "SHT_GNU_verneed", "SHT_GNU_verdef")
_GLIBC = re.compile(r"(lib(c|m|mvec|dl|rt|util|anl|pthread|resolv|nss_files|nss_dns)|ld(64|-linux[\w-]*))\.so\.[0-9]+")


@dataclass(frozen=True)
class Library:
    """One file of a shared library."""

    path: str
    """Its real path, whose last part often ends with the library's version."""
    soname: str
    """The name by which programs ask for it, such as libmpi.so.12."""
    machine: str
    """The processor and the word size that it is for."""
    needed: Sequence[str]
    """The sonames of the libraries that it links to."""
    needed_versions: Mapping[str, Sequence[str]]
    """The symbol versions that it needs, such as GLIBC_2.34, keyed by the soname that must define them."""
    defined_versions: Sequence[str]

    @property
    def release(self) -> tuple[int, ...]:
        """The numbers after .so in its file's name. Of two files with one soname, the newer has the higher ones."""
        return numbers_in(os.path.basename(self.path).partition(".so")[2])


def read_library(file: IO[bytes], path: str) -> Library | None:
    """Return the library in an open file, or None if the file holds something else, such as a linker's script."""
    with ignoring(*SIGNS_OF_BAD_ELF):
        return _parse(ELFFile(file), path)
    return None


def is_part_of_glibc(soname: str) -> bool:
    """Return whether a library belongs to the C library, whose parts work only with each other."""
    return bool(_GLIBC.fullmatch(soname))


def numbers_in(text: str) -> tuple[int, ...]:
    """Return the numbers in a version, by which it can be compared with another of its kind."""
    return tuple(map(int, re.findall("[0-9]{1,9}", text)))


def _parse(elf: ELFFile, path: str) -> Library:
    soname = os.path.basename(path)
    needed: list[str] = []
    needed_versions: dict[str, list[str]] = {}
    defined_versions: list[str] = []
    for index, header in enumerate(section_headers(elf)):
        section = elf.get_section(index) if header["sh_type"] in _LINKING_SECTIONS else None
        if isinstance(section, DynamicSection):
            tags = list(section.iter_tags())
            needed = [vars(tag)["needed"] for tag in tags if tag["d_tag"] == "DT_NEEDED"]
            soname = next((vars(tag)["soname"] for tag in tags if tag["d_tag"] == "DT_SONAME"), soname)
        elif isinstance(section, GNUVerNeedSection):
            for provider, versions in section.iter_versions():
                required = (version for version in versions if not version["vna_flags"] & VER_FLAGS.VER_FLG_WEAK)
                needed_versions[provider.name or ""] = [version.name for version in required]
        elif isinstance(section, GNUVerDefSection):
            defined_versions = [name.name for _, names in section.iter_versions() for name in names]
    return Library(
        path=path,
        soname=os.path.basename(soname),
        machine=f"{elf['e_machine']}/{elf.elfclass}",
        needed=needed,
        needed_versions=needed_versions,
        defined_versions=defined_versions,
    )
