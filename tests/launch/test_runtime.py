"""Finding the runtime, and starting it with whatever privileges there are."""

import json
import os
import re
import shlex
import shutil
from dataclasses import replace

import pytest

import sifman as api
from sifman.launch.runtime import identify_runtime
from tests.lab.errors import fails
from tests.lab.images import Image, file
from tests.lab.people import need_root
from tests.lab.tools import DEBIAN, missing, need
from tests.lab.trees import make_sif


def test_the_product_and_version_come_from_the_program(anyone, runtime):
    shown = json.loads(anyone("runtime", "--json").stdout)
    product, version = runtime.name.split("-")
    assert shown["product"].replace("-", "") == product
    assert shown["version"].startswith(version)


@pytest.mark.parametrize(
    ("version_line", "name", "flags"),
    [
        ("apptainer version 1.0.3", "apptainer 1.0.3", (True, True, False, False)),
        ("apptainer version 1.5.0-rc.1-1.el9", "apptainer 1.5.0", (True, True, True, True)),
        ("singularity version 3.6.4-1.el7", "singularity 3.6.4", (False, False, False, False)),
        ("singularity-ce version 3.11.0-jammy", "singularity-ce 3.11.0", (True, True, True, False)),
        ("SingularityPRO version 4.1-3.el8", "singularity-ce 4.1.0", (True, True, True, True)),
    ],
)
def test_flags_follow_the_version(sifman, version_line, name, flags):
    program = sifman.write(sifman.home / "singularity", f"#!/bin/sh\necho '{version_line}'", 0o755)
    runtime = identify_runtime(str(program), {}, os.environ)
    assert str(runtime) == name
    assert (runtime.has_no_mount, runtime.has_mount, runtime.has_no_eval, runtime.mounts_with_fuse) == flags


@pytest.mark.parametrize(
    ("version_line", "facts"),
    [("singularity version 3.5.3", ["singularity 3.5.3", "needs 3.6"]), ("2.6.1-dist", ["--version", "'2.6.1-dist'"])],
)
def test_an_unusable_runtime_is_named(sifman, version_line, facts):
    program = sifman.write(sifman.home / "old", f"#!/bin/sh\necho '{version_line}'", 0o755)
    message = sifman("run", "a", env={"SIFMAN_RUNTIME": program}, status=125, code="unsupported-runtime").stderr
    assert [fact for fact in (str(program), *facts) if fact not in message] == []


def test_a_named_runtime_needs_no_place_on_path(user, runtime, image):
    user.env |= {"PATH": "/usr/bin:/bin", "SIFMAN_RUNTIME": runtime.program}
    assert user("run", image, "echo", "hello").stdout == "hello\n"
    assert "/gone" in user("run", image, env={"SIFMAN_RUNTIME": "/gone"}, status=125, code="no-runtime").stderr


@pytest.mark.parametrize("system", ["lmod", "environment-modules"])
@pytest.mark.parametrize("name", ["singularity", "tools/containers"])
def test_a_runtime_that_is_only_a_module_is_loaded(user, apptainer, image, outside, system, name):
    if system == "lmod":
        user.env["LMOD_CMD"] = "/usr/share/lmod/lmod/libexec/lmod"
    else:
        script = next(DEBIAN.glob("usr/lib/*/modulecmd.tcl"), None) or missing("Environment Modules is not installed")
        user.env["MODULES_CMD"] = user.write(
            outside / "modulecmd", f'#!/bin/sh\nexec {need("tclsh")} {script} "$@"', 0o755
        )
    if not os.path.exists(user.env.get("LMOD_CMD", "/")):
        missing("Lmod is not installed: run make lab")
    user.write(outside / "site/in", "bound")
    module = f"#%Module\nprepend-path PATH {apptainer.bin}\nsetenv SINGULARITY_BIND {outside}/site:/site\n"
    user.write(outside / "modules" / name / "1.4", module)
    user.env |= {"PATH": "/usr/bin:/bin", "MODULEPATH": outside / "modules"}
    if "/" in name:
        assert "try: sifman runtime install" in user("run", image, "true", status=125, code="no-runtime").stderr
        user("config", "set", "runtime_module", name)
    assert user("run", image, "cat", "/site/in").stdout == "bound"


def test_root_without_all_capabilities_just_works(sifman, runtime, image):
    need_root("dropping capabilities")
    sifman.env["PATH"] = f"{runtime.bin}:/usr/bin:/bin"
    for dropped in ("-sys_resource,-sys_time,-bpf", "-sys_admin,-sys_resource,-sys_module,-net_admin,-sys_ptrace"):
        assert (
            sifman.call("setpriv", f"--bounding-set={dropped}", *sifman.program, "run", image, "id", "-u").stdout
            == "0\n"
        )


def test_blocked_user_namespaces_get_a_message_for_the_administrator(sifman, image):
    block = 'echo 0 > /proc/sys/user/max_user_namespaces && exec setpriv --bounding-set=-all "$@"'
    blocked = ["unshare", "--map-root-user", "sh", "-c", block, "-", *sifman.program]
    confined = replace(sifman, program=blocked)
    message = confined("run", image, "true", status=125, code="no-user-namespaces").stderr
    assert re.search(r"try: .*administrator.* user\.max_user_namespaces", message)
    assert "fail  namespaces" in confined("doctor", status=1).stdout


def test_any_sif_simg_or_folder_runs(anyone, apptainer, publish, tmp_path):
    image = publish(file("opt/in", "1"), Cmd=["cat", "/opt/in"])
    anyone("pull", "-o", "own.sif", image)
    anyone.shell("cp -r $(sifman stage own.sif) folder && mksquashfs folder bare.simg -quiet -no-progress")
    apptainer("build", tmp_path / "theirs.sif", shutil.copytree(anyone.home / "folder", tmp_path / "x", symlinks=True))
    shutil.copy(tmp_path / "theirs.sif", anyone.home)
    for path in ("own.sif", "./folder", "bare.simg", anyone.home / "theirs.sif"):
        assert anyone("run", path).stdout == "1"
        plan = anyone("run", "--dry-run", path, "ls", "/opt").stderr
        assert "it would hide the image's /opt" in plan


@pytest.mark.parametrize(
    ("make", "code", "fact"),
    [
        (lambda path: path.write_text("<html>"), "not-an-image", "x.sif"),
        (lambda path: os.truncate(make_sif(Image([]), path), 37_000), "damaged-image", "cut short"),
        (lambda path: make_sif(Image([], architecture="s390x"), path), "wrong-platform", "s390x"),
    ],
)
def test_a_file_that_cannot_run_is_refused(sifman, make, code, fact):
    make(sifman.home / "x.sif")
    assert fact in sifman("run", "x.sif", "true", status=125, code=code).stderr


def test_runtime_args_pass_through(user, image, outside):
    user.write(outside / "my overlay/upper/added", "1")
    user.folder(outside / "my overlay/work")
    assert user("run", "--runtime-arg", f"--overlay {outside}/my overlay", image, "cat", "/added").stdout == "1"
    done = user(
        "run",
        "--runtime-arg=--containall",
        image,
        "sh",
        "-c",
        "echo $SLURM_JOB_ID; ls /var/tmp",
        cwd=outside,
        env={"SLURM_JOB_ID": "7"},
    )
    assert done.stdout == "7\n"


def test_the_dry_run_can_be_pasted_and_shows_no_secret(anyone, image, outside):
    anyone.write(outside / "it's/in", "1")
    secrets = {"NGC_API_KEY": "s3cret", "HF_TOKEN": "s3cret", "https_proxy": "http://me:s3cret@proxy:1"}
    anyone.env |= {**secrets, "PYTHONPATH": "/host"}
    script = 'cat "$0"; echo "$1 $A $HF_TOKEN $https_proxy$PYTHONPATH$NGC_API_KEY"'
    arguments = [
        "--clean-env",
        "--env",
        "HF_TOKEN=s3cret",
        "--env",
        "A=$a",
        image,
        "sh",
        "-c",
        script,
        outside / "it's/in",
        "\n!",
    ]
    dry = anyone("run", "--dry-run", *arguments)
    assert "s3cret" not in dry.stdout + dry.stderr
    assert len(dry.stdout.splitlines()) == 1
    assert (
        anyone.shell(dry.stdout).stdout
        == anyone("run", *arguments).stdout
        == "1\n! $a s3cret http://me:s3cret@proxy:1\n"
    )
    rows = [" ".join(line.split()) for line in dry.stderr.splitlines()]
    assert {
        f"mount {outside}/it's named in the command",
        "drop PYTHONPATH the host's Python",
        "set A=$a asked for",
    } <= set(rows)
    assert "--nv" not in shlex.split(dry.stdout.replace("$'", "'"))


def test_the_python_api_returns_the_result_and_never_exits(apptainer, image, monkeypatch, tmp_path):
    monkeypatch.setenv("SIFMAN_RUNTIME", str(apptainer.program))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    done = api.run(
        image, ["sh", "-c", "cat; echo $A; exit 3"], env={"A": "$a"}, input="in ", capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (3, "in $a\n")
    with fails("image-in-use", image, "just now"):
        api.rm(image)
    with fails("invalid-variable", "'a;b'"):
        api.run(image, ["true"], env={"a;b": ""})
    with pytest.raises(TypeError, match="list of words"):
        api.run(image, "true")
    assert all(getattr(api, name) for name in api.__all__)
