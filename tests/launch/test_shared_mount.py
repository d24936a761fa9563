"""A user's containers on a node share one mount of an image, and none of them ever loses it."""

import json
import os
import re
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.lab.images import file
from tests.lab.keepers import helpers_below, keepers_below
from tests.lab.people import need_root, wait_for
from tests.lab.runtimes import parse_environ
from tests.lab.tools import need

# `stage --clean` ends all of an account's idle mounts, so these tests have one account to themselves, in turn.
pytestmark = [pytest.mark.one_way, pytest.mark.xdist_group("slurm")]

# It waits for a line, and then reads a file that nothing has read before.
WAITING = "echo ready; read line; cat /weights"
OWN_MOUNT = {"SIFMAN_SHARED_MOUNT": "false"}


@pytest.fixture
def user(people):
    return people("sifman2")


@pytest.fixture
def image(publish, user):
    name = publish(file("weights", "trained"))
    user("pull", name)
    return name


@contextmanager
def waiting_container(user, image, *before, **options):
    """Yield a container that has started. `finish` lets it go on."""
    command = [*before, *user.program, "run", image, "sh", "-c", WAITING]
    with user.start(*command, stdin=subprocess.PIPE, start_new_session=True, **options) as process:
        assert process.stdout.readline() == b"ready\n", process.stderr.read()
        yield process


def finish(process):
    return process.communicate(b"\n", timeout=60)[0].decode()


def way_and_reason(user, *arguments, **options):
    explanation = user("run", "--dry-run", *arguments, "true", **options).stderr
    return re.search(r"(?m)^image +(.*?)  +(.*)$", explanation).groups()


def test_containers_in_other_sessions_share_one_helper(user, image):
    with waiting_container(user, image) as first, waiting_container(user, image, cwd="/") as second:
        assert len(helpers_below(user.home)) == 1
        assert (finish(first), finish(second)) == ("trained", "trained")


def test_the_setting_gives_each_container_its_own_helper(user, image):
    user("config", "set", "shared_mount", "false")
    with waiting_container(user, image) as first, waiting_container(user, image) as second:
        assert (len(helpers_below(user.home)), keepers_below(user.home)) == (2, [])
        assert (finish(first), finish(second)) == ("trained", "trained")
    assert way_and_reason(user, image) == ("no shared mount", "the setting shared_mount is off")


def test_of_many_ranks_one_mounts(user, image):
    assert user.at_once(*[("run", image, "cat", "/weights")] * 8) == [(0, "")] * 8
    assert (len(keepers_below(user.home)), len(helpers_below(user.home))) == (1, 1)


def test_it_needs_no_fusermount_and_shows_no_mount_to_the_node(user, image):
    user.setup = 'for path in /usr/bin/fusermount*; do [ ! -f "$path" ] || mount --bind /dev/null "$path"; done'
    assert (
        user.shell(f"sifman run {image} cat /weights; grep -c squashfuse /proc/mounts", status=1).stdout == "trained0\n"
    )
    assert len(keepers_below(user.home)) == 1


@pytest.mark.parametrize("by_link", [False, True], ids=["stored", "a link to the file"])
def test_a_program_sees_no_difference(user, image, by_link):
    if by_link:
        (user.home / "mine.sif").symlink_to(user("path", image).stdout.strip())
        image = "mine.sif"
    script = (
        "ls -lan / /bin/ /weights /proc/self/fd/ | cut -c1-40; id -u; umask; grep -E '^(Sig[BI]|Cap)' /proc/$$/status"
    )

    def seen(**options):
        variables = parse_environ(user("run", image, "cat", "/proc/self/environ", **options).stdout)
        variables.pop("SIFMAN_SHARED_MOUNT", None)
        lines = user("run", image, "sh", "-c", script, **options).stdout.splitlines()
        return variables, [line for line in lines if not re.match("dr-x|drwxrwxrwt", line)]  # /proc and /tmp change

    assert seen() == seen(env=OWN_MOUNT)
    assert len(keepers_below(user.home)) == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_end_of_the_container_that_mounted_harms_no_other(user, image, number):
    with waiting_container(user, image) as first, waiting_container(user, image) as second:
        os.killpg(first.pid, number)
        first.wait(60)
        assert finish(second) == "trained"


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1, signal.SIGTERM])
def test_a_signal_to_the_keeper_and_the_helper_harms_no_container(user, image, number):
    with waiting_container(user, image) as container:
        for pid in (*keepers_below(user.home), *helpers_below(user.home)):
            os.kill(pid, number)
        assert user("run", image, "cat", "/bin/sh").stdout
        assert finish(container) == "trained"


def test_without_its_keeper_a_helper_serves_the_last_container_and_then_ends(user, image):
    with waiting_container(user, image) as container:
        os.kill(*keepers_below(user.home), signal.SIGKILL)
        wait_for(lambda: not keepers_below(user.home))
        assert finish(container) == "trained"
    wait_for(lambda: not helpers_below(user.home))


def test_a_dead_mount_is_replaced(user, image):
    user("run", image, "true")
    (dead,) = helpers_below(user.home)
    os.kill(dead, signal.SIGKILL)
    wait_for(lambda: not helpers_below(user.home))
    assert user("run", image, "true").stderr == ""
    assert len(helpers_below(user.home)) == 1


def test_a_file_that_was_rebuilt_gets_a_new_mount(user, image, publish):
    user("pull", "-o", "mine.sif", image)
    assert user("run", "mine.sif", "cat", "/weights").stdout == "trained"
    user("pull", "-o", "other.sif", publish(file("weights", "retrained")))
    user.call("cp", "-f", "other.sif", "mine.sif")
    assert user("run", "mine.sif", "cat", "/weights").stdout == "retrained"


def test_the_keeper_and_the_helper_hold_nothing_of_the_callers(user, image):
    assert user.shell(f"echo $(sifman run {image} cat /weights 7>log 2>&1 | cat)").stdout == "trained\n"
    (keeper,), (helper,) = keepers_below(user.home), helpers_below(user.home)
    for pid in (keeper, helper):
        held = [os.readlink(entry) for entry in os.scandir(f"/proc/{pid}/fd")]
        assert [target for target in held if target.startswith("pipe:") or target.endswith("/log")] == []
        assert os.readlink(f"/proc/{pid}/cwd") == "/"


def test_a_mount_ends_by_itself_but_not_while_it_is_used(user, image):
    hasty = "from sifman.launch import shared_mount; shared_mount.IDLE_SECONDS = 0.1; import sifman.__main__"
    marker = next(user.home.glob(".local/share/sifman/used/*")).parent
    user.program = [user.program[0].with_name("python"), "-c", hasty]
    with waiting_container(user, image) as container:
        (started,) = marker.glob("*started*")
        times = set()
        wait_for(lambda: times.add(started.stat().st_mtime_ns) or len(times) > 4)  # it tells gc on other nodes
        assert len(keepers_below(user.home)) == 1
        assert finish(container) == "trained"
    wait_for(lambda: not keepers_below(user.home) and not helpers_below(user.home))


@pytest.mark.skipif(len(os.sched_getaffinity(0)) == 1, reason="reading ahead needs a second CPU")
def test_the_keeper_reads_ahead_in_a_package_that_is_being_imported_and_in_no_other(user, publish):
    sizes = {"used/__pycache__/late.pyc": 10, "used/late.py": 20, "used/data/set.py": 20, "unused/module.py": 20}
    sizes |= {"used/__init__.py": 0, "unused/__init__.py": 0, "next/__init__.py": 5}
    packages = "/opt/conda/lib/python3.12/site-packages"
    image = publish(*(file(f"{packages[1:]}/{name}", bytes(megabytes * 10**6)) for name, megabytes in sizes.items()))
    user("run", image, "true")
    (keeper,) = keepers_below(user.home)

    def megabytes_read():
        return int(re.search(r"rchar: (\d+)", Path(f"/proc/{keeper}/io").read_text())[1]) // 10**6

    before = megabytes_read()
    user("run", image, "sh", "-c", f"ls {packages}/used; ls {packages}/next")
    wait_for(lambda: megabytes_read() - before >= 15)
    assert megabytes_read() - before in (15, 16)


def test_stage_clean_ends_only_idle_mounts(user, image):
    with waiting_container(user, image) as container:
        assert "a container is using it" in user("stage", "--clean").stderr
        assert finish(container) == "trained"
    assert "unmounted" in user("stage", "--clean", image).stderr
    wait_for(lambda: not keepers_below(user.home) and not helpers_below(user.home))


def test_gc_keeps_a_mounted_image_although_its_last_start_is_long_ago(user, image):
    user("run", image, "true")
    for marker in user.home.glob(".local/share/sifman/used/*"):
        os.utime(marker, (1, 1))
    user("gc", "--unused-for", "0")
    assert len(json.loads(user("ls", "--json").stdout)) == 1
    user("stage", "--clean")
    user("gc", "--unused-for", "0")
    assert json.loads(user("ls", "--json").stdout) == []


def test_the_steps_of_a_job_have_a_mount_each_and_the_ranks_of_a_step_have_one(user, image, cluster):
    user.env |= cluster
    with waiting_container(user, image, need("srun"), "-n1", "--mem=100") as long_job:
        (its_helper,) = helpers_below(user.home)
        two_ranks = ["srun", "-N1", "-n2", "--mem=100", *user.program, "run", image, "sh", "-c"]
        with user.start(*two_ranks, WAITING, stdin=subprocess.PIPE) as other_job:
            assert other_job.stdout.read(12) == b"ready\nready\n"
            (other_helper,) = set(helpers_below(user.home)) - {its_helper}
            assert finish(other_job) == "trainedtrained"
        os.kill(other_helper, signal.SIGKILL)  # as a scheduler with control groups does when a job ends
        assert finish(long_job) == "trained"


def test_two_steps_with_the_same_control_group_do_not_share(user, image):
    for step in "01":
        user("run", image, "true", env={"SLURM_JOB_ID": "7", "SLURM_STEP_ID": step})
    assert len(helpers_below(user.home)) == 2


def test_two_users_do_not_share(user, people, image):
    need_root("a second account")
    user("pull", "-o", user.home / "mine.sif", image)
    (user.home / "mine.sif").chmod(0o644)
    with waiting_container(people("sifman1"), user.home / "mine.sif") as others:
        assert user("run", user.home / "mine.sif", "cat", "/weights").stdout == "trained"
        assert len(helpers_below(user.home)) == 2
        assert finish(others) == "trained"


@pytest.mark.parametrize(
    "directive",
    [{"allow_container_dir": "no"}, {"limit_container_paths": "/var/tmp"}],
    ids=["no folders", "only paths"],
)
def test_a_site_that_restricts_containers_gets_the_file(user, apptainer, image, directive):
    user.setup = apptainer.configured(user, **directive)
    done = user("run", image, "cat", "/weights")
    assert (done.stdout, done.stderr, keepers_below(user.home)) == ("trained", "", [])
    assert next(iter(directive)).replace("_", " ") in way_and_reason(user, image)[1]


def test_an_execution_control_list_rules_it_out(user, apptainer, image):
    need_root("changing the runtime's configuration")
    active = user.write(user.home / "ecl.toml", "activated = true\n")
    user.setup = f"mount --bind {active} {apptainer.bin.parent}/etc/apptainer/ecl.toml"
    assert way_and_reason(user, image) == ("no shared mount", "the site has an execution control list")


def test_a_setuid_runtime_keeps_its_privileges(user, apptainer, image):
    apptainer.make_setuid(user)
    assert "root's privileges" in way_and_reason(user, image)[1]


def test_a_mount_that_fails_is_left_to_the_runtime_in_silence(user, apptainer, image):
    picky = f'#!/bin/sh\ncase "$*" in */dev/fd/*) exit 1;; esac\nexec {apptainer.bin}/squashfuse_ll "$@"\n'
    user.env["PATH"] = f"{user.write(user.home / 'bin/squashfuse_ll', picky, 0o755).parent}:{user.env['PATH']}"
    done = user("run", image, "cat", "/weights")
    assert (done.stdout, done.stderr, helpers_below(user.home)) == ("trained", "", [])
    assert re.search(r"shared mount +not used, because it cannot be made here", user("doctor").stdout)


def test_a_python_without_ctypes_still_starts_containers(user, image):
    crippled = "import sys; sys.modules['_ctypes'] = None; import sifman.__main__"
    user.program = [user.program[0].with_name("python"), "-c", crippled]
    assert user("run", image, "cat", "/weights").stdout == "trained"
    assert way_and_reason(user, image) == ("no shared mount", "this Python has no ctypes")


@pytest.mark.huge
def test_the_api_and_a_service_use_the_same_mount(user, image):
    python = user.program[0].with_name("python")
    assert user.call(python, "-c", f"import sifman; sifman.run({image!r}, ['cat', '/weights'])").stdout == "trained"
    user("service", "start", "db", image, "sleep", "60")
    try:
        name = user("service", "exec", "db", "sh", "-c", 'cat /weights; echo " $APPTAINER_CONTAINER"').stdout
        assert name == f"trained {user('path', image).stdout}"
        assert len(helpers_below(user.home)) == 1
        assert "a container is using it" in user("stage", "--clean").stderr
    finally:
        user("service", "stop", "db")
