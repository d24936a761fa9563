"""`@frozen` means `@dataclass(frozen=True)`, at a tenth of the cost when a module is loaded.

dataclass compiles six methods for each class, which came to a quarter of the time that `sifman run` adds to a
start. These methods are shared. The result is a dataclass to `replace`, `asdict` and `fields`.
"""

from __future__ import annotations

from dataclasses import MISSING, FrozenInstanceError, dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

T = TypeVar("T")

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform

    @dataclass_transform(frozen_default=True, field_specifiers=(field,))
    def frozen(cls: type[T]) -> type[T]: ...

else:

    def frozen(cls):
        cls.__doc__ = cls.__doc__ or cls.__name__  # else dataclass makes one, slowly
        for name, method in _METHODS.items():
            setattr(cls, name, method)
        return dataclass(cls, init=False, repr=False, eq=False)


def _init(self: Any, /, *values: object, **named: object) -> None:
    fields, state = self.__dataclass_fields__, self.__dict__
    if len(values) > len(fields):
        raise TypeError(f"{type(self).__name__} has only {len(fields)} fields")
    state.update(zip(fields, values))
    for name, item in list(fields.items())[len(values) :]:
        value = named.pop(name, item.default)
        if value is MISSING and item.default_factory is MISSING:
            raise TypeError(f"{type(self).__name__} needs '{name}'")
        state[name] = item.default_factory() if value is MISSING else value
    if named:
        raise TypeError(f"{type(self).__name__} has no field '{next(iter(named))}', or got it twice")


def _compared(self: Any) -> tuple[object, ...]:
    return tuple(self.__dict__[name] for name, item in self.__dataclass_fields__.items() if item.compare)


def _repr(self: Any) -> str:
    shown = (f"{name}={self.__dict__[name]!r}" for name, item in self.__dataclass_fields__.items() if item.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"


def _refuse(self: object, name: str, value: object = None) -> None:
    raise FrozenInstanceError(f"cannot change the field '{name}'")


_METHODS: dict[str, object] = {
    "__init__": _init,
    "__repr__": _repr,
    "__eq__": lambda self, other: _compared(self) == _compared(other) if type(other) is type(self) else NotImplemented,
    "__hash__": lambda self: hash(_compared(self)),
    "__setattr__": _refuse,
    "__delattr__": _refuse,
}
