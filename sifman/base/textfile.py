"""Reading text files as people save them: with a byte-order mark, in UTF-16, with any line ends."""

from __future__ import annotations

import codecs
from pathlib import Path
from typing import BinaryIO

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.limits import TEXT_FILE_BYTES
from sifman.base.text import format_size

_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_BLOCK_BYTES = 64 << 10


def read_text(file: Path, *, most_bytes: int = TEXT_FILE_BYTES) -> str:
    """Return the text of a file that a user wrote, with plain newlines and no byte-order mark.

    A file is refused if it is too large, is neither UTF-8 nor UTF-16, or has git's conflict markers.
    """
    with wrap_os_error(f"read {file}"), open(file, "rb") as stream:
        data = read_start(stream, most_bytes + 1)
    if len(data) > most_bytes:
        raise SifmanError(
            f"{file} is over the limit of {format_size(most_bytes)} for a file of its kind",
            "check that it is the right file",
            code="over-limit",
        )
    text = with_plain_newlines(_decode(data, file).removeprefix("\N{BYTE ORDER MARK}"))
    _refuse_merge_conflict(text, file)
    return text


def read_start(stream: BinaryIO, size: int) -> bytes:
    """Return the first `size` bytes of a stream. A plain `read` reserves that much memory, however few there are."""
    data = bytearray()
    while block := stream.read(min(_BLOCK_BYTES, size - len(data))):
        data += block
        if len(block) < _BLOCK_BYTES:  # a terminal would wait for a second end of input
            break
    return bytes(data)


def with_plain_newlines(text: str) -> str:
    """Return the text with a newline in the place of each line end of Windows, and of each bare carriage return."""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def with_plain_spaces(text: str) -> str:
    """Return the text with a space for each no-break space, which comes with lines that are copied from a web page."""
    return text.replace("\N{NO-BREAK SPACE}", " ")


def encoded_like(original: bytes, text: str) -> bytes:
    """Return a file's new text with the encoding, the byte-order mark and the line ends of its `original` content."""
    encoding = "utf-8-sig" if original.startswith(codecs.BOM_UTF8) else _encoding_of(original)
    original_text = original.decode(encoding)
    line_end = next((end for end in ("\r\n", "\n", "\r") if end in original_text), "\n")
    return text.replace("\n", line_end).encode(encoding)


def _encoding_of(data: bytes) -> str:
    return "utf-16" if data.startswith(_UTF16_MARKS) else "utf-8"


def _decode(data: bytes, file: Path) -> str:
    try:
        text = data.decode(_encoding_of(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SifmanError(
            f"{file}, line {line}: the text is not UTF-8", "save the file as UTF-8", code="not-utf-8"
        ) from error
    if "\0" in text:
        raise SifmanError(f"{file} is not a text file: it has NUL bytes", "save the file as UTF-8", code="not-text")
    return text


def _refuse_merge_conflict(text: str, file: Path) -> None:
    before, opening, after = f"\n{text}".partition("\n<<<<<<< ")
    if opening and "\n>>>>>>> " in after.partition("\n=======")[2]:
        line = before.count("\n") + 1
        raise SifmanError(
            f"{file}, line {line}: the file has git's conflict markers",
            "finish the merge, and remove the markers",
            code="merge-conflict",
        )
