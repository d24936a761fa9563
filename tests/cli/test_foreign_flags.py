"""What the flags of Apptainer and Docker are turned into. `test_pasted_lines` runs whole lines."""

import os
import re
import shlex

import click
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sifman.cli.build import build
from sifman.cli.foreign import table
from sifman.cli.pull import pull
from sifman.cli.run import exec_, run, shell
from tests.lab.errors import fails
from tests.lab.images import marked
from tests.lab.tools import CHECKOUT
from tests.lab.trees import make_sif

VERBS = {"run": run, "exec": exec_, "shell": shell, "pull": pull, "build": build}
TABLES = ("APPTAINER_EXEC", "DOCKER_RUN", "APPTAINER_PULL", "APPTAINER_BUILD", "DOCKER_BUILD")


def parsed(line):
    """The parameters that a line sets."""
    verb, *words = shlex.split(line) if isinstance(line, str) else line
    parameters = VERBS[verb].make_context(verb, words).params
    return {name: value for name, value in parameters.items() if value or (name == "gpu" and value is False)}


@pytest.mark.parametrize(
    ("pasted", "meant"),
    [
        ("exec --nv --cleanenv --pwd /w x.sif a -e", "run --gpu --clean-env --workdir /w x.sif a -e"),
        ("exec -e --rocm --cwd=/w x.sif a", "run --clean-env --gpu --workdir /w x.sif a"),
        ("exec -eB/a:/b x.sif a", "run --clean-env -B /a:/b x.sif a"),
        ("exec -w x.sif a", "run --runtime-arg=--writable x.sif a"),
        ("exec -W /s -c x.sif a", "run --runtime-arg=--workdir=/s --runtime-arg=--contain x.sif a"),
        ("exec --workdir /s x.sif a", "run --runtime-arg=--workdir=/s x.sif a"),
        ("exec --overlay 'a b.img:ro' x.sif a", "run '--runtime-arg=--overlay=a b.img:ro' x.sif a"),
        ("exec --from-next-year=1 x.sif a", "run --runtime-arg=--from-next-year=1 x.sif a"),
        ("exec --nv=false --dry-run x.sif a", "run --dry-run x.sif a"),
        ("exec --env A=1,B=2 --env C=x,y x.sif a", "run --env A=1 --env B=2 --env C=x,y x.sif a"),
        ("""exec --env '"A=1,2",B=3' x.sif a""", "run --env A=1,2 --env B=3 x.sif a"),
        ("exec --no-eval --env 'A=$B' x.sif a", "run --runtime-arg=--no-eval --env 'A=$B' x.sif a"),
        ("exec --mount type=bind,src=/a,dst=/b,ro x.sif a", "run -B /a:/b:ro x.sif a"),
        ("run --nv --cleanenv --pwd /w x a", "run --gpu --clean-env --workdir /w x a"),
        ("run --containall x a", "run --runtime-arg=--containall x a"),
        ("shell -e --nv x --pwd /w", "shell --clean-env --gpu --workdir /w x"),
        ("run --rm -it --shm-size 8g --ipc=host --ulimit memlock=-1 x a -v", "run --entrypoint x a -v"),
        ("run -v /tmp:/a:ro,z -w /a -e A=1 -e UNSET x", "run --entrypoint -B /tmp:/a:ro --workdir /a --env A=1 x"),
        ("run --gpus all --net host -p 8888:8888 x", "run --entrypoint --gpu x"),
        ("""run --gpus 'all,"capabilities=compute,utility"' x""", "run --entrypoint --gpu x"),
        ("""run --gpus '"device=0,2"' x""", "run --entrypoint --gpu --env CUDA_VISIBLE_DEVICES=0,2 x"),
        ("run --gpus 2 x", "run --entrypoint --gpu --env CUDA_VISIBLE_DEVICES=0,1 x"),
        ("run --runtime=nvidia -e NVIDIA_VISIBLE_DEVICES=1 x", "run --entrypoint --gpu --env CUDA_VISIBLE_DEVICES=1 x"),
        ("run --device=/dev/kfd --group-add video --security-opt seccomp=unconfined x", "run --entrypoint x"),
        ("run --network none x", "run --entrypoint --runtime-arg=--net --runtime-arg=--network=none x"),
        (f"run -u {os.getuid()}:{os.getgid()} x", "run --entrypoint x"),
        ("run --entrypoint /bin/bash x", "run x /bin/bash"),
        ("run --entrypoint /opt/no/such --rm x -l", "run x /opt/no/such -l"),
        ("run --entrypoint=tool x a", "run x tool a"),
        ("run -it --entrypoint tool x a", "run x tool a"),
        ("run --entrypoint bash -it ubuntu:24.04", "run ubuntu:24.04 bash"),
        ("run --entrypoint '' x a", "run x a"),
        ("pull x.sif docker://u:1", "pull -o x.sif docker://u:1"),
        ("pull --name x.img -F --arch arm64 docker://u", "pull -o x.img --platform linux/arm64 docker://u"),
        ("pull --dir /d docker://a/u:1", "pull -o /d/u_1.sif docker://a/u:1"),
        ("build --fakeroot x.sif x.def", "build -o x.sif x.def"),
        ("build -t mine -f docker/Dockerfile .", "build --name mine --force --file docker/Dockerfile ."),
        ("build . -f Dockerfile.gpu --tag=a:1", "build --name a:1 --force --file Dockerfile.gpu ."),
        ("build --no-cache --progress plain .", "build --force ."),
    ],
)
def test_a_pasted_line_means_what_one_of_sifman_does(pasted, meant):
    assert parsed(pasted) == parsed(meant)


@pytest.mark.parametrize(
    ("line", "parameters"),
    [
        ("run --entrypoint x a -v", {"entrypoint": True, "image": "x", "command": ("a", "-v")}),
        ("run --entrypoint x -v", {"entrypoint": True, "image": "x", "command": ("-v",)}),
        ("run --entrypoint python -u a.py", {"entrypoint": True, "image": "python", "command": ("-u", "a.py")}),
        ("run --entrypoint ./image u:1", {"entrypoint": True, "image": "./image", "command": ("u:1",)}),
        ("run --entrypoint /gone.sif a", {"entrypoint": True, "image": "/gone.sif", "command": ("a",)}),
        ("run --env --rm x", {"env": ("--rm",), "image": "x"}),
        ("pull a.img b", {"images": ("a.img", "b")}),
        ("pull docker-archive:a.sif docker://b", {"images": ("docker-archive:a.sif", "docker://b")}),
        ("build -f Dockerfile", {"force": True, "recipe": "Dockerfile"}),
    ],
)
def test_a_released_line_keeps_its_meaning(line, parameters, tmp_path):
    make_sif(marked("an image without a suffix"), tmp_path / "image")
    assert parsed(line) == parameters


def test_an_entrypoint_that_may_be_an_image_is_answered_with_the_line_that_works(caplog):
    assert parsed("run --entrypoint jupyter quay.io/a/b:1")["image"] == "jupyter"
    assert "--entrypoint=jupyter" in caplog.text


@pytest.mark.parametrize(
    ("line", "cause", "remedy"),
    [
        ("run -p 80:8888 x", "-p 80:8888", "port 8888"),
        ("run -p 127.0.0.1:80:80 x", "-p 127.0.0.1:80:80", "where to listen"),
        ("run --privileged x", "--privileged", "leave it out"),
        ("run -dit x", "-d", "sifman service start"),
        ("run -v data:/data x", "named volumes", "-v ./data:/data"),
        ("run -v /data x", "no volumes", "-v /a/folder"),
        ("run -v /tmp:/a:nocopy x", "nocopy", "ro"),
        ("run --mount type=tmpfs,dst=/a x", "path of the host", "type=bind"),
        ("run -u 54321 x", "-u 54321", "--fakeroot"),
        ("run --memory 8g x", "--memory 8g", "sifman submit"),
        ("run --platform linux/s390x x", "this machine is", "leave it out"),
        ("run --gpus some x", "--gpus some", "--gpus all"),
        ("run --ipc x.sif a", "--ipc x.sif", "sifman exec"),
        ("run -e x.sif a", "-e x.sif", "--cleanenv"),
        ("run -w x.sif a", "-w x.sif", "sifman exec"),
        ("run --contain --workdir /s x", "scratch files", "--pwd"),
        ("run --entrypoint= x", "nothing to run", "a command"),
        ("exec --env 'PATH=/a:$PATH' x a", "PATH", "sh -c"),
        ("exec -it web bash", "Docker's", "sifman service exec"),
        ("exec instance://web a", "service", "sifman service exec web"),
        ("pull --docker-login docker://u", "--docker-login", "sifman login"),
        ("build --sandbox x docker://u", "--sandbox", "sifman stage"),
        ("build -t a -t b .", "-t b", "sifman alias set"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_with_a_remedy(line, cause, remedy):
    with fails("foreign-flag", cause) as raised:
        parsed(line)
    assert remedy in raised.value.hint


def test_a_refused_line_makes_no_folder(tmp_path):
    with fails("foreign-flag"):
        parsed("run -v ./results:/out -d x")
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize("line", ["pull x.sif docker://u", "build x.sif x.def", "build -f x.sif x.def"])
def test_a_file_is_replaced_only_by_force(line, tmp_path):
    (tmp_path / "x.sif").touch()
    with fails("unusable-output", "x.sif"):
        parsed(line)
    assert parsed(f"{line} -F")["copy"] == parsed(f"{line} --force")["copy"] == "x.sif"


def test_gpus_are_counted_among_the_jobs_own(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    assert "gpu" not in parsed("run --gpus all x") | parsed("exec --nv x a")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    assert parsed("run --gpus 1 x")["env"] == ("CUDA_VISIBLE_DEVICES=2",)
    with fails("foreign-flag", "2 GPUs"):
        parsed("run --gpus 3 x")


def test_a_missing_value_is_wrong_usage():
    with pytest.raises(click.UsageError, match="-v"):
        parsed("run -v")


@given(st.lists(st.sampled_from(["-v", "--rm", "--", "-e", "", "a b", "--entrypoint", "/bin/sh", "u:1", "-d"])))
def test_the_words_after_the_program_are_never_read(words):
    for head in (["run", "--rm", "x", "a"], ["exec", "x", "a"], ["run", "--entrypoint", "/bin/a", "x"]):
        assert parsed([*head, *words])["command"][1:] == tuple(words)


def test_the_table_knows_which_of_the_runtimes_flags_take_a_value(runtime):
    listed = re.findall(r"(?m)^  (?:(-\w), |    )(--[\w-]+)( \w+)?  ", runtime("help", "exec"))
    assert len(listed) > 30
    for short, long, value in listed:
        if long != "--help" and not long.startswith(("--vm", "--nonet")):
            assert table.APPTAINER_EXEC[long].takes_value == bool(value), long
            assert table.APPTAINER_EXEC[short or long] == table.APPTAINER_EXEC[long]


def test_the_manual_has_every_flag_that_the_runtime_does_not_get_and_the_help_has_none():
    manual = set(re.findall(r"[`\s](-[\w-]+)", (CHECKOUT / "docs/coming-from.md").read_text()))
    flags = {flag for name in TABLES for flag in getattr(table, name).values()}
    assert {flag.name for flag in flags if flag.meaning.__name__ != "to_runtime"} - manual == set()
    assert not {"--nv", "--rm", "--pwd"} & set(run.get_help(click.Context(run)).split())
