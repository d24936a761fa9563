"""Tags, patterns and the catalogue."""

import json
import random
import re

import jsonschema
import pytest

import sifman as api
from sifman import NotFoundError
from sifman.images import search
from sifman.registry import catalogue
from sifman.registry.tags import matching, newest_first
from tests.lab.errors import fails
from tests.lab.front import Reply
from tests.lab.images import marked
from tests.lab.sessions import new_session
from tests.lab.tools import CHECKOUT

ORDERS = [
    "25.02-tf2-py3 24.10-tf2-py3 24.10-tf1-py3 24.09-tf2-py3 24.09-tf2-py3-igpu 9.12",
    "2.16.0rc1-gpu 2.15.0.post1-gpu 2.15.0 2.15.0-gpu 2.15.0rc1-gpu 2.15.0rc0-gpu 2.9.3 latest nightly",
    "12.10.0-base-ubuntu24.04 12.10.0-base-ubuntu22.04 v12.9.1 3 latest 20240101 3f2a1b7",
    "3.14.0rc1 3.14.0b2 3.14.0a7 3.13.1 3.13.1-alpine3.21 3.13.1-slim-bookworm 3.13.0 3.13.2-nanoserver-1809",
    "0.7.18--he4a0461_0 0.7.17--he4a0461_11 0.7.17--h7132678_9 0.7.17--2 0.7.15--1",
    "1.2--py39h1234567_3 1.2--py312h0a00001_2 1.2--py39h9999999_2",
    "1.4.2-10 1.4.2-2 1.4.2 1.4.2-ubuntu22.04",
]


@pytest.mark.parametrize("order", ORDERS)
def test_tags_sort_by_version(order):
    tags = order.split()
    assert newest_first(random.Random(0).sample(tags, len(tags))) == tags


def test_a_pattern_takes_a_preview_only_where_no_release_fits():
    assert matching("*-gpu", ORDERS[1].split())[0] == "2.15.0.post1-gpu"
    assert matching("2.16*", ORDERS[1].split()) == ["2.16.0rc1-gpu"]


@pytest.mark.parametrize(
    ("pattern", "tags", "best"),
    [
        ("3.13.*", "3.13.1-windowsservercore-ltsc2022 3.13.1-alpine3.21 3.13.1", "3.13.1"),
        ("3.13.*-*", "3.13.1-windowsservercore-ltsc2022 3.13.1-alpine3.21 3.13.1-alpine3.20", "3.13.1-alpine3.21"),
        ("0.7.17*", "0.7.17--h7132678_9 0.7.17--he4a0461_11", "0.7.17--he4a0461_11"),
    ],
)
def test_numbers_in_a_flavour_or_a_hash_make_no_tag_newer(pattern, tags, best):
    assert matching(pattern, tags.split())[0] == best


@pytest.fixture
def releases(front):
    for tag in ("21.12-tf2-py3", "21.12-tf1-py3", "24.10-tf2-py3", "24.09-tf2-py3", "24.10-tf2-py3-igpu"):
        front.push(f"nvcr.io/tags/tensorflow:{tag}", marked(tag))
    for suffix in (".sig", ".sbom", ".vex", ""):
        front.push(f"nvcr.io/tags/tensorflow:sha256-{'0' * 64}{suffix}", marked("signature"))
    return "nvcr.io/tags/tensorflow"


def test_tags_lists_images_newest_first_and_marks_the_stored(sifman, releases):
    sifman("pull", f"{releases}:24.09-tf2-py3")
    lines = sifman("tags", releases, "--match", "TF2").stdout.splitlines()
    assert [line.split() for line in lines] == [
        ["24.10-tf2-py3"],
        ["24.10-tf2-py3-igpu"],
        ["24.09-tf2-py3", "stored"],
        ["21.12-tf2-py3"],
    ]
    assert len(sifman("tags", releases).stdout.splitlines()) == 5
    listed = json.loads(sifman("tags", "--json", f"{releases}:*1-py3").stdout)
    assert listed == [{"tag": "21.12-tf1-py3", "name": f"{releases}:21.12-tf1-py3", "stored": False}]


def test_all_pages_are_read(front):
    image = marked("many")
    front.push("quay.io/a/many:0", image)
    for number in range(1, 210):
        front.registry.push_manifest(f"quay.io/a/many:{number}", image.manifest, image.media_type)
    tags = [listed.tag for listed in search.find_tags("quay.io/a/many", new_session())]
    assert tags == [str(number) for number in range(209, -1, -1)]
    assert len(front.requests) == 4


@pytest.mark.parametrize(
    ("tags", "link", "expected"),
    [
        (None, None, []),
        (["1", "\x1b[2J", "../x"], None, ["1"]),
        (["1"], '<?n=1>; rel="next"', ["1"]),
        (["1"], '<https://ghcr.io/v2/tags/tensorflow/tags/list>; rel="next"', ["1"]),
    ],
)
def test_an_odd_list_does_no_harm(front, releases, tags, link, expected):
    odd = Reply(200, json.dumps({"tags": tags}).encode(), {"Link": link})
    front.tamper = lambda request, reply: odd if "tags/list" in request.path and reply.status == 200 else None
    assert [listed.tag for listed in search.find_tags(releases, new_session())] == expected
    assert {request.host for request in front.requests} == {"nvcr.io"}


def test_pull_asks_for_the_newest_match_and_run_takes_the_newest_stored(sifman, front, releases):
    sifman("pull", f"{releases}:21.12-tf2-py3")
    front.reset()
    notes = sifman("run", "--dry-run", f"{releases}:*-tf2-py3", "x").stderr
    assert re.search(r"21\.12-tf2-py3 .*newest stored", notes)
    assert front.requests == []
    notes = sifman("pull", f"{releases}:*-tf2-py3").stderr
    assert re.search(rf"{releases}:24\.10-tf2-py3 .*newest", notes)


@pytest.mark.parametrize(
    ("tag", "code", "suggested"),
    [
        ("21.12", "no-such-tag", r"nearest\D*21\.12-tf2-py3, 21\.12-tf1-py3$"),
        ("24.1O-tf2-py3", "no-such-tag", r"nearest\D*24\.10-tf2-py3,"),
        ("latest", "no-such-tag", r"newest\D*24\.10-tf2-py3,"),
        ("*-tf3", "no-matching-tag", "nearest"),
    ],
)
def test_a_wrong_tag_gets_real_ones(releases, tag, code, suggested):
    with fails(code, releases, tag, kind=NotFoundError) as raised:
        api.pull(f"{releases}:{tag}")
    assert re.search(suggested, str(raised.value))


def test_the_catalogue_fits_its_schema_and_its_own_patterns():
    schema, index = (json.loads((CHECKOUT / f"registry_index{kind}.json").read_text()) for kind in (".schema", ""))
    jsonschema.validate(index, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"images": {"a": {"repository": "a/b", "digest": "x"}}}, schema)
    for entry in catalogue.load([]).values():
        assert matching(entry.tags, entry.releases) == list(entry.releases)


def test_a_short_name_prints_the_full_one(sifman, front):
    for tag in ("21.12-tf2-py3", "21.12-tf1-py3"):
        front.push(f"nvcr.io/nvidia/tensorflow:{tag}", marked(tag))
    for _ in ("cold", "stored"):
        assert "is nvcr.io/nvidia/tensorflow:21.12-tf2-py3\n" in sifman("pull", "tensorflow:21.12-tf2-py3").stderr
    assert api.pull("TensorFlow-tf1").name == "nvcr.io/nvidia/tensorflow:21.12-tf1-py3"


def test_search_is_offline_and_takes_a_sites_index(sifman, image, tmp_path):
    repository, _, tag = image.rpartition(":")
    index = {"images": {"Caffe": {"repository": repository, "tags": tag, "summary": "Ours \x1b[2J"}}}
    (tmp_path / "site.json").write_text(json.dumps(index), encoding="utf-8-sig")
    sifman.env["SIFMAN_CATALOGUES"] = tmp_path / "site.json"
    assert sifman("search", "CAFFE").stdout.splitlines()[1].split() == ["caffe", image, "Ours", "\\x1b[2J"]
    assert sifman("pull", "caffe").stdout == sifman("path", image).stdout
    matches = json.loads(sifman("search", "--json", "tensorflow", "intel").stdout)
    assert [entry["name"] for entry in matches] == ["tensorflow-intel", "tensorflow-intelaipg"]
    assert re.search(r"nearest[^,]* pytorch", sifman("search", "pytroch").stderr)


@pytest.mark.parametrize(
    ("entry", "code", "fact"),
    [
        ({"repo": "a"}, "invalid-catalogue", "'repository'"),
        ({"repository": "a b"}, "invalid-catalogue", "a b"),
        ([], "invalid-json", "object"),
    ],
)
def test_a_mistake_in_a_sites_index_names_the_file_and_the_entry(tmp_path, entry, code, fact):
    (tmp_path / "site.json").write_text(json.dumps({"images": {"mine": entry}}))
    with fails(code, "'mine'", tmp_path / "site.json", fact):
        catalogue.load([tmp_path / "site.json"])


def test_an_unknown_field_in_a_sites_index_is_only_a_warning(tmp_path, caplog):
    (tmp_path / "site.json").write_text(json.dumps({"images": {"mine": {"repository": "a/b", "comands": []}}}))
    assert catalogue.load([tmp_path / "site.json"])["mine"].repository == "docker.io/a/b"
    assert re.search("'comands'.*'commands'", caplog.text)
