"""The project's files as one sync sees them: each is noted when it is read, and edits wait until all has worked."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.files import hash_of_file, replacing
from sifman.base.text import excerpt
from sifman.base.textfile import encoded_like, read_text
from sifman.base.toml import parse_toml, with_plain_layout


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

    def tables(self, file: Path) -> Mapping[str, Any]:
        """Return the tables of a TOML file. One that does not exist has none."""
        return parse_toml(self.read_if_there(file), file)

    def watch(self, file: Path) -> None:
        """Note a file that something else is about to read."""
        if str(file) not in self.hashes:
            self.hashes[str(file)] = hash_of_file(file)

    def note_written(self, file: Path) -> None:
        """Note the new content of a file that this sync has written itself."""
        self.hashes[str(file)] = hash_of_file(file)

    def edit(self, file: Path, text: str) -> None:
        """Let a file have another text from now on. Nothing is written before `save_edits`."""
        self._edits[file] = text

    def save_edits(self) -> None:
        """Write the edited files. Each keeps its mode, its encoding and its line ends, and a link stays a link."""
        for file, text in self._edits.items():
            target = Path(os.path.realpath(file))
            with wrap_os_error(f"write {file}"):
                content = encoded_like(target.read_bytes(), text)
                with replacing(target, mode=target.stat().st_mode & 0o777, exact=True) as output:
                    output.write(content)
            self.note_written(file)
        self._edits.clear()
