"""The lock file: what it pins, when it moves, and what it must never hold."""

import json

import pytest

from tests.lab import software
from tests.lab.images import HOST, Image, Index
from tests.lab.indexes import package_index, sha256_of, source_files
from tests.lab.people import need_root
from tests.lab.projects import VENDORS_TORCH, both_tools, vendor_layers


@both_tools
def test_a_colleague_gets_exactly_the_lock_and_no_password(project, index, people, equip, registry):
    need_root("a second account")
    index.login = "me:secret"
    equip(project.person)
    project("add", "lightning")
    text = project.read("sifman.lock")
    assert sha256_of(index.folder / "metrics-1-py3-none-any.whl") in text
    assert [word for word in ("secret", index.host) if word in text] == []

    index.add("metrics", "2")
    registry.push("test/vendor:24.10", Image([software.busybox()]))
    clone = project.clone(equip(people("sifman2")))
    index.requests.clear()
    clone("sync", "--locked")
    assert clone.versions("metrics", "torch") == ["1", VENDORS_TORCH]
    assert clone.read("sifman.lock") == text
    assert not [path for path in index.requests if "torch" in path or "numpy" in path]


@both_tools
@pytest.mark.huge
def test_a_file_that_has_changed_in_the_index_is_refused(project, index):
    project.write("pyproject.toml", '[project]\nname = "p"\nversion = "1"\ndependencies = ["tiny"]')
    project("lock")
    index.add("tiny", "1", files={"tiny.py": "forged"})
    failed = project("sync", status=1, code="build-step-failed", env={"UV_CACHE_DIR": project.folder / "cache"})
    assert "hash" in failed.stderr.lower()


@both_tools
@pytest.mark.huge
def test_versions_move_only_on_request(project, index):
    project("add", "lightning")
    index.add("lightning", "2", ["metrics>=2"])
    index.add("metrics", "2")
    project("add", "tiny")
    index.add("tiny", "2")
    assert project.versions("lightning", "metrics", "tiny") == ["1", "1", "1"]
    assert "moved lightning from 1 to 2" in project("lock", "--update", "Lightning").stderr
    assert project.versions("lightning", "metrics", "tiny") == ["2", "2", "1"]
    assert [entry["name"] for entry in json.loads(project("lock", "--update", "--json").stdout)] == ["default"]
    assert project.versions("tiny") == ["2"]
    assert "'nothing'" in project("lock", "--update", "nothing", status=1, code="not-in-project").stderr


@both_tools
@pytest.mark.huge
def test_a_real_uv_lock_is_honoured_for_all_that_the_base_lacks(project, index, uv_folder):
    project.write("pyproject.toml", '[project]\nname = "p"\nversion = "1"\ndependencies = ["lightning"]')
    options = ["--default-index", index.url, "--python", "/usr/bin/python3", "--no-cache"]
    project.person.call(uv_folder / "uv", "lock", *options, cwd=project.folder)
    index.add("metrics", "2")
    assert project.versions("metrics", "torch", "numpy") == ["1", VENDORS_TORCH, "1.26"]
    assert "uv.lock no longer fits" in project("add", "metrics>=2").stderr


@pytest.mark.huge
def test_run_syncs_first_unless_it_is_locked(project, index):
    project.write("pyproject.toml", project.read("pyproject.toml") + 'requires-python = ">=4"\n')
    assert "requires Python >=4" in project("add", "tiny").stderr
    project.write("pyproject.toml", project.read("pyproject.toml").replace('"tiny"', '"tiny", "metrics"'))
    lock = project.read("sifman.lock")
    assert "try: sifman lock" in project("run", "--locked", ".", "true", status=125, code="lock-out-of-date").stderr
    project("sync", status=1, code="lock-out-of-date")
    assert project.read("sifman.lock") == lock

    started = project("run", ".", "python", "-c", "import metrics")
    assert "syncing the environment default, because pyproject.toml has changed" in started.stderr
    index.requests.clear()
    project.write("pyproject.toml", project.read("pyproject.toml") + "# a comment\n")
    project("run", "--locked", ".", "true", env={"SIFMAN_OFFLINE": "1"})
    assert project("run", ".", "true").stderr == ""
    assert index.requests == []

    project.write("pyproject.toml", project.read("pyproject.toml").replace(', "metrics"', ""))
    assert "has changed" in project("run", ".", "true").stderr  # although the launcher has a record of this start


@pytest.mark.huge
def test_another_platform_is_locked_from_here_and_checked_there(project, index, registry):
    other, machine = ("arm64", "aarch64") if HOST == "amd64" else ("amd64", "x86_64")
    config = {"Env": software.PYTHON_ENV}
    both = Index([Image(vendor_layers(), config), Image(vendor_layers()[-1:], config, architecture=other)])
    project.write("sifman.toml", f'[environments.default]\nbase = "{registry.push("test/both:1", both)}"\n')
    project.declare('packages = "pyproject.toml"')
    wheels = {
        name: index.add("native", "1", ["numpy", f'tiny; platform_machine == "{machine}"'], tag=f"py3-none-{platform}")
        for name, platform in {"amd64": "manylinux2014_x86_64", "arm64": "manylinux2014_aarch64"}.items()
    }
    project("add", "native")
    own, theirs = project.locked(f"linux/{HOST}"), project.locked(f"linux/{other}")
    assert [package["hashes"] for package in own["packages"]] == [[f"sha256:{sha256_of(wheels[HOST])}"]]
    assert theirs["packages"][0]["hashes"] == [f"sha256:{sha256_of(wheels[other])}"]
    assert theirs["packages"][1]["name"] == "tiny"
    project("sync", "--platform", other, status=1, code="wrong-platform")

    # As if the other platform had made this lock, and had assumed a numpy that the base does not have.
    project.write("sifman.lock", project.read("sifman.lock").replace('"numpy": "1.26"', '"numpy": "1.25"'))
    clone = project.clone(project.person)
    elsewhere = {"XDG_DATA_HOME": clone.folder / "data"}
    clone("sync", "--locked", env=elsewhere, status=1, code="lock-out-of-date")
    clone("sync", env=elsewhere)
    assert clone.locked(f"linux/{HOST}")["kept"] == {"numpy": "1.26"}


@both_tools
@pytest.mark.huge
def test_a_package_can_be_tied_to_an_index_of_its_own(project, index, tmp_path):
    with package_index(tmp_path / "second") as second:
        second.add("tiny", "1+gpu")
        tables = f'[[tool.uv.index]]\nname = "gpu"\nurl = "{second.url}"\nexplicit = true\n'
        tables += '[tool.uv.sources]\ntiny = { index = "gpu" }\ntorch = { index = "gpu" }\n'
        project.write("pyproject.toml", project.read("pyproject.toml") + tables)
        project("add", "tiny", "torch")
        assert project.versions("tiny", "torch") == ["1+gpu", VENDORS_TORCH]
        assert second.host not in project.read("sifman.lock")

        second.add("torch", "2.6+gpu")
        project.declare('replace = ["torch"]')
        project("add", "torch>=2.6")
        assert project.versions("torch") == ["2.6+gpu"]


@both_tools
@pytest.mark.huge
def test_an_address_keeps_its_login_out_of_the_lock_and_a_file_stays_relative(project, index):
    index.login = "me:secret"
    equipped = project.write("wheels/local-1-py3-none-any.whl", index.add("local", "1").read_bytes())
    project.write("requirements.txt", f"--no-index\ntiny @ http://me:${{WORD}}@{index.host}/tiny-1-py3-none-any.whl\n")
    project.write("sifman.toml", project.read("sifman.toml").replace("pyproject.toml", "requirements.txt"))
    project.person.env["WORD"] = "secret"
    project("add", equipped)
    assert project.versions("tiny", "local") == ["1", "1"]
    assert "secret" not in project.read("sifman.lock")
    assert project.locked()["packages"][0]["path"] == "wheels/local-1-py3-none-any.whl"


@both_tools
@pytest.mark.huge
def test_a_branch_stays_at_its_commit_until_it_is_updated(project, registry):
    image = Image([*vendor_layers(), software.git()], {"Env": software.PYTHON_ENV})
    project.write("sifman.toml", f'[environments.default]\nbase = "{registry.push("test/git:1", image)}"\n')
    project.declare('packages = "pyproject.toml"')
    repository = project.folder / "repository"

    def commit(version):
        for name, text in source_files("tool", version).items():
            project.person.write(repository / name, text)
        script = "git init -qb main && git add . && git -c user.name=a -c user.email=a@example.org commit -qm next"
        project.person.call("sh", "-c", script, cwd=repository)

    commit("1")
    project("add", f"tool @ git+{repository.as_uri().replace('//', '//localhost')}@main")
    commit("2")
    project("add", "tiny")
    assert project.locked()["packages"][1]["version"] == "1"
    project("lock", "--update", "tool")
    shown = project("run", ".", "python", "-c", "import importlib.metadata as m; print(m.version('tool'))")
    assert shown.stdout == "2\n"


@pytest.mark.huge
def test_images_and_environments_share_one_lock_file(project, image):
    project.write("sifman.toml", f'[images]\nsmall = "{image}"\n' + project.read("sifman.toml"))
    project("add", "tiny")
    project("lock")
    assert len(project("sync").stdout.splitlines()) == 2
    project("run", "small", "true")
    assert "released 3 images" in project("sync", "--release").stderr
