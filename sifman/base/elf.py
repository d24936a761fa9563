"""What every reader of ELF files needs: the list of sections, and the signs of a file that is damaged or is no ELF."""

from __future__ import annotations

from typing import Any

from elftools.common.exceptions import ELFError
from elftools.common.utils import struct_parse
from elftools.construct.core import ConstructError
from elftools.elf.elffile import ELFFile

SIGNS_OF_BAD_ELF = (ELFError, ConstructError, ValueError, OverflowError, OSError)
"""All that pyelftools raises for wrong bytes. It hands any offset to `seek`."""
_MOST_SECTIONS = 1000
"""A linked library has a few dozen."""


def section_headers(elf: ELFFile) -> list[Any]:
    """Return the header of each section.

    `iter_sections` would also parse the symbol hash tables, which take a large library a tenth of a second.
    """
    if elf.num_sections() > _MOST_SECTIONS or elf.get_shstrndx() >= elf.num_sections():
        raise ELFError(f"it has {elf.num_sections()} sections")
    offsets = (elf["e_shoff"] + index * elf["e_shentsize"] for index in range(elf.num_sections()))
    return [struct_parse(elf.structs.Elf_Shdr, elf.stream, offset) for offset in offsets]
