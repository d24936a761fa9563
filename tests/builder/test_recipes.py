"""Dockerfiles and definition files, built by an ordinary account."""

import json
import os
import signal
from contextlib import ExitStack
from tempfile import NamedTemporaryFile

import pytest

from sifman.base.folders import RECIPES
from sifman.builder.conda import read_environment
from sifman.builder.recipes import find_recipe, shipped_recipes
from sifman.cli.build import build
from sifman.container.service.profiles import read_profile
from tests.lab import software
from tests.lab.driver import stand_in_driver
from tests.lab.images import Image, file, symlink
from tests.lab.people import signal_every_process
from tests.lab.tools import CUDA_WHEEL

PASTED = """\
\ufeff  ARG\u00a0BASE\r
  FROM\u00a0$BASE AS maker\r
  RUN mkdir /out && echo made > /out/tool\r
\r
  FROM $BASE\r
  MAINTAINER Someone <someone@example.org>\r
  ARG VERSION=1\r
  ENV GREETING hello  world\r
  ENV PATH /app:$PATH\r
  LABEL version="v${VERSION}"\r
  WORKDIR /app\r
  COPY one /tmp/file\r
  RUN cat /tmp/file > order \\\r
   && echo "$VERSION $GREETING $(id -u)" >> order\r
  COPY two /tmp/file\r
  RUN ["sh", "-c", "cat /tmp/file >> order"]\r
  COPY --from=maker /out .\r
  COPY --chmod=755 start.sh /link/\r
  ENTRYPOINT ["start.sh", "a b"]\r
  CMD ["$default"]\r
"""
DEFINITION = """\
BootStrap: docker
From: {{ BASE }}

%arguments
    WORD=default

%files
    data.txt /data.txt

%post
    echo {{ WORD }} $(id -u) > /word
    {{ LAST }}

%environment
    export CUDA_VERSION=12.2 PATH=/extra:$PATH

%runscript
    cat /word /data.txt
"""


def test_an_old_pasted_dockerfile_builds_in_order_with_every_runtime(anyone, publish):
    base = publish(symlink("link", "/app"))
    files = {"Dockerfile": PASTED, "one": "1\n", "two": "2\n", "start.sh": '#!/bin/sh\nprintf "<%s>" "$@"'}
    for name, text in files.items():
        anyone.write(anyone.home / "My App" / name, text)
    command = ("build", "My App", "--build-arg", f"BASE={base}", "--build-arg", "VERSION=7")
    path = anyone(*command, umask=0o077).stdout
    assert anyone("run", "my-app", "cat", "/app/order", "/app/tool").stdout == "1\n7 hello  world 0\n2\nmade\n"
    assert anyone("run", "my-app").stdout == "<a b><$default>"
    info = json.loads(anyone("info", "my-app", "--json").stdout)
    assert (info["labels"]["version"], "VERSION" in info["env"]) == ("v7", False)
    anyone.write(anyone.home / "My App/Dockerfile", "# tidied\n" + PASTED[1:].replace("\r", "").replace("\u00a0", " "))
    assert anyone(*command).stdout == path


def test_a_change_rebuilds_and_a_failure_names_its_step_and_keeps_the_old_image(user, image):
    user.write(user.home / "data", "1")
    recipe = user.write(user.home / "tool.dockerfile", f"FROM {image}\nCOPY data /\n")
    first = user("build", recipe).stdout
    user.write(user.home / "data", "2")
    second = user("build", recipe).stdout
    assert first != second
    user.write(recipe, f"FROM {image}\n\nRUN echo it broke && exit 3\n")
    error = user("build", recipe, status=1, code="build-step-failed").stderr.splitlines()[-1]
    assert f"{recipe}, line 3: RUN echo it broke && exit 3" in error
    assert error.endswith("status 3: it broke")
    assert user("path", "tool").stdout == second
    assert not list(user.env["TMPDIR"].glob("sifman-build-*"))


def test_the_debug_log_follows_a_build_without_the_values_of_its_arguments(user, image):
    recipe = user.write(user.home / "Dockerfile", f'FROM {image}\nARG TOKEN\nRUN test -n "$TOKEN"\n')
    first, second = (user("-v", "build", recipe, "--build-arg", "TOKEN=s3cret").stderr for _ in range(2))
    assert all(event in first for event in ("build key sha256:", "cache miss", "way to root", "status 0"))
    assert "cache hit" in second
    assert "s3cret" not in first + second


def test_a_definition_file_builds_with_every_runtime(anyone, front):
    base = front.push("nvcr.io/private/base:1", Image([software.busybox()]))
    anyone.env["NGC_API_KEY"] = "nvapi-s3cret"
    anyone.write(anyone.home / "data.txt", "data\n")
    anyone.write(anyone.home / "mine.def", "\ufeff" + DEFINITION.replace("\n", "\r\n"))
    command = ("build", "mine.def", "--build-arg", f"BASE={base}", "--build-arg")
    path = anyone(*command, "LAST=true").stdout
    assert anyone("run", "mine").stdout == "default 0\ndata\n"
    assert json.loads(anyone("ls", "--json").stdout)[-1]["cuda"] == "12.2"
    assert anyone(*command, "LAST=true").stdout == path
    error = anyone(*command, "LAST=ls /nothing", status=1, code="build-step-failed").stderr.splitlines()[-1]
    assert "'ls /nothing'" in error
    assert "mine.def" in error


@pytest.mark.huge
def test_recipes_build_on_each_other_whatever_their_kind(user, image):
    user.write(user.home / "data.txt", "data\n")
    user.write(user.home / "lower.def", DEFINITION)
    user.write(
        user.home / "Dockerfile",
        'FROM ./lower.def\nENV PATH=/top:$PATH\nRUN echo $CUDA_VERSION > /seen\nCMD ["cat", "/seen"]',
    )
    user("build", "Dockerfile", "--name", "upper", "--build-arg", f"BASE={image}", "--build-arg", "LAST=true")
    assert user("run", "upper").stdout == "12.2\n"
    assert user("run", "upper", "sh", "-c", "echo $PATH").stdout.startswith("/top:/extra:")
    user.write(user.home / "third.def", "Bootstrap: localimage\nFrom: upper\n%post\ncp /seen /again\n")
    user("build", "third.def")
    assert user("run", "third", "cat", "/again").stdout == "12.2\n"
    failed = user("build", "lower.def", status=1, code="invalid-recipe")
    assert "lower.def, line 2: BASE" in failed.stderr
    assert "try: --build-arg BASE=VALUE" in failed.stderr


def test_too_little_scratch_space_is_found_first(user, image, outside):
    user.setup = f"mount -t tmpfs -o size=200k none {outside}"
    user.write(user.home / "x.def", f"Bootstrap: docker\nFrom: {image}\n")
    failed = user("build", "x.def", env={"SIFMAN_STAGE_DIR": outside}, status=1, code="no-space")
    assert "of scratch" in failed.stderr  # a disk that has filled up on the way gives the same code
    assert str(outside) in failed.stderr


@pytest.mark.huge
def test_cuda_base_builds_by_name_and_its_device_query_works(user, with_pip, outside):
    wheels = [file(f"wheels/{path.name}", path.read_bytes()) for path in CUDA_WHEEL.glob("*.whl")]
    base = with_pip(*wheels, Env=["PIP_NO_INDEX=1", "PIP_FIND_LINKS=/wheels"])
    user("build", "cuda-base", "--build-arg", f"BASE={base}", "--build-arg", "CUDA=12.4")
    user.env["PATH"] = f"{stand_in_driver(outside / 'driver', '550.54.15')}:{user.env['PATH']}"
    assert "GPU 1: NVIDIA A100-SXM4-40GB, 40960 MiB" in user("run", "cuda-base", "device-query").stdout
    assert "driver 550.54.15 runs CUDA 12.4" in user("check", "cuda-base").stdout
    assert "libcuda.so" not in user("run", "--no-gpu", "cuda-base", "find", "/usr", "/lib", "-name", "libcuda*").stdout


def test_what_ships_is_readable_and_named_in_the_help():
    assert all(name in build.help for name in shipped_recipes())
    assert read_environment(find_recipe("conda-example")).pip
    assert all(read_profile(path.stem, {}).ready for path in RECIPES.glob("*.toml"))


@pytest.mark.huge
def test_a_definition_file_cleans_a_tmp_of_its_own(anyone, image):
    with ExitStack() as files:
        mine = [files.enter_context(NamedTemporaryFile(dir=folder)).name for folder in ("/tmp", "/var/tmp")]
        for name in mine:
            anyone.own(name)
        script = f"echo used > /tmp/own && mv /tmp/own /own\nrm -f {' '.join(mine)}"
        recipe = f"Bootstrap: docker\nFrom: {image}\n%post\n{script}\n%test\nrm -f {' '.join(mine)}\n"
        anyone("build", anyone.write(anyone.home / "tidy.def", recipe))
        assert [os.path.exists(name) for name in mine] == [True, True]
    assert anyone("run", "tidy", "cat", "/own").stdout == "used\n"


def test_gc_removes_the_tree_of_a_killed_build_but_not_of_a_running_one(user, image):
    recipe = user.write(user.home / "Dockerfile", f"FROM {image}\nRUN chmod 555 /etc && echo begun && sleep 100\n")
    with user.start(*user.program, "build", recipe, "--name", "slow") as process:
        assert any(line == b"  begun\n" for line in process.stderr)
        user("gc")
        (scratch,) = user.env["TMPDIR"].glob("sifman-build-*")
        signal_every_process(process.pid, signal.SIGKILL)
    assert json.loads(user("gc", "--dry-run", "--json").stdout)["leftovers"] > 1_000_000
    assert scratch.exists()
    user("gc")
    assert not scratch.exists()
