"""The cache of steps: what runs again, what the cache may hold, and who cleans it."""

import json
import stat
import subprocess

import pytest

from tests.lab import software
from tests.lab.images import Image, file, layer

RANDOM = "cat /proc/sys/kernel/random/uuid"
STEPS = f"RUN {RANDOM} > /first\nCOPY one /\nRUN cat /one /first > /second\nCOPY two /\n"


def dry_run(app, *options):
    rows = app.build(None, "--dry-run", *options).stdout.splitlines()[1:]
    return [row.split()[1] for row in rows]


@pytest.fixture
def app(app):
    app.write("one", "1\n")
    app.write("two", "2\n")
    return app


def test_only_a_changed_step_and_those_after_it_run(app):
    assert app.steps_run(STEPS) == [2, 3, 4, 5]
    first = app.read("/first")
    app.write("two", "changed\n")
    assert dry_run(app) == ["stored", "cached", "cached", "cached", "run"]
    said = app.person("-v", "build", "app").stderr
    assert said.count("(cached)") == 3
    assert "entries to" not in said  # nothing is unpacked
    app.write("one", "changed\n")
    assert app.steps_run() == [3, 4, 5]
    assert app.read("/second", "/two") == f"changed\n{first}changed\n"


@pytest.mark.huge
def test_a_failed_build_goes_on_from_its_last_good_step(app):
    failed = app.steps_run(f"{STEPS}RUN touch /half && false\n", status=1, code="build-step-failed")
    assert failed == [2, 3, 4, 5, 6]
    assert app.steps_run(f"{STEPS}RUN test ! -e /half && test -e /second\n") == [6]


@pytest.mark.huge
def test_nothing_that_was_built_on_a_steps_earlier_result_is_used(app):
    app.build(STEPS)
    assert app.steps_run(f"RUN {RANDOM} > /first\n", "--force") == [2]
    assert app.steps_run(f"{STEPS}LABEL a=b\n") == [3, 4, 5]
    assert app.read("/second") == "1\n" + app.read("/first")


@pytest.mark.huge
def test_a_change_in_one_stage_spares_the_others(app):
    text = f"FROM {app.base} AS a\nCOPY one /\nRUN cp one out\nFROM {app.base}\nRUN touch /x\nCOPY --from=a out /\n"
    app.build(text)
    app.write("one", "new\n")
    assert dry_run(app) == ["stored", "run", "run", "stored", "cached", "run"]
    assert app.steps_run() == [2, 3, 6]
    assert app.read("/out") == "new\n"


@pytest.mark.huge
def test_a_damaged_result_is_made_again(app):
    app.build("RUN head -c 300000 /dev/urandom > /data && md5sum /data > /sum\n")
    (cached,) = app.cache_files()
    with open(cached, "r+b") as data:
        data.write(b"damage")
    assert app.steps_run((app.folder / "Dockerfile").read_text() + "RUN md5sum -c /sum\n") == [2, 3]


@pytest.mark.huge
def test_a_file_that_changes_during_the_build_is_not_remembered_under_its_old_hash(app):
    app.write("Dockerfile", f"FROM {app.base}\nRUN echo begun && sleep 1\nCOPY one /\n")
    with app.person.start(*app.person.program, "build", "app") as process:
        assert any(line == b"  begun\n" for line in process.stderr)
        app.write("one", "edited\n")
        process.communicate()
    assert app.read("/one") == "edited\n"
    app.write("one", "1\n")
    assert app.steps_run() == [3]
    assert app.read("/one") == "1\n"


@pytest.mark.huge
def test_a_clean_up_during_a_build_does_no_harm(app):
    app.build(STEPS)
    app.write("Dockerfile", f"FROM {app.base}\n{STEPS}RUN echo begun && sleep 2\n")
    with app.person.start(*app.person.program, "build", "app") as process:
        assert any(line == b"  begun\n" for line in process.stderr)
        for cached in app.cache_files():
            cached.unlink()
        process.communicate()
    assert (process.returncode, app.read("/two")) == (0, "2\n")


@pytest.mark.huge
def test_the_cache_keeps_to_its_limit_and_gc_empties_it(app):
    app.person.env["SIFMAN_BUILD_CACHE"] = "250kB"
    steps = "".join(f"RUN head -c 100000 /dev/urandom > /{number}\n" for number in range(4))
    app.build(steps)
    size = sum(path.stat().st_size for path in app.cache_files())
    assert 200_000 < size <= 250_000
    assert app.steps_run(f"{steps}LABEL a=b\n") == [4, 5]  # the first steps are those that stay

    def freed(*options):
        return json.loads(app.person("gc", "--json", *options).stdout)["build_cache"]

    assert freed() == 0
    assert freed("--dry-run", "--max-size", "1") > 200_000
    assert freed("--unused-for", "0") > 200_000
    assert app.cache_files() == []


@pytest.mark.huge
def test_in_a_groups_store_a_step_is_its_owners_alone(app, people):
    store, colleague = app.person.home.parents[1] / "store", people("sifman2")
    store.mkdir()
    app.person.own(store)
    subprocess.run(["chgrp", "sifmanlab", store], check=True)
    store.chmod(0o2775)
    for person in (app.person, colleague):
        person.env["SIFMAN_STORE"] = store
    app.build("RUN echo one > /file\n")
    (cached,) = (store / "steps").iterdir()
    app.person("store", "init", store)
    assert stat.S_IMODE(cached.stat().st_mode) == 0o600
    colleague.write(colleague.home / "Dockerfile", f"FROM {app.base}\nRUN echo one > /file\nLABEL a=b\n")
    assert "(cached)" not in colleague("build", "Dockerfile", "--name", "other").stderr
    colleague("gc", "--unused-for", "0")
    assert list((store / "steps").iterdir()) == []


def test_a_dry_run_downloads_no_layer_and_asks_for_no_unused_base(app, front):
    top = layer(file("marker", "dry run"))
    base = front.push("docker.io/library/dry:1", Image([software.busybox(), top], {"Env": ["NAME=one"]}))
    unused = "FROM docker.io/library/unused:1\n"
    app.write("Dockerfile", f"{unused}FROM {base}\nCOPY $NAME /\nRUN true\n")
    assert dry_run(app) == ["pull", "run", "run"]
    assert not front.downloads(top.digest)
    assert json.loads(app.person("ls", "--json").stdout) == []
    app.build()
    assert dry_run(app) == ["stored", "cached", "cached"]
    assert dry_run(app, "--force") == ["stored", "run", "run"]
    assert not any("unused" in request.path for request in front.requests)


@pytest.mark.huge
def test_a_base_that_another_program_wrote_is_packed_once(app):
    app.person("pull", app.base, "-o", "base.sif")
    text = f"FROM {app.person.home}/base.sif\nRUN echo 1 > /made\nCOPY two /\n"
    assert "unpacking" in app.build(text).stderr
    app.write("two", "changed\n")
    assert "unpacking" not in app.build().stderr
    assert app.read("/made", "/two") == "1\nchanged\n"
