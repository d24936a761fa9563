"""What `sifman submit` writes, warns of and refuses, without a scheduler."""

import os
import re
import shlex
import subprocess

import pytest

import sifman as api
from sifman.base.errors import StoreError
from sifman.cli.submit import submit
from sifman.scheduler.job import OPTION_FIELDS, Directive, Job, Submitted
from sifman.scheduler.log_header import LogHeader
from sifman.scheduler.sbatch_lines import read_sbatch_lines
from sifman.scheduler.sbatch_options import SbatchOptions
from sifman.scheduler.slurm import Slurm
from sifman.scheduler.sweep import read_sweep
from tests.lab.driver import stand_in_driver
from tests.lab.errors import fails
from tests.lab.images import file


def write(name, text):
    with open(name, "wb") as output:
        output.write(os.fsencode(text))
    return name


def dry_run(image, *command, **options):
    """The checks are those of both schedulers, and HTCondor's file is the quicker one to write."""
    return api.submit(image, command, **{"scheduler": "htcondor", **options}, dry_run=True).script


def with_lines(lines, **flags):
    return Slurm({}).with_script(Job(**flags), "job.sh", "".join(f"#SBATCH {line}\n" for line in lines.split(";")))


def test_sbatch_lines_are_read_as_sbatch_reads_them(caplog):
    script = """\
#!/bin/bash
# A comment, and a line that is switched off:
##SBATCH --hold

#SBATCH -N2 -p gpu  # why
#SBATCH\t--time 10:00 --job="a b" --exclusive -Hk
#SBATCH --mail-user me@example.org --comment '-x #1' --wait
  #SBATCH --indented
set -e
#SBATCH --late
"""
    assert SbatchOptions(read_sbatch_lines("job.sh", script)).words() == shlex.split(
        "--nodes=2 --partition=gpu --time=10:00 '--job-name=a b' --exclusive --hold --no-kill "
        "--mail-user=me@example.org '--comment=-x #1'"
    )
    assert re.findall(r"job.sh, line (\d+)", caplog.text) == ["7", "8", "10"]


@pytest.mark.parametrize(
    ("line", "fact"), [("--job-name 'a", "quote"), ("--time = 5", "'5'"), ("hetjob", "hetjob"), ("-p", "-p")]
)
def test_a_faulty_sbatch_line_is_named(line, fact):
    with fails("invalid-argument", "job.sh, line 2", fact):
        with_lines(f"-N 1;{line}")


@pytest.mark.parametrize(
    ("lines", "flags", "expected"),
    [
        ("-p a;-o x -a 1-9", {"partition": "b", "log": "y", "array": "3"}, "--output=y --partition=b --array=3"),
        ("--partition=a -o x", {"directives": ["-p b", "output=y"]}, "--partition=b --output=y"),
        ("-o x -a 1-9 -J mine", {}, "--array=1-9 --output=x --job-name=mine"),
        ("--array=1-9", {}, "--array=1-9 --output=sifman-%A_%a.log"),
        ("-o x --gres=gpu:a100:1,tmp:9G", {"gpus": "2"}, "--output=x --gres=gpu:2,tmp:9G"),
        ("-o x --gres=gpu:1", {"gpus": "0"}, "--output=x"),
        ("-o x -G 8 --gpus-per-task=1", {"gpus": "2"}, "--output=x --gres=gpu:2"),
        ("-o x --gpus-per-node=1", {"gres": "gpu:2"}, "--output=x --gres=gpu:2"),
        ("-o x --gres=gpu:1", {"directives": ["gpus=2"]}, "--output=x --gpus=2"),
        ("-o x --mem-per-cpu=1G", {"memory": "2G"}, "--output=x --mem=2048M"),
        ("-o x --cpus-per-gpu=1", {"cpus": 2}, "--output=x --cpus-per-task=2"),
        ("-o x -q a -C b -d c", {"qos": "d", "constraint": "e"}, "--dependency=c --output=x --qos=d --constraint=e"),
    ],
)
def test_flags_outrank_a_scripts_lines_in_any_spelling(lines, flags, expected):
    assert SbatchOptions.of(with_lines(lines, **flags)).words() == expected.split()


def test_a_scripts_lines_choose_the_nodes_that_the_image_is_checked_against():
    slurm, job = Slurm({"PATH": ""}), with_lines("-p a,b;--gres gpu:a100:2")
    placement = slurm.placement(job)
    assert (placement.partitions, placement.gpu_type, placement.is_other_cluster) == (["a", "b"], "a100", False)
    assert (slurm.wants_gpus(job), slurm.wants_gpus(with_lines("--gres=gpu:0,tmp:1"))) == (True, False)
    assert slurm.placement(with_lines("-M b")).is_other_cluster


def test_a_script_is_warned_of_what_the_container_lacks(image, publish, caplog):
    write("job.sh", "#!/bin/sh\n#SBATCH -N 1\n# srun caf\udce9\nmodule load cuda\nif true; then srun a; fi\n")
    dry_run(image, "job.sh")
    assert re.findall(r"line (\d): .* has no (\w+)", caplog.text) == [("5", "srun"), ("4", "module")]
    assert "#SBATCH lines of job.sh are ignored" in caplog.text
    caplog.clear()
    dry_run(publish(file("bin/srun", "", 0o755)), write("other.sh", "srun a; echo module x\n"))
    assert "has no" not in caplog.text


def test_a_command_that_the_image_lacks_is_refused(publish):
    image = publish(file("usr/bin/python", "", 0o755))
    with fails("missing-in-image", "'pyhton'") as raised:
        dry_run(image, "pyhton", scheduler="slurm")
    assert raised.value.hint.startswith("python; --no-check")
    for command, fact in {"/usr/bin/R": "/usr/bin/R", write("job.sh", "#!/bin/zsh\n"): "zsh"}.items():
        with fails("missing-in-image", fact):
            dry_run(image, command)
    with fails("unreadable-script", "job.sh", "Windows"):
        dry_run(image, write("job.sh", "#!/bin/sh\r\n#SBATCH -N 1\r\n"), scheduler="slurm")


def test_a_script_that_its_interpreter_cannot_read_is_not_submitted_in_silence(image, caplog):
    write("job.sh", "#!/bin/sh\r#SBATCH -N 1\recho 1\r")
    with fails("unreadable-script", "job.sh", "carriage returns") as raised:
        dry_run(image, "job.sh")
    dry_run(image, "sh", "job.sh")
    assert raised.value.hint in caplog.text
    subprocess.run(raised.value.hint, shell=True, check=True)
    assert subprocess.check_output(["sh", "job.sh"]) == b"1\n"


def test_a_python_script_may_have_bare_carriage_returns(publish):
    write("job.py", "#!/usr/bin/env python3\r#SBATCH -N 3\rprint(1)\r")
    assert "--nodes=3" in dry_run(publish(file("usr/bin/python3", "", 0o755)), "job.py", scheduler="slurm")


def test_a_command_that_may_still_turn_up_is_let_pass(image, home, monkeypatch):
    for options in ({"check": False}, {"entrypoint": True}, {"env": {"PATH": "/x"}}):
        assert "pyhton" in dry_run(image, "pyhton", **options)
    assert "pyhton" in dry_run(image, "pyhton", binds={home: "/usr/local/bin"}, scheduler="slurm")
    programs = home / ".local/share/sifman/python" / api.pull(image).digest[7:19] / "bin"
    programs.mkdir(parents=True)
    (programs / "from-pip").touch()
    for command in ("from-pip", "nvidia-smi", "./built-by-an-earlier-job", "/scratch/tool"):
        assert command in dry_run(image, command)
    assert "tool-2" in dry_run(image, "tool-{}", each="1-2")
    monkeypatch.setenv("APPTAINERENV_PREPEND_PATH", "/x")
    assert "pyhton" in dry_run(image, "pyhton")


@pytest.mark.parametrize(
    ("command", "options", "code", "fact"),
    [
        ("echo {}", {"each": "1", "array": "2"}, "invalid-argument", "no task 2"),
        ("echo {}", {"each": "1", "each_line": "lines"}, "conflicting-options", "--each-line"),
        ("echo {}", {"each": "a-b"}, "invalid-argument", "--each: 'a-b'"),
        ("echo {}", {"each": "0-100000"}, "over-limit", "100001"),
        ("echo {}", {"each": "1", "log": "{}.log"}, "invalid-argument", "--log"),
        ("echo {}", {"each_line": "lines", "array": "0-1"}, "invalid-argument", "no task 0"),
        ("echo {}", {"each_line": os.devnull}, "invalid-argument", "no lines"),
        ("echo {}", {"each_line": "nothing"}, "os-error", "nothing"),
        ("echo", {"each_line": "lines"}, "missing-option", "{}"),
        ("python train.py", {"torchrun": True}, "invalid-argument", "python"),
        ("", {"torchrun": True}, "missing-option", "script"),
        ("train.py", {"torchrun": True, "ntasks_per_node": 4}, "conflicting-options", "tasks"),
        ("train.py", {"torchrun": True, "scheduler": "htcondor"}, "conflicting-options", "--torchrun"),
        ("true", {"gpus": 1, "gres": "gpu:2"}, "conflicting-options", "--gres"),
    ],
)
def test_options_that_do_not_go_together_are_refused_before_the_pull(command, options, code, fact):
    write("lines", "a\nb\n")
    with fails(code, fact):
        dry_run("no/such:image", *command.split(), **{"scheduler": "slurm", **options})


def test_a_file_of_lines_may_be_saved_in_any_usual_way(tmp_path):
    for encoding, end in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")):
        (tmp_path / "lines").write_bytes(end.join(["", "é a", " \t", "# b\x0c"]).encode(encoding))
        assert read_sweep(Job(each_line="lines")).values() == {1: "é a", 2: "# b\x0c"}
    with fails("over-limit", "line 2"):
        read_sweep(Job(each_line=write("lines", "a\n" + "b" * 100_001)))


def test_an_unknown_option_is_answered_with_set(sifman):
    assert "--set mail-type=VALUE" in sifman("submit", "--mail-type=END", "image", status=2).stderr


def test_every_option_of_a_job_is_spelt_again_as_it_is_read():
    samples = {"cpus": 1, "nodes": 2, "tasks": 3, "tasks_per_node": 4, "torchrun": True, "transfer": False}
    samples |= dict.fromkeys(("inputs", "outputs", "directives"), ("a b", "-c"))
    fields = {field: samples.get(field, f"-{field}") for field in OPTION_FIELDS}
    flags = Job(**fields, script_directives=[Directive("hold")]).as_flags()
    parsed = submit.make_context("submit", [*flags, "image"]).params
    assert {field: parsed[field] for field in fields} == fields
    assert Job().as_flags() == []


def header_on_node(path):
    header = LogHeader(image="it's $(image)\x1b", digest="", lock="sha256:1", command="a")
    code = "(" + "\n".join(header.shell_commands(node="n1")) + "); echo started"
    environ = {"PATH": f"{path}:/usr/bin:/bin", "HOME": str(path), "ROCR_VISIBLE_DEVICES": "1"}
    done = subprocess.run(["sh", "-c", code], env=environ, capture_output=True, text=True, check=True, timeout=60)
    assert done.stdout == "started\n"
    return dict(re.findall(r"(?m)^sifman: (\w+) +(.*)$", done.stderr))


def test_the_header_tells_the_driver_and_survives_a_broken_one(tmp_path):
    programs = stand_in_driver(tmp_path, "535.104.05")
    fixed = {"image": "it's $(image)\\x1b", "lock": "sha256:1", "command": "a", "node": "n1"}
    gpus = "device 1 granted; the node has NVIDIA A100-SXM4-40GB"
    assert header_on_node(programs) == {**fixed, "driver": "535.104.05", "GPUs": gpus}
    (programs / "nvidia-smi").write_text("#!/bin/sh\necho NVIDIA-SMI has failed, sorry; exit 9")
    assert (
        header_on_node(programs)
        == header_on_node(tmp_path)
        == {**fixed, "driver": "none found", "GPUs": "device 1 granted"}
    )


@pytest.mark.huge
def test_a_hanging_nvidia_smi_does_not_stop_the_job(tmp_path):
    """The stand-in leaves its process group, so that it keeps its output open as a process stuck in a driver does."""
    hang = f"setsid sh -c 'until [ -e {tmp_path}/end ]; do sleep 0.1; done'"
    os.chmod(write("nvidia-smi", f"#!/bin/sh\n{hang}\n"), 0o755)
    try:
        assert header_on_node(tmp_path)["driver"] == "none found"
    finally:
        (tmp_path / "end").touch()


def test_an_accepted_job_is_told_although_the_store_has_filled_up(image, monkeypatch, caplog):
    def refuse(*_):
        raise StoreError("No space left on device", code="no-space")

    monkeypatch.setattr(Slurm, "submit", lambda *_: Submitted(scheduler="slurm", id="42", log="log", cluster="lab"))
    monkeypatch.setattr("sifman.cluster.submit.hold_for_job", refuse)
    assert api.submit(image, ["true"], scheduler="slurm").id == "42"
    assert "No space left" in caplog.text
