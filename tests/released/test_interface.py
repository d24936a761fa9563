"""A program written against release 0.1.0 finds every name, argument, field, flag and setting that it knew."""

import json
from pathlib import Path

import pytest

from tests.released.interface import interface

RELEASED = json.loads((Path(__file__).parent / "0.1.0/interface.json").read_text())


@pytest.mark.parametrize("part", ["names", "settings"])
def test_no_name_is_gone(part):
    assert set(RELEASED[part]) - set(interface()[part]) == set()


def test_every_command_keeps_its_flags():
    commands = interface()["commands"]
    assert [
        (name, flag) for name, flags in RELEASED["commands"].items() for flag in flags if flag not in commands[name]
    ] == []


@pytest.mark.parametrize("part", ["functions", "records"])
def test_every_call_keeps_its_meaning(part):
    for name, released in RELEASED[part].items():
        current = interface()[part][name]
        positional = [parameter for parameter in released if parameter.startswith("positional")]
        assert current[: len(positional)] == positional
        assert set(released) <= set(current)
        assert [parameter for parameter in current if parameter not in released and "=" not in parameter] == []
