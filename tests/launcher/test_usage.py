"""The records that real starts leave, with two ordinary accounts."""

import json
import os
import signal
import socket
from contextlib import suppress
from datetime import date

import pytest

from sifman.cluster.usage_records import read_folder
from tests.lab.people import need_root, wait_for
from tests.lab.tools import need
from tests.launcher.test_starts import Starter

pytestmark = pytest.mark.xdist_group("slurm")


@pytest.fixture
def admin(people):
    need_root("a second account")
    return people("sifman1")


@pytest.fixture
def user(people):
    return people("sifman2")


@pytest.fixture
def folder(admin, user):
    """The usage folder, made as the manual says, by an administrator who is not root."""
    path = admin.home / "usage"
    admin.call("install", "-d", "-m", "3773", "-g", str(admin.account.pw_gid), path)
    admin.env["SIFMAN_USAGE_DIR"] = user.env["SIFMAN_USAGE_DIR"] = path
    return path


def await_starts(folder, starts):
    """Return the records once they have this many starts. Their writers are detached."""
    wait_for(lambda: sum(record.starts for record in read_folder(folder, date.min)) >= starts)
    records = list(read_folder(folder, date.min))
    assert sum(record.starts for record in records) == starts
    return records


def report(admin, *arguments):
    rows = json.loads(admin("site", "usage", "--json", *arguments).stdout)
    return [(row["module"], row["image"], row["users"], row["starts"], row["starts_in_jobs"]) for row in rows]


def start_until_replayed(person, *arguments, **options):
    """Return how many starts that took, and what the last one printed."""
    start = Starter(person)
    for number in (1, 2, 3):
        output = start(*arguments, **options)
        if start.was_replayed:
            return number, output
    return pytest.fail("the start is never replayed")


def test_planned_and_replayed_starts_reach_an_administrator_without_root(admin, user, folder, image):
    starts, _ = start_until_replayed(user, "run", image, "echo", "secret", env={"SLURM_JOB_ID": "7"}, umask=0o077)
    await_starts(folder, starts)
    assert report(admin) == [(None, image, 1, starts, starts)]
    (file,) = folder.glob("*/*")
    assert b"secret" not in file.read_bytes()
    assert b"echo" not in file.read_bytes()


@pytest.mark.huge
def test_a_user_can_neither_read_nor_block_nor_forge_anothers_records(admin, user, folder, image):
    # For this test the folder is root's, so both accounts are mere users.
    os.chown(folder, 0, 0)
    folder.chmod(0o3773)
    victim, other = user, admin
    usual = folder / str(victim.account.pw_uid)
    other.call("mkdir", "-m", "777", usual)
    for starts in (1, 2):
        victim("run", image, "true")
        (record,) = await_starts(folder, starts)
    assert record.uid == victim.account.pw_uid
    (file,) = folder.glob("*/*")
    for command in (["ls", folder], ["stat", file], ["cat", file], ["mv", file.parent, folder / "x"]):
        assert other.shell(f"! {' '.join(map(str, command))}").stdout == ""
    other("site", "usage", status=1, code="permission-denied")
    other.write(usual / file.name, file.read_bytes())
    assert {record.uid for record in await_starts(folder, 4)} == {victim.account.pw_uid, other.account.pw_uid}


@pytest.mark.huge
@pytest.mark.parametrize("release", ["this", "0.1.0"])
def test_a_wrapper_tells_its_module(admin, user, folder, image, release):
    user("module", "add", image, "--name", "tool/1", "--command", "echo", "--dir", "modules")
    wrapper = user.home / "modules/.sifman/tool@1/bin/echo"
    text = wrapper.read_text().replace(" -I ", " -I -X importtime ")
    assert ', "module": "tool/1"' in text
    wrapper.write_text(text if release == "this" else text.replace(', "module": "tool/1"', ""))
    env = {} if release == "this" else {"PATH": f"{wrapper.parent}:{user.env['PATH']}"}
    starts, _ = start_until_replayed(user, "hello", program=[wrapper], env=env)
    await_starts(folder, starts)
    assert report(admin, "--dir", user.home / "modules") == [("tool/1", image, 1, starts, 0)]


@pytest.mark.huge
def test_the_api_a_service_and_a_file_are_recorded_and_a_dry_run_is_not(user, folder, image):
    user("run", "--dry-run", image, "true")
    code = f"import os, sifman\nsifman.run({image!r}, ['true']).check_returncode()\n"
    code += "try: os.wait()\nexcept ChildProcessError: print('no child')"
    assert user.call(user.program[0].with_name("python"), "-c", code).stdout == "no child\n"
    user.setup = f"mount --bind {user.home} {user.account.pw_dir}"
    user("service", "start", "idle", image)
    user("service", "stop", "idle")
    user("pull", "-o", "mine.sif", image)
    user("run", "./mine.sif", "true")
    assert {record.image: record.starts for record in await_starts(folder, 3)} == {image: 2, "mine.sif": 1}


@pytest.mark.huge
def test_the_ranks_of_a_real_slurm_step_count_as_one_start_in_a_job(user, folder, image, cluster):
    user("pull", image)
    step = ["srun", "--overcommit", "-n", "4", user.program[0], "run", "--stage", image, "echo", "ran"]
    assert user.call(*step, env=cluster).stdout == "ran\n" * 4
    (record,) = await_starts(folder, 1)
    assert record.in_job


@pytest.mark.huge
def test_the_runtime_gets_no_child_descriptor_or_signal_from_the_recording(user, folder, image, apptainer):
    report_state = (
        "import os\ntry: print(os.waitpid(-1, os.WNOHANG))\nexcept ChildProcessError: print('no child')\n"
        "print([line for line in open('/proc/self/status') if line.startswith(('SigB', 'SigI', 'SigP', 'ShdP'))])\n"
        "print(os.listdir('/proc/self/fd'), os.umask(0))"
    )
    user.write(user.home / "state.py", report_state)
    python = user.program[0].with_name("python")
    script = f'#!/bin/sh\ncase "$*" in *exec*) exec {python} state.py;; esac\nexec {apptainer.program} "$@"\n'
    user.env["SIFMAN_RUNTIME"] = user.write(user.home / "bin/apptainer", script, 0o755)
    without = user("run", image, "true", env={"SIFMAN_USAGE_DIR": None}).stdout
    assert without.startswith("no child\n")
    assert user("run", image, "true").stdout == without
    starts, output = start_until_replayed(user, "run", image, "true")
    assert output == without
    await_starts(folder, starts + 1)


@pytest.mark.huge
@pytest.mark.parametrize("options", ["ro", "nr_inodes=1", "mode=700", None])
def test_a_read_only_full_closed_or_missing_folder_goes_unnoticed(user, folder, image, options):
    user("pull", image)
    if options:
        user.setup = f"mount -t tmpfs -o {options} none {folder}"
    else:
        folder.rmdir()
    done = user("run", image, "sh", "-c", "echo ran; exit 7", status=7)
    assert (done.stdout, done.stderr) == ("ran\n", "")


@pytest.mark.huge
def test_a_dead_folder_holds_up_neither_the_start_nor_the_readers_of_its_output(user, folder, image):
    server, pid_file = user.folder(user.home / "server"), user.home / "pid"
    user("pull", image)
    mount = f"{need('bindfs')} -f -o attr_timeout=0,entry_timeout=0 {server} {folder} >/dev/null 2>&1"
    user.setup = f"{{ {mount} & echo $! > {pid_file}; }} && until mountpoint -q {folder}; do sleep 0.02; done"
    user.setup += f" && kill -STOP $(cat {pid_file})"
    run = f"{user.program[0]} run {image} echo started"
    try:
        assert user.shell(f"for turn in 1 2 3; do {run} | cat; done").stdout == "started\n" * 3
        assert list(server.iterdir()) == []
        os.kill(int(pid_file.read_text()), signal.SIGCONT)
        assert wait_for(lambda: list(server.glob("*/*")))  # so a writer was still waiting
    finally:
        with suppress(FileNotFoundError):
            os.kill(int(pid_file.read_text()), signal.SIGKILL)


@pytest.mark.huge
def test_a_start_is_told_to_dev_log_and_the_report_reads_that(admin, user, publish):
    image = publish(Labels={"unique": str(user.home)})  # a node counts the day's starts of each image
    devices = user.home.parent / "dev"
    devices.mkdir()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as log:
        log.bind(str(devices / "log"))
        (devices / "log").chmod(0o666)
        log.settimeout(60)
        # The start sees a /dev of its own, with this socket and without the machine's.
        for name in ("null", "zero", "urandom", "fuse"):
            (devices / name).touch()
            user.setup += f" && mount --bind /dev/{name} {devices}/{name}"
        user.setup += f" && mount --rbind {devices} /dev"
        user("run", image, "echo", "secret", env={"SIFMAN_USAGE": "syslog"})
        line = log.recv(9999)
    assert b"secret" not in line
    admin.write(admin.home / "messages", line)
    assert report(admin, "--log", "messages") == [(None, image, 1, 1, 0)]


@pytest.mark.huge
def test_a_start_through_the_shim_is_recorded(user, folder, image):
    user("shim", "shim")
    assert user.call(user.home / "shim/apptainer", "exec", f"docker://{image}", "echo", "ran").stdout == "ran\n"
    assert [record.image for record in await_starts(folder, 1)] == [image]
