"""The launcher repeats a start only when the planner would come to the same result."""

import os
import shutil
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sifman._launcher.call import Call
from sifman._launcher.replay import find_record
from sifman.container.prepare import ExecOptions, prepare
from sifman.container.recorder import Recorder
from sifman.images.session import Session
from sifman.launch.host import Host
from sifman.launch.request import ExecRequest

FOLDERS = ("home", "home/work", "home/work/a", "scratch", "scratch/a", "far", "far/a", "far/my set")
LINKS = ("home/work/b", "home/work/a/b", "home/b", "scratch/b", "far/b", "b")
NAMES = ("a", "b", "in", "new", "..", ".", "my set", "")
TARGETS = ("a", "b", "..", "../..", "in", "new", "/etc", *(f"TOP/{folder}" for folder in FOLDERS), "TOP/far/in")

paths = st.builds(
    lambda start, names: start + "/".join(names),
    st.sampled_from(["", "./", "/", "/etc/", "/proc/self/", "TOP/", *(f"TOP/{folder}/" for folder in FOLDERS)]),
    st.lists(st.sampled_from(NAMES), max_size=3),
)
words = st.one_of(
    st.builds(str.format, st.sampled_from(["{}", "--in={}", "-I{}", "x,{},y", "open('{}')"]), paths),
    st.sampled_from(["--help", "--", "-B", "é", "\udcff"]),
)


@pytest.fixture
def top(monkeypatch, apptainer):
    """A tree that no runtime mounts by itself. It holds the home and SCRATCH."""
    top = Path(tempfile.mkdtemp(prefix="sifman-test-", dir="/mnt" if os.geteuid() == 0 else "/var/tmp"))
    for folder in FOLDERS:
        (top / folder).mkdir()
        (top / folder / "in").touch()
    monkeypatch.chdir(top / "home/work")
    variables = {"HOME": top / "home", "SCRATCH": top / "scratch", "PATH": f"{apptainer.bin}:/usr/bin:/bin"}
    for name, value in {**variables, "CUDA_VISIBLE_DEVICES": "3", "PYTHONHOME": "/host"}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(sys, "addaudithook", lambda hook: None)  # it would stay for all later tests
    yield top
    shutil.rmtree(top)


def test_a_hit_has_the_planners_arguments_and_environment(top, image):
    launch = prepare(image, ExecRequest(["cat"]), ExecOptions(), Session.open(os.environ))
    head, outcomes = ["run", image, "cat"], Counter()

    def planned(arguments):
        plan = replace(launch, setup=replace(launch.setup, host=Host())).plan_for(ExecRequest(["cat", *arguments]))
        return plan.argv, plan.environment

    def set_links(targets):
        for link in LINKS:
            (top / link).unlink(missing_ok=True)
        for link, target in targets.items():
            (top / link).symlink_to(target.replace("TOP", str(top)))

    links = st.dictionaries(st.sampled_from(LINKS), st.sampled_from(TARGETS), max_size=4)
    arguments = st.lists(words.map(lambda word: word.replace("TOP", str(top))), max_size=3)

    @settings(max_examples=150)
    @given(links, arguments, links, arguments, st.booleans())
    def check(first_links, first, later_links, later, links_change):
        set_links(first_links)
        recorder = Recorder(Call("sifman", [*head, *first]))
        recorder.record(launch, ExecRequest(["cat", *first]), arguments=len(first), is_shared=False)
        if links_change:
            set_links(later_links)
        call = Call("sifman", [*head, *later])
        found = find_record(call)
        outcomes[bool(found)] += 1
        if found:
            record, rest = found
            assert ([*record.argv, *rest], record.environment(call.environ)) == planned(later)

    check()
    assert min(outcomes[True], outcomes[False]) > 20
