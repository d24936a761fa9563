"""The syntax of a Dockerfile: its lines become instructions, with their flags and here-documents. No file is read."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from sifman.base.errors import SifmanError
from sifman.base.limits import INSTRUCTIONS
from sifman.base.text import excerpt
from sifman.builder.dockerfile.faults import Faults, InstructionError
from sifman.builder.dockerfile.words import expand, split_words

_DEFAULT_ESCAPE = "\\"
_DIRECTIVE = re.compile(r"(?i)\s*#\s*(syntax|escape|check)\s*=\s*(.*?)\s*")
_TAKES_HERE_DOCUMENTS = re.compile(r"(?i)(onbuild\s+)?(run|copy|add)\s")
_HERE_DOCUMENT = re.compile(r"""[0-9]*<<(?P<dash>-?)(?P<name>(?:[^<>;|&()'"]|'[^']*'|"[^"]*")*)(?:[>;|&].*)?""")


@dataclass(frozen=True)
class HereDocument:
    """The lines that follow an instruction which has <<NAME."""

    name: str
    text: str
    """Its lines, without the tabs at their starts if it began with <<-NAME."""
    is_literal: bool
    """Whether the name was in quotes, so that variables are not filled in."""


@dataclass(frozen=True)
class Instruction:
    """One instruction, with its continued lines joined. Its variables are not filled in yet."""

    file: str
    line: int
    verb: str
    flags: Mapping[str, Sequence[str]]
    """The values of each flag, as they are written. A flag without one has the value "true"."""
    text: str
    """What follows the verb and the flags."""
    source: str
    """What follows the verb: the flags, the text, and the lines of any here-documents."""
    here_documents: Sequence[HereDocument] = ()
    escape: str = _DEFAULT_ESCAPE

    def __str__(self) -> str:
        return f"{self.location}: {self.summary}"

    @property
    def location(self) -> str:
        """The file and the line, as messages give them."""
        return f"{self.file}, line {self.line}"

    @property
    def summary(self) -> str:
        """The start of the instruction, without its flags."""
        return excerpt(" ".join([self.verb, *self.text.split()]), 100)

    @property
    def words(self) -> list[str]:
        """The words of the text, as they are written."""
        return split_words(self.text, self.escape)

    @property
    def json_words(self) -> list[str] | None:
        """The words of the JSON form, as in `CMD ["a", "b"]`. None if the text has the shell's form."""
        return json_words_of(self.text)

    def expand(self, text: str, variables: Mapping[str, str]) -> str:
        """Return a part of the instruction without its quotes and escapes, and with its variables filled in."""
        return expand(text, variables, self.escape)

    def flag(self, name: str, variables: Mapping[str, str]) -> str:
        """Return the expanded value of a flag, or "" if the instruction does not have it."""
        return self.expand(self.flags.get(name, [""])[-1], variables)

    def is_on(self, name: str, *, by_default: bool = False) -> bool:
        """Return the value of a flag that is on or off. It sees no variables."""
        value = self.flag(name, {})
        return is_true(value, f"--{name}") if value else by_default


def json_words_of(text: str) -> list[str] | None:
    """Return the words of a JSON list of texts, or None if the text is anything else."""
    with suppress(ValueError, RecursionError):
        words = json.loads(text)
        if isinstance(words, list) and all(isinstance(word, str) for word in words):
            return words
    return None


def is_true(value: str, option: str) -> bool:
    """Return the value of a flag or an option that is on or off. "" is off. An error calls it `option`."""
    if value.lower() not in ("", "true", "false", "1", "0"):
        raise InstructionError(f"{option} is true or false, not '{excerpt(value)}'")
    return value.lower() in ("true", "1")


def parse_dockerfile(text: str, file: str, faults: Faults) -> list[Instruction]:
    """Return the instructions of a Dockerfile, which messages call `file`. Those with `faults` are left out."""
    lines = text.split("\n")
    escape = _escape_of(lines, faults)
    unread = list(enumerate(lines, 1))[::-1]
    instructions: list[Instruction] = []
    while unread:
        number, joined = _take_joined_line(unread, escape)
        if joined:
            with faults.noting(number):
                instructions.append(_parse_instruction(joined, unread, file=file, line=number, escape=escape))
        if len(instructions) > INSTRUCTIONS:
            raise SifmanError(f"{file} is over the limit of {INSTRUCTIONS} instructions", code="over-limit")
    return instructions


def parse_trigger(text: str, cause: Instruction) -> Instruction:
    """Return the instruction that ONBUILD has recorded. It counts as standing in the line of `cause`."""
    unread = list(enumerate(text.split("\n")))[::-1]
    _, joined = _take_joined_line(unread, _DEFAULT_ESCAPE)
    if not joined:
        raise InstructionError("an ONBUILD trigger is empty")
    trigger = _parse_instruction(joined, unread, file=cause.file, line=cause.line, escape=cause.escape)
    if trigger.verb in ("FROM", "ONBUILD", "MAINTAINER"):
        raise InstructionError(f"{trigger.verb} cannot follow ONBUILD")
    return trigger


def _escape_of(lines: Sequence[str], faults: Faults) -> str:
    """Return the escape character. Directives count only at the very top of the file."""
    for number, line in enumerate(lines, 1):
        directive = _DIRECTIVE.fullmatch(line)
        if not directive:
            break
        if directive[1].lower() == "escape":
            with faults.noting(number):
                if directive[2] not in ("\\", "`"):
                    raise InstructionError(f"the escape character is \\ or `, not '{excerpt(directive[2])}'")
                return directive[2]
    return _DEFAULT_ESCAPE


def _take_joined_line(unread: list[tuple[int, str]], escape: str) -> tuple[int, str]:
    """Take one instruction's lines off the stack, and return the first one's number and their joined text.

    Comments and empty lines may lie inside it. The text is empty if nothing else is left.
    """
    parts, first_number = [], 0
    while unread:
        number, line = unread.pop()
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        first_number = first_number or number
        if not line.rstrip(" \t").endswith(escape):
            parts.append(line)
            break
        parts.append(line.rstrip(" \t")[:-1])
    return first_number, "".join(parts).strip()


def _parse_instruction(joined: str, unread: list[tuple[int, str]], *, file: str, line: int, escape: str) -> Instruction:
    verb = joined.split()[0]
    source = text = joined.removeprefix(verb).lstrip()
    flags: dict[str, list[str]] = {}
    for word in split_words(source, escape):
        if not re.match(r"--[a-z]", word):
            break
        name, equals, value = word[2:].partition("=")
        flags.setdefault(name, []).append(value if equals else "true")
        text = text.removeprefix(word).lstrip()
    instruction = Instruction(
        file=file, line=line, verb=verb.upper(), flags=flags, text=text, source=source, escape=escape
    )
    if not _TAKES_HERE_DOCUMENTS.match(joined) or instruction.json_words is not None:
        return instruction

    documents = []
    for name, has_dash, is_spaced in _here_document_starts(instruction.words):
        taken = _take_here_document(unread, name, has_dash=has_dash)
        if taken:
            documents.append(taken[0])
            source += "".join(f"\n{raw_line}" for raw_line in taken[1])
        elif not is_spaced:  # with a space, it may be a shift, as in $(( 1 << bits ))
            unread.clear()  # they were meant as its text, and would only give more faults
            raise InstructionError(f"no line ends the here-document <<{excerpt(name)}")
    return replace(instruction, source=source, here_documents=documents)


def _here_document_starts(words: Sequence[str]) -> Iterator[tuple[str, bool, bool]]:
    """Yield the name of each here-document as it is written, and whether a dash and a space stand before it."""
    for word, next_word in zip(words, [*words[1:], ""]):
        is_spaced = bool(re.fullmatch(r"[0-9]*<<-?", word))
        start = _HERE_DOCUMENT.fullmatch(word + next_word if is_spaced else word)
        if start and start["name"]:
            yield start["name"], bool(start["dash"]), is_spaced


def _take_here_document(
    unread: list[tuple[int, str]], written_name: str, *, has_dash: bool
) -> tuple[HereDocument, list[str]] | None:
    """Take a here-document off the stack, and return it with its lines as written. None if no line ends it."""
    name = re.sub(r"""['"\\]""", "", written_name)
    raw_lines: list[str] = []
    lines: list[str] = []
    for _, raw_line in reversed(unread):
        line = raw_line.lstrip("\t") if has_dash else raw_line
        if line.rstrip() == name:  # Docker allows no space after it, but nobody can see one
            del unread[-len(lines) - 1 :]
            return HereDocument(name=name, text="".join(lines), is_literal=name != written_name), [*raw_lines, name]
        raw_lines.append(raw_line)
        lines.append(f"{line}\n")
    return None
