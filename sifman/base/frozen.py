"""Records that behave like dataclasses, at a fraction of the cost when sifman starts.

Loading `dataclasses`, and compiling six methods for each class, would double what sifman adds to a container's
start. These methods are shared. The public API's records are real dataclasses.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, TypeVar

__all__ = ["asdict", "field", "fields", "frozen", "mutable", "replace"]

T = TypeVar("T")
_MISSING = object()

if TYPE_CHECKING:
    from dataclasses import asdict, field, fields, replace

    from typing_extensions import dataclass_transform

    @dataclass_transform(frozen_default=True, field_specifiers=(field,))
    def frozen(cls: type[T]) -> type[T]: ...

    @dataclass_transform(field_specifiers=(field,))
    def mutable(cls: type[T]) -> type[T]: ...

else:

    class field:
        def __init__(self, *, default=_MISSING, default_factory=None, compare=True, repr=True, metadata=None):
            self.name, self.default, self.default_factory = "", default, default_factory
            self.compare, self.repr, self.metadata = compare, repr, metadata

    def mutable(cls):
        cls._fields = dict(getattr(cls, "_fields", {}))
        # Before 3.10, a class without annotations of its own shows those of its base.
        for name in cls.__annotations__ if sys.version_info >= (3, 10) else vars(cls).get("__annotations__", ()):
            given = vars(cls).get(name, _MISSING)
            cls._fields[name] = item = given if isinstance(given, field) else field(default=given)
            item.name = name
        cls.__init__, cls.__repr__, cls.__eq__, cls.__hash__ = _init, _repr, _equals, None
        return cls

    def frozen(cls):
        mutable(cls)
        cls.__hash__, cls.__setattr__, cls.__delattr__ = _hash, _refuse, _refuse
        return cls

    def fields(record):
        return tuple(record._fields.values())

    def replace(record, /, **changes):
        return type(record)(**{**{name: vars(record)[name] for name in record._fields}, **changes})

    def asdict(value):
        if isinstance(value, (list, tuple)):
            return (list if isinstance(value, list) else tuple)(map(asdict, value))
        if isinstance(value, dict):
            return {key: asdict(item) for key, item in value.items()}
        return {name: asdict(vars(value)[name]) for name in value._fields} if hasattr(value, "_fields") else value


def _init(self: Any, /, *values: object, **named: object) -> None:
    known, state = self._fields, self.__dict__
    if len(values) > len(known):
        raise TypeError(f"{type(self).__name__} has only {len(known)} fields")
    state.update(zip(known, values))
    for name, item in list(known.items())[len(values) :]:
        value = named.pop(name, item.default)
        if value is _MISSING and not item.default_factory:
            raise TypeError(f"{type(self).__name__} needs '{name}'")
        state[name] = item.default_factory() if value is _MISSING else value
    if named:
        raise TypeError(f"{type(self).__name__} has no field '{next(iter(named))}', or got it twice")


def _compared(self: Any) -> tuple[object, ...]:
    return tuple(self.__dict__[name] for name, item in self._fields.items() if item.compare)


def _equals(self: object, other: object) -> object:
    return _compared(self) == _compared(other) if type(other) is type(self) else NotImplemented


def _hash(self: object) -> int:
    return hash(_compared(self))


def _repr(self: Any) -> str:
    shown = (f"{name}={self.__dict__[name]!r}" for name, item in self._fields.items() if item.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"


def _refuse(self: object, name: str, value: object = None) -> None:
    raise AttributeError(f"cannot change the field '{name}'")
