"""`-v`, `-q` and SIFMAN_LOG, and the one reading of the settings."""

import re

import pytest

from tests.lab.images import marked


def test_the_debug_log_follows_a_pull_from_the_name_to_the_store(sifman, front, store):
    name = front.push("nvcr.io/nvidia/verbose:1", marked("verbose"))
    done = sifman("-v", "pull", name)
    log = "\n".join(re.findall(r"(?m)^debug: [0-9.]+ \w+/\w+\.py:[0-9]+: (.*)$", done.stderr))
    assert len(log.splitlines()) == done.stderr.count("debug: ")
    for fact in ("Python 3.", str(store), name, "/v2/nvidia/verbose/manifests/1", "pulling-", done.stdout.strip()):
        assert fact in log
    assert [token for token in front.tokens if token in done.stderr] == []


def test_quiet_keeps_results_and_errors_only(sifman, image):
    pulled = sifman("-q", "pull", image, env={"SIFMAN_LOG": "debug"})
    assert (pulled.stdout.endswith("image.sif\n"), pulled.stderr) == (True, "")
    assert sifman("-q", "rm", image).stderr == ""
    assert re.fullmatch(f"sifman: {image} .*\ntry: .*\n", sifman("-q", "rm", image, status=1).stderr)


def test_the_variable_chooses_the_level_and_a_slip_in_it_fails_nothing(sifman, home):
    sifman.write(home / ".config/sifman/config.toml", "stor = 'x'\n")

    def lines(level):
        return sifman("ls", env={"SIFMAN_LOG": level}).stderr.splitlines()

    assert [len(lines(level)) for level in ("error", "Warning", " info ")] == [0, 1, 2]
    assert "'loud'" in lines("loud")[0]


@pytest.mark.parametrize("command", ["check {} --driver 535 --gpu A100", "run {} true", "submit --dry-run {} true"])
def test_a_command_reads_the_settings_once(sifman, home, image, apptainer, command):
    sifman.write(home / ".config/sifman/config.toml", "stor = 'x'\n")
    assert sifman(*command.format(image).split()).stderr.count("'stor'") == 1
