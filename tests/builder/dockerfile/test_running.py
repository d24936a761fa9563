"""What a RUN sees and leaves, in both of the ways to start it, and what COPY and ADD refuse."""

import hashlib
import json
import os
import shutil
import signal
import subprocess

import pytest

from sifman.builder.dockerfile.root_emulation import FAKED_CALLS, PROCESSORS
from sifman.sif.assembly import read_parts
from sifman.sif.segment_file import read_segment_file
from sifman.sif.stack import SegmentStack
from tests.builder.dockerfile.conftest import Dockerfile
from tests.lab.images import file, folder, symlink, tar
from tests.lab.people import family_of, need_root, wait_for
from tests.lab.tools import BUILDAH, missing

MOUNTS = """\
RUN --mount=type=secret,id=file --mount=type=secret,id=variable,env=TOKEN --mount=type=cache,target=/deep/cache \\
    --mount=target=/src,rw --mount=type=tmpfs,target=/src/new/build \\
    cat /run/secrets/file | md5sum > /sums && echo -n "$TOKEN" | md5sum >> /sums && echo used >> /deep/cache/log \\
    && cp /deep/cache/log /log && rm /src/kept && touch /src/new/build/x
RUN --network=none ! wget -Y off -q -O- ADDRESS && test -z "$TOKEN" && ! ls -d /run/secrets /deep /src
RUN wget -Y off -q -O /fetched ADDRESS
RUN echo ada:x:1234:100::/home/ada:/bin/sh >> /etc/passwd && chown ada /sums
USER ada
RUN echo $(whoami) $HOME >> /sums
"""


def all_bytes_in(segments):
    """Return the content of every file in the segments, whether an upper one hides it or not."""
    contents = b""
    for segment in segments:
        stack = SegmentStack([segment])
        with stack.reading() as reader:
            contents += b"".join(block for node in stack.tree.files() for block in reader.blocks_of(node))
    return contents


def check_mounts(app, web, steps):
    (web[0] / "page").write_text("served\n")
    app.write("kept", "")
    app.person.write(app.person.home / "key", "first-s3cret")
    options = ["--secret", "id=file,src=key", "--secret", "id=variable,env=MINE"]
    text = MOUNTS.replace("ADDRESS", f"{web[1]}/page")
    done = app.person(
        "-v", "build", app.write("Dockerfile", f"FROM {app.base}\n{text}"), *options, env={"MINE": "s3cret"}
    )
    sums = "".join(f"{hashlib.md5(value).hexdigest()}  -\n" for value in (b"first-s3cret", b"s3cret"))
    assert app.read("/sums", "/fetched", "/log") == f"{sums}ada /home/ada\nserved\nused\n"
    assert (app.folder / "kept").exists()
    segments = [*read_parts(done.stdout.strip()).segments, *map(read_segment_file, steps.iterdir())]
    assert b"served" in all_bytes_in(segments)
    assert b"s3cret" not in all_bytes_in(segments) + done.stderr.encode()

    app.write("another file", "")
    app.build(None, *options, env={"MINE": "s3cret"})
    assert app.read("/log") == "used\nused\n"


def test_mounts_serve_their_step_alone_and_a_secret_stays_nowhere(app, web):
    check_mounts(app, web, app.person.home / ".local/share/sifman/steps")


@pytest.mark.huge
def test_the_same_holds_for_root_with_every_runtime(sifman, runtime, image, web, store):
    need_root("a build with real ids")
    sifman.env["PATH"] = f"{runtime.bin}:/usr/bin:/bin"
    check_mounts(Dockerfile(sifman, image), web, store / "steps")


@pytest.mark.huge
def test_a_node_without_user_namespaces_runs_a_users_step_as_root(sifman, image):
    need_root("switching user namespaces off")
    sifman.write(sifman.home / "app/Dockerfile", f"FROM {image}\nUSER 1234\nRUN echo $(id -u) $HOME > /seen\n")
    script = 'echo 0 > /proc/sys/user/max_user_namespaces && exec "$@" build app'
    said = sifman.call("unshare", "-rm", "sh", "-c", script, "sh", *sifman.program).stderr
    assert "line 3 runs as root, because this node allows no user namespace" in said
    assert sifman("run", "app", "cat", "/seen").stdout == "0 /\n"


@pytest.mark.huge
def test_a_step_sees_neither_the_users_files_nor_their_variables(app, web):
    script = '#!/bin/awk -f\nBEGIN { for (name in ENVIRON) print name > "/names" }'
    lines = f"RUN test ! -e {app.folder} && rm -rf /tmp/* /dev/shm/* && yes | head -1\nRUN <<END\n{script}\nEND\n"
    assert "Broken pipe" not in app.build(lines, env={"MINE": "1"}).stderr
    names = {name for name in app.read("/names").split() if not name.lower().endswith("_proxy")}
    assert names == {"HOME", "PATH", "PIP_ROOT_USER_ACTION"}
    app.build(f"RUN wget -Y off -q -O- {web[1]}\n", "--network", "none", status=1, code="build-step-failed")
    app.build(f"RUN --network=host wget -Y off -q -O- {web[1]}\n", "--network", "none")


@pytest.mark.huge
def test_sudo_makes_a_users_step_root(app, publish):
    app.base = publish(file("usr/bin/sudo", '#!/bin/sh\nexec "$@"\n', 0o755))
    app.build("USER 1234\nRUN echo $(id -u) $(/usr/local/bin/sudo id -u) > /ids\nUSER 0\nRUN ! ls /usr/local\n")
    assert app.read("/ids") == "1234 0\n"


@pytest.mark.huge
def test_all_that_a_step_has_started_ends_with_a_killed_build(app):
    app.write("Dockerfile", f"FROM {app.base}\nRUN (setsid sleep 100 &); echo begun; sleep 100\n")
    with app.person.start(*app.person.program, "build", "app") as process:
        assert any(line == b"  begun\n" for line in process.stderr)
        family = family_of(process.pid)
        process.send_signal(signal.SIGKILL)
    assert len(family) >= 4
    wait_for(
        lambda: not subprocess.run(["ps", "-o", "stat=", *map(str, family)], capture_output=True).stdout.strip(b"Zs \n")
    )


@pytest.mark.huge
def test_what_a_later_step_deletes_is_not_in_the_image(app):
    app.write("id_rsa", "private key")
    path = app.build("COPY id_rsa /\nRUN wc -c /id_rsa > /size && rm /id_rsa\n").stdout.strip()
    contents = all_bytes_in(read_parts(path).segments)
    assert (b"11 /id_rsa" in contents, b"private key" in contents) == (True, False)


@pytest.mark.huge
def test_no_link_in_the_image_leads_a_build_to_the_hosts_files(app, publish):
    outside = app.person.folder(app.person.home / "outside")
    app.person.write(outside / "b", "mine")
    app.base = publish(symlink("out", str(outside)))
    app.write("a.tar", tar(symlink("link", str(outside)), file("link/from-archive"), file("../../up")))
    swap = f"mv /a /moved && ln -s {outside} /a"
    app.build(
        f"COPY a.tar /out/\nADD a.tar /x/\nRUN --mount=type=secret,id=HOME,target=/a/b {swap}\n", "--secret=id=HOME"
    )
    assert os.listdir(outside) == ["b"]
    assert app.person("run", "app", "ls", "/x").stdout.split() == ["link", "up"]


@pytest.mark.parametrize(
    ("lines", "code", "fact"),
    [
        ("COPY a b /new", "invalid-recipe", "end in /"),
        ("COPY a /etc/passwd/x", "invalid-recipe", "/etc/passwd is a file"),
        ("WORKDIR /etc/passwd", "invalid-recipe", "/etc/passwd is a file"),
        ("COPY tree /", "invalid-recipe", "a file over the folder /etc"),
        ("COPY --from=scratch a /", "invalid-recipe", "a is not in that stage"),
        ("ADD cut.tar /", "damaged-archive", "cut.tar"),
        ('RUN ["nothing"]', "build-step-failed", "nothing: No such file"),
        ("ADD WEB/nothing /", "no-such-file", "/nothing was not found"),
        (f"ADD --checksum=sha256:{'0' * 64} WEB/a /", "wrong-checksum", hashlib.sha256(b"a").hexdigest()),
        ("ADD WEB/nothing.git /", "build-step-failed", "git cannot fetch"),
        ("ADD WEB/tool.git#nothing /", "invalid-recipe", "no branch or tag nothing"),
        ("USER nobody\nRUN true", "invalid-recipe", "nobody is not in the image's /etc/passwd"),
    ],
)
def test_a_step_that_cannot_be_done_names_its_line(app, web, commit, lines, code, fact):
    commit({"a": "a"})
    (web[0] / "a").write_text("a")
    for name, content in {"a": "", "b": "", "tree/etc": "", "cut.tar": tar(file("a", "x" * 9000))[:4000]}.items():
        app.write(name, content)
    address = web[1].replace("//", "//me:s3cret@")
    lines = "ARG WEB\n" + lines.replace("WEB", "$WEB")
    said = app.build(lines, "--build-arg", f"WEB={address}", status=1, code=code).stderr
    assert f"Dockerfile, line {lines.count(chr(10)) + 2}: " in said.split("try:")[0].splitlines()[-1]
    assert fact in said
    assert "s3cret" not in said


@pytest.mark.huge
def test_copy_follows_docker_where_buildah_does_not(app):
    for name in ("src/a.py", "src/a.md", "src/deep/b.md", "src/deep/b.py", "top.md"):
        app.write(name, "")
    app.write("in.tar", tar(folder("d"), file("d/x")))
    lines = "COPY --exclude=*.md src top.md /o/1/\nCOPY --parents src/**/*.py /o/2/\nWORKDIR /o/3\n"
    lines += "COPY --chmod=u+x top.md src/a.md /o/3\nADD --unpack=false in.tar /o/4/\n"
    app.build(lines)
    assert sorted(app.person("run", "app", "find", "/o", "-type", "f").stdout.split()) == [
        *("/o/1/a.py", "/o/1/deep/b.md", "/o/1/deep/b.py", "/o/2/src/a.py", "/o/2/src/deep/b.py"),
        *("/o/3/a.md", "/o/3/top.md", "/o/4/in.tar"),
    ]
    app.person("run", "app", "test", "-x", "/o/3/top.md")
    app.write("src/a.md", "only line 5 has it")
    assert app.steps_run() == [5, 6]


@pytest.mark.huge
def test_an_address_is_fetched_again_when_it_has_changed(app, web, commit):
    folder, address = web
    first = commit({"tool": "1\n"})
    shutil.copytree(folder / "tool.git", folder / "plain.git")
    (folder / "data").write_text("old\n")
    lines = f"ADD --keep-git-dir {address}/plain.git#{first} /pinned\nADD {address}/tool.git /latest\n"
    lines += f"ADD {address}/data /\n"
    assert app.steps_run(lines) == [2, 3, 4]
    assert app.read("/pinned/.git/HEAD") == f"{first}\n"
    (folder / "data").write_text("newer\n")
    assert app.steps_run() == [4]
    commit({"tool": "2\n"})
    assert app.steps_run() == [3, 4]
    assert app.read("/pinned/tool", "/latest/tool", "/data") == "1\n2\nnewer\n"
    app.build(env={"SIFMAN_OFFLINE": "1"}, status=1, code="offline")


def test_curly_quotes_get_a_note_and_every_fault_gets_a_line(app):
    said = app.build("# “fine”\nLABEL a=it’s\nCMD [“sh”]\nRUM true\nCOPY nothing /\n", status=1).stderr  # noqa: RUF001
    assert "curly quotes in line 4," in said
    assert [line.split(": ")[1][-6:] for line in said.splitlines() if "Dockerfile, " in line] == ["line 5", "line 6"]
    assert json.loads(app.person("ls", "--json").stdout) == []


@pytest.mark.parametrize("processor", PROCESSORS)
def test_the_faked_calls_have_the_numbers_that_libseccomp_knows(processor):
    resolver = BUILDAH / "bin/scmp_sys_resolver"
    if not resolver.exists():
        missing("libseccomp is not installed: run make test")
    numbers = [int(subprocess.check_output([resolver, "-a", processor, name])) for name in FAKED_CALLS]
    assert [number for number in numbers if number >= 0] == list(PROCESSORS[processor].faked_calls)
