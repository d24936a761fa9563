"""Reading a Dockerfile: its instructions, and the words in them as Docker's own lexer gives them."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from sifman.base.errors import SifmanError
from sifman.base.log import ignoring
from sifman.base.text import excerpt

_TOKEN = re.compile(r"""\\(.)|'([^']*)'|"((?:[^"\\]|\\.)*)"|(\$\{(?:[^{}]|\{[^{}]*\})*\}|\$\w+)|(\s+)|(.)""", re.DOTALL)
_IN_QUOTES = re.compile(r"""\\(["$\\])|(\$\{(?:[^{}]|\{[^{}]*\})*\}|\$\w+)|(\$\{)""")


@dataclass(frozen=True)
class Instruction:
    where: str
    verb: str
    flags: Mapping[str, str]
    text: str

    def __str__(self) -> str:
        return f"{self.where}: {excerpt(f'{self.verb} {self.text}', 100)}"

    def refusal(self, cause: str, hint: str | None = None) -> SifmanError:
        return SifmanError(f"{self.where}: {cause}", hint, code="invalid-recipe")

    @property
    def json_words(self) -> list[str] | None:
        with ignoring(ValueError, RecursionError):
            words = json.loads(self.text)
            if isinstance(words, list) and all(isinstance(word, str) for word in words):
                return words
        return None

    def words(self, text: str, variables: Mapping[str, str]) -> list[str]:
        """Split where the text has spaces of its own, without quotes, and with variables filled in."""
        return [self.word(raw, variables) for raw in split(text)]

    def word(self, text: str, variables: Mapping[str, str]) -> str:
        def in_quotes(found: re.Match[str]) -> str:
            return found[1] or self._variable(found[2] or found[3], variables)

        def piece(found: re.Match[str]) -> str:
            escaped, single, double, variable, _, other = found.groups()
            if other in ("'", '"') or (other == "$" and text[found.end() :].startswith("{")):
                raise self.refusal(f"a {other if other != '$' else 'brace'} is not closed in {excerpt(text)}")
            if variable:
                return self._variable(variable, variables)
            return (
                _IN_QUOTES.sub(in_quotes, double)
                if double is not None
                else escaped or (found[0] if single is None else single)
            )

        return _TOKEN.sub(piece, text)

    def _variable(self, text: str, variables: Mapping[str, str]) -> str:
        found = re.fullmatch(r"\$(\w+)|\$\{(\w+)(?:(:?)([-+?])(.*))?\}", text, re.DOTALL)
        if not found:
            raise self.refusal(f"sifman cannot expand {excerpt(text)}", "${NAME}, ${NAME:-DEFAULT} or ${NAME:+OTHER}")
        name, operator = found[1] or found[2], found[4]
        value = variables.get(name)
        is_set = bool(value) if found[3] else value is not None
        if operator == "?" and not is_set:
            raise self.refusal(f"{name} has no value: {excerpt(found[5])}", f"--build-arg {name}=VALUE")
        if operator == "+":
            return self.word(found[5], variables) if is_set else ""
        return self.word(found[5], variables) if operator == "-" and not is_set else value or ""


def split(text: str) -> list[str]:
    words = [""]
    for found in _TOKEN.finditer(text):
        if found[5]:
            words.append("")
        else:
            words[-1] += found[0]
    return list(filter(None, words))


def instructions(text: str, file: str) -> Iterator[Instruction]:
    if found := re.match(r"(?i)(?:\s*#\s*\w+\s*=.*\n)*?\s*#\s*escape\s*=\s*`", text):
        raise SifmanError(
            f"{file}, line {found[0].count(chr(10)) + 1}: sifman takes only the backslash for an escape",
            code="unsupported-recipe",
        )
    whole, first = "", 0
    for number, line in [*enumerate(text.split("\n"), 1), (0, None)]:
        if line is not None and (not line.strip() or line.lstrip().startswith("#")):
            continue
        first = first or number
        continued = re.search(r"\\[ \t]*$", line or "")
        whole += (line or "")[: continued.start() if continued else None]
        if not continued and whole.strip():
            yield _instruction(whole.strip(), f"{file}, line {first}")
            whole, first = "", 0


def _instruction(line: str, where: str) -> Instruction:
    verb, rest = [*line.split(None, 1), ""][:2]
    flags = {}
    while found := re.match(r"--([a-z-]+)(?:=(\S*))?(?:\s+|$)", rest):
        flags[found[1]], rest = found[2] or "", rest[found.end() :]
    return Instruction(where, verb.upper(), flags, rest)
