"""The SIF under bare Apptainer and Singularity, with no sifman in between."""

import json
import os
import random

import pytest

from tests.lab import software
from tests.lab.driver import stand_in_driver
from tests.lab.images import Image, file, folder, layer, symlink
from tests.lab.runtimes import parse_environ
from tests.lab.trees import make_sif, unsquash

ARGUMENTS = ["", "a b", "$HOME", "$(echo x)", "'\"", "--help"]


@pytest.fixture
def sif(tmp_path):
    def make(*members, **config):
        return make_sif(Image([software.busybox(), layer(*members)], config), tmp_path / "x.sif")

    return make


def test_env_values_arrive_byte_for_byte(runtime, sif, caplog):
    rng = random.Random(0)
    values = ["$(touch /tmp/x)", "`id`", "a\\\nb", "a\r\nb", "\\", "it's", '"', "=", "é\t", "\n\n", "", "!#*~"]
    values += ["".join(rng.choices("\\\\\n\r'\"$`{}() an", k=8)) for _ in range(200)]
    env = {f"V{number}": value for number, value in enumerate(values)}
    unusable = ["a.b=1", "1st=1", "UID=1", "GID=1", "EUID=1", "NUL=\0", "no-equals-sign"]
    path = sif(Env=[*unusable, *(f"{name}={value}" for name, value in env.items())])

    inside = parse_environ(runtime("exec", path, "cat", "/proc/self/environ"))
    assert {name: inside.get(name) for name in env} == env
    assert any("skipped" in message and "'a.b'" in message for message in caplog.messages)


def test_the_env_flag_beats_the_image_which_beats_the_host(runtime, sif):
    path = sif(Env=["A=image", "B=image", "PATH=/opt/bin:/bin"])
    env = {"B": "host", "SINGULARITYENV_PREPEND_PATH": "/first", "SINGULARITYENV_APPEND_PATH": "/last"}
    output = runtime("exec", "--env", "A=flag", "--env", "C=flag", path, "sh", "-c", "echo $A $B $C $PATH", env=env)
    assert output.startswith("flag image flag /first:/opt/bin:/bin:")
    assert output.endswith(":/last\n")


def test_nv_puts_the_drivers_libraries_on_the_search_path(runtime, sif, tmp_path):
    env = {"PATH": f"{stand_in_driver(tmp_path / 'driver')}:{runtime.bin}:{os.environ['PATH']}"}
    script = "echo $LD_LIBRARY_PATH; ls /.singularity.d/libs; nvidia-smi"
    output = runtime("exec", "--nv", sif(Env=["LD_LIBRARY_PATH=/cuda"]), "sh", "-c", script, env=env)
    assert output.splitlines() == [
        "/cuda:/.singularity.d/libs",
        "libcuda.so.1",
        "| NVIDIA-SMI 580.95.05   Driver Version: 580.95.05   CUDA Version: 13.0  |",
    ]


SHOW = ["printf", "[%s]"]


@pytest.mark.parametrize(
    ("config", "arguments", "expected"),
    [
        ({"Entrypoint": [*SHOW, "e $x"]}, [], ["e $x"]),
        ({"Entrypoint": [*SHOW, "e"], "Cmd": ["it's", ""]}, [], ["e", "it's", ""]),
        ({"Entrypoint": [*SHOW, "e"], "Cmd": ["c"]}, ARGUMENTS, ["e", *ARGUMENTS]),
        ({"Entrypoint": [""], "Cmd": [*SHOW, "c\n"]}, [], ["c\n"]),
        ({"Cmd": ["false"]}, [*SHOW, *ARGUMENTS], ARGUMENTS),
    ],
)
def test_run_treats_entrypoint_and_cmd_as_docker_does(runtime, sif, config, arguments, expected):
    assert runtime("run", sif(**config), *arguments) == "".join(f"[{word}]" for word in expected)


def test_inspect_shows_labels_environment_runscript_and_definition(runtime, sif):
    path = sif(Labels={"maintainer": 'a "b"'}, Env=["CUDA_VERSION=11.5"], Cmd=["python"])
    shown = json.loads(runtime("inspect", "--all", path))["data"]["attributes"]
    assert shown["labels"]["maintainer"] == 'a "b"'
    assert shown["labels"]["org.opencontainers.image.base.digest"].startswith("sha256:")
    assert "CUDA_VERSION='11.5'" in shown["environment"]["/.singularity.d/env/10-docker2singularity.sh"]
    assert "python" in shown["runscript"]
    assert shown["deffile"].startswith("bootstrap: docker\nfrom: example.org/test@sha256:")


def test_the_descriptors_are_the_usual_ones(runtime, sif):
    path = sif(Env=["A=1"])
    rows = [line for line in runtime("sif", "list", path).splitlines() if line[:1].isdigit()]
    kinds = [row.split("|")[-1].strip() for row in rows]
    assert kinds[:3] == ["Def.FILE", "JSON.Generic", "JSON.Generic"]
    assert kinds[3].startswith("FS (Squashfs/*System/")
    assert json.loads(runtime("sif", "dump", "3", path)) == {"Env": ["A=1"]}


def test_a_definition_file_builds_on_it(runtime, sif, tmp_path):
    (tmp_path / "x.def").write_text(
        f"Bootstrap: localimage\nFrom: {sif(Env=['A=base'], Labels={'from': 'base'})}\n"
        "%post\n  echo $A > /made\n%environment\n  export B=added\n"
        "%appenv tool\n  export C=app\n%apprun tool\n  echo $A $B $C $(cat /made)\n"
    )
    runtime("build", tmp_path / "new.sif", tmp_path / "x.def")
    assert runtime("run", "--app", "tool", tmp_path / "new.sif") == "base added app base\n"
    assert "from: base" in runtime("inspect", tmp_path / "new.sif")


def test_the_images_own_singularity_files_are_merged(runtime, sif):
    own = {"env/50-ngc.sh": "export A=own", "env/90-environment.sh": "export B=own", "notes": "kept"}
    path = sif(*(file(f".singularity.d/{name}", text) for name, text in own.items()), Env=["C=env"])
    assert runtime("exec", path, "sh", "-c", "echo $A $B $C $(cat /.singularity.d/notes)") == "own own env kept\n"


def test_an_image_whose_mount_points_are_links_runs(runtime, sif):
    links = [symlink("home", "usr/home"), symlink("var/tmp", "/tmp"), symlink("etc/resolv.conf", "../run/gone")]
    path = sif(folder("usr/home"), *links)
    assert runtime("exec", path, "readlink", "/home") == "usr/home\n"
    assert os.readlink(unsquash(path) / "var/tmp") == "/tmp"


def test_mount_points_are_added_and_real_files_are_left_alone(sif):
    root = unsquash(sif(file("etc/hosts", "the builder's"), file("environment", "mine"), folder("tmp", 0o1777)))
    assert all((root / name).is_dir() for name in ("dev", "proc", "sys", "home", "root", "var/tmp"))
    assert (root / "etc/hosts").read_text() == (root / "etc/resolv.conf").read_text() == ""
    assert (root / "environment").read_text() == "mine"
    assert (root / "tmp").stat().st_mode & 0o7777 == 0o1777
    assert os.readlink(root / "singularity") == ".singularity.d/runscript"


def test_the_action_scripts_of_old_runtimes_load_the_environment(apptainer, sif):
    path = sif(Env=["A=image"], Cmd=["sh", "-c", "echo $A"])
    assert apptainer("exec", path, "env", "-i", "PATH=/bin", "/.run") == "image\n"
    assert apptainer("exec", path, "env", "-i", "PATH=/bin", "/.exec", "sh", "-c", "echo $A") == "image\n"
