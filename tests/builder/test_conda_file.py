"""An environment.yml gives the packages that a real micromamba takes from the same channels."""

import os
from pathlib import Path

import pytest

from sifman.base import rattler
from sifman.builder.conda_file import parse_environment
from sifman.environments.lists import environment_yml
from tests.lab import micromamba
from tests.lab.errors import fails

MIRROR = "https://mirror.example.org/forge"


def read(text):
    return parse_environment(text, Path("environment.yml"))


@pytest.mark.parametrize(
    ("channels", "rest", "expected"),
    [
        ("TWO", "dependencies: [lib=1.0=0]", ["two/lib-1.0"]),
        ("TWO", "dependencies: [lib=1.2.*]", ["two/lib-1.2.3"]),
        ("TWO", "dependencies:\n- lib 1.2\n- LIB >= 1.*, <2", ["two/lib-1.2"]),
        ("TWO", "dependencies:\n- lib[extra]\n- lib=", ["two/lib-2.0"]),
        ("ONE, TWO", "dependencies: [lib]", ["one/lib-1.0"]),
        ("ONE, TWO", "dependencies: [app]", ["one/app-1", "two/lib-2.0"]),
        ("TWO", "dependencies:\n- ONE/noarch::lib", ["one/lib-1.0"]),
        ("TWO", "dependencies:\n- lib[channel='ONE']", ["one/lib-1.0"]),
        ("TWO/noarch, nodefaults", "dependencies:\n- sel(linux): lib<2\n- sel(win): app", ["two/lib-1.2.3"]),
        ("'file://${TOP}/two'", "dependencies:\t\n-\tlib=1.0\t# old\t\n- lib\t\n", ["two/lib-1.0"]),
        ("TWO", "name: null\nplatforms: [osx-64]\ncategory: dev\nnotes: {a: b}\ndependencies: [lib]", ["two/lib-2.0"]),
    ],
)
def test_the_packages_are_those_of_micromamba(tmp_path, monkeypatch, channels, rest, expected):
    monkeypatch.setenv("TOP", str(tmp_path))
    one = micromamba.new_channel(tmp_path / "one", ("lib", "1.0"), ("app", "1", "lib >=1.2"))
    two = micromamba.new_channel(tmp_path / "two", *(("lib", version) for version in ("1.0", "1.2", "1.2.3", "2.0")))
    text = f"channels: [{channels}]\n{rest}\n".replace("ONE", one).replace("TWO", two)
    Path("environment.yml").write_text(text)

    environment = read(text)
    specs, addresses = environment.specs_with(None, os.environ), environment.channels_with(None, os.environ)
    rattler.install(specs, tmp_path / "ours", channels=addresses, cache=tmp_path / "cache")
    files = [f"{tmp_path.as_uri()}/{name.replace('/', '/noarch/')}-0.tar.bz2" for name in expected]
    assert (
        micromamba.installed_in(tmp_path / "ours") == micromamba.create("environment.yml", tmp_path / "theirs") == files
    )


@pytest.mark.parametrize(
    ("channels", "spec", "expected"),
    [
        ("pytorch, defaults", "python", ["pytorch", MIRROR]),
        ("defaults, pytorch", "nvidia::python", ["pytorch", "nvidia", MIRROR]),
        ("defaults, bioconda, conda-forge, r", "python", ["bioconda", MIRROR, "r"]),
        ("https://site.example.org/conda-forge/, defaults", "python", ["https://site.example.org/conda-forge/"]),
        ("pytorch", "defaults::python", ["pytorch", MIRROR]),
        ("pytorch", "conda-forge/linux-64::python", ["pytorch", MIRROR]),
        ("pkgs/main", "python", [MIRROR]),
        ("pytorch", "python", ["pytorch"]),
    ],
)
def test_conda_forge_stands_in_for_defaults_and_moves_no_other_channel(channels, spec, expected):
    environment = read(f"channels: [{channels}]\ndependencies:\n- {spec}")
    assert environment.channels_with(MIRROR, {}) == expected
    assert environment.specs_with(MIRROR, {}) == [spec if spec.startswith("nvidia") else "python"]


def test_an_error_hides_the_token_of_a_channel_that_a_spec_names(tmp_path):
    channel = micromamba.new_channel(tmp_path / "t/s3cret/private")
    with fails("conda-failed", "private::missing") as raised:
        rattler.install([f"{channel}::missing"], tmp_path / "ours", channels=[channel], cache=tmp_path / "cache")
    assert "s3cret" not in str(raised.value)


def test_a_misspelt_key_gets_a_note_and_an_empty_one_is_left_out(caplog):
    environment = read("chanels: [x]\nvariables: null\nplatforms: [linux-64]\ndependencies: [a, pip: ~]")
    assert (environment.channels, environment.variables, environment.specs) == ([], {}, ["a"])
    assert [("'chanels'" in note, "'channels'" in note) for note in caplog.messages] == [(True, True)]


def test_an_edit_leaves_a_selector_and_a_tab_alone():
    text = "dependencies:\n  - a\t# first\n  - sel(linux): b\n"
    added = environment_yml.add_for_pip(text, "c", Path("environment.yml"))
    assert (read(added).specs, read(added).pip) == (["a", "b", "pip"], ["c"])
    assert environment_yml.remove(added, "c", Path("environment.yml")) == text
