"""Against the real thing."""

import dataclasses
import pickle

import pytest

from sifman.base import frozen
from sifman.base.reference import Reference


def define(decorate, module):
    @decorate
    class Thing:
        a: int
        b: int = 2
        c: tuple = module.field(default_factory=tuple, compare=False, repr=False)

    Thing.module = module
    return Thing


@pytest.mark.parametrize(
    "use",
    [
        lambda Thing: (repr(Thing(1)), vars(Thing(b=3, a=1)), list(vars(Thing(b=3, a=1)))),
        lambda Thing: (Thing(1) == Thing(1, 2, (3,)), Thing(1) == Thing(2), Thing(1) == (1, 2), hash(Thing(1))),
        lambda Thing: Thing.module.asdict(Thing.module.replace(Thing([Thing(1), {"x": (Thing(2),)}]), b=5)),
        lambda Thing: Thing.module.replace(Thing(1), d=5),
        lambda Thing: [item.name for item in Thing.module.fields(Thing)],
        lambda Thing: Thing(),
        lambda Thing: Thing(1, a=1),
        lambda Thing: Thing(1, d=1),
        lambda Thing: Thing(1, 2, 3, 4),
        lambda Thing: setattr(Thing(1), "a", 2),
        lambda Thing: delattr(Thing(1), "a"),
    ],
)
def test_it_behaves_as_a_dataclass(use):
    def outcome(decorate, module):
        try:
            return use(define(decorate, module))
        except (TypeError, AttributeError) as error:
            return isinstance(error, TypeError)

    assert outcome(frozen.frozen, frozen) == outcome(dataclasses.dataclass(frozen=True), dataclasses)
    assert outcome(frozen.mutable, frozen) == outcome(dataclasses.dataclass, dataclasses)


def test_it_can_be_pickled():
    assert pickle.loads(pickle.dumps(Reference("a.io", "b"))) == Reference("a.io", "b")


def test_a_subclass_without_fields_keeps_its_bases_defaults():
    @frozen.frozen
    class Special(define(frozen.frozen, frozen)):
        pass

    assert vars(Special(1)) == {"a": 1, "b": 2, "c": ()}
