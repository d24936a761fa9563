"""Typed access to one table of a TOML file that a user wrote. Every mismatch is an error that names the key."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.limits import SHORT_FILE_BYTES
from sifman.base.log import warn_once
from sifman.base.text import excerpt, nearest
from sifman.base.textfile import read_text, with_plain_spaces
from sifman.base.toml import location_of, parse_toml


class TomlTable:
    """A table whose values are checked as they are read. Its keys may be written in any letter case.

    `place` starts each message, and names the file and the table. `code` is that of the errors. `synonyms` has the key
    that each other word stands for. `locate` returns the start of a message about a key, with its line.
    """

    def __init__(
        self,
        fields: Mapping[str, object],
        place: str,
        code: str,
        *,
        synonyms: Mapping[str, str] | None = None,
        locate: Callable[[str], str] | None = None,
    ) -> None:
        self.written = fields
        """The fields under the keys that the file has."""
        self.place = place
        self._code = code
        self._synonyms = synonyms or {}
        self._locate = locate
        self._spellings = {self._meaning_of(key): key for key in fields}

    @classmethod
    def read(
        cls, file: Path, code: str, *, most_bytes: int = SHORT_FILE_BYTES, synonyms: Mapping[str, str] | None = None
    ) -> TomlTable:
        """Return the table at the top of a file, in which a no-break space is a space, even within quotes."""
        text = with_plain_spaces(read_text(file, most_bytes=most_bytes))
        locate = partial(location_of, text=text, file=file)
        return cls(parse_toml(text, file), str(file), code, synonyms=synonyms, locate=locate)

    # Checking the keys.

    def warn_of_unknown_keys(self, known: Sequence[str]) -> None:
        """Warn of each key that is not known, for a file that a newer sifman may read too."""
        for key, suggestion in self._unknown_keys(known):
            warn_once(f"{self.location(key)}ignored the unknown key '{excerpt(key)}'; the nearest is '{suggestion}'")

    def refuse_unknown_keys(self, known: Sequence[str]) -> None:
        """Raise an error for a key that is not known, for a file in which a misspelt key would do harm."""
        for key, suggestion in self._unknown_keys(known):
            raise self.invalid(f"there is no key '{excerpt(key)}'; the nearest is '{suggestion}'", key=key)

    def warn_of_repeated_keys(self) -> None:
        """Warn of each key that is ignored, because a later one is another spelling of it."""
        for key, later in self._repeated_keys():
            warn_once(f"{self.location(key)}ignored '{excerpt(key)}', because '{excerpt(later)}' is the same key")

    def refuse_repeated_keys(self) -> None:
        """Raise an error for a key that has two spellings, for a file in which the loss of one would do harm."""
        for key, later in self._repeated_keys():
            raise self.invalid(f"'{excerpt(key)}' and '{excerpt(later)}' are the same key", "one of them", key=key)

    # Reading the values.

    def raw(self, key: str, default: object = None) -> object:
        """Return a value as TOML has it, or `default` if the key is missing."""
        return self.written[self._spellings[key]] if key in self._spellings else default

    def text(self, key: str) -> str:
        """Return a text without the space around it. A missing one is empty."""
        return self.exact_text(key).strip()

    def exact_text(self, key: str, default: str = "") -> str:
        """Return a text with any space around it, or `default` if the key is missing."""
        value = self.raw(key, default)
        if not _is_text(value):
            raise self.mismatch(key, "text in quotes")
        return str(value)

    def texts(self, key: str) -> tuple[str, ...]:
        """Return a list of texts. One text may stand for a list of one, and a missing list is empty."""
        value = self.raw(key, [])
        entries = value if isinstance(value, list) else [value]
        if not all(map(_is_text, entries)):
            raise self.mismatch(key, 'a list such as ["one", "two"]')
        return tuple(str(entry).strip() for entry in entries)

    def words(self, key: str) -> list[str]:
        """Return what `texts` does, but for a command line: spaces stay, and a number in the list becomes text."""
        value = self.raw(key, [])
        entries = [value] if isinstance(value, str) else value
        if not isinstance(entries, list) or not all(map(_is_single_value, entries)):
            raise self.mismatch(key, 'a list such as ["one", "two"]')
        return [str(entry) for entry in entries]

    def flag(self, key: str) -> bool:
        """Return a value that is true or false. A missing one is false."""
        value = self.raw(key, False)
        if not isinstance(value, bool):
            raise self.mismatch(key, "true or false, without quotes")
        return value

    def number(self, key: str, *, least: int, most: int) -> int | None:
        """Return a whole number within these bounds, or None if the key is missing."""
        value = self.raw(key)
        if value is None:
            return None
        if type(value) is not int or not least <= value <= most:
            raise self.mismatch(key, f"a number from {least} to {most}, without quotes or a decimal point")
        return value

    def variables(self, key: str) -> dict[str, str]:
        """Return a table of variables, with each number, date or flag in it as text. A missing one is empty."""
        value = self.raw(key, {})
        if not isinstance(value, dict) or not all(map(_is_single_value, value.values())):
            raise self.mismatch(key, 'a table such as { SEED = "1" }')
        return {name: str(text).lower() if isinstance(text, bool) else str(text) for name, text in value.items()}

    def section(self, key: str) -> TomlTable:
        """Return a table within this one. A missing one is empty."""
        value = self.raw(key, {})
        if not isinstance(value, dict):
            raise self.mismatch(key, f"a section, which starts with the line [{key}]")
        return TomlTable(value, self.place, self._code, locate=self._locate)

    # Naming the place of a fault.

    def location(self, key: str) -> str:
        """Return the start of a message about a key: the file, and the table or the line."""
        written_key = key if key in self.written else self._spellings.get(key, key)
        return self._locate(written_key) if self._locate else f"{self.place}: "

    def mismatch(self, key: str, expected: str) -> SifmanError:
        """Return the error for a wrong value. `expected` ends the sentence "KEY should be ..."."""
        written_key = self._spellings.get(key, key)
        return self.invalid(f"'{excerpt(written_key)}' should be {expected}", key=written_key)

    def invalid(self, problem: str, hint: str | None = None, *, key: str | None = None) -> SifmanError:
        """Return the error for a problem with this table, or with one of its keys."""
        location = f"{self.place}: " if key is None else self.location(key)
        return SifmanError(location + problem, hint, code=self._code)

    @contextmanager
    def blamed(self, key: str | None = None) -> Iterator[None]:
        """Make an error about a value that was read from this table name the table, or the line of `key`."""
        try:
            yield
        except SifmanError as error:
            raise self.invalid(str(error), error.hint, key=key) from error

    def _meaning_of(self, written_key: str) -> str:
        return self._synonyms.get(written_key.lower(), written_key.lower())

    def _unknown_keys(self, known: Sequence[str]) -> Iterator[tuple[str, str]]:
        """Yield each key that is not known, with the known one that is nearest to it."""
        for key in self.written:
            if self._meaning_of(key) not in known:
                yield key, nearest(key.lower(), known, 1, cutoff=0)[0]

    def _repeated_keys(self) -> Iterator[tuple[str, str]]:
        """Yield each key that does not count, with the later spelling of it that does."""
        for key in self.written:
            last_spelling = self._spellings[self._meaning_of(key)]
            if last_spelling != key:
                yield key, last_spelling


def _is_text(value: object) -> bool:
    return isinstance(value, str) and "\0" not in value


def _is_single_value(value: object) -> bool:
    return not isinstance(value, (list, dict)) and "\0" not in str(value)
