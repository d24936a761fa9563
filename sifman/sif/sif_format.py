"""The SIF container, version 1. All numbers are little-endian.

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
from typing import BinaryIO

from sifman.base.errors import SifmanError
from sifman.base.json_object import JsonObject
from sifman.base.oci import Config

DEFINITION, PARTITION, JSON, GENERIC = 0x4001, 0x4004, 0x4006, 0x4007
OCI_CONFIG = "oci-config.json"

_HEADER = struct.Struct("<32s10s3s3s16s8q")
_DESCRIPTOR = struct.Struct("<i?IIIqqqqqqq128s384s")
_PARTITION = struct.Struct("<ii3s")
_SQUASHFS, _PRIMARY = 1, 2
_MAGIC = b"SIF_MAGIC\0"
_SLOTS = 48
_DESCRIPTORS_START = 4096
DATA_START = _DESCRIPTORS_START + _SLOTS * _DESCRIPTOR.size
_DEFAULT_GROUP = 0xF0000001
_ARCHITECTURES = {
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
class Descriptor:
    type: int
    name: str
    offset: int
    size: int
    primary: bool = False
    """Whether this is the partition with the root file system."""


@dataclass(frozen=True)
class Sif:
    architecture: str | None
    uuid: bytes
    created: int
    descriptors: Sequence[Descriptor]

    @property
    def root(self) -> Descriptor | None:
        return next((item for item in self.descriptors if item.primary), None)

    def named(self, name: str) -> Descriptor | None:
        return next((item for item in self.descriptors if item.name == name), None)


def write_header(file: BinaryIO, sif: Sif) -> None:
    """Describe objects that are in the file already, in the order of their offsets."""
    architecture = _ARCHITECTURES.get(sif.architecture or "", b"00")
    table = bytearray()
    end = DATA_START
    for number, item in enumerate(sif.descriptors, 1):
        extra = _PARTITION.pack(_SQUASHFS, _PRIMARY, architecture) if item.primary else b""
        span = (item.offset, item.size, item.offset + item.size - end)
        times = (sif.created, sif.created)
        table += _DESCRIPTOR.pack(
            item.type, True, number, _DEFAULT_GROUP, 0, *span, *times, 0, 0, item.name.encode(), extra
        )
        end = item.offset + item.size
    identity = (b"#!/usr/bin/env run-singularity\n", _MAGIC, b"01", architecture, sif.uuid)
    slots = (_SLOTS - len(sif.descriptors), _SLOTS, _DESCRIPTORS_START, DATA_START - _DESCRIPTORS_START)
    header = _HEADER.pack(*identity, sif.created, sif.created, *slots, DATA_START, end - DATA_START)
    file.seek(0)
    file.write((header.ljust(_DESCRIPTORS_START, b"\0") + table).ljust(DATA_START, b"\0"))
    file.flush()


def is_sif(file: BinaryIO) -> bool:
    return os.pread(file.fileno(), len(_MAGIC), 32) == _MAGIC


def read_header(file: BinaryIO) -> Sif:
    length = os.fstat(file.fileno()).st_size
    header = os.pread(file.fileno(), _HEADER.size, 0)
    if len(header) < _HEADER.size or not is_sif(file):
        raise SifmanError(f"{file.name} is not a SIF file", code="not-an-image")
    _, _, _, code, uuid, created, _, _, slots, start, *_ = _HEADER.unpack(header)
    if not 0 <= slots <= 10_000 or not 0 <= start <= length - slots * _DESCRIPTOR.size:
        raise SifmanError(f"{file.name} is cut short, or its header is damaged", code="damaged-image")

    descriptors = []
    table = os.pread(file.fileno(), slots * _DESCRIPTOR.size, start)
    for kind, used, _, _, _, offset, size, *_, name, extra in _DESCRIPTOR.iter_unpack(table):
        if not used:
            continue
        if min(offset, size) < 0 or offset + size > length:
            raise SifmanError(
                f"{file.name} is cut short: it has {length} of {offset + size} bytes or more", code="damaged-image"
            )
        primary = kind == PARTITION and _PARTITION.unpack_from(extra)[1] == _PRIMARY
        descriptors.append(Descriptor(kind, name.rstrip(b"\0").decode(errors="replace"), offset, size, primary))
    architecture = next((name for name, known in _ARCHITECTURES.items() if known == code[:2]), None)
    return Sif(architecture, uuid, created, descriptors)


def read_object(file: BinaryIO, descriptor: Descriptor) -> bytes:
    return os.pread(file.fileno(), descriptor.size, descriptor.offset)


def read_config(file: BinaryIO, sif: Sif) -> Config | None:
    """The OCI configuration, which a SIF has if it was made from a Docker image."""
    descriptor = sif.named(OCI_CONFIG)
    if descriptor is None:
        return None
    return Config.read(JsonObject.parse(read_object(file, descriptor), f"{OCI_CONFIG} in {file.name}"))
