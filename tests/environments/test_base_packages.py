"""What an environment keeps of its base, and what it replaces."""

import pytest

from tests.lab import software
from tests.lab.images import Image, file, layer, symlink
from tests.lab.projects import VENDORS_TORCH, Checkout, both_tools, installed, vendor_layers


@both_tools
def test_the_bases_packages_stay_also_when_needed_only_indirectly(project):
    said = project("add", "lightning").stderr
    assert project.versions("lightning", "metrics", "torch", "numpy") == ["1", "1", VENDORS_TORCH, "1.26"]
    assert [package["name"] for package in project.locked()["packages"]] == ["lightning", "metrics"]
    assert "added lightning 1, metrics 1" in said
    assert project("run", ".", "fabric").stdout == "lightning 1\n"

    project.write("train.py", "import lightning; lightning.main()")
    assert project("run", ".", "torchrun", "train.py").stdout == "lightning 1\n"


@both_tools
@pytest.mark.huge
def test_a_replaced_package_is_named_and_comes_back(project, index):
    index.add("modern", "1", ["numpy>=2"])
    said = project("add", "modern").stderr
    assert "numpy 2.1 replaces the base's 1.26, although the base's pandas wants numpy<2" in said
    index.add("numpy", "2.2")
    project("add", "metrics")
    assert project.versions("numpy") == ["2.1"]
    project("remove", "modern")
    assert project.versions("numpy") == ["1.26"]


@pytest.mark.parametrize("tool", ["uv", "pip"])
@pytest.mark.huge
def test_a_version_that_no_index_has_goes_only_if_replace_says_so(project, index):
    index.add("greedy", "1", ["torch>=2.6"])
    before = project.files()
    message = project("add", "greedy", status=1, code="base-package-kept").stderr
    assert all(fact in message for fact in (VENDORS_TORCH, "greedy", "torch>=2.6", 'replace = ["torch"]'))
    assert project.files() == before

    project.declare('replace = ["Torch"]')
    assert f"torch 2.6 replaces the base's {VENDORS_TORCH}" in project("add", "greedy").stderr
    assert project.versions("torch") == ["2.6"]
    project.write("sifman.toml", before["sifman.toml"])
    project("run", ".", "true", status=125, code="base-package-kept")


@both_tools
@pytest.mark.huge
def test_an_older_package_is_taken_if_that_lets_the_vendors_stay(project, index):
    index.add("lightning", "2", ["torch>=2.6"])
    assert "lightning is 1 and not 2" in project("add", "lightning").stderr
    assert project.versions("lightning", "torch") == ["1", VENDORS_TORCH]


VENV = "opt/venv"
LIBRARY = software.SITE_PACKAGES.removeprefix("usr/local/").removesuffix("/site-packages")
BASES = {
    "a PYTHONPATH": (installed("numpy", "1.26", into="opt/lib"), ["PYTHONPATH=/opt/lib"]),
    "externally managed": ([file(f"usr/local/{LIBRARY}/EXTERNALLY-MANAGED", "[externally-managed]\n")], []),
    "a venv": (
        [
            file(f"{VENV}/pyvenv.cfg", "home = /usr/local/bin\ninclude-system-site-packages = false\n"),
            symlink(f"{VENV}/bin/python3", "/usr/local/bin/python3"),
            *installed("numpy", "1.26", into=f"{VENV}/{LIBRARY}/site-packages"),
            *installed("pandas", "2", into=f"{VENV}/{LIBRARY}/site-packages"),
        ],
        [f"PATH=/{VENV}/bin:/usr/local/bin:/bin"],
    ),
}


@pytest.mark.parametrize("kind", BASES)
@pytest.mark.huge
def test_any_python_serves_as_a_base(user, equip, registry, index, kind):
    members, env = BASES[kind]
    image = Image(vendor_layers(*members), {"Env": [*software.PYTHON_ENV, *env]})
    project = Checkout(equip(user), user.folder(user.home / "p"))
    project("init", "--from", registry.push(f"test/python:{image.digest[-12:]}", image))
    project("add", "numpy>=2")
    assert project.versions("numpy", "pandas") == ["2.1", "2"]


@pytest.mark.huge
def test_a_base_without_pip_or_what_uv_needs_gets_the_pip_beside_sifman(sifman, index, python_image, home):
    project = Checkout(sifman, sifman.folder(home / "p"))
    sifman.env |= {"UV_DEFAULT_INDEX": index.url, "SIFMAN_LOG": "debug"}
    project("init", "--from", python_image)
    assert "the installer is the pip in" in project("add", "tiny").stderr
    assert project.versions("tiny") == ["1"]
    assert "sifman add" in project("run", ".", "pip", "install", "x", status=1).stderr


def test_a_base_without_python_serves_until_a_package_is_added(project, image):
    project.write("sifman.toml", f'[environments.default]\nbase = "{image}"\npackages = "pyproject.toml"\n')
    project("run", ".", "true")
    assert "no Python" in project("add", "tiny", status=1, code="missing-in-image").stderr


@both_tools
@pytest.mark.huge
def test_a_package_without_a_wheel_is_built_inside_the_base(project, index):
    index.add_source("native", "1")
    index.add_source("flash", "1", preamble="import torch")
    project.write(
        "pyproject.toml", project.read("pyproject.toml") + '[tool.uv]\nno-build-isolation-package = ["flash"]'
    )
    project("add", "native", "flash")
    shown = project("run", ".", "python", "-c", "import native, flash; print(native.BUILT_IN, flash.BUILT_IN)")
    assert shown.stdout == "ID=testimage ID=testimage\n"


@pytest.mark.huge
def test_jupyters_files_in_the_base_lie_below_the_environments_prefix_too(user, equip, registry, index):
    lab = layer(file("usr/local/share/jupyter/lab/static/index.html", "lab"))
    index.add("widgets", "1", files={"widgets-1.data/data/share/jupyter/labextensions/widgets/a.js": "widgets"})
    project = Checkout(equip(user), user.folder(user.home / "p"))
    project("init", "--from", registry.push("test/lab:1", Image([*vendor_layers(), lab], {"Env": software.PYTHON_ENV})))
    project("add", "widgets")
    script = "cd $VIRTUAL_ENV/share/jupyter; cat lab/static/index.html labextensions/widgets/a.js"
    assert project("run", ".", "sh", "-c", script).stdout == "labwidgets"
