"""The pip: section of a conda image, above all its editable packages, which must end up inside the image."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from sifman.builder.conda_pip import PipSection
from sifman.builder.context import fingerprint_of
from tests.lab import software
from tests.lab.errors import fails
from tests.lab.images import Image
from tests.lab.tools import WHEELS, need

REPOSITORY = "git+https://git.example.org/tool@v1"


def write(files, top=Path()):
    for name, text in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(text)


def git(folder, *words):
    subprocess.run([need("git"), "-C", folder, "-c", "user.name=a", "-c", "user.email=a@b", *words], check=True)


def section(*lines):
    return PipSection.read(lines, Path("project").absolute(), os.environ)


@pytest.mark.parametrize(
    ("line", "for_pip", "folder"),
    [
        ("-e .", ".", "."),
        ("-e.[gpu,test]", ".[gpu,test]", "."),
        ("--editable=sub", "./sub", "sub"),
        ('--editable "./my tool" --config-settings a=b', "./my tool --config-settings a=b", "my tool"),
        ("-e file:sub#egg=sub[gpu]", "./sub[gpu]", "sub"),
        ("-e ../project/sub/", "../project/sub/", "sub"),
        ("./sub ; os_name == 'posix'", "./sub ; os_name == 'posix'", "sub"),
        (f"-e {REPOSITORY}", REPOSITORY, None),
        (f"-e {REPOSITORY}#egg=tool[gpu]&subdirectory=a", f"tool[gpu] @ {REPOSITORY}#subdirectory=a", None),
        ("sub", "sub", None),
        ("--extra-index-url https://example.org/simple", "--extra-index-url https://example.org/simple", None),
        ("-r https://example.org/list.txt", "-r https://example.org/list.txt", None),
    ],
)
def test_an_editable_line_becomes_an_ordinary_one(line, for_pip, folder):
    write({"project/sub/setup.py": "", "project/my tool/setup.py": ""})
    read = section(line)
    assert read.lines == [for_pip]
    assert [project.folder for project in read.projects] == ([Path("project", folder).absolute()] if folder else [])


def test_included_files_are_read_from_their_own_folder(tmp_path):
    lists = {
        "all.txt": "-r all.txt\n-r dev.txt\n-c pins.txt\n-f .",
        "dev.txt": "-e . # mine\n-e ./my",
        "pins.txt": "a<2",
    }
    write(lists, tmp_path / "project/my")
    read = section("--requirement my/all.txt")
    assert read.lines == [".", "./my", f"-c {tmp_path}/project/my/pins.txt", f"-f {tmp_path}/project/my"]
    assert [project.folder for project in read.projects] == [tmp_path / "project"]


def test_an_editable_folder_that_is_missing_is_named():
    with fails("no-such-file", "-e ./gone", "project/gone"):
        section("-e ./gone")


def test_a_section_without_editables_keeps_its_released_key():
    write({"project/sub/setup.py": "", "project/more.txt": "b  # c"})
    sub = {"line": "./sub", "content": fingerprint_of(Path("project/sub"))}
    assert section("-r more.txt", "./sub").fingerprint() == [{"line": "-r more.txt"}, sub, {"line": "b"}]


def test_a_change_of_the_code_counts_and_a_change_of_results_does_not():
    code = ["setup.py", "tool/__init__.py", "tool/made.log", "src/plain/a.py", "../nearby/__init__.py", "build/x.sh"]
    rest = ["data/x", "job.log", "x.sif", ".venv/x", "tool/__pycache__/x", "x.egg-info/x", "src/build/bdist.x/x"]
    write({".gitignore": "data/\n*.log\n", **dict.fromkeys([*code, *rest], "")}, Path("project"))
    Path("project/nearby").symlink_to("../nearby")
    git("project", "init", "-q")
    counted = []
    for name in (*code, *rest):
        before = section("-e .").fingerprint()
        write({name: "changed"}, Path("project"))
        if section("-e .").fingerprint() != before:
            counted.append(name)
    assert counted == code


def project_files(name, more=""):
    setup = f"from setuptools import setup\nsetup(name='{name}', version='1', py_modules=['{name}'], {more})"
    return {"setup.py": setup, f"{name}.py": f"WORD = '{name}'"}


@pytest.mark.slow
@pytest.mark.huge
def test_editable_packages_are_installed_into_the_image(sifman, registry, conda_channel, wheel, home):
    layers = [software.busybox(), software.libc(), software.git()]
    base = registry.push("test/git:1", Image(layers, {"Env": ["LD_LIBRARY_PATH=/lib"]}))
    sifman.env |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": f"{WHEELS} {wheel.folder}"}
    sifman.env |= {"SIFMAN_CONDA_CHANNEL": conda_channel}
    wheel("extra", "1", {"extra.py": "WORD = 'extra'"})
    project, repository = home / "project", home / "repository"
    write(project_files("top", "extras_require={'more': ['extra']}, description=open('data/about').read()"), project)
    write(project_files("sub"), project / "sub")
    write(project_files("far"), repository)
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "first"]):
        git(repository, *words)
    git(project, "init", "-q")
    environment = "dependencies:\n- python=3.11\n- pip:\n  - -e .[more]\n  - -r more.txt\n"
    more = f"--editable ./sub\n-e git+{repository.as_uri()}#egg=far"
    write({"environment.yml": environment, "more.txt": more, ".gitignore": "data/", "data/about": "x"}, project)

    before, build = fingerprint_of(project), ("build", ".", "--from", base)
    path = sifman(*build, cwd=project).stdout
    assert fingerprint_of(project) == before
    assert sifman(*build, cwd=project).stdout == path
    write({"sub.py": "WORD = 'changed'"}, project / "sub")
    sifman(*build, cwd=project)

    listing = sifman("run", "project", "cat", "/opt/environment/packages.txt").stdout
    assert f"# pip: extra==1 @ {wheel.folder.as_uri()}/extra-1-py3-none-any.whl#sha256=" in listing
    again = ("build", sifman.write(home / "again.txt", listing), "--from", base)
    sifman(*again)
    assert sifman("run", "again", "cat", "/opt/environment/packages.txt").stdout == listing
    wheel("extra", "1", {"extra.py": "WORD = 'another'"})
    assert "DO NOT MATCH THE HASHES" in sifman(*again, "--force", status=1, code="build-step-failed").stderr

    shutil.rmtree(project)
    shutil.rmtree(repository)
    show = "import top, sub, far, extra; print(top.WORD, sub.WORD, far.WORD, extra.WORD)"
    for name in ("project", "again"):
        assert sifman("run", name, "python", "-c", show).stdout == "top changed far extra\n"
