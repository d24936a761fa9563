"""The table of recipe kinds: how a recipe is recognised, what its image is called, and which options it takes."""

import pytest

from sifman.builder import conda, definition, pip
from sifman.builder.build import build_image
from sifman.builder.dockerfile import plan as docker
from sifman.builder.keys import first_release_key
from sifman.builder.planning import BuildOptions
from sifman.builder.recipes import default_name, find_recipe
from tests.lab.errors import fails
from tests.lab.sessions import PULL, new_session


@pytest.mark.parametrize(
    ("file", "text", "module", "name"),
    [
        ("environment.yml", "dependencies: [python]", conda, "my-app"),
        ("dockerfile.yaml", "name: named\ndependencies: [python]", conda, "named"),
        ("cpu.yml", "name: null\ndependencies: [python]", conda, "cpu"),
        ("gpu.yml", "name: /home/me/envs/x\ndependencies: [python]", conda, "gpu"),
        ("packages.dockerfile", "FROM x\nCOPY <<END /x\n@EXPLICIT\nEND", docker, "packages"),
        ("tool.def", "", definition, "tool"),
        ("Singularity", "Bootstrap: docker\nFrom : x", definition, "my-app"),
        ("Dockerfile.gpu", "", docker, "gpu"),
        ("notes.txt", "FROM x", docker, "notes"),
    ],
)
def test_a_file_is_recognised_by_its_name_or_its_text(tmp_path, file, text, module, name):
    (tmp_path / "My App").mkdir()
    (tmp_path / "My App" / file).write_text(text)
    recipe = find_recipe(f"My App/{file}")
    assert (recipe.kind.plan, default_name(recipe)) == (module.plan, name)


@pytest.mark.parametrize(
    ("file", "text", "name"),
    [
        ("packages.txt", "@EXPLICIT\n", "my-app"),
        ("conda-linux-64.lock", "# platform: linux-64\n\n@EXPLICIT\n", "conda-linux-64"),
        ("conda-lock.yml", "", "my-app"),
        ("gpu-lock.yaml", "version: 1\nmetadata:\n  platforms: []\npackage:\n", "gpu-lock"),
    ],
)
def test_a_lock_file_of_conda_is_recognised(tmp_path, file, text, name):
    (tmp_path / "My App").mkdir()
    (tmp_path / "My App" / file).write_text(text)
    recipe = find_recipe(f"My App/{file}")
    assert (recipe.kind.plan, default_name(recipe)) == (conda.plan_locked, name)


def test_a_requirements_file_gives_no_name(tmp_path):
    (tmp_path / "requirements.in").write_text("numpy")
    recipe = find_recipe("requirements.in")
    assert recipe.kind.plan is pip.plan
    with fails("missing-option", "name"):
        default_name(recipe)


def test_of_the_recipes_in_a_folder_a_dockerfile_comes_first(tmp_path):
    (tmp_path / "requirements.txt").touch()
    with fails("no-such-recipe", "Dockerfile, Apptainer.def or environment.yml"):
        find_recipe(".")
    for name in ("environment.yml", "apptainer.def", "Containerfile", "Dockerfile"):
        (tmp_path / name).touch()
        assert find_recipe(".").file.name == name


@pytest.mark.parametrize(
    ("file", "options", "code", "fact"),
    [
        ("environment.yml", {"packages": ["x"]}, "conflicting-options", "--pip"),
        ("Dockerfile", {"base": "x"}, "conflicting-options", "--from"),
        ("tool.def", {"base": "x"}, "conflicting-options", "--from"),
        ("requirements.txt", {"packages": ["x"]}, "missing-option", "an image"),
        ("Dockerfile", {"apt_packages": ["x"]}, "conflicting-options", "--apt"),
        ("tool.def", {"target": "x"}, "conflicting-options", "--target"),
        ("environment.yml", {"has_network": False}, "conflicting-options", "--network"),
        ("notes.md", {}, "unknown-recipe-kind", "notes.md"),
    ],
)
def test_a_recipe_and_options_that_make_no_build_are_refused(tmp_path, file, options, code, fact):
    (tmp_path / file).touch()
    with fails(code, fact):
        build_image(BuildOptions(recipe=file, name="mine", **options), new_session(), PULL, print)


def test_a_new_kind_needs_no_key_of_the_first_release():
    assert first_release_key({"kind": "new"}, [], private=False) is None
