"""Reading and editing package lists. Nothing here needs a container."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sifman.base.environment_spec import EnvironmentSpec
from sifman.environments.files import ProjectFiles
from sifman.environments.lists import environment_yml
from sifman.environments.lists.table import kind_of, read_declaration
from tests.lab.errors import fails

LINUX = {"sys_platform": "linux", "python_version": "3.11", "python_full_version": "3.11.2"}
LISTS = [
    ("pyproject.toml", '# mine\n[project]\nname = "p"\ndependencies = [\n    "a>=1",  # why\n]\n\n[tool.x]\ny = 1\n'),
    ("pyproject.toml", '[project]\nname = "p"\ndependencies = ["a"]'),
    ("requirements.txt", "# mine\na==1 \\\n    --hash=sha256:00  # why\n\n"),
    ("requirements.txt", "a"),
    ("environment.yml", "name: p\ndependencies:\n- a=1  # why\n- pip:\n  - b\nvariables:\n  X: y\n"),
    ("environment.yml", "dependencies:\n    - pip:\n        - a"),
    ("environment.yml", "dependencies: [a, b]\n"),
]


def declared(folder, name, text, **fields):
    (folder / name).write_text(text)
    spec = EnvironmentSpec(folder / "sifman.toml", "default", "base", packages=folder / name, **fields)
    return read_declaration(spec, ProjectFiles())


def lines(dependencies):
    return [dependency.line() for dependency in dependencies if dependency.applies_to(LINUX)]


@pytest.mark.parametrize(("name", "text"), LISTS)
@given(
    package=st.from_regex(r"[c-o][a-zA-Z0-9]{0,3}([_.-][a-z])?", fullmatch=True),
    versions=st.sampled_from(["", ">=2", "==1.*"]),
)
def test_remove_undoes_add(tmp_path_factory, name, text, package, versions):
    file = tmp_path_factory.getbasetemp() / name
    kind = kind_of(file)
    for add in filter(None, (kind.add, kind.add_for_pip)):
        added = add(text, package + versions, file)
        declaration = declared(file.parent, name, added)
        asked = [*(declaration.conda.specs if declaration.conda else ()), *lines(declaration.dependencies)]
        assert len([line for line in asked if line[0] == package[0] and line.endswith(versions)]) == 1
        assert kind.remove(added, package.upper(), file) == text


@pytest.mark.parametrize(("name", "text"), LISTS[:5])
def test_adding_a_listed_package_changes_its_entry(tmp_path, name, text):
    changed = kind_of(tmp_path / name).add(text, "A>=2", tmp_path / name)
    assert (changed.count("A>=2"), "a>=1" in changed, "a=" in changed) == (1, False, False)
    assert ("# why" in changed) == ("# why" in text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_an_edited_file_is_saved_as_it_was(tmp_path, encoding, line_end):
    real, file, files = tmp_path / "real.txt", tmp_path / "requirements.txt", ProjectFiles()
    real.write_bytes(f"# é{line_end}a{line_end}".encode(encoding))
    real.chmod(0o640)
    file.symlink_to(real)
    files.edit(file, kind_of(file).add(files.read(file), "b", file))
    files.save_edits()
    assert real.read_bytes() == f"# é{line_end}a{line_end}b{line_end}".encode(encoding)
    assert (file.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o640)


def test_a_spec_that_yaml_would_misread_stays_text(tmp_path):
    added = environment_yml.add("dependencies:\n  - a\n", "b[build=x] # y: z", tmp_path / "environment.yml")
    assert declared(tmp_path, "environment.yml", added).conda.specs == ["a", "b[build=x] # y: z"]


def test_a_requirements_file_means_what_it_means_to_pip(tmp_path):
    for folder in ("lib", "more", "wheels"):
        (tmp_path / folder).mkdir()
    (tmp_path / "more/base.txt").write_text("-c ../limits.txt\n-r base.txt\nSix ; python_version < '3'\n")
    (tmp_path / "limits.txt").write_text("numpy<2")
    text = "-r more/base.txt\n-e lib\n./lib[a, b]\n-f wheels\n--index-url=https://x/simple\n"
    text += "Torch [opt] >= 2 \\\n  --hash=sha256:ab # why\ngit+https://x/y.git@v1#egg=My_Tool\n"
    declaration = declared(tmp_path, "requirements.txt", text)
    library = (tmp_path / "lib").as_uri()
    assert lines(declaration.dependencies) == [
        f"-e {library}",
        f"-e {library}[a,b]",
        "torch[opt]>=2",
        "my-tool @ git+https://x/y.git@v1#egg=My_Tool",
    ]
    assert (lines(declaration.constraints), declaration.dependencies[3].hashes) == (["numpy<2"], ["sha256:ab"])
    assert declaration.pip_options == [("find-links", str(tmp_path / "wheels")), ("index-url", "https://x/simple")]


def test_extras_groups_and_sources_are_followed(tmp_path):
    (tmp_path / "packages/inner").mkdir(parents=True)
    (tmp_path / "packages/inner/pyproject.toml").write_text('[project]\nname = "Inner"')
    text = """
        [project]
        name = "P"
        dependencies = ["inner", "tool"]
        optional-dependencies = { all = ["p[GPU,all]"], gpu = ["cupy"], unused = ["x"] }
        [dependency-groups]
        dev = ["ruff", { include-group = "test" }]
        test = ["pytest", { include-group = "dev" }]
        [tool.uv]
        workspace = { members = ["packages/*"] }
        [tool.uv.sources]
        inner = { workspace = true }
        tool = [{ git = "https://x/tool", tag = "v1" }, { url = "https://x/t.whl", marker = "os_name == 'nt'" }]
        cupy = { url = "https://x/c.whl", extra = "unused" }
    """
    declaration = declared(tmp_path, "pyproject.toml", text, extras=["all"], groups=["dev"])
    inner = f"-e {(tmp_path / 'packages/inner').as_uri()}"
    expected = ["inner", "tool", "cupy", "ruff", "pytest", inner, "tool @ git+https://x/tool@v1"]
    assert (lines(declaration.dependencies), declaration.project) == (expected, None)
    with fails("invalid-project", "'gpus'", "all, gpu, unused"):
        declared(tmp_path, "pyproject.toml", text, extras=["gpus"])


def test_a_lock_depends_on_neither_the_checkout_nor_the_order_nor_a_login(tmp_path):
    fingerprints = []
    for name, text in {
        "a": "x\n-e ./lib\nt @ https://a:1@h/t.whl",
        "b": "t @ https://b:2@h/t.whl\n# c\n-e lib\nX",
    }.items():
        (tmp_path / name / "lib").mkdir(parents=True)
        fingerprints.append(declared(tmp_path / name, "requirements.txt", text).fingerprint(tmp_path / name))
    assert fingerprints[0] == fingerprints[1]
    assert fingerprints[0] != declared(tmp_path / "a", "requirements.txt", "x>1").fingerprint(tmp_path / "a")


@pytest.mark.parametrize(
    ("name", "text", "code", "facts"),
    [
        ("requirements.txt", "a\nnumpy=1.2", "invalid-requirement", ["line 2", "numpy=1.2"]),
        ("requirements.txt", "--user", "invalid-requirement", ["line 1", "--user"]),
        ("requirements.txt", "-r gone.txt", "os-error", ["gone.txt"]),
        ("requirements.txt", "./gone", "no-such-file", ["line 1", "gone"]),
        ("pyproject.toml", '[project]\ndependencies = "a"', "invalid-field", ["'dependencies'"]),
        ("pyproject.toml", "[project", "invalid-toml", ["line 1"]),
        ("environment.yml", "dependencies: a", "invalid-recipe", ["'dependencies'"]),
        ("Pipfile", "", "invalid-project", ["Pipfile"]),
    ],
)
def test_a_fault_in_a_list_is_named(tmp_path, name, text, code, facts):
    with fails(code, *facts):
        declared(tmp_path, name, text)
