"""A script on the host as the command, and commands that need the image's entrypoint."""

import pytest

from tests.lab.images import file

PYTHON = "import sys\nprint(sys.prefix, sys.argv[1:])\n"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("train.py", PYTHON),
        ("./sub dir/train.py", PYTHON),
        ("windows.py", "\ufeff#!/usr/bin/env python\r\n" + PYTHON.replace("\n", "\r\n")),
        ("from-conda", "#!/home/me/miniconda/bin/python3.6 -u\n" + PYTHON),
        ("split", "#!/usr/bin/env -S python3 -u -B\n" + PYTHON),
    ],
)
def test_a_python_script_runs_with_the_images_python_and_no_run_bit(user, python_image, name, text):
    user.write(user.home / name, text)
    assert user("run", python_image, name, "a b").stdout == "/usr/local ['a b']\n"


@pytest.mark.parametrize("first_line", ["", "#!/bin/sh -e\n", "#! /usr/bin/env sh\n"])
def test_a_shell_script_runs_without_a_run_bit(anyone, image, outside, first_line):
    script = anyone.write(outside / "job.sh", first_line + 'cat /etc/os-release; echo "$1"')
    assert anyone("run", image, script, "$x").stdout == "ID=testimage\n$x\n"


@pytest.mark.parametrize(
    ("text", "cause"), [("#!/bin/sh\r\necho 1\r\n", "Windows line ends"), ("\ufeffecho 1\n", "byte-order mark")]
)
def test_a_shell_script_from_windows_gets_a_remedy_that_works(user, image, text, cause):
    user.write(user.home / "job.sh", text)
    message, remedy = user("run", image, "job.sh", status=125, code="unreadable-script").stderr.splitlines()[-2:]
    assert "job.sh" in message
    assert cause in message
    user.shell(remedy.removeprefix("try: "))
    assert user("run", image, "job.sh").stdout == "1\n"


def test_a_file_in_the_working_directory_does_not_shadow_the_images_program(user, image):
    user.write(user.home / "echo", "#!/bin/sh\nexit 1", 0o755)
    assert user("run", image, "echo", "image").stdout == "image\n"


def test_a_command_that_only_the_entrypoint_provides_suggests_the_flag(user, publish):
    entry = file("app/entry.sh", '#!/bin/sh\nPATH=/env/bin:$PATH exec "$@"', 0o755)
    image = publish(
        entry, file("env/bin/tool", "#!/bin/sh\necho found", 0o755), Entrypoint=["./entry.sh"], WorkingDir="/app"
    )
    assert "add --entrypoint" in user("run", image, "tool", status=255).stderr
    assert user("run", "--entrypoint", image, "tool").stdout == "found\n"


def test_an_image_with_nothing_to_run_says_so(user, image):
    assert "ENTRYPOINT" in user("run", image, status=125, code="no-command").stderr
