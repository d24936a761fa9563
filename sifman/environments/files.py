"""The project's files as one sync sees them: each is noted when it is read, and edits wait until all has worked."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.files import flush, hash_of_file, replacing, sha256_hex
from sifman.base.json_object import JsonObject
from sifman.base.text import excerpt
from sifman.base.textfile import encoded_like, read_text
from sifman.base.toml import parse_toml, with_plain_layout


def toml_tables(text: str, file: Path) -> JsonObject:
    """Return the tables of a TOML text, whose values are checked as they are read."""
    return JsonObject(dict(parse_toml(text, file)), str(file))


def toml_document(text: str, file: Path) -> Any:
    """Return a TOML text as tables that can be edited, and written back with their comments and layout."""
    try:
        return tomlkit.parse(with_plain_layout(text))
    except TOMLKitError as error:
        raise SifmanError(f"{file} cannot be edited: {excerpt(str(error))}", code="invalid-toml") from error


class ProjectFiles:
    """Reads files, and keeps the hash that each had before it was read. A later start compares those."""

    def __init__(self) -> None:
        self.hashes: dict[str, str] = {}
        self._edits: dict[Path, str] = {}

    def read(self, file: Path) -> str:
        """Return a file's text, with any edit that is not saved yet."""
        self.watch(file)
        return self._edits[file] if file in self._edits else read_text(file)

    def read_if_there(self, file: Path) -> str:
        """Return a file's text, or "" if there is no such file."""
        self.watch(file)
        return self.read(file) if file.is_file() else ""

    def tables(self, file: Path) -> JsonObject:
        """Return the tables of a TOML file. One that does not exist has none."""
        return toml_tables(self.read_if_there(file), file)

    def watch(self, file: Path) -> None:
        """Note a file that something else is about to read."""
        if str(file) not in self.hashes:
            self.hashes[str(file)] = hash_of_file(file)

    def note_written(self, file: Path) -> None:
        """Note the new content of a file that this sync has written itself."""
        self.hashes[str(file)] = hash_of_file(file)

    def edit(self, file: Path, text: str) -> None:
        """Let a file, which need not exist, have another text from now on. Nothing is written before it is saved."""
        self.watch(file)
        self._edits[file] = text

    def save_edits(self) -> None:
        """Write the edited files, in the order in which they were first edited."""
        with self.saving_edits():
            pass

    @contextmanager
    def saving_edits(self) -> Iterator[None]:
        """Write the edited files as drafts, which take their places after the block unless that fails.

        Each keeps its mode, its encoding and its line ends, and a link stays a link. On a full disk none is changed.
        """
        hashes = {}
        with ExitStack() as drafts:
            for file, text in reversed(self._edits.items()):
                drafts.enter_context(wrap_os_error(f"write {file}"))
                hashes[str(file)] = _write_draft(Path(os.path.realpath(file)), text, drafts)
            for file in self._edits:
                self._require_unchanged(file)
            yield
        self.hashes |= hashes
        self._edits.clear()

    def _require_unchanged(self, file: Path) -> None:
        """Refuse to save over what the user has written since the file was read. A sync can take minutes."""
        if hash_of_file(file) != self.hashes[str(file)]:
            raise SifmanError(
                f"{file} was changed while sifman worked, so it is left as it is",
                "the command again",
                code="file-changed",
            )


def _write_draft(target: Path, text: str, drafts: ExitStack) -> str:
    """Write the file that replaces `target` when `drafts` is closed, and return the hash of its content."""
    if target.exists():
        content = encoded_like(target.read_bytes(), text)
        draft = drafts.enter_context(replacing(target, mode=target.stat().st_mode & 0o777, exact=True))
    else:
        content = text.encode()
        draft = drafts.enter_context(replacing(target))
    draft.write(content)
    flush(draft)
    return sha256_hex(content)
