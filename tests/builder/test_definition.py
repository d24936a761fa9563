"""Whole builds of definition files: their tests, their copies, and a root that lacks capabilities."""

import sys

import pytest

from sifman.builder import root_namespace
from tests.lab.people import need_root

SOLVER = """\
Bootstrap: docker
From: {{ BASE }}
%arguments
    RELEASE=7
    PACKAGE=solver{{ RELEASE }}
%files
    project /opt/project
%post
    echo {{ PACKAGE }} > /opt/package  # not {{ OTHER }}
%test
    test -e /dev/a-gpu
"""


def test_a_test_can_be_skipped_and_a_linked_file_rebuilds(user, image):
    config = user.write(user.home / "config", "old\n")
    (user.folder(user.home / "project") / "config").symlink_to(config)
    build = ("build", user.write(user.home / "solver.def", SOLVER), f"--build-arg=BASE={image}")
    build += ("--build-arg=RELEASE=9",)
    untested = user(*build, "--no-test").stdout
    assert user(*build, "--no-test").stdout == untested

    error, hint = user(*build, status=1, code="build-step-failed").stderr.splitlines()[-2:]
    assert "%test in" in error
    assert hint.startswith("try: --no-test")

    config.write_text("new\n")
    user(*build, "--no-test")
    assert user("run", "solver", "cat", "/opt/package", "/opt/project/config").stdout == "solver9\nnew\n"


@pytest.mark.huge
def test_every_runtime_skips_the_test_and_names_one_that_fails(anyone, image):
    recipe = anyone.write(anyone.home / "x.def", f"Bootstrap: docker\nFrom: {image}\n%post\ntrue\n%test\nfalse\n")
    anyone("build", recipe, "--no-test")
    assert "%test in" in anyone("build", recipe, status=1, code="build-step-failed").stderr


@pytest.mark.parametrize("lacking", [pytest.param("-sys_admin,-mknod", marks=pytest.mark.huge), "-sys_time,-net_raw"])
def test_a_root_that_lacks_capabilities_builds_and_can_change_owners(sifman, runtime, image, home, lacking):
    need_root("dropping capabilities")
    sifman.env["PATH"] = f"{runtime.bin}:/usr/bin:/bin"
    sifman.program = ["setpriv", "--bounding-set", lacking, *sifman.program]
    script = "touch /own && chown 70000:5 /own && stat -c %u:%g /own > /owner"
    sifman.write(home / "one.def", f"Bootstrap: docker\nFrom: {image}\n%post\n{script}\n%test\ngrep 70000:5 /owner\n")
    sifman.write(home / "two.dockerfile", f"FROM {image}\nRUN {script} && cat /owner\n")
    for recipe in ("one.def", "two.dockerfile"):
        assert "  70000:5\n" in sifman("build", recipe).stderr


def test_a_root_that_may_make_no_namespace_is_told_why(sifman):
    script = 'echo 0 > /proc/sys/user/max_user_namespaces && exec "$@"'  # it holds only within this namespace
    command = ["unshare", "--map-root-user", "sh", "-c", script, "sh", sys.executable, root_namespace.__file__, "true"]
    assert "user.max_user_namespaces" in sifman.call(*command, status=1).stderr
