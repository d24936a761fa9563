"""Reading which GPUs a shared library has code for."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable
from typing import IO, Any

from elftools.elf.elffile import ELFFile
from elftools.elf.sections import StringTableSection

from sifman.base.contents import ImageContents
from sifman.base.elf import SIGNS_OF_BAD_ELF, section_headers
from sifman.base.log import logger
from sifman.gpu.amd import bundles
from sifman.gpu.nvidia import fatbin
from sifman.gpu.sections import Section, UnexpectedCodeError
from sifman.gpu.software import AMD, NVIDIA, CodeGroup, sorted_targets

_PARSERS = {NVIDIA: (fatbin.SECTION, fatbin.read_targets), AMD: (bundles.SECTION, bundles.read_targets)}


def read_code(contents: ImageContents[Any], libraries: Iterable[str], vendor: str) -> tuple[CodeGroup, ...]:
    """Return the GPU code of those libraries that exist. It is empty if any of them holds something unexpected."""
    parts: Counter[tuple[str, ...]] = Counter()
    for path in libraries:
        if library := contents.open(path):
            try:
                with library:
                    parts += count_parts(library, vendor)
            except UnexpectedCodeError as error:
                logger.debug("the GPU code of %s is unknown: %s", path, error)
                return ()
    return tuple(CodeGroup(targets, count) for targets, count in parts.most_common())


def count_parts(library: IO[bytes], vendor: str) -> Counter[tuple[str, ...]]:
    """Return how many parts of a library have each set of targets. One without that vendor's section has none."""
    name, read_targets = _PARSERS[vendor]
    section = _find_section(library, name)
    if not section:
        return Counter()
    if section.start + section.size > library.seek(0, os.SEEK_END):
        raise UnexpectedCodeError("it is cut short")
    return Counter(sorted_targets(targets) for targets in read_targets(section) if targets)


def _find_section(library: IO[bytes], name: str) -> Section | None:
    try:
        elf = ELFFile(library)
        headers = section_headers(elf)
        names = StringTableSection(headers[elf.get_shstrndx()], ".shstrtab", elf)
        for header in headers:
            if header["sh_type"] == "SHT_PROGBITS" and names.get_string(header["sh_name"]) == name:
                return Section(library, start=header["sh_offset"], size=header["sh_size"])
    except SIGNS_OF_BAD_ELF as error:
        raise UnexpectedCodeError(f"it is no sound ELF file: {error}") from error
    return None
