"""The words of an instruction: splitting them, and expanding their quotes, escapes and variables as BuildKit does."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cache

from sifman.base.limits import TEXT_FILE_BYTES
from sifman.base.text import excerpt, format_size
from sifman.builder.dockerfile.faults import InstructionError

_NAME = re.compile(r"[0-9]+|[-@*#?$!]|\w+")
"""A variable's name. Like a shell, BuildKit also takes $1 and $$ for variables, which then have no value."""
_OPERATOR = re.compile(r"\}|:?[-+?]|##?|%%?|//?")
_MOST_NESTING = 50


def split_words(text: str, escape: str, separators: str = r"\s") -> list[str]:
    """Return the words of a text as they are written. A separator in quotes, in ${...} or after `escape` stays."""
    return _word_pattern(escape, separators).findall(text)


@cache
def _word_pattern(escape: str, separators: str) -> re.Pattern[str]:
    mark = re.escape(escape)
    pieces = (
        rf"{mark}.",
        r"'[^']*'",
        rf'"(?:[^"{mark}]|{mark}.)*"',
        r"\$\{(?:[^{}]|\{[^{}]*\})*\}",
        f"[^{separators}]",
    )
    return re.compile(f"(?:{'|'.join(pieces)})+", re.DOTALL)


def expand(text: str, variables: Mapping[str, str], escape: str, *, keeps_quotes: bool = False) -> str:
    """Return a text without its quotes and escapes, and with its variables filled in.

    With `keeps_quotes`, as in a here-document, a quote is a character like any other.
    """
    return _Expansion(text, variables, escape, quotes="" if keeps_quotes else "'\"").read_until("")


class _Expansion:
    """Reads one text from its start to its end."""

    def __init__(self, text: str, variables: Mapping[str, str], escape: str, *, quotes: str) -> None:
        self._text = text
        self._variables = variables
        self._escape = escape
        self._quotes = quotes
        self._position = 0
        self._depth = 0
        self._filled_size = 0

    def read_until(self, stops: str, *, is_pattern: bool = False) -> str:
        """Return the expanded text before the next of the characters `stops`, which is left to be read.

        A pattern keeps its escapes, as backslashes, because they tell a wildcard from a plain character.
        """
        result = []
        while (letter := self._peek()) and letter not in stops:
            self._position += 1
            if letter == "$":
                result.append(self._read_variable())
            elif letter == self._escape:
                result.append("\\" + self._take() if is_pattern else self._take())
            elif letter in self._quotes:
                result.append(self._read_quoted(letter))
            else:
                result.append(letter)
        if stops and not letter:
            raise self._not_closed("brace")
        return "".join(result)

    def _read_quoted(self, quote: str) -> str:
        result = []
        while (letter := self._take()) != quote:
            if not letter:
                raise self._not_closed(quote)
            if quote == '"' and letter == "$":
                result.append(self._read_variable())
            elif quote == '"' and letter == self._escape and self._peek() in ('"', "$", self._escape):
                result.append(self._take())
            else:
                result.append(letter)
        return "".join(result)

    def _read_variable(self) -> str:
        """Return what `_read_value` does, unless the text grows too much, as `ENV A=$A$A` in many lines makes it."""
        value = self._read_value()
        self._filled_size += len(value)
        if self._filled_size > TEXT_FILE_BYTES:
            raise InstructionError(f"the variables grow to more than {format_size(TEXT_FILE_BYTES)}", code="over-limit")
        return value

    def _read_value(self) -> str:
        """Return the value of what follows a dollar sign."""
        if self._peek() != "{":
            name = self._match(_NAME)
            return self._variables.get(name, "") if name else "$"
        start = self._position - 1
        self._position += 1
        name, operator = self._match(_NAME), self._match(_OPERATOR)
        if "}" not in self._text[start:]:
            raise self._not_closed("brace")
        if not name or not operator:
            expression = "".join(self._text[start:].partition("}")[:2])
            raise InstructionError(f"{excerpt(expression)} is no form of a variable that Docker has")
        if operator == "}":
            return self._variables.get(name, "")

        self._depth += 1
        if self._depth > _MOST_NESTING:
            raise InstructionError(f"variables are nested more than {_MOST_NESTING} deep")
        value = self._read_modified(name, operator)
        self._depth -= 1
        self._position += 1  # the closing brace
        return value

    def _read_modified(self, name: str, operator: str) -> str:
        value = self._variables.get(name, "")
        if operator[0] in "#%":
            return _trimmed(value, operator, self.read_until("}", is_pattern=True))
        if operator[0] == "/":
            pattern = _compiled(self.read_until("/}", is_pattern=True))
            self._position += self._peek() == "/"
            replacement = self.read_until("}")
            return pattern.sub(lambda match: replacement if match[0] else "", value, count=0 if operator == "//" else 1)

        operand = self.read_until("}")
        is_set = bool(value) if operator[0] == ":" else name in self._variables
        if operator[-1] == "+":
            return operand if is_set else ""
        if operator[-1] == "?" and not is_set:
            cause = f": {excerpt(operand)}" if operand else ""
            raise InstructionError(f"{name} has no value{cause}", f"--build-arg {name}=VALUE")
        return value if is_set else operand

    def _peek(self) -> str:
        return self._text[self._position : self._position + 1]

    def _take(self) -> str:
        letter = self._peek()
        self._position += len(letter)
        return letter

    def _match(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self._text, self._position)
        if not match:
            return ""
        self._position = match.end()
        return match[0]

    def _not_closed(self, what: str) -> InstructionError:
        return InstructionError(f"a {what} is not closed in {excerpt(self._text)}")


def _trimmed(value: str, operator: str, pattern: str) -> str:
    """Return the value without the start (#) or the end (%) that matches: the shortest, or if doubled the longest."""
    matches = _compiled(pattern).fullmatch
    lengths = range(len(value) + 1)
    for length in reversed(lengths) if len(operator) == 2 else lengths:
        if operator[0] == "#" and matches(value[:length]):
            return value[length:]
        if operator[0] == "%" and matches(value[len(value) - length :]):
            return value[: len(value) - length]
    return value


def _compiled(pattern: str) -> re.Pattern[str]:
    """Return the regular expression for a pattern whose only wildcards are * and ?."""
    tokens = re.findall(r"\*+|\\.|.", pattern, re.DOTALL)
    parts = (".*" if token[0] == "*" else "." if token == "?" else re.escape(token[-1]) for token in tokens)
    return re.compile("".join(parts), re.DOTALL)
