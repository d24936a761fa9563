"""Typed access to JSON that somebody else wrote. Every mismatch is a SifmanError that names the field."""

from __future__ import annotations

import json
from typing import Any, TypeVar

from sifman.base.errors import SifmanError

T = TypeVar("T")
_KINDS = {str: "text", int: "a whole number", list: "a list", dict: "an object", bool: "true or false"}


class JsonObject:
    """A JSON object. `what` names it in errors."""

    def __init__(self, fields: object, what: str) -> None:
        if not isinstance(fields, dict):
            raise SifmanError(f"{what} is not a JSON object", code="invalid-json")
        self.fields: dict[str, Any] = fields
        self.what = what

    @classmethod
    def parse(cls, data: bytes, what: str) -> JsonObject:
        try:
            return cls(json.loads(data), what)
        except (ValueError, RecursionError) as error:
            if data.lstrip()[:1] == b"<":
                raise SifmanError(
                    f"{what} is a web page, not JSON",
                    "check whether a proxy or a firewall answers instead",
                    code="web-page",
                ) from error
            where = f": {error.msg.lower()} in line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
            raise SifmanError(f"{what} is not valid JSON{where}", code="invalid-json") from error

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """A field of that kind. Without a default it must be there; null counts as missing."""
        value = self.fields.get(key)
        if value is None and default is not None:
            return default
        if type(value) is not kind:
            raise self.invalid(key, _KINDS[kind])
        return value

    def child(self, key: str) -> JsonObject:
        return JsonObject(self.get(key, dict, {}), self.what)

    def children(self, key: str) -> list[JsonObject]:
        return [JsonObject(item, self.what) for item in self._items(key, dict, "a list of objects")]

    def texts(self, key: str) -> tuple[str, ...]:
        return tuple(self._items(key, str, "a list of texts"))

    def invalid(self, key: str, expected: str) -> SifmanError:
        return SifmanError(f"{self.what} is invalid: '{key}' should be {expected}", code="invalid-field")

    def _items(self, key: str, kind: type[T], expected: str) -> list[T]:
        items: list[T] = self.get(key, list, [])
        if not all(isinstance(item, kind) for item in items):
            raise self.invalid(key, expected)
        return items
