"""Image references and platforms, as people type and paste them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sifman import SifmanError
from sifman.base.platform import parse_platform
from sifman.base.reference import parse_reference
from tests.lab.errors import fails

DIGEST = "sha256:" + "a" * 64


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ubuntu", "docker.io/library/ubuntu:latest"),
        ("docker.io/ubuntu", "docker.io/library/ubuntu:latest"),
        ("index.docker.io/ubuntu:24.04", "docker.io/library/ubuntu:24.04"),
        ("docker://tensorflow/tensorflow:latest-gpu", "docker.io/tensorflow/tensorflow:latest-gpu"),
        ("nvidia/pytorch:24.10-py3", "docker.io/nvidia/pytorch:24.10-py3"),
        ("nvcr.io/tool", "nvcr.io/tool:latest"),
        (" NVCR.io/NVIDIA/a/b:Tag_1\r", "nvcr.io/nvidia/a/b:Tag_1"),
        ("localhost:5000", "docker.io/library/localhost:5000"),
        ("localhost/a__b--c.d", "localhost/a__b--c.d:latest"),
        ("[::1]:5000/a:1", "[::1]:5000/a:1"),
        (f"a/b@{DIGEST}", f"docker.io/a/b@{DIGEST}"),
        (f"a/b:1@{DIGEST}", f"docker.io/a/b@{DIGEST}"),
    ],
)
def test_a_reference_is_normalised(text, expected):
    assert str(parse_reference(text)) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("library://alpine", "from library://"),
        ("a" * 64, "needs its repository"),
        ("a@sha256:abc", "64 lower-case hex"),
        ("a:", "a tag is"),
        ("a:-b", "a tag is"),
        ("a:" + "t" * 129, "a tag is"),
        ("a//b", "each part"),
        ("nvcr.io/../b", "each part"),
        ("a___b", "each part"),
        ("a b", "each part"),
        ("\N{KELVIN SIGN}", "each part"),
        ("a/" * 200 + "b", "longer than 255"),
        ("bad_host.io/a", "not a host name"),
        ("host:99999/a", "not a host name"),
    ],
)
def test_a_malformed_reference_is_refused_with_its_cause(text, cause):
    with fails("invalid-reference", text[:50], cause):
        parse_reference(text)


@given(
    st.lists(st.sampled_from([*"ab0A./:-_@#[] \x1b", "docker://", "nvcr.io/", DIGEST]) | st.text(max_size=1)).map(
        "".join
    )
)
def test_any_text_is_refused_or_reads_back_the_same(text):
    try:
        reference = parse_reference(text)
    except SifmanError as error:
        assert str(error).isprintable()
    else:
        assert parse_reference(str(reference)) == reference


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x86_64", "linux/amd64"),
        ("Linux/AArch64", "linux/arm64"),
        ("linux/arm64/v8", "linux/arm64"),
        ("ppc64le", "linux/ppc64le"),
        ("linux/amd64/v3", "linux/amd64/v3"),
    ],
)
def test_a_platform_is_normalised(text, expected):
    assert str(parse_platform(text)) == expected


@pytest.mark.parametrize("text", ["", "windows/amd64", "amd", "linux/arm64/../x"])
def test_an_unknown_platform_is_refused(text):
    with fails("invalid-platform", f"'{text}'"):
        parse_platform(text)


TF = "nvcr.io/nvidia/tensorflow"


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        (f"docker pull {TF}:21.12-tf2-py3", f"{TF}:21.12-tf2-py3"),
        (f" $ sudo docker  pull {TF}:1\r\n", f"{TF}:1"),
        (f"\ufeff{TF}:1\u00a0", f"{TF}:1"),
        (f"https://{TF}:1", f"{TF}:1"),
        (f"https://{TF}/", f"{TF}:latest"),
        (f"oras://{TF}:1", f"{TF}:1"),
        ("nvcr.io#nvidia/tensorflow:1", f"{TF}:1"),
        ("docker://$oauthtoken@nvcr.io#nvidia/tensorflow:1", f"{TF}:1"),
        ("https://catalog.ngc.nvidia.com/orgs/nvidia/containers/tensorflow", f"{TF}:latest"),
        ("catalog.ngc.nvidia.com/orgs/nvidia/containers/tensorflow/tags?version=21.12-tf2-py3", f"{TF}:21.12-tf2-py3"),
        ("https://catalog.ngc.nvidia.com/orgs/nvidia/teams/clara/containers/x/", "nvcr.io/nvidia/clara/x:latest"),
        ("https://catalog.ngc.nvidia.com/orgs/nvidia/-/containers/tensorflow/1/layers", f"{TF}:1"),
        ("https://ngc.nvidia.com/catalog/containers/nvidia:tensorflow/tags", f"{TF}:latest"),
        ("https://hub.docker.com/r/pytorch/pytorch/tags?name=2.1#x", "docker.io/pytorch/pytorch:latest"),
        ("https://hub.docker.com/_/ubuntu", "docker.io/library/ubuntu:latest"),
        (
            "https://hub.docker.com/layers/library/ubuntu/24.04/images/sha256-ab?context=x",
            "docker.io/library/ubuntu:24.04",
        ),
    ],
)
def test_what_people_paste_means_the_image(typed, expected):
    assert str(parse_reference(typed)) == expected
