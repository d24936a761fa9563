"""The faults of single instructions. They are collected, so that one error can name them all."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from sifman.base.errors import RecipeError, SifmanError


class InstructionError(SifmanError):
    """An instruction is wrong. Whoever catches this knows the instruction, and adds its file and line."""

    code = "invalid-recipe"

    def at(self, location: str) -> SifmanError:
        """Return the error as the user is to see it."""
        return SifmanError(f"{location}: {self}", self.hint, code=self.code)


class UnsupportedError(InstructionError):
    """Docker may build the instruction, but sifman cannot."""

    code = "unsupported-recipe"


class Faults:
    """The faults that have been found in one Dockerfile."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._found: dict[tuple[int, str], SifmanError] = {}

    def __bool__(self) -> bool:
        return bool(self._found)

    @contextmanager
    def noting(self, line: int) -> Iterator[None]:
        """Keep an InstructionError as a fault of that line, and go on."""
        try:
            yield
        except InstructionError as error:
            self._found[line, str(error)] = error.at(f"{self._file}, line {line}")

    def raise_any(self) -> None:
        """Raise the one fault, or an error that holds all of them in the order of their lines."""
        faults = [self._found[key] for key in sorted(self._found)]
        if len(faults) > 1:
            raise RecipeError(faults)
        if faults:
            raise faults[0]
