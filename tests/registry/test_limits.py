"""Past a limit, the refusal names it."""

import json
import resource

import pytest

import sifman as api
from sifman.base import limits
from sifman.images import search
from tests.lab.errors import fails
from tests.lab.front import Reply
from tests.lab.images import Image, Index, file, layer, marked
from tests.lab.sessions import new_session

SMALL = marked("limits")
FIELDS = json.loads(SMALL.manifest)


def manifest(**fields):
    return json.dumps({**FIELDS, **fields}).encode()


MANIFESTS = {
    "a large manifest": (b" " * 6_000_000, "over-limit", ["manifest", "5.0 MB"]),
    "a large configuration": (
        manifest(config={**FIELDS["config"], "size": 10**10}),
        "over-limit",
        ["configuration", "8.0 MB"],
    ),
    "many layers": (manifest(layers=FIELDS["layers"] * 1001), "over-limit", ["1000 layers"]),
    "many lists": (b'{"manifests": [%s[]]}' % (b"[]," * 1_600_000), "invalid-field", ["'manifests'"]),
    "deep lists": (b"[" * 1_000_000, "invalid-json", ["manifest"]),
}


def limit_memory_to_256_mb():
    resource.setrlimit(resource.RLIMIT_DATA, (256 << 20, 256 << 20))


@pytest.mark.parametrize(("content", "code", "facts"), MANIFESTS.values(), ids=MANIFESTS)
def test_an_oversized_document_is_refused_within_256_mb(sifman, front, content, code, facts):
    oversized = Reply(200, content)
    front.tamper = lambda request, reply: oversized if "manifests" in request.path and reply.status == 200 else None
    name = front.push("nvcr.io/a/limits:1", SMALL)
    done = sifman("pull", name, status=1, code=code, preexec_fn=limit_memory_to_256_mb)
    assert [fact for fact in facts if fact not in done.stderr] == []


def test_indexes_nest_only_so_deep(registry):
    nested = SMALL
    for _ in range(limits.INDEX_DEPTH):
        nested = Index([nested])
    assert api.pull(registry.push("test/nested:ok", nested)).digest == SMALL.digest
    with fails("over-limit", "4 nested indexes"):
        api.pull(registry.push("test/nested:deep", Index([nested])))


@pytest.mark.parametrize(("limit", "fact"), [("TAG_PAGES", " 5 pages"), ("TAGS", " 5 tags")])
def test_endless_tag_pages_end(front, monkeypatch, limit, fact):
    def endless(request, reply):
        number = len(front.requests)
        return Reply(200, b'{"tags": ["%d"]}' % number, {"Link": f'<?last={number}>; rel="next"'})

    front.tamper = endless
    monkeypatch.setattr(limits, limit, 5)
    with fails("over-limit", fact):
        search.find_tags("nvcr.io/a/b", new_session())


@pytest.mark.parametrize(
    ("limit", "value", "members", "fact"),
    [
        ("NAME_BYTES", 999, [file(f"{n}/" + "x" * 200) for n in range(9)], "names"),
        ("ENTRIES", 400, [file(f"{n}/" + "x/" * 50 + "y") for n in range(9)], "100 folders"),
        ("INFLATED_BYTES", 0, [file("zeros", bytes(9_000_000))], "inflates"),
    ],
)
def test_a_small_layer_cannot_ask_for_much(registry, monkeypatch, limit, value, members, fact):
    monkeypatch.setattr(limits, limit, value)
    with fails("over-limit", fact):
        api.pull(registry.push("test/bomb:1", Image([layer(*members)])))
    assert api.ls() == []
