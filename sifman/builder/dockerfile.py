"""The syntax of a Dockerfile: its instructions, and the words in them as Docker's own lexer gives them."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from sifman.base.errors import SifmanError
from sifman.base.text import excerpt

_VARIABLE = r"\$\{(?:[^{}]|\{[^{}]*\})*\}|\$\w+"
_TOKEN = re.compile(
    r"\\(?P<escaped>.)"
    r"|'(?P<single_quoted>[^']*)'"
    r'|"(?P<double_quoted>(?:[^"\\]|\\.)*)"'
    rf"|(?P<variable>{_VARIABLE})"
    r"|(?P<space>\s+)"
    r"|(?P<other>.)",
    re.DOTALL,
)
_IN_DOUBLE_QUOTES = re.compile(rf'\\(?P<escaped>["$\\])|(?P<variable>{_VARIABLE}|\$\{{)')
_EXPANSION = re.compile(
    r"\$(?P<bare_name>\w+)|\$\{(?P<name>\w+)(?:(?P<colon>:?)(?P<operator>[-+?])(?P<operand>.*))?\}",
    re.DOTALL,
)
_BACKTICK_DIRECTIVE = re.compile(r"(?i)(?:\s*#\s*\w+\s*=.*\n)*?\s*#\s*escape\s*=\s*`")


@dataclass(frozen=True)
class Instruction:
    """One instruction, with its continued lines joined. Its variables are not filled in yet."""

    location: str
    """The file and the line, as messages give them."""
    verb: str
    flags: Mapping[str, str]
    text: str
    """What follows the verb and the flags."""

    def __str__(self) -> str:
        return f"{self.location}: {excerpt(f'{self.verb} {self.text}', 100)}"

    def invalid(self, cause: str, hint: str | None = None) -> SifmanError:
        """Return the error for an instruction that is wrong."""
        return SifmanError(f"{self.location}: {cause}", hint, code="invalid-recipe")

    def unsupported(self, cause: str, hint: str | None = None) -> SifmanError:
        """Return the error for an instruction that Docker may build, but sifman cannot."""
        return SifmanError(f"{self.location}: {cause}", hint, code="unsupported-recipe")

    @property
    def json_words(self) -> list[str] | None:
        """The words of the JSON form, as in `CMD ["a", "b"]`. None if the text has the shell's form."""
        with suppress(ValueError, RecursionError):
            words = json.loads(self.text)
            if isinstance(words, list) and all(isinstance(word, str) for word in words):
                return words
        return None

    def expanded_words(self, variables: Mapping[str, str]) -> list[str]:
        """Return the words of the text, each expanded. A space in a variable's value does not split a word."""
        return [self.expand(word, variables) for word in split_words(self.text)]

    def expand(self, text: str, variables: Mapping[str, str]) -> str:
        """Return a part of the instruction without its quotes and escapes, and with its variables filled in."""

        def expand_in_double_quotes(token: re.Match[str]) -> str:
            return token["escaped"] or self._value_of(token["variable"], variables)

        def expand_token(token: re.Match[str]) -> str:
            if token["other"] in ("'", '"'):
                raise self.invalid(f"a {token['other']} is not closed in {excerpt(text)}")
            if token["other"] == "$" and text.startswith("{", token.end()):
                raise self.invalid(f"a brace is not closed in {excerpt(text)}")
            if token["variable"]:
                return self._value_of(token["variable"], variables)
            if token["double_quoted"] is not None:
                return _IN_DOUBLE_QUOTES.sub(expand_in_double_quotes, token["double_quoted"])
            if token["single_quoted"] is not None:
                return token["single_quoted"]
            return token["escaped"] or token[0]

        return _TOKEN.sub(expand_token, text)

    def _value_of(self, expression: str, variables: Mapping[str, str]) -> str:
        """Return the value of $NAME or ${NAME}, or of one of the forms with `-`, `+` or `?`."""
        match = _EXPANSION.fullmatch(expression)
        if not match:
            raise self.unsupported(
                f"sifman cannot expand {excerpt(expression)}",
                "${NAME}, ${NAME:-DEFAULT} or ${NAME:+OTHER}",
            )
        name, operator, operand = match["bare_name"] or match["name"], match["operator"], match["operand"]
        value = variables.get(name)
        is_set = bool(value) if match["colon"] else value is not None
        if operator == "?" and not is_set:
            raise self.invalid(f"{name} has no value: {excerpt(operand)}", f"--build-arg {name}=VALUE")
        if operator == "+":
            return self.expand(operand, variables) if is_set else ""
        if operator == "-" and not is_set:
            return self.expand(operand, variables)
        return value or ""


def split_words(text: str) -> list[str]:
    """Return the words of a text as they are written. A space in quotes or after a backslash does not split."""
    words = [""]
    for token in _TOKEN.finditer(text):
        if token["space"]:
            words.append("")
        else:
            words[-1] += token[0]
    return [word for word in words if word]


def parse_instructions(text: str, file: str) -> Iterator[Instruction]:
    """Yield the instructions of a Dockerfile. `file` is what messages call it."""
    if directive := _BACKTICK_DIRECTIVE.match(text):
        line_number = directive[0].count("\n") + 1
        raise SifmanError(
            f"{file}, line {line_number}: sifman takes only the backslash for an escape",
            code="unsupported-recipe",
        )
    for line_number, line in _joined_lines(text):
        yield _parse_instruction(line, f"{file}, line {line_number}")


def _joined_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield the number of each instruction's first line, and its text. Comments and empty lines may lie inside it."""
    joined, first_number = "", 0
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        first_number = first_number or number
        if backslash := re.search(r"\\[ \t]*$", line):
            joined += line[: backslash.start()]
        else:
            yield first_number, (joined + line).strip()
            joined, first_number = "", 0
    if joined.strip():  # the last line ends in a backslash
        yield first_number, joined.strip()


def _parse_instruction(line: str, location: str) -> Instruction:
    verb = line.split()[0]
    text = line.removeprefix(verb).lstrip()
    flags = {}
    while flag := re.match(r"--([a-z-]+)(?:=(\S*))?(?:\s+|$)", text):
        flags[flag[1]] = flag[2] or ""
        text = text[flag.end() :]
    return Instruction(location=location, verb=verb.upper(), flags=flags, text=text)
