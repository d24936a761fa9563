"""Checking a stored SIF against the sums in its record."""

from __future__ import annotations

import errno
import os
from io import FileIO
from pathlib import Path
from typing import BinaryIO

from sifman.base.client_cache import confirming_absence
from sifman.base.files import sha256_hex, sha256_of
from sifman.store.records import ImageRecord

_SAMPLE_BYTES = 64 << 10


def sample_of(file: BinaryIO) -> str:
    """Return the SHA-256 of a file's start and end, which is cheap enough to check before every run.

    The start holds the SIF's header and the superblock. The end is what a broken copy loses first.
    """
    descriptor = file.fileno()
    end_offset = max(os.fstat(descriptor).st_size - _SAMPLE_BYTES, 0)
    return sha256_hex(os.pread(descriptor, _SAMPLE_BYTES, 0) + os.pread(descriptor, _SAMPLE_BYTES, end_offset))


def find_damage(sif: Path, record: ImageRecord, *, thorough: bool) -> str | None:
    """Return what is wrong with a SIF, as the end of a sentence, or None if it is sound.

    The cheap check looks at the file's size, its start and its end. A `thorough` one reads every byte.
    """
    try:
        with confirming_absence(FileIO, sif) as file:
            record = record.for_file_of(os.fstat(file.fileno()).st_size)
            damage = _check_size_and_sample(file, record)
            if thorough and not damage:
                damage = _check_every_byte(file, record)
            return damage
    except OSError as error:
        return "is missing" if error.errno == errno.ENOENT else f"cannot be read: {error.strerror}"


def _check_size_and_sample(file: BinaryIO, record: ImageRecord) -> str | None:
    size = os.fstat(file.fileno()).st_size
    if size != record.size:
        fault = "cut short" if size < record.size else "too long"
        return f"is {fault}: {size} bytes, not {record.size}"
    if sample_of(file) != record.sample:
        return "is damaged at its start or its end"
    return None


def _check_every_byte(file: BinaryIO, record: ImageRecord) -> str | None:
    offset = 0
    for size, sha256 in record.checksums:
        if sha256_of(file, offset, size) != sha256:
            return f"is damaged between bytes {offset} and {offset + size}"
        offset += size
    return None
