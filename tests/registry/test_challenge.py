from urllib.parse import parse_qs, urlsplit

import pytest

from sifman.registry.challenge import parse_challenge

SCOPE = "repository:a/b:pull"


@pytest.mark.parametrize(
    ("header", "query"),
    [
        ('Bearer realm="https://t/x",service="s",scope="repository:a/b:pull,push"', {"service": ["s"]}),
        ('Bearer realm="https://t/x"', {}),
        ('Bearer realm="https://t/x?scope=repository:a/b:pull,push&k=v"', {"k": ["v"]}),
        ('Basic realm="r", bearer Realm = https://t/x, service="a \\"b\\""', {"service": ['a "b"']}),
    ],
)
def test_the_token_is_asked_for_at_the_realm(header, query):
    url = urlsplit(parse_challenge(header).token_url(SCOPE))
    assert (url.netloc, url.path, parse_qs(url.query)) == ("t", "/x", {**query, "scope": [SCOPE]})


@pytest.mark.parametrize("header", ["", "Bearer", 'Negotiate realm="x"', '="'])
def test_a_header_without_a_usable_challenge_gives_none(header):
    assert parse_challenge(header) is None
