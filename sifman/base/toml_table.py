"""Typed access to one table of a TOML file that a user wrote. Every mismatch is an error that names the key."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from sifman.base.errors import SifmanError
from sifman.base.log import warn_once
from sifman.base.text import excerpt, nearest


class TomlTable:
    """A table whose values are checked as they are read. Its keys may be written in any letter case.

    `place` starts each message, and names the file and the table. `code` is that of the errors.
    """

    def __init__(self, fields: Mapping[str, object], place: str, code: str) -> None:
        self._written_keys = list(fields)
        self._fields = {key.lower(): value for key, value in fields.items()}
        self.place = place
        self._code = code

    def warn_of_unknown_keys(self, known: Sequence[str]) -> None:
        """Warn of each key that is not known, for a file that a newer sifman may read too."""
        for key, suggestion in self._unknown_keys(known):
            warn_once(f"{self.place}: ignored the unknown key '{excerpt(key)}'; the nearest is '{suggestion}'")

    def refuse_unknown_keys(self, known: Sequence[str]) -> None:
        """Raise an error for a key that is not known, for a file in which a misspelt key would do harm."""
        for key, suggestion in self._unknown_keys(known):
            raise self.invalid(f"there is no key '{excerpt(key)}'; the nearest is '{suggestion}'")

    def raw(self, key: str) -> object:
        """Return a value as TOML has it, or None if the key is missing."""
        return self._fields.get(key)

    def text(self, key: str) -> str:
        """Return a text without the space around it. A missing one is empty."""
        value = self._fields.get(key, "")
        if not _is_text(value):
            raise self.invalid(f"'{key}' should be text in quotes")
        return str(value).strip()

    def texts(self, key: str) -> tuple[str, ...]:
        """Return a list of texts. One text may stand for a list of one, and a missing list is empty."""
        value = self._fields.get(key, [])
        entries = value if isinstance(value, list) else [value]
        if not all(map(_is_text, entries)):
            raise self.invalid(f'\'{key}\' should be a list such as ["one", "two"]')
        return tuple(str(entry).strip() for entry in entries)

    def flag(self, key: str) -> bool:
        """Return a value that is true or false. A missing one is false."""
        value = self._fields.get(key, False)
        if not isinstance(value, bool):
            raise self.invalid(f"'{key}' should be true or false, without quotes")
        return value

    def variables(self, key: str) -> dict[str, str]:
        """Return a table of variables, with each number or flag in it as text. A missing one is empty."""
        value = self._fields.get(key, {})
        if not isinstance(value, dict) or not all(
            _is_text(it) or isinstance(it, (int, float)) for it in value.values()
        ):
            raise self.invalid(f"'{key}' should be a table such as {{ SEED = \"1\" }}")
        return {name: str(text).lower() if isinstance(text, bool) else str(text) for name, text in value.items()}

    def invalid(self, problem: str, hint: str | None = None) -> SifmanError:
        """Return the error for a problem with this table."""
        return SifmanError(f"{self.place}: {problem}", hint, code=self._code)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Make an error about a value that was read from this table name the table."""
        try:
            yield
        except SifmanError as error:
            raise self.invalid(str(error), error.hint) from error

    def _unknown_keys(self, known: Sequence[str]) -> Iterator[tuple[str, str]]:
        """Yield each key that is not known, with the known one that is nearest to it."""
        for key in self._written_keys:
            if key.lower() not in known:
                yield key, nearest(key.lower(), known, 1, cutoff=0)[0]


def _is_text(value: object) -> bool:
    return isinstance(value, str) and "\0" not in value
