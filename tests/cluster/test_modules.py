import json
import os

import pytest

from tests.lab import software
from tests.lab.driver import stand_in_driver
from tests.lab.images import Image, file, layer
from tests.lab.modules import shell_with
from tests.lab.mpi import push_mpi_image
from tests.lab.people import need_root
from tests.lab.tools import MPI

LABEL = """it's "$HOME" [exit] {open ]] ]==] 100% \\n back\\ $(touch pwned)\nsecond line"""


def loaded(person, name, line, system="lmod", folder="~/modules", **options):
    return person.shell(f"{shell_with(system)}; module use {folder} && module load {name} && {line}", **options)


@pytest.mark.parametrize(
    ("system", "syntax", "name"),
    [
        ("lmod", "tcl", "mod's$HOME[x]{y5%"),
        ("lmod", "tcl", 'my "modules" é'),
        ("lmod", "lua", """my "mod's" $HOME [x] {y 5%"""),
        ("modules", "tcl", """my "mod's" 5% é"""),
    ],
)
def test_a_module_loads_and_its_text_stays_text(user, publish, system, syntax, name, odd_words):
    accent = " é" if "é" in name else ""
    image = publish(Labels={"org.opencontainers.image.description": LABEL + accent})
    folder = user.home / name
    flags = ["--dir", folder, "--format", syntax, "--command", "printf,cat"]
    use = user("module", "add", image, "--name", "tool/1", *flags).stdout.strip()
    user("module", "add", image, "--name", "tool/2", *flags)
    start = f"{shell_with(system)}; {use}"
    words = " ".join(f'"$W{number}"' for number in range(len(odd_words)))
    env = {f"W{number}": word for number, word in enumerate(odd_words)}
    line = f"{start}; module load tool/1; cat /etc/os-release; env printf '<%s>' {words}; tool-exec echo"
    assert user.shell(line, env=env).stdout == "ID=testimage\n" + "".join(f"<{word}>" for word in odd_words) + "\n"
    shown = user.shell(f"{start}; module help tool/1 2>&1; module whatis tool/1 2>&1", env={"LMOD_TERM_WIDTH": "999"})
    assert shown.stdout.count("""it's "$HOME" [exit] {open""") == shown.stdout.count(f"second line{accent}") == 2
    assert not (user.home / "pwned").exists()
    available = user.shell(f"{start}; module -t avail 2>&1").stdout.split("\n")
    assert [line for line in available if "tool" in line and line != "tool/"] == ["tool/1", "tool/2"]
    both = user.shell(f"{start}; module load tool/1; module load tool/2; echo $LOADEDMODULES").stdout
    assert both.count("tool/") == 1


def test_the_catalogue_names_the_commands_and_the_callers_python_settings_do_not_matter(user, front):
    programs = layer(file("usr/local/bin/mpirun", "#!/bin/sh", 0o755))
    image = Image([software.busybox(), software.python(), programs], {"Env": software.PYTHON_ENV})
    user("module", "add", front.push("nvcr.io/nvidia/tensorflow:21.12-tf2-py3", image), "--dir", "modules")
    (made,) = json.loads(user("module", "ls", "--json").stdout)
    assert (made["name"], made["commands"]) == ("tensorflow/21.12-tf2-py3", ["python", "python3"])
    user.write(user.home / "train.py", "#!/usr/bin/env python\nprint(open('/etc/os-release').read().strip())", 0o755)
    user.write(user.home / "json.py", "raise SystemExit('not this one')")
    user.write(user.home / "job/train.py", (user.home / "train.py").read_text(), 0o755)
    line = "PYTHONHOME=/nowhere PYTHONPATH=~ job/train.py; sifman ls | wc -l; echo 'echo $0' | tensorflow-shell"
    assert loaded(user, made["name"], line).stdout.split()[:2] == ["ID=testimage", "2"]


def test_a_stranger_without_settings_or_a_runtime_gets_the_pinned_image(user, people, registry, outside):
    need_root("a second account")
    author, stranger = user, people("sifman2")
    name = registry.push("test/moving:module", Image([software.busybox(), layer(file("which", "old"))]))
    author.env["SIFMAN_STORE"] = outside / "store"
    author("module", "add", name, "--dir", outside / "modules", "--command", "cat")
    registry.push("test/moving:module", Image([software.busybox(), layer(file("which", "new"))]))
    author("update", name)
    assert "held by module moving/module" in author("gc", "--unused-for=0", "--force", "-n").stdout
    stranger.env |= {"PATH": "/usr/bin:/bin", "SIFMAN_OFFLINE": "1"}

    def seen():
        return loaded(stranger, "moving/module", "cat /which", folder=outside / "modules").stdout

    author("module", "refresh", "--keep-image")
    assert seen() == "old"
    author("module", "refresh")
    assert seen() == "new"
    author("module", "rm", "moving")
    assert not list((outside / "modules").rglob("*/*"))
    assert not any(listed["holds"] for listed in json.loads(author("ls", "--json").stdout))


def test_a_wrapper_decides_on_gpus_and_mounts_where_it_runs(user, image, outside):
    user("module", "add", image, "--name", "tool/1", "--dir", "modules", "--env", "A=$x", "-B", f"{outside}:/site")
    user.write(outside / "later/data", "found")
    line = f"tool-exec sh -c 'echo $A $(cat $0 /site/later/data; ls /.singularity.d/libs)' {outside}/later/data"
    assert loaded(user, "tool/1", line).stdout == "$x foundfound\n"
    user.env["PATH"] = f"{stand_in_driver(outside / 'driver')}:{user.env['PATH']}"
    assert loaded(user, "tool/1", line).stdout == "$x foundfoundlibcuda.so.1\n"


def test_a_wrapper_works_inside_its_own_container(user, image):
    user("module", "add", image, "--name", "tool/1", "--dir", "modules", "--command", "cat")
    line = "tool-exec sh -c 'PATH=${0%/*}:$PATH; $0 /etc/os-release; tool-exec cat /etc/os-release' \"$(type -p cat)\""
    assert loaded(user, "tool/1", line).stdout == "ID=testimage\n" * 2


def test_a_wrapper_says_why_it_cannot_work_inside_another_modules_container(user, image, publish):
    user("module", "add", image, "--name", "tool/1", "--dir", "modules", "--command", "cat")
    user("module", "add", publish(file("other")), "--name", "other/1", "--dir", "modules", "--command", "ls")
    line = 'tool-exec "$(type -p ls)"'
    assert "ls belongs to another image" in loaded(user, "tool/1 other/1", line, status=125).stderr


def test_a_modules_nvidia_smi_is_not_taken_for_the_hosts(user, publish):
    image = publish(file("bin/nvidia-smi", "#!/bin/sh\necho inside", 0o755), Env=["CUDA_VERSION=12.2.0"])
    user("module", "add", image, "--name", "tool/1", "--dir", "modules", "--command", "nvidia-smi")
    assert loaded(user, "tool/1", f"nvidia-smi; sifman check {image}").stdout.startswith("inside\nunknown")


@pytest.mark.huge
def test_a_wrapper_works_under_mpirun(user, registry):
    user("module", "add", push_mpi_image(registry), "--dir", "modules", "--command", "ranks")
    printed = loaded(user, "mpi/1", f"{MPI}/bin/mpirun -hosts 127.0.0.1 -n 2 ranks").stdout
    assert sorted(printed.splitlines()) == ["rank 0 of 2, sum 1", "rank 1 of 2, sum 1"]


@pytest.mark.xdist_group("slurm")
def test_a_wrapper_works_under_srun(user, image, cluster):
    user("module", "add", image, "--name", "tool/1", "--dir", "modules", "--command", "ls")
    assert loaded(user, "tool/1", "srun --gres=gpu:1 ls /.singularity.d/libs", env=cluster).stdout == "libcuda.so.1\n"


def test_readers_who_cannot_reach_the_image_are_pointed_out(user, image, outside):
    add = ("module", "add", image, "--name", "tool/1", "--command", "cat", "--dir", outside)
    assert "closed" not in user(*add).stderr
    user.home.chmod(0o700)
    assert f"not the image: {user.home} is closed" in user(*add).stderr
    assert "closed" not in user(*add[:-1], "modules").stderr


@pytest.mark.huge
def test_files_that_sifman_did_not_write_stay(sifman, image, home):
    add = ("module", "add", image, "--name", "tool/1", "--dir", "modules", "--command", "cat")
    theirs = sifman.write(home / "modules/tool/1.lua", "-- mine")
    assert f"{theirs} " in sifman(*add, status=1, code="foreign-file").stderr
    assert theirs.read_text() == "-- mine"
    theirs.unlink()
    sifman(*add, "--format", "lua", "--command", "ls")
    sifman(*add)
    assert os.listdir(home / "modules/tool") == ["1"]
    assert sorted(os.listdir(home / "modules/.sifman/tool@1/bin")) == ["cat", "tool-exec", "tool-shell"]
    edited = (home / "modules/tool/1").read_text() + "setenv A 1\n"
    (home / "modules/tool/1").write_text(edited)
    for command in (add, ("module", "refresh"), ("module", "rm", "tool/1")):
        assert f"{home}/modules/tool/1 " in sifman(*command, status=1, code="foreign-file").stderr
    assert (home / "modules/tool/1").read_text() == edited


@pytest.mark.parametrize(
    ("flags", "code", "facts"),
    [
        (["--name", "../x"], "invalid-name", ["'../x'", "--name"]),
        (["--name", "a b/1"], "invalid-name", ["'a b/1'", "--name"]),
        (["--dir", "a:b"], "unusable-path", ["a:b", "':'"]),
        (["--dir", "a\nb"], "unusable-path", ["control code"]),
        (["--command", "nothing"], "missing-in-image", ["command nothing"]),
        (["--command", "a;b"], "invalid-name", ["'a;b'", "command"]),
    ],
)
def test_what_a_module_cannot_hold_is_refused_by_name(sifman, image, flags, code, facts):
    message = sifman("module", "add", image, *flags, status=1, code=code).stderr
    assert [fact for fact in facts if fact not in message] == []
    assert "no modules" in sifman("module", "ls").stderr


def test_a_users_own_hidden_folder_stays_on_path(sifman, apptainer, home):
    (sifman.folder(home / ".sifman/bin") / "apptainer").symlink_to(apptainer.program)
    assert ".sifman/bin" in sifman("runtime", env={"PATH": f"{home}/.sifman/bin"}).stdout
