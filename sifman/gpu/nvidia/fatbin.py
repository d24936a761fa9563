"""The targets in the section .nv_fatbin of a library. NVIDIA does not document it, so the tests ask cuobjdump.

The section is a row of containers, one for each source file. A container has an entry for each target, with a cubin
(machine code) or with PTX (which the driver compiles). The headers are never compressed, and nothing else is read.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator

from sifman.gpu.sections import Section, UnexpectedCodeError

SECTION = ".nv_fatbin"

_MAGIC = 0xBA55ED50
_VERSION = 1
_CONTAINER = struct.Struct("<IHHQ")  # magic, version, header size, size of all entries
_ENTRY = struct.Struct("<H2xIQ8xHHI8xQ")  # kind, header size, payload size, minor, major, sm number, flags
_PTX, _CUBIN, _LINK_TIME_CODE = 1, 2, 8
_SUFFIX_BY_FLAG = {0: "", 0x100000: "a", 0x200000: "f"}
_SUFFIX_FLAGS = 0x300000
_SM_NUMBERS = range(10, 1000)
_MOST_ENTRIES = 1000


def read_targets(section: Section) -> Iterator[list[str]]:
    """Yield the targets of each container, spelt as in `CodeGroup`."""
    offset = 0
    while (offset := section.skip_padding(offset)) < section.size:
        magic, version, header_size, size = section.unpack(offset, _CONTAINER)
        end = offset + header_size + size
        if (magic, version) != (_MAGIC, _VERSION) or header_size < _CONTAINER.size or end > section.size:
            raise UnexpectedCodeError(f"no container of a known kind starts at {offset}")
        yield list(_targets_in(section, offset + header_size, end))
        offset = end


def _targets_in(section: Section, offset: int, end: int) -> Iterator[str]:
    for _ in range(_MOST_ENTRIES):
        if offset == end:
            return
        kind, header_size, payload_size, minor, major, sm_number, flags = section.unpack(offset, _ENTRY)
        suffix = _SUFFIX_BY_FLAG.get(flags & _SUFFIX_FLAGS)
        is_known = kind in (_PTX, _CUBIN, _LINK_TIME_CODE) and suffix is not None and sm_number in _SM_NUMBERS
        if not is_known or header_size < _ENTRY.size or offset + header_size + payload_size > end:
            break
        if kind == _CUBIN:
            yield f"sm_{sm_number}{suffix}"
        elif kind == _PTX:
            yield f"compute_{sm_number}{suffix}/{major}.{minor}"
        offset += header_size + payload_size
    raise UnexpectedCodeError(f"no entry of a known kind starts at {offset}")
