"""A real solve and install, from a channel on loopback: conda-forge's Python, and two packages made here."""

import pytest

from sifman.builder.conda import read_environment
from sifman.builder.recipes import find_recipe
from tests.lab import software
from tests.lab.errors import fails
from tests.lab.images import Image

ENVIRONMENT = """\
name: tf_gpu
channels: [conda-forge, defaults]
dependencies:
  - cudatoolkit
  - python=3.11
  - pip:
      - ./wheels/extra-1-py3-none-any.whl
variables:
  LEVEL: 1.10
"""


@pytest.mark.slow
@pytest.mark.huge
def test_an_environment_is_solved_for_the_driver_and_activated(sifman, front, conda_channel, wheel, home, apptainer):
    image = Image([software.busybox(), software.libc()], {"Env": ["LD_LIBRARY_PATH=/lib"]})
    front.push("docker.io/library/debian:12-slim", image)
    wheel("extra", "1", {"extra.py": "WORD = 'pip'"})
    sifman.write(wheel.folder.parent / "environment.yml", ENVIRONMENT)
    build = ("build", wheel.folder.parent / "environment.yml", "--channel", conda_channel)
    path = sifman(*build, "--driver", "535.104.05").stdout.strip()
    show = "toolkit; echo $TOOLKIT_HOME $LEVEL $CUDA_VERSION; cat $CONDA_PREFIX/linked; "
    show += "python -c 'import extra; print(extra.WORD)'"
    expected = "11.8 /opt/environment\n/opt/environment/toolkit 1.10 11.8\nlinked\npip\n"
    assert sifman("run", "tf_gpu", "sh", "-c", show).stdout == expected == apptainer("exec", path, "sh", "-c", show)
    record = sifman("run", "tf_gpu", "cat", "/opt/environment/packages.txt").stdout
    assert "cudatoolkit-11.8-0.tar.bz2" in record
    assert "# pip: extra==1" in record

    sifman.write(wheel.folder.parent / "environment.yml", "\ufeff# mine\r\n" + ENVIRONMENT.replace("\n", "\r\n"))
    assert sifman(*build, "--driver", "535.54.03").stdout.strip() == path
    assert "__cuda" in sifman(*build, "--driver", "418.39", status=1, code="conda-failed").stderr


@pytest.mark.parametrize(
    ("text", "facts"),
    [
        ("dependencies:\n\t- python", ["line 2:", "not YAML"]),
        ("dependancies: [python]", ["'dependancies'", "'dependencies'"]),
        ("dependencies: python", ["'dependencies'", "a list"]),
        ("dependencies: [python, {npm: [x]}]", ["'npm:'"]),
        ("dependencies: [python, {sel(unix): [x]}]", ["'sel(unix):'", "one package"]),
        ("dependencies: [python, [x]]", ["'dependencies'", "a list"]),
        ("name: empty", ["no dependencies"]),
        ("- python", ["not a conda environment"]),
    ],
)
def test_a_broken_file_is_named(tmp_path, text, facts):
    (tmp_path / "environment.yml").write_text(text)
    with fails("invalid-recipe", "environment.yml", *facts):
        read_environment(find_recipe("environment.yml"))
