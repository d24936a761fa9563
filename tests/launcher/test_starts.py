"""Repeated starts of real containers: which the launcher serves, and that no change goes unnoticed."""

import os
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pytest

from sifman.store.store import Store
from tests.lab.images import Image, file, layer
from tests.lab.people import need_root, wait_for
from tests.lab.software import busybox
from tests.lab.tools import need

# Another test's `stage --clean` would end the mount and cause a miss, so these take turns with the shared mount's.
pytestmark = pytest.mark.xdist_group("slurm")


class Starter:
    """Starts containers as one person, and tells from Python's list of imports whether the planner was loaded."""

    def __init__(self, person):
        self.person = person
        self.loaded = set()
        self.notes = ""

    def __call__(self, *arguments, program=None, env=None, **options):
        env = {"PYTHONPROFILEIMPORTTIME": "1", **(env or {})}
        done = self.person.call(*(program or self.person.program), *arguments, env=env, **options)
        lines = done.stderr.splitlines()
        self.loaded = {line.rpartition("|")[2].strip() for line in lines if line.startswith("import time:")}
        self.notes = "\n".join(line for line in lines if not line.startswith("import time:"))
        return done.stdout

    @property
    def was_replayed(self):
        return "sifman.container.prepare" not in self.loaded

    def warm(self, *arguments, **options):
        """Start until the launcher serves the start. The first start makes files that it has found missing."""
        for _ in range(3):
            output = self(*arguments, **options)
            if self.was_replayed:
                return output
        pytest.fail("the start is never replayed")


@pytest.fixture
def user(people):
    return people("sifman2")


@pytest.fixture
def start(user):
    return Starter(user)


@pytest.fixture
def versions(registry, user):
    """Two images, whose /version holds 1 and 2."""
    images = [Image([busybox(), layer(file("version", number))]) for number in "12"]
    names = [registry.push(f"test/versions:{image.digest[-12:]}", image) for image in images]
    for name in names:
        user("pull", name)
    return names


def records_of(user):
    """The records of this test's starts."""
    records = []
    for path in Path(f"/tmp/sifman-{user.account.pw_uid}/starts").iterdir():
        with suppress(FileNotFoundError):
            if os.fsencode(user.home) in path.read_bytes():
                records.append(path)
    return records


def test_a_start_with_other_arguments_is_replayed(anyone, image, odd_words):
    start = Starter(anyone)
    start.warm("run", "--env", "A=b c", image, "sh", "-c", "true")
    anyone.write(anyone.home / "data/in", "1")
    script = 'cat data/in; echo " $A"; printf "<%s>" "$@"; exit 7'
    output = start("run", "--env", "A=b c", image, "sh", "-c", script, "sh", *odd_words, status=7)
    assert output == "1 b c\n" + "".join(f"<{word}>" for word in odd_words)
    assert start.was_replayed


def test_the_launcher_loads_no_slow_module(start, image):
    start.warm("run", image, "true")
    start("-I", "-X", "importtime", "-c", "pass", program=[start.person.program[0].with_name("python")])
    bare_python = start.loaded
    call = ["-I", "-X", "importtime", "-c", "from sifman.cli.main import main; main()", "run", image, "ls", "/tmp/"]
    start.warm(*call, program=[start.person.program[0].with_name("python")])
    assert "sifman._launcher.replay" in start.loaded
    assert (start.loaded - bare_python) & {
        "typing",
        "dataclasses",
        "pathlib",
        "re",
        "enum",
        "logging",
        "click",
    } == set()


def test_a_replayed_program_has_the_same_signals_descriptors_and_variables(start, image):
    command = ["run", image, "sh", "-c", "grep ^Sig[BI] /proc/$$/status; ls /proc/self/fd; env | sort"]
    planned = start(*command)
    assert not start.was_replayed
    assert start.warm(*command) == planned


def test_a_wrapper_is_replayed(start, user, image):
    user("module", "add", image, "--command", "echo", "--dir", "modules")
    wrapper = next(user.home.glob("modules/.sifman/*/bin/echo"))
    wrapper.write_text(wrapper.read_text().replace(" -I ", " -I -X importtime "))
    assert start.warm("one", program=[wrapper]) == "one\n"
    assert start("two", "--three", program=[wrapper]) == "two --three\n"
    assert start.was_replayed
    assert "sifman.cli.wrapper" in start.loaded


def test_an_argument_that_needs_a_bind_gets_it(start, user, image, outside):
    start.warm("run", image, "cat", "/dev/null")
    assert start("run", image, "cat", user.write(outside / "in", "far")) == "far"
    start.warm("run", image, "ls", "/")
    start("run", image, "ls", outside)
    assert outside.name not in start("run", image, "ls", "/mnt/../etc/..", "/")


def test_a_new_link_in_the_working_directory_is_mounted(start, user, image, outside):
    command = ["run", image, "sh", "-c", "cat l*/in || true"]
    start.warm(*command)
    (user.home / "link").symlink_to(user.write(outside / "in", "far").parent)
    assert start(*command) == "far"


def test_an_alias_that_has_moved_starts_the_new_image(start, user, versions):
    user("alias", "set", "mine", versions[0])
    assert start.warm("run", "mine", "cat", "/version") == "1"
    user("alias", "set", "mine", versions[1])
    assert start("run", "mine", "cat", "/version") == "2"


def test_a_new_project_file_outranks_an_alias(start, user, versions):
    user("alias", "set", "mine", versions[0])
    folder = user.folder(user.home / "project/below")
    assert start.warm("run", "mine", "cat", "/version", cwd=folder) == "1"
    user.write(folder.parent / "sifman.toml", f'[images]\nmine = "{versions[1]}"\n')
    user("lock", cwd=folder)
    assert start("run", "mine", "cat", "/version", cwd=folder) == "2"


def test_a_replaced_image_file_is_noticed(start, user, versions):
    for name, version in zip(("mine.sif", "new.sif"), versions):
        user("pull", "-o", name, version)
    assert start.warm("run", "mine.sif", "cat", "/version") == "1"
    (user.home / "new.sif").replace(user.home / "mine.sif")
    assert start("run", "mine.sif", "cat", "/version") == "2"


def test_a_replaced_image_file_in_shared_memory_is_noticed(start, user, versions):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        mine, new = user.own(Path(folder)) / "mine.sif", Path(folder, "new.sif")
        for path, version in zip((mine, new), versions):
            user("pull", "-o", path, version)
        try:
            assert start.warm("run", mine, "cat", "/version") == "1"
            new.replace(mine)
            assert start("run", mine, "cat", "/version") == "2"
        finally:
            user("stage", "--clean", mine)


def test_a_new_setting_applies_at_once(start, user, image):
    command, env = ["run", image, "sh", "-c", "echo $COLOUR"], {"COLOUR": "red"}
    assert start.warm(*command, env=env) == "red\n"
    user("config", "set", "drop_env", "COLOUR")
    assert start(*command, env=env) == "\n"


def test_an_edited_script_gets_its_new_interpreter(start, user, image):
    user.write(user.home / "job", "#!/bin/sh\necho run\n")
    assert start.warm("run", image, "./job") == "run\n"
    user.write(user.home / "job", "#!/bin/cat\necho shown\n")
    assert start("run", image, "./job") == "#!/bin/cat\necho shown\n"


def test_a_runtime_that_appears_earlier_on_the_path_is_used(start, user, image, apptainer):
    env = {"PATH": f"{user.folder(user.home / 'bin')}:{user.env['PATH']}"}
    start.warm("run", image, "true", env=env)
    script = f'#!/bin/sh\ncase "$*" in *exec*) echo other; exit;; esac\nexec {apptainer.program} "$@"\n'
    user.write(user.home / "bin/apptainer", script, 0o755)
    assert start("run", image, "true", env=env) == "other\n"


def test_another_gpu_grant_never_gets_the_record(start, image):
    command = ["run", "--clean-env", image, "sh", "-c", "echo $CUDA_VISIBLE_DEVICES"]
    assert start.warm(*command, env={"CUDA_VISIBLE_DEVICES": "0"}) == "0\n"
    assert start(*command, env={"CUDA_VISIBLE_DEVICES": "1"}) == "1\n"
    assert not start.was_replayed


def test_a_removed_stage_is_made_again(start, user, image):
    start.warm("run", "--stage", image, "true")
    user("stage", "--clean", image)
    start("run", "--stage", image, "true")
    assert not start.was_replayed


def test_a_replayed_start_marks_the_image_as_used_and_heeds_a_removal(start, user, image):
    start.warm("run", image, "true")
    store = Store(user.home / ".local/share/sifman")
    (digest,) = store.digests()
    os.utime(store.marker(digest, "started"), (1, 1))
    start("run", image, "true")
    assert start.was_replayed
    assert time.time() - store.uses(digest).started < 600
    user.folder(store.removal_lease_folder(digest))
    start("run", image, "true")
    assert not start.was_replayed


@pytest.mark.huge
def test_a_network_mount_that_has_died_since_is_left_out(user, image, outside):
    need_root("mounting")
    server, point, pid_file = user.folder(user.home / "server"), user.folder(outside / "ceph"), user.home / "pid"
    mount = f"{need('bindfs')} -f -o subtype=ceph,attr_timeout=0,entry_timeout=0 {server} {point} >/dev/null 2>&1"
    user.setup = f"{{ {mount} & echo $! > {pid_file}; }} && until mountpoint -q {point}; do sleep 0.02; done"
    run = f"{user.program[0]} run {image} echo started"
    with user.start("sh", "-c", f"{run}; {run}; read line; {run}", stdin=subprocess.PIPE) as shell:
        try:
            assert shell.stdout.read(16) == b"started\nstarted\n"
            os.kill(int(pid_file.read_text()), signal.SIGSTOP)
            output, notes = shell.communicate(b"\n", timeout=60)
        finally:
            os.kill(int(wait_for(pid_file.read_text)), signal.SIGKILL)
    assert output == b"started\n"
    assert f"{point} does not answer" in notes.decode()


def test_a_note_is_given_every_time(start, user, image):
    for _ in range(3):
        start("run", "--bind", f"{user.home}:/etc", image, "true")
        assert "hides" in start.notes


def test_a_record_is_private_and_holds_no_value_of_the_callers(start, user, image):
    secret = f"secret-{user.home.parent.parent.name}"
    user.write(user.home / "vars", f"KEY=file-{secret}\n")
    command = [image, "sh", "-c", "echo $TOKEN $KEY"]
    assert start.warm("run", "--env", "TOKEN", *command, env={"TOKEN": secret}) == f"{secret}\n"
    assert start("run", "--env-file", "vars", *command) == f"file-{secret}\n"
    ours = records_of(user)
    assert {(path.stat().st_mode & 0o777, secret.encode() in path.read_bytes()) for path in ours} == {(0o600, False)}


@pytest.mark.parametrize("harm", ["old", "cut short", "another's"])
def test_a_record_that_cannot_be_trusted_is_a_miss(start, user, image, harm):
    start.warm("run", image, "echo", "hello")
    for path in records_of(user):
        if harm == "old":
            os.utime(path, (time.time() - 61,) * 2)
        elif harm == "cut short":
            os.truncate(path, 100)
        else:
            need_root("giving a file away")
            os.chown(path, 0, 0)
            path.chmod(0o644)
    assert start("run", image, "echo", "hello") == "hello\n"
    assert not start.was_replayed


def test_the_pull_of_a_pasted_line_is_not_taken_for_the_program(start, image):
    for _ in range(3):
        assert start("run", "docker", "pull", image, "echo", "hello") == "hello\n"
