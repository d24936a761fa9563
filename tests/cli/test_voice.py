"""All commands look and behave alike."""

import os
import re
import signal

import click
import pytest

from sifman.cli.tables import layout
from sifman.cli.verbs import sifman as top
from tests.lab import software
from tests.lab.images import Image
from tests.lab.promised import promises
from tests.lab.tools import CHECKOUT

VERBS = top.list_commands(click.Context(top))


def command(verb):
    return top.get_command(click.Context(top), verb)


def test_the_help_fits_one_screen_and_leads_with_a_first_run(sifman):
    lines = sifman("--help").stdout.splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 80
    assert lines[3].split()[:2] == ["sifman", "run"]
    assert set(VERBS) - set(" ".join(lines).split()) == {"links"}


@pytest.mark.parametrize("verb", VERBS)
def test_each_verb_has_an_example_and_a_row_in_the_manual(verb):
    assert f"sifman {verb}" in command(verb).help
    assert re.search(rf"(?m)^\| [^|]*`{verb}\b", (CHECKOUT / "docs/commands.md").read_text())


def test_every_command_with_json_has_its_fields_in_the_manual():
    commands = {verb: command(verb) for verb in VERBS}
    for verb in VERBS:
        commands |= {f"{verb} {name}": inner for name, inner in getattr(command(verb), "commands", {}).items()}
    assert {name for name in commands if any("--json" in option.opts for option in commands[name].params)} == set(
        promises()
    )


def test_a_short_option_means_one_thing():
    verbs = [inner for verb in VERBS for inner in (command(verb), *getattr(command(verb), "commands", {}).values())]
    pairs = {tuple(option.opts) for verb in verbs for option in verb.params if len(option.opts) == 2}
    assert len(dict(pairs)) == len(pairs)


def test_a_wrong_verb_gets_a_suggestion(sifman):
    for typed, meant in {"pul": "pull", "inspect": "info"}.items():
        assert f"did you mean '{meant}'" in sifman(typed, status=2).stderr


@pytest.mark.parametrize("words", ["run", "module add"])
def test_completion_knows_the_stored_images(sifman, image, words):
    sifman("alias", "set", "ml/testing", image)
    line = f"sifman {words} ml"
    env = {"_SIFMAN_COMPLETE": "bash_complete", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
    assert sifman(env=env).stdout.split() == ["plain,ml/testing"]


def test_tab_completes_a_name_across_its_colons_in_a_real_bash(sifman, image, home):
    sifman("pull", image)
    program = sifman.write(home / "bin/sifman", f'#!/bin/sh\nexec {sifman.program[0]} -m sifman "$@"', 0o755)
    typed = ['eval "$(_SIFMAN_COMPLETE=bash_source sifman)"', f"sifman pat\t{image[:-3]}\t > found", "exit", ""]
    env = {"PATH": f"{program.parent}:{sifman.env['PATH']}"}
    sifman.call("script", "-qec", "bash --norc", "/dev/null", input="\n".join(typed).encode(), env=env)
    assert (home / "found").read_text() == sifman("path", image).stdout


def test_tables_fit_80_columns_without_colour_and_cut_no_name(sifman, front):
    name = front.push(
        "nvcr.io/voice/tensorflow:21.12-tf2-py3", Image([software.busybox()], {"Env": ["CUDA_VERSION=11.5"]})
    )
    sifman("alias", "set", "ml/production", name)
    assert name in sifman("ls", env={"COLUMNS": "80"}).stdout
    for arguments in (["ls"], ["search"], ["alias"], ["check", name, "--driver", "470.57.02", "--gpu", "H100"]):
        shown = sifman(*arguments, env={"COLUMNS": "80"}).stdout
        assert max(map(len, shown.splitlines())) <= 80
        assert "\x1b" not in shown


def test_a_row_keeps_its_words_in_any_width():
    rows = [("a" * 30, "", "b" * 30, "one two three " * 6), ("c", "d", "", "e")]
    for width in (40, 80, 999):
        assert " ".join(layout(rows, width)).split() == " ".join(map(" ".join, rows)).split()
    assert list(layout([("a", "b"), ("ccc", "d")], 80)) == ["a    b", "ccc  d"]


def test_a_closed_pipe_is_no_error(sifman):
    with sifman.start(*sifman.program, "search") as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait() in (1, -signal.SIGPIPE)) == (b"", True)


@pytest.mark.parametrize("command", ["search", "search --json", "config get store", "--version", "ls --help"])
def test_a_full_stdout_is_named_and_a_closed_one_is_no_error(sifman, command):
    said = sifman.shell(f"sifman {command} >/dev/full", status=1).stderr
    assert said == "sifman: cannot write to standard output: No space left on device\n"
    assert sifman.shell(f"sifman {command} >&-").stderr == ""


def test_a_full_or_closed_stderr_changes_no_status(sifman):
    sifman.shell("sifman ls 2>/dev/full && sifman ls 2>&-")
    sifman.shell("sifman path nothing 2>/dev/full", status=1)


@pytest.mark.parametrize(("command", "status"), [("build huge --name x", 1), ("run --env-file huge x true", 125)])
def test_a_huge_text_file_is_refused_unread(sifman, command, status):
    os.truncate(sifman.write(sifman.home / "huge", ""), 3 << 30)
    assert (
        "huge is over the limit of 10.0 MB"
        in sifman.shell(f"ulimit -v 1000000; sifman {command}", status=status).stderr
    )


@pytest.mark.parametrize(
    "command",
    ["run ubuntu true", "run --env-file vars x", "lock", "build Dockerfile", "import x.sif", "pull -o x.sif ubuntu"],
)
def test_a_deleted_working_directory_is_named(sifman, command):
    line = f"mkdir gone && cd gone && rmdir ../gone && sifman {command}"
    done = sifman.shell(line, status=125 if command.startswith("run") else 1)
    assert done.stderr == "sifman: the working directory no longer exists\ntry: cd to another folder\n"


def test_gits_conflict_markers_are_named(sifman, home):
    sifman.write(home / "sifman.toml", '[images]\ntrain = "ubuntu"\n')
    sifman.write(home / "sifman.lock", '{\n<<<<<<< HEAD\n "format": 1\n=======\n "format": 1,\n>>>>>>> main\n}\n')
    assert "sifman.lock, line 2" in sifman("sync", status=1, code="merge-conflict").stderr


def test_an_image_that_only_the_execute_nodes_have_can_be_submitted(sifman):
    text = sifman("submit", "--scheduler", "htcondor", "--dry-run", "/cvmfs/x.example.org/tf:2", "train.py").stdout
    assert "container_image = /cvmfs/x.example.org/tf:2\n" in text


def test_htcondor_refuses_a_preset_but_not_the_lack_of_one(sifman):
    submit, image = ("submit", "--scheduler", "htcondor", "--dry-run"), "/cvmfs/x.example.org/tf:2"
    assert "--with" in sifman(*submit, "--with", "mpi", image, "true", status=1).stderr
    assert f"container_image = {image}\n" in sifman(*submit, "--with", "none", image, "true").stdout
