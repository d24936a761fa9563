"""The command line of pull and the store's verbs, with real signals, terminals and full disks."""

import fcntl
import json
import os
import pty
import random
import re
import signal
import struct
import termios
import threading
from contextlib import suppress

import pytest

from tests.lab.images import Image, file, layer
from tests.lab.people import need_root, wait_for

LARGE = Image([layer(file("a", random.Random(2).randbytes(3_000_000)))])


def test_pull_prints_one_path_a_line_and_needs_no_runtime(sifman, publish):
    names = [publish(file("a")), publish(file("b"))]
    done = sifman("pull", *names, env={"PATH": "/nowhere", "TMPDIR": "/nowhere"})
    assert done.stdout == "".join(sifman("path", name).stdout for name in names)
    assert all(os.path.isabs(path) and os.path.isfile(path) for path in done.stdout.splitlines())
    assert len(done.stderr.splitlines()) == 4
    assert sifman("pull", *names).stderr == ""


def test_ngcs_copy_button_works_as_three_words(sifman, image):
    assert sifman("pull", "docker", "pull", image).stdout == sifman("path", f"docker pull {image}").stdout
    assert sifman("run", "docker", "pull", image, "echo", "docker", "pull", "x").stdout == "docker pull x\n"


def test_a_pull_writes_nothing_outside_the_store(sifman, image, tmp_path):
    sifman("pull", image, env={"SIFMAN_STORE": tmp_path / "store"})
    assert sorted(os.listdir(tmp_path)) == ["home", "store"]
    assert os.listdir(sifman.home) == []


def test_the_copy_runs_by_itself(sifman, apptainer, image):
    sifman("pull", "-o", "copy.sif", image)
    sifman("rm", image)
    assert apptainer("exec", sifman.home / "copy.sif", "echo", "hello") == "hello\n"


def test_listings_come_as_text_and_as_json(sifman, publish):
    name = publish(Env=["A=1"], Labels={"evil": "\x1b[2J"})
    sifman("pull", name)
    (row,) = json.loads(sifman("ls", "--json").stdout)
    extra = ("store", "owner", "cuda", "private", "last_used", "holds")
    assert set(row) == {"name", "digest", "platform", "path", "size", "pulled", *extra}
    assert sifman("ls").stdout.splitlines()[1].split()[:2] == [name, row["digest"][7:19]]
    info = json.loads(sifman("info", "--json", name).stdout)
    own_fields = {"names", "created", "entrypoint", "cmd", "working_dir", "env", "labels", "added_packages", "base"}
    assert set(info) - set(row) == own_fields | {"frameworks", "build", "signer", "withdrawn"}
    assert (info["env"], info["created"]) == ({"A": "1"}, "2023-11-14T22:13:20Z")
    assert "evil=\\x1b[2J" in sifman("info", name).stdout


@pytest.mark.parametrize(
    ("arguments", "status", "code", "fact"),
    [
        (["pull", "a b:c"], 1, "invalid-reference", "'a b:c'"),
        (["pull", "--platform", "mips", "a"], 1, "invalid-platform", "'mips'"),
        (["pull", "./x.sif"], 1, "image-is-a-file", "./x.sif"),
        (["pull", "nvcr.io/a/b"], 1, "unreachable", "nvcr.io"),
        (["pull"], 2, None, "Missing argument"),
        (["pull", "-o", "x.sif", "a", "b"], 2, None, "-o takes a single image"),
        (["pul", "a"], 2, None, "did you mean 'pull'"),
        (["-v", "-q", "ls"], 2, None, "-v and -q"),
        (["rm", "a"], 1, "not-stored", "docker.io/library/a:latest"),
        (["run", "a b:c", "true"], 125, "invalid-reference", "'a b:c'"),
        (["run", "--colour", "a"], 125, None, "No such option"),
        (["shell", "./missing.sif"], 125, "no-such-file", "missing.sif: No such file"),
    ],
)
def test_an_error_is_short_and_names_the_cause(sifman, arguments, status, code, fact):
    done = sifman(*arguments, status=status, code=code)
    assert done.stdout == ""
    assert re.fullmatch(f"sifman: .*{re.escape(fact)}.*\n(try: .*\n)?", done.stderr)


def test_debug_shows_the_traceback(sifman):
    assert "Traceback" in sifman("--debug", "pull", "a b:c", status=1).stderr


def test_a_terminal_gets_a_bar_with_rate_and_time_left(sifman, front):
    name = front.push("nvcr.io/nvidia/large:1", LARGE)
    front.tamper = lambda request, reply: setattr(reply, "pause", 0.005)
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 80, 0, 0))
    with sifman.start(*sifman.program, "pull", name, stderr=theirs) as process:
        os.close(theirs)
        screen = b""
        with suppress(OSError):
            while True:
                screen += os.read(ours, 4096)
    assert process.returncode == 0
    assert re.search(r"\d+% \|.*\| [\d.]+[kM]B of 3.00MB, [\d.]+[kM]B/s, \d\d:\d\d left", screen.decode())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_pull_leaves_images_and_names_as_they_were(sifman, front, image, store, number):
    sifman("pull", image)
    before = sifman("ls", "--json").stdout
    name, silence = front.push("nvcr.io/nvidia/large:1", LARGE), threading.Event()

    def stall(request, reply):
        if request.is_download_of(LARGE.layers[0].digest):
            reply.cut_at, reply.stall = 2_000_000, silence

    front.tamper = stall
    with sifman.start(
        *sifman.program, "pull", name, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        wait_for(lambda: front.downloads(LARGE.layers[0].digest))
        process.send_signal(number)
        out, err = process.communicate(timeout=30)
    silence.set()
    assert (process.returncode, out) == (-number, b"")
    assert sifman("ls", "--json").stdout == before
    if number != signal.SIGKILL:
        assert re.search(rb"\nsifman: (interrupted|stopped by a signal)\n$", err)
        assert os.listdir(store / "tmp") == []
    front.reset()
    sifman("pull", name)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (LARGE, r"pulling \S+ needs about 6.\d MB, but \S+ has [\d.]+ [kM]B free"),
        # One random stretch, repeated: gzip's window finds that, and 128 kB blocks pay for it each time.
        (
            Image([layer(file("a", random.Random(3).randbytes(20_000) * 1500))]),
            r"write to the store \S+: No space left",
        ),
    ],
    ids=["foreseen", "midway"],
)
def test_a_full_disk_is_named_and_harms_nothing(user, registry, image, content, cause):
    need_root("a small file system")
    name = registry.push("test/full:1", content)
    user.env["SIFMAN_STORE"] = user.folder(user.home / "small")
    user.setup = 'mount -t tmpfs -o size=4m none "$SIFMAN_STORE"'
    listing = 'find "$SIFMAN_STORE" | sort'
    done = user.shell(
        f"sifman pull {image} >&2; {listing} >before; sifman pull {name}; echo $?; {listing} | diff - before"
    )
    assert done.stdout == "1\n"
    assert re.search(cause, done.stderr)


def test_a_read_only_store_serves_hits_and_explains_misses(user, publish):
    name = publish()
    user("pull", name)
    user.shell("chmod -R a-w .local")
    assert user("run", name, "echo", "hit").stdout == "hit\n"
    assert f"the store {user.home}" in user("pull", publish(file("new")), status=1, code="permission-denied").stderr


def test_a_closed_pipe_prints_no_traceback(sifman):
    reader, writer = os.pipe()
    os.close(reader)
    with sifman.start(*sifman.program, "config", stdout=writer) as process:
        assert process.stderr.read() == b""
    os.close(writer)
