"""Flags and their meanings, and splitting a command line into them as Apptainer, Docker and click all do."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import click

from sifman.base.errors import SifmanError
from sifman.base.text import excerpt

Meaning = Callable[["Given"], Sequence[str]]
"""Returns sifman's own words for a flag, or raises the flag's refusal."""


@dataclass(frozen=True)
class Flag:
    """A flag that a command knows."""

    name: str
    """The last of its spellings, which is the long one."""
    takes_value: bool
    meaning: Meaning


Flags = Mapping[str, Flag]
"""The flags of one command, keyed by each of their spellings."""


@dataclass(frozen=True)
class Given:
    """A flag as it stands on a command line."""

    flag: Flag
    spelling: str
    value: str = ""
    has_value: bool = False
    """Whether there is a value, even an empty one. A switch can have one too, as in `--rm=false`."""

    @property
    def is_switched_off(self) -> bool:
        """Whether this is a switch with a false value, which asks for nothing."""
        return self.has_value and not self.flag.takes_value and self.value.lower() in ("0", "f", "false")

    def refusal(self, reason: str, hint: str | None = None) -> SifmanError:
        """Return the error for a flag that cannot be honoured."""
        typed = f"{self.spelling} {excerpt(self.value)}" if self.flag.takes_value else self.spelling
        return SifmanError(f"{typed}: {reason}", hint, code="foreign-flag")


@dataclass(frozen=True)
class Line:
    """The words after a verb, as its flags and the other words."""

    flags: Sequence[Given]
    operands: Sequence[str]

    def values(self, *names: str) -> list[str]:
        """Return the value of each flag that has one of these names. A switch that is on counts with an empty one."""
        return [given.value for given in self.flags if given.flag.name in names and not given.is_switched_off]

    def in_own_words(self) -> list[str]:
        """Return what the flags mean, as flags of sifman."""
        meant = (given for given in self.flags if given.flag.meaning is as_typed or not given.is_switched_off)
        return [word for given in meant for word in given.flag.meaning(given)]


def as_typed(given: Given) -> list[str]:
    """Return a flag unchanged. This is the meaning of sifman's own flags, and of those that click is to reject."""
    if given.flag.takes_value:
        return [given.spelling, given.value]
    return [f"{given.spelling}={given.value}" if given.has_value else given.spelling]


def declare(meaning: Meaning, *declarations: str) -> dict[str, Flag]:
    """Return flags that have one meaning. Each is declared as in a manual: "--rm", or "-v --volume SRC:DST"."""
    flags: dict[str, Flag] = {}
    for declaration in declarations:
        spellings = [word for word in declaration.split() if word.startswith("-")]
        flag = Flag(name=spellings[-1], takes_value=not declaration.endswith(spellings[-1]), meaning=meaning)
        flags |= dict.fromkeys(spellings, flag)
    return flags


def read_line(words: Sequence[str], flags: Flags, *, has_command: bool, unknown: Meaning = as_typed) -> Line:
    """Return the flags and the operands among some words. An `unknown` flag is taken for a switch.

    If the line `has_command`, its first operand is an image, and all that follows belongs to the program in it.
    """
    given: list[Given] = []
    operands: list[str] = []
    remaining = iter(words)
    for word in remaining:
        if word == "--":
            break
        if word == "-" or not word.startswith("-"):
            operands.append(word)
            if has_command:
                break
            continue
        for spelling, value in _spellings_in(word, flags):
            flag = flags.get(spelling) or Flag(name=spelling, takes_value=False, meaning=unknown)
            if value is None and flag.takes_value and (value := next(remaining, None)) is None:
                raise click.UsageError(f"{spelling} needs a value", click.get_current_context(silent=True))
            given.append(Given(flag=flag, spelling=spelling, value=value or "", has_value=value is not None))
    return Line(flags=given, operands=[*operands, *remaining])


def _spellings_in(word: str, flags: Flags) -> list[tuple[str, str | None]]:
    """Return the flags in one word, such as `-itv/data`, each with the value that the word itself gives it."""
    if word.startswith("--"):
        spelling, equals, value = word.partition("=")
        return [(spelling, value if equals else None)]
    spellings: list[tuple[str, str | None]] = []
    for end, letter in enumerate(word[1:], start=2):
        spelling, rest = f"-{letter}", word[end:]
        if rest and (rest.startswith("=") or (spelling in flags and flags[spelling].takes_value)):
            return [*spellings, (spelling, rest.removeprefix("="))]
        spellings.append((spelling, None))
    return spellings
