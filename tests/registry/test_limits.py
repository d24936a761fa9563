"""Past a limit, the refusal names it."""

import json
import re
import resource

import pytest

import sifman as api
from sifman import SifmanError
from sifman.base import limits
from sifman.images import search
from tests.lab.front import Reply
from tests.lab.images import Image, Index, file, layer, marked
from tests.lab.sessions import new_session

SMALL = marked("limits")
FIELDS = json.loads(SMALL.manifest)


def manifest(**fields):
    return json.dumps({**FIELDS, **fields}).encode()


MANIFESTS = {
    "the manifest of .* is over the limit of 5.0 MB": b" " * 6_000_000,
    "the configuration of .* is over the limit of 8.0 MB": manifest(config={**FIELDS["config"], "size": 10**10}),
    "is over the limit of 1000 layers": manifest(layers=FIELDS["layers"] * 1001),
    "is invalid": b'{"manifests": [%s[]]}' % (b"[]," * 1_600_000),
    "is not valid JSON": b"[" * 1_000_000,
}


@pytest.mark.parametrize("cause", MANIFESTS)
def test_an_oversized_document_is_refused_within_256_mb(sifman, front, cause):
    oversized = Reply(200, MANIFESTS[cause])
    front.tamper = lambda request, reply: oversized if "manifests" in request.path and reply.status == 200 else None
    name = front.push("nvcr.io/a/limits:1", SMALL)
    done = sifman("pull", name, status=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (256 << 20,) * 2))
    assert re.search(cause, done.stderr)


def test_indexes_nest_only_so_deep(registry):
    nested = SMALL
    for _ in range(limits.INDEX_DEPTH):
        nested = Index([nested])
    assert api.pull(registry.push("test/nested:ok", nested)).digest == SMALL.digest
    with pytest.raises(SifmanError, match="over the limit of 4 nested indexes"):
        api.pull(registry.push("test/nested:deep", Index([nested])))


@pytest.mark.parametrize(("limit", "cause"), [("TAG_PAGES", "limit of 5 pages"), ("TAGS", "limit of 5 tags")])
def test_endless_tag_pages_end(front, monkeypatch, limit, cause):
    def endless(request, reply):
        number = len(front.requests)
        return Reply(200, b'{"tags": ["%d"]}' % number, {"Link": f'<?last={number}>; rel="next"'})

    front.tamper = endless
    monkeypatch.setattr(limits, limit, 5)
    with pytest.raises(SifmanError, match=cause):
        search.find_tags("nvcr.io/a/b", new_session())


@pytest.mark.parametrize(
    ("limit", "value", "members", "cause"),
    [
        ("NAME_BYTES", 999, [file(f"{n}/" + "x" * 200) for n in range(9)], "names of the image's files are over"),
        ("ENTRIES", 400, [file(f"{n}/" + "x/" * 50 + "y") for n in range(9)], "100 folders that have no entry"),
        ("INFLATED_BYTES", 0, [file("zeros", bytes(9_000_000))], "inflates to over the limit"),
    ],
)
def test_a_small_layer_cannot_ask_for_much(registry, monkeypatch, limit, value, members, cause):
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(SifmanError, match=cause):
        api.pull(registry.push("test/bomb:1", Image([layer(*members)])))
    assert api.ls() == []
