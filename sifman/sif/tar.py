"""A streaming tar reader: ustar, GNU and PAX, with all four forms of sparse file.

`tarfile` is several times slower for each entry, keeps every header in memory, and takes a damaged
header for the end of the archive. A header is 512 bytes; numbers are octal text, or base 256 if the top
bit is set:

      0 name[100]   100 mode[8]   124 size[12]   136 mtime[12]   148 checksum[8]   156 type
    157 link[100]   257 magic[6]  345 prefix[155]
    GNU type S has, in place of the prefix: 386 four (offset[12], length[12]), 482 more?, 483 real size[12]
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from sifman.base import limits
from sifman.base.errors import SifmanError
from sifman.base.text import excerpt, format_size
from sifman.sif.listing import BLOCK_SIZE, Block, Entry, EntryType

ZEROS = bytes(BLOCK_SIZE)
_RECORD = 512
_HEADER = struct.Struct("100s8s16x12s12s8sc")
_END = bytes(_RECORD)
_CUT_SHORT = "the tar archive is cut short"
_KINDS = {
    b"0": EntryType.FILE,
    b"\0": EntryType.FILE,
    b"7": EntryType.FILE,
    b"S": EntryType.FILE,
    b"1": EntryType.HARD_LINK,
    b"2": EntryType.SYMLINK,
    b"3": EntryType.DEVICE,
    b"4": EntryType.DEVICE,
    b"5": EntryType.FOLDER,
    b"6": EntryType.FIFO,
}
_PAX_KEYS = {b"path", b"linkpath", b"size", b"mtime"} | {
    b"GNU.sparse." + key for key in (b"name", b"major", b"map", b"size", b"realsize")
}


class DamagedTarError(SifmanError):
    """The bytes are not the archive that they claim to be."""

    code = "damaged-tar"


class Stream(Protocol):
    def read(self, size: int, /) -> bytes: ...
    def view(self, size: int, /) -> Block: ...


def read_tar(stream: Stream) -> Iterator[tuple[Entry, Iterable[Block]]]:
    """Each entry with its content in blocks, which the caller must use up before it takes the next."""
    extended: dict[bytes, bytes] = {}
    while (header := stream.read(_RECORD)) and header != _END:
        if len(header) < _RECORD:
            raise DamagedTarError("it is not a tar archive, or the archive is cut short")
        name, mode, length, mtime, checksum, flag = _HEADER.unpack_from(header)
        _check(header, checksum)
        stored = _number(length)
        if flag in b"xgLK":
            extended.update(_extension(stream, flag, stored))
            continue
        path, kind, target = _named(header, name, flag, extended)
        stored = _decimal(extended[b"size"]) if b"size" in extended else stored
        size, blocks = _content(stream, header, extended, stored) if kind is EntryType.FILE else (0, ())
        yield Entry(path, kind, _number(mode) & 0o7777, _time(mtime, extended), target, size), blocks
        if kind is EntryType.FILE:
            stream.read(-stored % _RECORD)  # some builders leave the last padding out
        extended = {}
    if extended:
        raise DamagedTarError("the tar archive ends in the middle of an entry")


def _check(header: bytes, field: bytes) -> None:
    # The low half of an Adler-32 is 1 plus the sum of the bytes, for up to 256 of them. That is far faster than sum().
    total = (zlib.adler32(header[:256]) & 0xFFFF) + (zlib.adler32(header[256:]) & 0xFFFF) - 2 - sum(field) + 8 * 32
    claimed = field.strip(b"\0 ").lstrip(b"0")
    # Old Sun tars summed signed bytes.
    if claimed != b"%o" % total and claimed != b"%o" % (total - 256 * sum(byte > 127 for byte in header)):
        raise DamagedTarError("it is not a tar archive, or a tar header has a wrong checksum")


def _named(header: bytes, name: bytes, flag: bytes, extended: dict[bytes, bytes]) -> tuple[bytes, EntryType, bytes]:
    """An entry's path, kind and target."""
    path = extended.get(b"GNU.sparse.name") or extended.get(b"path")
    if not path:
        path = _text(name)
        if header[345] and header[257:263] == b"ustar\0":
            path = _text(header[345:500]) + b"/" + path
    kind = _KINDS.get(flag)
    if kind is None:
        raise DamagedTarError(f"'{excerpt(path)}' has the unknown tar type '{excerpt(flag)}'")
    if flag == b"\0" and path.endswith(b"/"):
        kind = EntryType.FOLDER
    target = b""
    if flag in b"12":
        target = extended.get(b"linkpath") or _text(header[157:257])
        if not target:
            raise DamagedTarError(f"the link '{excerpt(path)}' has no target")
    if 0 in path + target:
        raise DamagedTarError(f"the name or target of '{excerpt(path)}' has a NUL byte")
    if len(path) > limits.PATH_BYTES or len(target) > limits.PATH_BYTES:
        raise SifmanError(
            f"the name or target of '{excerpt(path)}' is over {limits.PATH_BYTES} bytes", code="over-limit"
        )
    return path, kind, target


def _time(field: bytes, extended: dict[bytes, bytes]) -> int:
    if b"mtime" in extended:
        seconds = extended[b"mtime"].partition(b".")[0]
        return 0 if seconds.startswith(b"-") else min(_decimal(seconds), 0xFFFFFFFF)
    return 0 if field[0] == 0xFF else min(_number(field), 0xFFFFFFFF)


def _extension(stream: Stream, flag: bytes, size: int) -> dict[bytes, bytes]:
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
            raise DamagedTarError("a PAX header is malformed")
        if key in (b"GNU.sparse.offset", b"GNU.sparse.numbytes"):
            holes.append(value[:-1])
        elif value != b"\n" and key in _PAX_KEYS:
            records[key] = value[:-1]
        at = end
    if holes:
        records[b"GNU.sparse.map"] = b",".join(holes)
    return records


def _content(stream: Stream, header: bytes, extended: dict[bytes, bytes], stored: int) -> tuple[int, Iterable[Block]]:
    real_size = extended.get(b"GNU.sparse.realsize") or extended.get(b"GNU.sparse.size")
    if header[156:157] == b"S":
        size, numbers = _number(header[483:495]), _gnu_map(stream, header)
    elif real_size is None:
        return stored, _blocks(stream, stored) if stored > BLOCK_SIZE else [_exactly(stream, stored)] if stored else ()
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
        raise DamagedTarError("the map of a sparse file is malformed")
    return size, _sparse_blocks(stream, [*spans, (size, 0)])


def _blocks(stream: Stream, size: int) -> Iterator[Block]:
    for left in range(size, 0, -BLOCK_SIZE):
        block = stream.view(wanted := min(left, BLOCK_SIZE))
        if len(block) < wanted:
            raise DamagedTarError(_CUT_SHORT)
        yield block


def _gnu_map(stream: Stream, header: bytes) -> list[int]:
    fields, more = header[386:482], header[482]
    while more:
        if len(fields) > limits.TAR_HEADER_BYTES:
            raise _oversized_header()
        record = _exactly(stream, _RECORD)
        fields, more = fields + record[:504], record[504]
    return [_number(fields[at : at + 12]) for at in range(0, len(fields), 12) if fields[at]]


def _map_in_content(stream: Stream) -> tuple[list[int], int]:
    data = bytearray(_exactly(stream, _RECORD))
    wanted = 1 + 2 * _decimal(bytes(data.partition(b"\n")[0]))
    lines = data.count(b"\n")
    while lines < wanted:
        if len(data) > limits.TAR_HEADER_BYTES:
            raise _oversized_header()
        data += _exactly(stream, _RECORD)
        lines += data.count(b"\n", -_RECORD)
    return [_decimal(line) for line in bytes(data).split(b"\n")[1:wanted]], len(data)


def _sparse_blocks(stream: Stream, spans: Sequence[tuple[int, int]]) -> Iterator[bytes]:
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


def _exactly(stream: Stream, size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise DamagedTarError(_CUT_SHORT)
    return data


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _number(field: bytes) -> int:
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    digits = field.strip(b"\0 ")
    if digits.strip(b"01234567"):
        raise DamagedTarError("a tar header has a malformed number")
    return int(digits or b"0", 8)


def _decimal(text: bytes) -> int:
    if not text.isdigit() or len(text) > 20:
        raise DamagedTarError("a PAX header has a malformed number")
    return int(text)


def _oversized_header() -> SifmanError:
    return SifmanError(f"a tar header is over the limit of {format_size(limits.TAR_HEADER_BYTES)}", code="over-limit")
