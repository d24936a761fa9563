"""`sifman site usage`, on records that the tests write themselves."""

import json
import os
from datetime import date, datetime, timedelta, timezone

import pytest

from sifman.cluster import usage_records
from tests.lab.images import HOST, Index, marked


def day(ago=0):
    return str(datetime.now(timezone.utc).date() - timedelta(days=ago))


def kind(image="a:1", digest=None, module=None, job=False):
    return json.dumps({"image": image, "digest": digest, "module": module, "job": job})


def log_line(uid, starts=1, ago=0, **fields):
    return f"Jan  1 00:00:00 node7 sifman: usage day={day(ago)} uid={uid} starts={starts} {kind(**fields)}"


@pytest.fixture
def folder(sifman, tmp_path):
    (tmp_path / "usage/1").mkdir(parents=True)
    (tmp_path / "usage").chmod(0o3773)
    sifman.env["SIFMAN_USAGE_DIR"] = tmp_path / "usage"
    return tmp_path / "usage"


def report(sifman, *arguments, **options):
    rows = json.loads(sifman("site", "usage", "--json", *arguments, **options).stdout)
    return [(row["module"], row["image"], row["users"], row["starts"], row["starts_in_jobs"]) for row in rows]


@pytest.mark.huge
def test_the_report_ends_with_the_modules_and_site_images_that_nobody_uses(sifman, front, tmp_path):
    names = {name: front.push(f"nvcr.io/use/{name}:1", marked(name)) for name in ("busy", "idle", "job", "spare")}
    sifman("store", "init", tmp_path / "site", "--site")
    site = {"SIFMAN_STORE": tmp_path / "site"}
    sifman("pull", *names.values(), env=site)
    for name in ("busy", "idle"):
        sifman("module", "add", names[name], "--dir", "modules", env=site)
    lines = [
        log_line(1, module="busy/1"),
        log_line(2, 100, module="busy/1", job=True),
        log_line(3, ago=91, module="idle/1"),
        log_line(1, image="pinned", digest=marked("job").digest, job=True),
        log_line(1, image=names["job"], digest=marked("job").digest),
    ]
    sifman.write(sifman.home / "messages", "\n".join(lines))
    sifman.env["SIFMAN_SITE_STORES"] = tmp_path / "site"
    assert report(sifman, "--log", "messages", "--dir", "modules") == [
        ("busy/1", names["busy"], 2, 101, 100),
        (None, names["job"], 1, 2, 1),
        ("idle/1", names["idle"], 0, 0, 0),
        (None, names["spare"], 0, 0, 0),
    ]
    table = sifman("site", "usage", "--log", "messages", "--since", "100d").stdout.splitlines()
    assert table[3].split() == ["idle/1", "1", "1", "0", day(91), names["idle"]]


@pytest.mark.huge
def test_the_other_platforms_of_a_module_get_no_row_of_their_own(sifman, front):
    other = "arm64" if HOST == "amd64" else "amd64"
    name = front.push("nvcr.io/use/both:1", Index([marked("own"), marked("other", architecture=other)]))
    top = f'store = "site"\nmodule_dir = "modules"\nplatforms = ["{HOST}", "{other}"]\n'
    sifman("site", "apply", sifman.write(sifman.home / "site.toml", f'{top}[modules.both]\nimage = "{name}"'))
    sifman.write(sifman.home / "messages", log_line(1, module="both/1", digest=marked("own").digest))
    sifman.env["SIFMAN_SITE_STORES"] = sifman.home / "site"
    assert report(sifman, "--log", "messages", "--dir", "modules") == [("both/1", name, 1, 1, 0)]


def test_junk_in_the_folder_is_passed_over(sifman, folder, tmp_path):
    def named(number, when=None):
        return folder / f"1/{when or day()}.{number:016x}"

    named(0).write_text(kind("good\x1b[2J") + "\n\n\n")
    for number, junk in enumerate(["", "\n", "[]\n", "[" * 60000 + "\n", kind(7) + "\n", kind(job=3) + "\n"], 1):
        named(number).write_text(junk)
    named(10).write_bytes(b"\xff\xfe\0\n")
    named(11).symlink_to(named(0))
    os.mkfifo(named(12))
    named(13).mkdir()
    named(14).write_text(kind() + "\n")
    os.truncate(named(14), 1 << 40)
    for when in ("9999-01-01", "2026-13-45", day(91)):
        named(15, when).write_text(kind() + "\n")
    os.mkfifo(folder / "2")
    (folder / "3").symlink_to("1")
    (folder / os.fsdecode(b"\xff")).touch()
    done = sifman("site", "usage")
    assert [line.split() for line in done.stdout.splitlines()[1:]] == [["-", "1", "3", "0", day(), "good\\x1b[2J"]]
    assert done.stderr == ""


def test_one_user_cannot_make_the_report_read_without_end(folder, monkeypatch, caplog):
    monkeypatch.setattr(usage_records, "_MOST_ENTRIES_OF_A_USER", 3)
    for number in range(5):
        (folder / f"1/{day()}.{number:016x}").write_text(kind() + "\n")
    assert len(list(usage_records.read_folder(folder, date.min))) == 3
    assert "only 3 of the files" in caplog.text


def test_the_journals_sender_outranks_what_a_line_claims(sifman):
    entries = [json.dumps({"MESSAGE": log_line(uid), "_UID": "5"}) for uid in (1, 2, 3)]
    junk = ["x" * 200_000, "{usage day=", log_line(9, starts=10**8), log_line(9)[:-5], "\udcff usage day="]
    assert report(sifman, "--log", "-", input=os.fsencode("\n".join([*junk, *entries]))) == [(None, "a:1", 1, 3, 0)]


@pytest.mark.parametrize(
    ("env", "code", "remedy"),
    [
        ({}, "missing-option", "config set --site usage_dir"),
        ({"SIFMAN_USAGE": "syslog"}, "missing-option", "--log -"),
        ({"SIFMAN_USAGE_DIR": "gone"}, "no-such-file", "install -d -m 3773"),
    ],
)
def test_without_records_the_report_says_how_to_get_them(sifman, env, code, remedy):
    assert remedy in sifman("site", "usage", env=env, status=1, code=code).stderr
