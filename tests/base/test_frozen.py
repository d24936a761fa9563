"""Against the real thing."""

import dataclasses
import pickle

import pytest

from sifman.base.frozen import frozen
from sifman.base.reference import Reference


def define(decorate):
    @decorate
    class Thing:
        a: int
        b: int = 2
        c: tuple = dataclasses.field(default_factory=tuple, compare=False, repr=False)

    return Thing


@pytest.mark.parametrize(
    "use",
    [
        lambda Thing: (repr(Thing(1)), vars(Thing(b=3, a=1)), list(vars(Thing(b=3, a=1)))),
        lambda Thing: (Thing(1) == Thing(1, 2, (3,)), Thing(1) == Thing(2), Thing(1) == (1, 2), hash(Thing(1))),
        lambda Thing: dataclasses.asdict(dataclasses.replace(Thing(1), b=5)),
        lambda Thing: Thing(),
        lambda Thing: Thing(1, a=1),
        lambda Thing: Thing(1, d=1),
        lambda Thing: Thing(1, 2, 3, 4),
        lambda Thing: setattr(Thing(1), "a", 2),
        lambda Thing: delattr(Thing(1), "a"),
    ],
)
def test_it_behaves_as_a_frozen_dataclass(use):
    def outcome(decorate):
        try:
            return use(define(decorate))
        except (TypeError, AttributeError) as error:
            return type(error)

    assert outcome(frozen) == outcome(dataclasses.dataclass(frozen=True))


def test_it_can_be_pickled():
    assert pickle.loads(pickle.dumps(Reference("a.io", "b"))) == Reference("a.io", "b")
