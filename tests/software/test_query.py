"""`ls --package` compares the versions of all package managers as people mean them."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sifman.software.package import Package
from sifman.software.query import PackageQuery, compare_versions
from tests.lab.errors import fails
from tests.lab.tools import need


@pytest.mark.parametrize(
    ("kind", "version", "holding", "failing"),
    [
        ("dpkg", "3.0.2-0ubuntu1.10", "<3.0.7 >=3 ==3.0.2 ==3.0.* <3.0.2-0ubuntu1.12", ">3.0.2 <3.0.2-0ubuntu1.9"),
        ("dpkg", "3.0.11-1~deb12u2", ">3.0.7 <3.0.11-1", "<3.0.7 !=3.0.*"),
        ("dpkg", "1:1.2.13.dfsg-1", "<1.3 >1:1.2", ">2"),
        ("dpkg", "3.0.7+dfsg-1", "==3.0.7", "<3.0.7 >3.0.7"),
        ("dpkg", "3.0.7~rc1-1", "<3.0.7", ">=3.0.7"),
        ("rpm", "1:1.1.1k-7.el8_6", "<3.0.7 >1.1.1 <1.1.1w", "==1.1.1"),
        ("apk", "3.0.7_rc1-r0", "<3.0.7", "==3.0.7"),
        ("apk", "9.3_p2-r0", ">9.3", "<9.3"),
        ("conda", "3.0.0", "==3 =3.0 <3.0.7", "!=3.0"),
        ("python", "2.8.0+cu128", "==2.8 ==2.8.* ==2.8.0+cu128 <2.10", ">2.8.0 ==2.8.0+cu126"),
        ("python", "2.6.0a0+df5bbc0", "<2.6 >2.5.1", ">=2.6"),
        ("python", "not.a.version", ">1", "<1"),
    ],
)
def test_a_condition_on_a_version(kind, version, holding, failing):
    package = Package(kind, "Open_SSL", version, "/")
    results = {text: PackageQuery.parse(f"open-ssl {text}").matches(package) for text in f"{holding} {failing}".split()}
    assert results == dict.fromkeys(holding.split(), True) | dict.fromkeys(failing.split(), False)


@pytest.mark.parametrize(
    ("text", "matches"),
    [("bsdutils", True), ("bsd*", True), ("util-linux==2.38", True), ("util-linux==9", False), ("bsd", False)],
)
def test_a_name_may_be_a_pattern_or_that_of_the_source(text, matches):
    package = Package("dpkg", "bsdutils", "9-1", "/", source="util-linux", source_version="2.38-5")
    assert PackageQuery.parse(text).matches(package) == matches


@pytest.mark.parametrize("text", ["", "<3", "a<", "a<b", "a 3", "a<<3", "a<3,", "a<3.*", "a" * 201])
def test_what_is_no_query_is_refused(text):
    with fails("invalid-argument", "--package"):
        PackageQuery.parse(text)


versions = st.from_regex(r"[1-9]([.+~]?[1-9a]0?){0,3}", fullmatch=True)


@settings(max_examples=60)
@given(versions, versions)
def test_the_order_is_dpkgs(first, second):
    relation = {-1: "lt", 0: "eq", 1: "gt"}[compare_versions(first, second)]
    assert subprocess.run([need("dpkg"), "--compare-versions", first, relation, second], check=False).returncode == 0
