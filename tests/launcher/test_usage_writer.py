"""The detached writer of usage records, without a container around it."""

import fcntl
import os
import socket
import sys
import time
from datetime import date
from io import BytesIO
from pathlib import Path

import pytest

from sifman._launcher import usage as writer
from sifman.base.settings import load_settings
from sifman.cluster.usage_records import read_folder, read_log
from sifman.container.usage import usage_by_name
from tests.lab.people import wait_for

# Each writer becomes a child of this program, which can thus wait for them all.
STARTS = """
import ctypes, os, sys
from sifman._launcher import usage
usage._LOG_SOCKET, usage.records_folder = os.path.abspath("log"), lambda top=os.getcwd(): f"{top}/node/starts"
ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER
record = sys.stdin.buffer.read()
for _ in range(int(sys.argv[1])):
    usage.leave_record(record)
    if sys.argv[2] == "in turn":
        os.wait()
try:
    while True:
        os.wait()
except ChildProcessError:
    pass
"""


def usage_in(environ, name="a:1"):
    return usage_by_name(name, None, load_settings({**os.environ, **environ}), environ)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "usage").mkdir()
    (tmp_path / "usage").chmod(0o3773)
    return tmp_path / "usage"


@pytest.fixture
def leave(sifman, folder):
    """Records some starts, and returns when their writers have ended."""

    def run(times=1, order="at once", **environ):
        usage = usage_in({"HOME": str(sifman.home), "SIFMAN_USAGE_DIR": str(folder), **environ})
        sifman.call(sys.executable, "-c", STARTS, str(times), order, input=usage, umask=0o077)

    return run


def starts_in(folder):
    return sum(record.starts for record in read_folder(folder, date.min))


def test_nothing_is_recorded_by_default():
    assert usage_in({}) is None


@pytest.mark.parametrize(
    "variable",
    ["SLURM_PROCID", "PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "PALS_RANKID", "_CONDOR_PROCNO", "RANK"],
)
def test_of_10000_ranks_only_the_first_is_recorded(variable):
    environ = {"SIFMAN_USAGE": "syslog", "SLURM_PROCID": "0", "WORLD_SIZE": "10000"}
    settings = load_settings({**os.environ, **environ})
    recorded = [rank for rank in range(10_000) if usage_by_name("a", None, settings, {**environ, variable: str(rank)})]
    assert recorded == [0]


def test_a_scripts_own_rank_is_not_taken_for_torchruns():
    assert usage_in({"SIFMAN_USAGE": "syslog", "RANK": "8"})


def test_the_query_of_an_address_is_left_out():
    assert b"secret" not in usage_in({"SIFMAN_USAGE": "syslog"}, "https://example.org/a.sif?token=secret")


def test_starts_at_once_share_one_file_and_each_adds_a_byte(leave, folder):
    leave(20)
    (file,) = folder.glob("*/*")
    size = file.stat().st_size
    leave(20)
    assert (starts_in(folder), file.stat().st_size) == (40, size + 20)
    assert (file.parent.stat().st_mode & 0o7777, file.stat().st_mode & 0o777) == (0o2770, 0o640)


def test_a_full_file_grows_no_more(leave, folder):
    leave()
    (file,) = folder.glob("*/*")
    file.write_bytes(file.read_bytes().ljust(writer.LARGEST_FILE_BYTES - 1, b"\n"))
    before = starts_in(folder)
    leave(3, "in turn")
    assert (starts_in(folder), file.stat().st_size) == (before + 1, writer.LARGEST_FILE_BYTES)


def test_without_the_setgid_bit_the_users_own_group_gets_nothing(leave, folder, caplog):
    folder.chmod(0o1777)
    leave()
    assert {path.stat().st_mode & 0o077 for path in folder.rglob("*")} == {0}
    assert starts_in(folder) == 1
    assert "only root can read" in caplog.text


@pytest.mark.parametrize("make", [Path.touch, os.mkfifo, lambda path: path.symlink_to(Path.home())])
def test_a_name_that_is_taken_blocks_nothing_and_costs_one_more_folder(leave, folder, make):
    make(folder / str(os.getuid()))
    leave(3, "in turn")
    assert (starts_in(folder), len(os.listdir(folder))) == (3, 2)


def test_no_writer_follows_one_that_hangs(leave, folder, home):
    leave()
    (watch,) = home.glob("node/usage/writer.*")
    with open(watch, "r+b") as held:
        fcntl.lockf(held, fcntl.LOCK_EX)
        held.truncate(1)
        os.utime(watch, (time.time() + 600,) * 2)
        leave()
        assert starts_in(folder) == 2
        os.utime(watch, (1, 1))
        leave()
        assert starts_in(folder) == 2
    leave()
    assert starts_in(folder) == 3


def test_the_log_gets_a_line_for_each_start_and_later_for_each_hundred(leave, home):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as log:
        log.bind("home/log")
        log.setblocking(False)
        leave(2, SIFMAN_USAGE="syslog", SLURM_JOB_ID="7")
        (tally,) = home.glob("node/usage/2*")
        tally.write_bytes(b"\n" * 197)
        leave(5, SIFMAN_USAGE="syslog", SLURM_JOB_ID="7")
        lines = [log.recv(9999) for _ in range(3)]
        with pytest.raises(BlockingIOError):
            log.recv(9999)
    assert lines[0].startswith(b"<14>sifman: usage day=")
    records = read_log(BytesIO(b"\n".join(lines)), date.min)
    assert [(record.uid, record.image, record.in_job, record.starts) for record in records] == [
        (os.getuid(), "a:1", True, starts) for starts in (1, 1, 100)
    ]


def test_a_full_or_missing_log_socket_does_not_keep_the_folder_from_its_record(leave, folder):
    leave(SIFMAN_USAGE="syslog")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as log:
        log.bind("home/log")
        wait_for(lambda: _fill_further("home/log"))
        leave(SIFMAN_USAGE="syslog")
    assert starts_in(folder) == 2


def _fill_further(address):
    """Send more lines, and return whether the socket is full now."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        try:
            for _ in range(100):
                sender.sendto(b"filler", socket.MSG_DONTWAIT, address)
        except BlockingIOError:
            return True
    return False
