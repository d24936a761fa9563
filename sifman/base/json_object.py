"""Typed access to JSON that somebody else wrote. Every mismatch is a SifmanError that names the field."""

from __future__ import annotations

import json
from typing import Any, TypeVar

from sifman.base.errors import SifmanError

T = TypeVar("T")
_KIND_NAMES = {str: "text", int: "a whole number", list: "a list", dict: "an object", bool: "true or false"}


class JsonObject:
    """A JSON object whose fields are checked as they are read.

    `label` is how errors refer to it, such as a file's path or "the manifest of IMAGE".
    """

    def __init__(self, fields: object, label: str) -> None:
        if not isinstance(fields, dict):
            raise SifmanError(f"{label} is not a JSON object", code="invalid-json")
        self.fields: dict[str, Any] = fields
        self.label = label

    @classmethod
    def parse(cls, data: bytes, label: str) -> JsonObject:
        """Return the object that `data` holds. A web page in its place gets an error of its own."""
        try:
            return cls(json.loads(data), label)
        except (ValueError, RecursionError) as error:
            if data.lstrip().startswith(b"<"):
                raise SifmanError(
                    f"{label} is a web page, not JSON",
                    "check whether a proxy or a firewall answers instead",
                    code="web-page",
                ) from error
            cause = f": {error.msg.lower()} in line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
            raise SifmanError(f"{label} is not valid JSON{cause}", code="invalid-json") from error

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Return a field, which must be of that kind. Without a default it must be there; null counts as missing."""
        value = self.fields.get(key)
        if value is None and default is not None:
            return default
        if type(value) is not kind:
            raise self.invalid(key, _KIND_NAMES[kind])
        return value

    def child(self, key: str) -> JsonObject:
        """Return a field that is an object. A missing one counts as empty."""
        return JsonObject(self.get(key, dict, {}), self.label)

    def children(self, key: str) -> list[JsonObject]:
        """Return a field that is a list of objects. A missing one counts as empty."""
        return [JsonObject(fields, self.label) for fields in self._list_of(key, dict, "a list of objects")]

    def texts(self, key: str) -> tuple[str, ...]:
        """Return a field that is a list of strings. A missing one counts as empty."""
        return tuple(self._list_of(key, str, "a list of texts"))

    def invalid(self, key: str, expected: str) -> SifmanError:
        """Return the error for a field with a wrong value. `expected` ends the sentence "KEY should be ..."."""
        return SifmanError(f"{self.label} is invalid: '{key}' should be {expected}", code="invalid-field")

    def _list_of(self, key: str, kind: type[T], expected: str) -> list[T]:
        values: list[T] = self.get(key, list, [])
        if not all(isinstance(value, kind) for value in values):
            raise self.invalid(key, expected)
        return values
