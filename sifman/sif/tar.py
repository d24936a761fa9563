"""A streaming tar reader: ustar, GNU and PAX, with all four forms of sparse file.

`tarfile` is several times slower for each entry, keeps every header in memory, and takes a damaged
header for the end of the archive. A header is 512 bytes; numbers are octal text, or base 256 if the top
bit is set:

      0 name[100]   100 mode[8]   124 size[12]   136 mtime[12]   148 checksum[8]   156 type
    157 link[100]   257 magic[6]  345 prefix[155]
    GNU type S has, in place of the prefix: 386 four (offset[12], length[12]), 482 more?, 483 real size[12]

Extension headers may come before an entry's own. Their values are held under PAX's keys, in a dict `extended`.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from sifman.base import limits
from sifman.base.errors import SifmanError
from sifman.base.text import excerpt, format_size
from sifman.sif.listing import BLOCK_SIZE, LATEST_MTIME, ZERO_BLOCK, Block, Entry, EntryType

_RECORD_BYTES = 512
_END_OF_ARCHIVE = bytes(_RECORD_BYTES)
_CUT_SHORT = "the tar archive is cut short"

# The fields of a header.
_COMMON_FIELDS = struct.Struct("100s8s16x12s12s8sc")  # name, mode, size, mtime, checksum, type
_LINK_TARGET = slice(157, 257)
_MAGIC = slice(257, 263)
_PREFIX_START = 345
_PREFIX = slice(_PREFIX_START, 500)
_GNU_MAP = slice(386, 482)
_GNU_MAP_CONTINUES = 482
_GNU_REAL_SIZE = slice(483, 495)

# The fields of a record that continues a GNU sparse map.
_GNU_MORE_MAP = slice(0, 504)
_GNU_MORE_MAP_CONTINUES = 504

_USTAR_MAGIC = b"ustar\0"
_MODE_BITS = 0o7777
_BLANK_CHECKSUM_SUM = sum(b" " * 8)
_BASE_256_POSITIVE = 0x80
_BASE_256_NEGATIVE = 0xFF
_GNU_NUMBER_BYTES = 12
_MOST_DECIMAL_DIGITS = 20

# The values of the type field.
_OLD_FILE = b"\0"
_GNU_SPARSE_FILE = b"S"
_GNU_LONG_NAME = b"L"
_GNU_LONG_TARGET = b"K"
_PAX = b"x"
_PAX_GLOBAL = b"g"
_EXTENSIONS = _GNU_LONG_NAME + _GNU_LONG_TARGET + _PAX + _PAX_GLOBAL
_LINKS = b"12"
_KINDS = {
    b"0": EntryType.FILE,
    b"1": EntryType.HARD_LINK,
    b"2": EntryType.SYMLINK,
    b"3": EntryType.DEVICE,
    b"4": EntryType.DEVICE,
    b"5": EntryType.FOLDER,
    b"6": EntryType.FIFO,
    b"7": EntryType.FILE,
    _OLD_FILE: EntryType.FILE,
    _GNU_SPARSE_FILE: EntryType.FILE,
}

_PAX_KEYS = {
    b"path",
    b"linkpath",
    b"size",
    b"mtime",
    b"GNU.sparse.name",
    b"GNU.sparse.major",
    b"GNU.sparse.map",
    b"GNU.sparse.size",
    b"GNU.sparse.realsize",
}


class DamagedTarError(SifmanError):
    """The bytes are not a sound tar archive."""

    code = "damaged-tar"


class TarSource(Protocol):
    """The bytes of an archive, which are read once from start to end."""

    def read(self, size: int, /) -> bytes:
        """Return the next `size` bytes, or fewer at the end."""

    def view(self, size: int, /) -> Block:
        """Return the same as `read`, perhaps without a copy."""


def read_tar(stream: TarSource) -> Iterator[tuple[Entry, Iterable[Block]]]:
    """Yield each entry with its content in blocks, which the caller must use up before it takes the next entry."""
    extended: dict[bytes, bytes] = {}
    while (header := stream.read(_RECORD_BYTES)) and header != _END_OF_ARCHIVE:
        if len(header) < _RECORD_BYTES:
            raise DamagedTarError("it is not a tar archive, or the archive is cut short")
        name, mode, size_field, mtime, checksum, tar_type = _COMMON_FIELDS.unpack_from(header)
        _verify_checksum(header, checksum)
        stored_size = _number(size_field)
        if tar_type in _EXTENSIONS:
            extended.update(_read_extension(stream, tar_type, stored_size))
            continue

        path, kind, target = _path_kind_and_target(header, name, tar_type, extended)
        if b"size" in extended:
            stored_size = _decimal(extended[b"size"])
        is_file = kind is EntryType.FILE
        size, blocks = _content(stream, header, tar_type, extended, stored_size) if is_file else (0, ())
        yield Entry(path, kind, _number(mode) & _MODE_BITS, _mtime(mtime, extended), target, size), blocks
        if is_file:
            stream.read(-stored_size % _RECORD_BYTES)  # some builders leave the last padding out
        extended = {}
    if extended:
        raise DamagedTarError("the tar archive ends in the middle of an entry")


# Headers.


def _verify_checksum(header: bytes, field: bytes) -> None:
    """Raise an error unless `field` is the sum of the header's bytes, with blanks in place of the field itself."""
    # The low half of an Adler-32 is 1 plus the sum of the bytes, for up to 256 of them. That is far faster than sum().
    header_sum = (zlib.adler32(header[:256]) & 0xFFFF) + (zlib.adler32(header[256:]) & 0xFFFF) - 2
    unsigned_sum = header_sum - sum(field) + _BLANK_CHECKSUM_SUM
    digits = field.strip(b"\0 ").lstrip(b"0")
    if digits == b"%o" % unsigned_sum:
        return
    signed_sum = unsigned_sum - sum(256 for byte in header if byte > 127)  # as old Sun tars had it
    if digits != b"%o" % signed_sum:
        raise DamagedTarError("it is not a tar archive, or a tar header has a wrong checksum")


def _path_kind_and_target(
    header: bytes, name: bytes, tar_type: bytes, extended: dict[bytes, bytes]
) -> tuple[bytes, EntryType, bytes]:
    path = extended.get(b"GNU.sparse.name") or extended.get(b"path")
    if not path:
        path = _text(name)
        if header[_PREFIX_START] and header[_MAGIC] == _USTAR_MAGIC:
            path = _text(header[_PREFIX]) + b"/" + path

    kind = _KINDS.get(tar_type)
    if kind is None:
        raise DamagedTarError(f"'{excerpt(path)}' has the unknown tar type '{excerpt(tar_type)}'")
    if tar_type == _OLD_FILE and path.endswith(b"/"):
        kind = EntryType.FOLDER

    target = b""
    if tar_type in _LINKS:
        target = extended.get(b"linkpath") or _text(header[_LINK_TARGET])
        if not target:
            raise DamagedTarError(f"the link '{excerpt(path)}' has no target")

    if 0 in path + target:
        raise DamagedTarError(f"the name or target of '{excerpt(path)}' has a NUL byte")
    if len(path) > limits.PATH_BYTES or len(target) > limits.PATH_BYTES:
        raise SifmanError(
            f"the name or target of '{excerpt(path)}' is over {limits.PATH_BYTES} bytes",
            code="over-limit",
        )
    return path, kind, target


def _mtime(field: bytes, extended: dict[bytes, bytes]) -> int:
    """Return an entry's time, cut to the whole seconds and the range that squashfs can hold."""
    if b"mtime" in extended:
        seconds = extended[b"mtime"].partition(b".")[0]
        return 0 if seconds.startswith(b"-") else min(_decimal(seconds), LATEST_MTIME)
    return 0 if field[0] == _BASE_256_NEGATIVE else min(_number(field), LATEST_MTIME)


def _read_extension(stream: TarSource, tar_type: bytes, size: int) -> dict[bytes, bytes]:
    """Read the body of an extension header, and return what it says of the next entry."""
    if size > limits.TAR_HEADER_BYTES:
        raise _oversized_header()
    padding = -size % _RECORD_BYTES
    data = _read_exactly(stream, size + padding)[:size]
    if tar_type == _PAX:
        return _parse_pax(data)
    if tar_type == _GNU_LONG_NAME:
        return {b"path": _text(data)}
    if tar_type == _GNU_LONG_TARGET:
        return {b"linkpath": _text(data)}
    return {}  # Docker ignores global headers


def _parse_pax(data: bytes) -> dict[bytes, bytes]:
    """Return the values that matter here from a series of lines, each of which reads "LENGTH KEY=VALUE"."""
    values: dict[bytes, bytes] = {}
    sparse_map = []
    start, size = 0, len(data)
    while start < size and data[start]:
        digits = data[start : start + _MOST_DECIMAL_DIGITS].partition(b" ")[0]
        end = start + _decimal(digits)
        key, equals, value = data[start + len(digits) + 1 : end].partition(b"=")
        if not equals or end > size or not value.endswith(b"\n"):
            raise DamagedTarError("a PAX header is malformed")
        if key in (b"GNU.sparse.offset", b"GNU.sparse.numbytes"):  # sparse format 0.0 repeats these two keys
            sparse_map.append(value[:-1])
        elif value != b"\n" and key in _PAX_KEYS:
            values[key] = value[:-1]
        start = end
    if sparse_map:
        values[b"GNU.sparse.map"] = b",".join(sparse_map)
    return values


# The content of files.


def _content(
    stream: TarSource, header: bytes, tar_type: bytes, extended: dict[bytes, bytes], stored_size: int
) -> tuple[int, Iterable[Block]]:
    """Return a file's size and its blocks. `stored_size` is what it takes in the archive, so it leaves out holes."""
    if tar_type == _GNU_SPARSE_FILE:
        size = _number(header[_GNU_REAL_SIZE])
        return size, _sparse_content(stream, _read_gnu_map(stream, header), size, stored_size)

    real_size = extended.get(b"GNU.sparse.realsize") or extended.get(b"GNU.sparse.size")
    if real_size is None:
        if stored_size > BLOCK_SIZE:
            return stored_size, _read_blocks(stream, stored_size)
        return stored_size, [_read_exactly(stream, stored_size)] if stored_size else ()

    if extended.get(b"GNU.sparse.major") == b"1":
        sparse_map, map_size = _read_map_in_content(stream)
        stored_size -= map_size
    else:
        sparse_map = [_decimal(text) for text in extended.get(b"GNU.sparse.map", b"").split(b",") if text]
    size = _decimal(real_size)
    return size, _sparse_content(stream, sparse_map, size, stored_size)


def _read_blocks(stream: TarSource, size: int) -> Iterator[Block]:
    for remaining in range(size, 0, -BLOCK_SIZE):
        wanted = min(remaining, BLOCK_SIZE)
        block = stream.view(wanted)
        if len(block) < wanted:
            raise DamagedTarError(_CUT_SHORT)
        yield block


# Sparse files. A sparse map is a flat list of numbers: the offset and the length of each span that has data.


def _read_gnu_map(stream: TarSource, header: bytes) -> list[int]:
    """Return the map of GNU's old format, which starts in the header and may go on in further records."""
    fields, continues = header[_GNU_MAP], header[_GNU_MAP_CONTINUES]
    while continues:
        if len(fields) > limits.TAR_HEADER_BYTES:
            raise _oversized_header()
        record = _read_exactly(stream, _RECORD_BYTES)
        fields += record[_GNU_MORE_MAP]
        continues = record[_GNU_MORE_MAP_CONTINUES]
    starts = range(0, len(fields), _GNU_NUMBER_BYTES)
    return [_number(fields[start : start + _GNU_NUMBER_BYTES]) for start in starts if fields[start]]


def _read_map_in_content(stream: TarSource) -> tuple[list[int], int]:
    """Return the map of sparse format 1.0, and how many bytes it takes at the start of the file's content.

    It has one number on each line, and the first is the count of spans.
    """
    data = bytearray(_read_exactly(stream, _RECORD_BYTES))
    span_count = _decimal(bytes(data.partition(b"\n")[0]))
    lines_wanted = 1 + 2 * span_count
    lines_read = data.count(b"\n")
    while lines_read < lines_wanted:
        if len(data) > limits.TAR_HEADER_BYTES:
            raise _oversized_header()
        record = _read_exactly(stream, _RECORD_BYTES)
        data += record
        lines_read += record.count(b"\n")
    return [_decimal(line) for line in bytes(data).split(b"\n")[1:lines_wanted]], len(data)


def _sparse_content(stream: TarSource, sparse_map: Sequence[int], size: int, stored_size: int) -> Iterator[bytes]:
    """Check a sparse file's map against its sizes, and return its blocks."""
    starts, lengths = sparse_map[::2], sparse_map[1::2]
    spans = list(zip(starts, lengths))
    hole_starts = [0, *(start + length for start, length in spans)]
    hole_ends = [*starts, size]
    is_in_order = all(start <= end for start, end in zip(hole_starts, hole_ends))
    if len(starts) != len(lengths) or sum(lengths) != stored_size or not is_in_order:
        raise DamagedTarError("the map of a sparse file is malformed")
    return _read_sparse_blocks(stream, [*spans, (size, 0)])


def _read_sparse_blocks(stream: TarSource, spans: Sequence[tuple[int, int]]) -> Iterator[bytes]:
    """Yield the blocks of a file that has data in these spans, and zeros before each."""
    block = bytearray()
    position = 0
    for start, length in spans:
        for end, is_hole in ((start, True), (start + length, False)):
            while position < end:
                step = min(end - position, BLOCK_SIZE - len(block))
                position += step
                if is_hole and step == BLOCK_SIZE:
                    yield ZERO_BLOCK
                    continue
                block += bytes(step) if is_hole else _read_exactly(stream, step)
                if len(block) == BLOCK_SIZE:
                    yield bytes(block)
                    block.clear()
    if block:
        yield bytes(block)


# Fields.


def _read_exactly(stream: TarSource, size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise DamagedTarError(_CUT_SHORT)
    return data


def _text(field: bytes) -> bytes:
    """Return a field up to its first NUL byte."""
    return field.partition(b"\0")[0]


def _number(field: bytes) -> int:
    """Return the number in a field of a header, which is in octal or in base 256."""
    if field[0] == _BASE_256_POSITIVE:
        return int.from_bytes(field[1:], "big")
    digits = field.strip(b"\0 ")
    if digits.strip(b"01234567"):
        raise DamagedTarError("a tar header has a malformed number")
    return int(digits or b"0", 8)


def _decimal(text: bytes) -> int:
    """Return a number of a PAX header or of a sparse map."""
    if not text.isdigit() or len(text) > _MOST_DECIMAL_DIGITS:
        raise DamagedTarError("a PAX header has a malformed number")
    return int(text)


def _oversized_header() -> SifmanError:
    return SifmanError(f"a tar header is over the limit of {format_size(limits.TAR_HEADER_BYTES)}", code="over-limit")
