"""A built image says what it is, and one's own pushed image is not stored twice."""

import json
import os

import pytest

from sifman import SifmanError
from sifman.builder.secrets import parse_secret, without_secrets
from tests.lab.errors import fails
from tests.lab.images import file


def test_info_history_and_gc_tell_what_a_built_image_is(sifman, image):
    recipe = sifman.write(
        sifman.home / "Dockerfile", f"FROM {image} AS app\nARG N HF_TOKEN\nLABEL n=$N\nFROM scratch\n"
    )
    for number in "12":
        arguments = [f"--build-arg={it}" for it in (f"N={number}", "HF_TOKEN=s3cret", "UNUSED=1")]
        sifman("build", recipe, "--name", "mine", "--target", "app", *arguments)
    base = json.loads(sifman("info", image, "--json").stdout)
    assert base["build"] is None
    assert json.loads(sifman("info", "mine", "--json").stdout)["build"] == {
        "name": "mine",
        "base": base["name"],
        "base_digest": base["digest"],
        "recipe": str(recipe),
        "arguments": {"N": "2", "HF_TOKEN": "***"},
        "options": ["--target", "app"],
    }
    assert all(fact in sifman("info", "mine").stdout for fact in (base["name"], str(recipe), "N=2"))
    assert "kept  mine " in sifman("gc", "--dry-run").stdout
    assert "would remove  (built as mine)" in sifman("gc", "--dry-run", "--unused-for", "0").stdout
    sifman("gc", "--unused-for", "0")
    origins = [step["origin"] for step in json.loads(sifman("history", "mine", "--json").stdout)]
    assert origins == [f"{recipe} --target app on {base['name']}"] * 2


@pytest.mark.huge
def test_pulling_what_one_has_pushed_stores_no_second_copy(sifman, publish, registry, tmp_path):
    base = publish(file("replaced", "hidden by the build"))
    recipe = sifman.write(sifman.home / "Dockerfile", f"FROM {base}\nCOPY <<END /replaced\nnew\nEND\n")
    built = sifman("build", recipe, "--name", "mine").stdout.strip()
    name = f"oras://{registry.host}/test/mine:1"
    pinned = sifman("push", "mine", name).stdout.strip()
    assert os.path.samefile(sifman("pull", name).stdout.strip(), built)
    assert json.loads(sifman("info", name, "--json").stdout)["digest"] == pinned.partition("@")[2]
    sifman("pull", name, "-o", "copy.sif")
    assert b'"hidden": 0' in (sifman.home / "copy.sif").read_bytes()
    assert json.loads(sifman("gc", "--dry-run", "--unused-for", "0", "--json").stdout)["freed"] < 1.5 * os.path.getsize(
        built
    )
    sifman("rm", "--force", "mine")
    sifman("verify")
    assert sifman("run", name, "cat", "/replaced").stdout == "new\n"


def test_a_record_keeps_no_value_that_looks_secret():
    arguments = {
        "INDEX": "https://me:pw@example.org/simple",
        "API_KEY": "k",
        "DB_PASSWORD": "p",
        "KEYRING_VERSION": "1",
    }
    assert list(without_secrets(arguments).values()) == ["https://example.org/simple", "***", "***", "1"]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *((f"id=A,{source}", b"file") for source in ("src=A", "source=~/../A", "type=file")),
        *((f"id=A{source}", b"variable") for source in ("", ",env=A", ",type=env", ",type=env,src=A")),
    ],
)
def test_a_secret_comes_from_a_file_or_a_variable(tmp_path, text, value):
    (tmp_path / "A").write_text("file")
    assert parse_secret(text, {"A": "variable"}) == ("A", value)


@pytest.mark.parametrize("text", ["s3cret", "token=s3cret", "id=a,value=s3cret", "id=a,env=s3cret"])
def test_a_wrong_secret_is_refused_without_showing_it(text):
    with pytest.raises(SifmanError) as raised:
        parse_secret(text, {})
    assert (raised.value.code, "s3cret" in str(raised.value)) == ("invalid-secret", False)


def test_a_secret_has_a_limit():
    with fails("over-limit", "512 kB"):
        parse_secret("id=a,src=/dev/zero", {})
