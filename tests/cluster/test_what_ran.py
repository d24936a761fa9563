"""What a job's log and record show of its command."""

import pytest

from sifman.cluster.what_ran import without_password


@pytest.mark.parametrize(
    ("word", "shown"),
    [
        ("--url=https://me:secret@host/a", "--url=https://host/a"),
        ("https://me@site.org:secret@host/a", "https://host/a"),
        ("https://me:sec@ret@host/a", "https://host/a"),
        ("ssh://git@host:22/a", "ssh://git@host:22/a"),
        ("https://host:8080/a@b", "https://host:8080/a@b"),
    ],
)
def test_only_a_login_with_a_password_is_left_out(word, shown):
    assert without_password(word) == shown
