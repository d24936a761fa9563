"""Expecting an error by its code and by the facts in its message. Its wording may change."""

from contextlib import contextmanager

import pytest

from sifman import SifmanError


@contextmanager
def fails(code, *facts, kind=SifmanError):
    """Expect an error of that code, whose message holds each of the facts: names, paths, numbers."""
    with pytest.raises(kind) as raised:
        yield raised
    assert raised.value.code == code, f"{raised.value.code}: {raised.value}"
    assert [fact for fact in facts if str(fact) not in str(raised.value)] == [], str(raised.value)
