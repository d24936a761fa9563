"""The project file's table for an environment, `sifman init`, and the user's settings for pip and uv."""

import pytest

from sifman.base.project import read_project
from sifman.environments.dependencies import Declaration
from sifman.environments.indexes import read_index_settings
from tests.lab.errors import fails


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        ({}, "pyproject.toml"),
        ({"pyproject.toml": '[project]\ndependencies = ["a"]', "requirements.txt": "b"}, "pyproject.toml"),
        ({"pyproject.toml": '[project]\nname = "p"', "Requirements.txt": "b"}, "Requirements.txt"),
        ({"pyproject.toml": "[tool.ruff]"}, "requirements.txt"),
        ({"environment.yaml": "dependencies: [a]"}, "environment.yaml"),
    ],
)
@pytest.mark.huge
def test_init_finds_or_writes_the_list_of_packages(sifman, home, files, chosen):
    for name, text in files.items():
        sifman.write(home / name, text)
    sifman("init", "--from", "docker pull ubuntu:24.04")
    assert (
        home / "sifman.toml"
    ).read_text() == f'[environments.default]\nbase = "ubuntu:24.04"\npackages = "{chosen}"\n'
    assert (home / chosen).exists()
    assert {name: (home / name).read_text() for name in files} == files


def test_init_keeps_the_project_file_and_refuses_what_cannot_work(sifman, home):
    before = '# ours\r\n[images]\r\ntrain = "ubuntu"\r\n'
    file = sifman.write(home / "sifman.toml", before)
    sifman("init", "--from", "./x.sif", status=1, code="image-is-a-file")
    sifman("init", "--from", "ubuntu", "--name", "train", status=1, code="already-in-project")
    sifman("add", "tiny", status=1, code="no-environment")
    assert (file.read_bytes(), [path.name for path in home.glob("*.toml")]) == (before.encode(), ["sifman.toml"])
    for name in ("cpu", "gpu"):
        sifman("init", "--from", "train", "--name", name)
    assert file.read_bytes().startswith(before.encode())
    assert "cpu, gpu" in sifman("run", ".", "true", status=125, code="not-in-project").stderr


@pytest.mark.parametrize(
    ("lines", "facts"),
    [
        ("", ["no base"]),
        ("base = 3", ["'base'"]),
        ('base = "a"\nextras = [1]', ["'extras'"]),
        ('base = "a"\nenv = ["A=1"]', ["'env'"]),
        ('base = "a"\napt = ["git; rm -rf /"]', ["git; rm"]),
        ('base = "a"\napt = ["--purge"]', ["--purge"]),
    ],
)
def test_a_fault_in_an_environments_table_is_named(tmp_path, lines, facts):
    (tmp_path / "sifman.toml").write_text(f"[environments.mine]\n{lines}")
    with fails("invalid-project", "[environments.mine]", *facts):
        read_project(tmp_path / "sifman.toml").environment()


def test_an_unknown_key_gets_a_warning(tmp_path, caplog):
    (tmp_path / "sifman.toml").write_text('[environments.mine]\nBase = "a"\napt = "git"\nextra = ["x"]')
    spec = read_project(tmp_path / "sifman.toml").environment()
    assert (spec.base, spec.apt, spec.extras) == ("a", ("git",), ())
    assert "the nearest is 'extras'" in caplog.text


def test_each_source_of_settings_outranks_the_one_before(home, tmp_path):
    environ = {"HOME": str(home), "PIP_CONFIG_FILE": str(tmp_path / "pip.conf")}
    image_env, declared = {}, {}
    (home / ".config/uv").mkdir(parents=True)
    sources = [
        lambda url: image_env.update(PIP_INDEX_URL=url),
        lambda url: (tmp_path / "pip.conf").write_text(f"[install]\nindex_url = {url}"),
        lambda url: environ.update(PIP_INDEX_URL=url),
        lambda url: (home / ".config/uv/uv.toml").write_text(f'[[index]]\nurl = "{url}"\ndefault = true'),
        lambda url: declared.update(uv_options={"pip": {"index-url": url}}),
        lambda url: environ.update(UV_DEFAULT_INDEX=f"mine={url}"),
        lambda url: declared.update(pip_options=[("index-url", url)]),
    ]
    for number, apply in enumerate(sources):
        apply(url := f"https://index{number}/simple")
        assert read_index_settings(Declaration(**declared), tmp_path, environ, image_env).default.url == url


def test_a_folder_that_this_node_lacks_is_passed_over(home, tmp_path):
    environ = {"HOME": str(home), "PIP_CONFIG_FILE": "/dev/null", "PIP_FIND_LINKS": f"/gone {tmp_path}"}
    environ["PIP_EXTRA_INDEX_URL"] = "file:///gone https://me:secret@extra/simple"
    settings = read_index_settings(Declaration(), tmp_path, environ, {"PIP_EXTRA_INDEX_URL": "https://dead/"})
    assert (settings.local_paths, [index.url for index in settings.extra]) == (
        [tmp_path],
        ["https://me:secret@extra/simple"],
    )
    assert settings.needs_login
    assert "secret" not in repr(settings)
