"""A streaming tar reader: ustar, GNU and PAX, with all four forms of sparse file.

`tarfile` is several times slower for each entry, keeps every header in memory, and takes a damaged
header for the end of the archive. A header is 512 bytes; numbers are octal text, or base 256 if the top
bit is set:

      0 name[100]   100 mode[8]   124 size[12]   136 mtime[12]   148 checksum[8]   156 type
    157 link[100]   257 magic[6]  345 prefix[155]
    GNU type S has, in place of the prefix: 386 four (offset[12], length[12]), 482 more?, 483 real size[12]
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from sifman.base import limits
from sifman.base.errors import SifmanError
from sifman.base.text import excerpt, in_units
from sifman.image.listing import BLOCK_SIZE, Entry, Kind

ZEROS = bytes(BLOCK_SIZE)
_RECORD = 512
_END = bytes(_RECORD)
_KINDS = {
    b"0": Kind.FILE,
    b"\0": Kind.FILE,
    b"7": Kind.FILE,
    b"S": Kind.FILE,
    b"1": Kind.HARD_LINK,
    b"2": Kind.SYMLINK,
    b"3": Kind.DEVICE,
    b"4": Kind.DEVICE,
    b"5": Kind.FOLDER,
    b"6": Kind.FIFO,
}
_PAX_KEYS = {b"path", b"linkpath", b"size", b"mtime"} | {
    b"GNU.sparse." + key for key in (b"name", b"major", b"map", b"size", b"realsize")
}


class DamagedError(SifmanError):
    """The bytes are not the archive that they claim to be."""


def read_tar(stream: BinaryIO) -> Iterator[tuple[Entry, Iterator[bytes]]]:
    """Each entry with its content in blocks, which the caller must use up before it takes the next."""
    extended: dict[bytes, bytes] = {}
    while (header := stream.read(_RECORD)) and header != _END:
        _check(header)
        flag, stored = header[156:157], _number(header[124:136])
        if flag in b"xgLK":
            extended.update(_extension(stream, flag, stored))
            continue
        entry = _entry(header, extended)
        stored = _decimal(extended[b"size"]) if b"size" in extended else stored
        if entry.kind is not Kind.FILE:
            yield entry, iter(())
        else:
            size, blocks = _content(stream, header, extended, stored)
            yield entry._replace(size=size), blocks
            stream.read(-stored % _RECORD)  # some builders leave the last padding out
        extended = {}
    if extended:
        raise DamagedError("the tar archive ends in the middle of an entry")


def _check(header: bytes) -> None:
    if len(header) < _RECORD:
        raise DamagedError("it is not a tar archive, or the archive is cut short")
    field = header[148:156]
    # The low half of an Adler-32 is 1 plus the sum of the bytes, for up to 256 of them. That is far faster than sum().
    total = sum((zlib.adler32(half) & 0xFFFF) - 1 for half in (header[:256], header[256:])) - sum(field) + 8 * 32
    claimed = field.strip(b"\0 ").lstrip(b"0")
    # Old Sun tars summed signed bytes.
    if claimed != b"%o" % total and claimed != b"%o" % (total - 256 * sum(byte > 127 for byte in header)):
        raise DamagedError("it is not a tar archive, or a tar header has a wrong checksum")


def _entry(header: bytes, extended: dict[bytes, bytes]) -> Entry:
    path = extended.get(b"GNU.sparse.name") or extended.get(b"path")
    if not path:
        path = _text(header[:100])
        if header[257:263] == b"ustar\0" and header[345]:
            path = _text(header[345:500]) + b"/" + path
    kind = _KINDS.get(header[156:157])
    if kind is None:
        raise DamagedError(f"'{excerpt(path)}' has the unknown tar type '{excerpt(header[156:157])}'")
    if kind is Kind.FILE and path.endswith(b"/") and header[156] == 0:
        kind = Kind.FOLDER
    target = b""
    if kind in (Kind.SYMLINK, Kind.HARD_LINK):
        target = extended.get(b"linkpath") or _text(header[157:257])
        if not target:
            raise DamagedError(f"the link '{excerpt(path)}' has no target")
    if b"\0" in path + target:
        raise DamagedError(f"the name or target of '{excerpt(path)}' has a NUL byte")
    if max(len(path), len(target)) > limits.PATH_BYTES:
        raise SifmanError(f"the name or target of '{excerpt(path)}' is over {limits.PATH_BYTES} bytes")
    if b"mtime" in extended:
        seconds = extended[b"mtime"].partition(b".")[0]
        mtime = 0 if seconds.startswith(b"-") else _decimal(seconds)
    else:
        mtime = 0 if header[136] == 0xFF else _number(header[136:148])
    return Entry(path, kind, _number(header[100:108]) & 0o7777, min(mtime, 0xFFFFFFFF), target)


def _extension(stream: BinaryIO, flag: bytes, size: int) -> dict[bytes, bytes]:
    if size > limits.TAR_HEADER_BYTES:
        raise _oversized_header()
    data = _exactly(stream, size + -size % _RECORD)[:size]
    if flag in b"LK":
        return {b"path" if flag == b"L" else b"linkpath": _text(data)}
    if flag == b"g":  # Docker ignores global headers
        return {}
    records: dict[bytes, bytes] = {}
    holes = []
    at = 0
    while at < size and data[at]:
        digits = data[at : at + 20].partition(b" ")[0]
        end = at + _decimal(digits)
        key, equals, value = data[at + len(digits) + 1 : end].partition(b"=")
        if not equals or end > size or not value.endswith(b"\n"):
            raise DamagedError("a PAX header is malformed")
        if key in (b"GNU.sparse.offset", b"GNU.sparse.numbytes"):
            holes.append(value[:-1])
        elif value != b"\n" and key in _PAX_KEYS:
            records[key] = value[:-1]
        at = end
    if holes:
        records[b"GNU.sparse.map"] = b",".join(holes)
    return records


def _content(stream: BinaryIO, header: bytes, extended: dict[bytes, bytes], stored: int) -> tuple[int, Iterator[bytes]]:
    real_size = extended.get(b"GNU.sparse.realsize") or extended.get(b"GNU.sparse.size")
    if header[156:157] == b"S":
        size, numbers = _number(header[483:495]), _gnu_map(stream, header)
    elif real_size is None:
        return stored, (_exactly(stream, min(left, BLOCK_SIZE)) for left in range(stored, 0, -BLOCK_SIZE))
    elif extended.get(b"GNU.sparse.major") == b"1":
        numbers, used = _map_in_content(stream)
        size, stored = _decimal(real_size), stored - used
    else:
        size = _decimal(real_size)
        numbers = [_decimal(text) for text in extended.get(b"GNU.sparse.map", b"").split(b",") if text]
    spans = list(zip(numbers[::2], numbers[1::2]))
    ends = [0, *(start + length for start, length in spans)]
    starts = [*numbers[::2], size]
    if sum(numbers[1::2]) != stored or len(numbers) % 2 or any(a > b for a, b in zip(ends, starts)):
        raise DamagedError("the map of a sparse file is malformed")
    return size, _sparse_blocks(stream, [*spans, (size, 0)])


def _gnu_map(stream: BinaryIO, header: bytes) -> list[int]:
    fields, more = header[386:482], header[482]
    while more:
        if len(fields) > limits.TAR_HEADER_BYTES:
            raise _oversized_header()
        record = _exactly(stream, _RECORD)
        fields, more = fields + record[:504], record[504]
    return [_number(fields[at : at + 12]) for at in range(0, len(fields), 12) if fields[at]]


def _map_in_content(stream: BinaryIO) -> tuple[list[int], int]:
    data = bytearray(_exactly(stream, _RECORD))
    wanted = 1 + 2 * _decimal(bytes(data.partition(b"\n")[0]))
    lines = data.count(b"\n")
    while lines < wanted:
        if len(data) > limits.TAR_HEADER_BYTES:
            raise _oversized_header()
        data += _exactly(stream, _RECORD)
        lines += data.count(b"\n", -_RECORD)
    return [_decimal(line) for line in bytes(data).split(b"\n")[1:wanted]], len(data)


def _sparse_blocks(stream: BinaryIO, spans: Sequence[tuple[int, int]]) -> Iterator[bytes]:
    block = bytearray()
    position = 0
    for start, length in spans:
        for end, is_hole in ((start, True), (start + length, False)):
            while position < end:
                step = min(end - position, BLOCK_SIZE - len(block))
                position += step
                if is_hole and step == BLOCK_SIZE:
                    yield ZEROS
                    continue
                block += bytes(step) if is_hole else _exactly(stream, step)
                if len(block) == BLOCK_SIZE:
                    yield bytes(block)
                    block.clear()
    if block:
        yield bytes(block)


def _exactly(stream: BinaryIO, size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise DamagedError("the tar archive is cut short")
    return data


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _number(field: bytes) -> int:
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    digits = field.strip(b"\0 ")
    if digits.strip(b"01234567"):
        raise DamagedError("a tar header has a malformed number")
    return int(digits or b"0", 8)


def _decimal(text: bytes) -> int:
    if not text.isdigit() or len(text) > 20:
        raise DamagedError("a PAX header has a malformed number")
    return int(text)


def _oversized_header() -> SifmanError:
    return SifmanError(f"a tar header is over the limit of {in_units(limits.TAR_HEADER_BYTES)}")
