"""The SIF container, version 1: a header, a table of descriptors, and the objects that they describe.

All numbers are little-endian.

    0      header: launch line, magic, version, architecture, UUID, two times, then
           free and total descriptors, their offset and size, the data's offset and size
    4096   48 descriptors of 585 bytes: type, used, id, group, link, offset, size, padded size,
           two times, uid, gid, name, extra. A partition's extra is file system, role, architecture
    32176  the objects. A partition starts at a multiple of 4096
"""

from __future__ import annotations

import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

from sifman.base.errors import SifmanError
from sifman.base.json_object import JsonObject
from sifman.base.oci import ImageConfig

# The types of object.
DEFINITION = 0x4001
PARTITION = 0x4004
JSON = 0x4006
GENERIC = 0x4007

OCI_CONFIG = "oci-config.json"
"""The name of the object that holds the OCI configuration."""
PARTITION_ALIGNMENT = 4096

_HEADER = struct.Struct("<32s10s3s3s16s8q")
_DESCRIPTOR = struct.Struct("<i?IIIqqqqqqq128s384s")
_PARTITION_EXTRA = struct.Struct("<ii3s")

_LAUNCH_LINE = b"#!/usr/bin/env run-singularity\n"
_MAGIC = b"SIF_MAGIC\0"
_MAGIC_OFFSET = 32
_VERSION = b"01"
_SQUASHFS_FILE_SYSTEM = 1
_PRIMARY_ROLE = 2
_DEFAULT_GROUP = 0xF0000001

_SLOTS = 48
_MOST_SLOTS = 10_000
_DESCRIPTORS_START = 4096
DATA_START = _DESCRIPTORS_START + _SLOTS * _DESCRIPTOR.size

_UNKNOWN_ARCHITECTURE = b"00"
_ARCHITECTURE_CODES = {
    "386": b"01",
    "amd64": b"02",
    "arm": b"03",
    "arm64": b"04",
    "ppc64": b"05",
    "ppc64le": b"06",
    "s390x": b"11",
    "riscv64": b"12",
}


@dataclass(frozen=True)
class SifObject:
    """An object that is small enough to hold in memory, such as the definition file or some JSON."""

    type: int
    name: str
    content: bytes


@dataclass(frozen=True)
class Descriptor:
    """What one object of a SIF is, and where it lies."""

    type: int
    name: str
    offset: int
    size: int
    primary: bool = False
    """Whether this is the partition with the root file system."""


@dataclass(frozen=True)
class SifHeader:
    """What a SIF's header and its table of descriptors say."""

    architecture: str | None
    uuid: bytes
    created: int
    descriptors: Sequence[Descriptor] = ()

    @property
    def root(self) -> Descriptor | None:
        """The descriptor of the root file system, if the SIF has one."""
        return next((descriptor for descriptor in self.descriptors if descriptor.primary), None)

    def named(self, name: str) -> Descriptor | None:
        """Return the descriptor of the first object with this name, if there is one."""
        return next((descriptor for descriptor in self.descriptors if descriptor.name == name), None)


class _HeaderFields(NamedTuple):
    """The fields of _HEADER, in order."""

    launch_line: bytes
    magic: bytes
    version: bytes
    architecture: bytes
    uuid: bytes
    created: int
    modified: int
    free_slots: int
    slots: int
    descriptors_start: int
    descriptors_size: int
    data_start: int
    data_size: int


class _DescriptorFields(NamedTuple):
    """The fields of _DESCRIPTOR, in order."""

    type: int
    is_used: bool
    id: int
    group: int
    link: int
    offset: int
    size: int
    padded_size: int
    created: int
    modified: int
    uid: int
    gid: int
    name: bytes
    extra: bytes


def write_header(file: BinaryIO, header: SifHeader) -> None:
    """Write the header and the descriptors, which must be in the order of their offsets, before a file's objects."""
    architecture = _ARCHITECTURE_CODES.get(header.architecture or "", _UNKNOWN_ARCHITECTURE)
    primary_extra = _PARTITION_EXTRA.pack(_SQUASHFS_FILE_SYSTEM, _PRIMARY_ROLE, architecture)
    table = bytearray()
    data_end = DATA_START
    for number, descriptor in enumerate(header.descriptors, 1):
        object_end = descriptor.offset + descriptor.size
        slot = _DescriptorFields(
            type=descriptor.type,
            is_used=True,
            id=number,
            group=_DEFAULT_GROUP,
            link=0,
            offset=descriptor.offset,
            size=descriptor.size,
            padded_size=object_end - data_end,
            created=header.created,
            modified=header.created,
            uid=0,
            gid=0,
            name=descriptor.name.encode(),
            extra=primary_extra if descriptor.primary else b"",
        )
        table += _DESCRIPTOR.pack(*slot)
        data_end = object_end
    fields = _HeaderFields(
        launch_line=_LAUNCH_LINE,
        magic=_MAGIC,
        version=_VERSION,
        architecture=architecture,
        uuid=header.uuid,
        created=header.created,
        modified=header.created,
        free_slots=_SLOTS - len(header.descriptors),
        slots=_SLOTS,
        descriptors_start=_DESCRIPTORS_START,
        descriptors_size=DATA_START - _DESCRIPTORS_START,
        data_start=DATA_START,
        data_size=data_end - DATA_START,
    )
    file.seek(0)
    file.write((_HEADER.pack(*fields).ljust(_DESCRIPTORS_START, b"\0") + table).ljust(DATA_START, b"\0"))
    file.flush()


def is_sif(file: BinaryIO) -> bool:
    """Return whether the file has a SIF's magic number."""
    return os.pread(file.fileno(), len(_MAGIC), _MAGIC_OFFSET) == _MAGIC


def read_header(file: BinaryIO) -> SifHeader:
    """Return a SIF's header, after checking that each object lies inside the file."""
    file_size = os.fstat(file.fileno()).st_size
    data = os.pread(file.fileno(), _HEADER.size, 0)
    if len(data) < _HEADER.size or not is_sif(file):
        raise SifmanError(f"{file.name} is not a SIF file", code="not-an-image")
    fields = _HeaderFields._make(_HEADER.unpack(data))
    table_size = fields.slots * _DESCRIPTOR.size
    if not 0 <= fields.slots <= _MOST_SLOTS or not 0 <= fields.descriptors_start <= file_size - table_size:
        raise SifmanError(f"{file.name} is cut short, or its header is damaged", code="damaged-image")

    table = os.pread(file.fileno(), table_size, fields.descriptors_start)
    slots = map(_DescriptorFields._make, _DESCRIPTOR.iter_unpack(table))
    architectures = (name for name, code in _ARCHITECTURE_CODES.items() if fields.architecture.startswith(code))
    return SifHeader(
        architecture=next(architectures, None),
        uuid=fields.uuid,
        created=fields.created,
        descriptors=[_descriptor_in(slot, file.name, file_size) for slot in slots if slot.is_used],
    )


def _descriptor_in(slot: _DescriptorFields, file_name: str, file_size: int) -> Descriptor:
    end = slot.offset + slot.size
    if min(slot.offset, slot.size) < 0 or end > file_size:
        raise SifmanError(f"{file_name} is cut short: it has {file_size} of {end} bytes or more", code="damaged-image")
    _, role, _ = _PARTITION_EXTRA.unpack_from(slot.extra)
    return Descriptor(
        type=slot.type,
        name=slot.name.rstrip(b"\0").decode(errors="replace"),
        offset=slot.offset,
        size=slot.size,
        primary=slot.type == PARTITION and role == _PRIMARY_ROLE,
    )


def read_object(file: BinaryIO, descriptor: Descriptor) -> bytes:
    """Return the content of the object that the descriptor stands for."""
    return os.pread(file.fileno(), descriptor.size, descriptor.offset)


def read_config(file: BinaryIO, header: SifHeader) -> ImageConfig | None:
    """Return the OCI configuration, which a SIF has if it was made from a Docker image."""
    descriptor = header.named(OCI_CONFIG)
    if descriptor is None:
        return None
    return ImageConfig.read(JsonObject.parse(read_object(file, descriptor), f"{OCI_CONFIG} in {file.name}"))
