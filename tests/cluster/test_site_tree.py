"""`sifman site apply`: a store and its modules from one file."""

import itertools
import json
import os
import re
import shutil
import stat
import subprocess
import sys
import time
import uuid
from types import SimpleNamespace

import pytest

import sifman as api
from sifman.cluster.module_records import reread
from sifman.cluster.modules import add_module, remove_module
from sifman.cluster.site import applying
from sifman.cluster.site.file import read_site_file
from sifman.container.partitions import Partition, record_pool
from sifman.gpu.node_info import GpuDevice, NodeInfo
from sifman.images import gc
from sifman.images.store_setup import init_store
from sifman.images.withdraw import restore_image, withdraw_image
from sifman.launch.request import WrapperDefaults
from sifman.store.store import Store
from tests.lab import software
from tests.lab.cosign import Signer
from tests.lab.crashes import interrupt, kill_before_write
from tests.lab.errors import fails
from tests.lab.images import HOST, Image, Index, file, layer, marked
from tests.lab.modules import shell_with
from tests.lab.sessions import PULL, new_session
from tests.lab.trees import mark_in

OTHER = "arm64" if HOST == "amd64" else "amd64"
DAY = 86400


class Site:
    """A site file in a folder, and a repository of its own on the stand-in for nvcr.io."""

    def __init__(self, folder, front):
        self.folder, self.front = folder, front
        self.file, self.store, self.modules = folder / "site.toml", folder / "sw/store", folder / "sw/modules"
        self.repository = f"nvcr.io/site/{uuid.uuid4().hex}"
        self.errors = []

    def publish(self, *tags, image=None):
        for tag in tags:
            self.front.push(f"{self.repository}:{tag}", image or marked(tag))

    def describe(self, text):
        self.file.write_text(f'store = "sw/store"\nmodule_dir = "sw/modules"\n{text}'.replace("REPO", self.repository))

    def apply(self, *, dry_run=False):
        site, self.errors = read_site_file(self.file, os.environ), []
        changes = applying.apply_site_file(
            site, os.environ, PULL, lambda _, it: self.errors.append(it), dry_run=dry_run
        )
        return [f"{change.action} {change.module or ''}".strip() for change in changes]

    def apply_after_dry_run(self):
        before = self.snapshot()
        announced = self.apply(dry_run=True)
        assert self.snapshot() == before
        assert self.apply() == announced
        return announced

    def snapshot(self):
        files = (path for path in (self.folder / "sw").rglob("*") if not path.is_dir())
        return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in files}

    def image_of(self, module, platform=None):
        """What a module's wrapper would start, found as the wrapper finds it and with no network."""
        wrapper = next((self.modules / ".sifman" / module.replace("/", "@") / "bin").glob("*-exec")).read_text()
        pinned = re.search(r'"image": "(.*?)"', wrapper)[1]
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SIFMAN_SITE_STORES", str(self.store))
            return mark_in(api.path(pinned, platform=platform))

    def load(self, module, system="lmod"):
        """The loaded modules, and what loading says."""
        script = f'{shell_with(system)}; module use "$0" && module load {module} && echo $LOADEDMODULES'
        done = subprocess.run(["bash", "-c", script, self.modules], capture_output=True, text=True, check=False)
        return done.stdout.strip(), done.stderr.strip()


@pytest.fixture
def site(tmp_path, front):
    return Site(tmp_path, front)


@pytest.fixture
def days_pass(monkeypatch):
    """Moves the clock by which modules expire, or that of another module."""
    return lambda days, module=applying: monkeypatch.setattr(
        module, "time", SimpleNamespace(time=lambda: time.time() + days * DAY)
    )


NEWEST_TWO = '[modules.tool]\nimage = "REPO:?.?"\nkeep = 2\n'


def test_a_version_is_added_moved_retired_and_removed_and_then_its_image_goes(site, front, days_pass):
    site.publish("1.0", "1.1", "1.2", "latest")
    site.describe(NEWEST_TWO)
    assert site.apply_after_dry_run() == ["added tool/1.2", "added tool/1.1", "default tool/1.2"]

    before, front.requests = site.snapshot(), []
    assert (site.apply(), site.snapshot()) == ([], before)
    asked = {(it.method, it.path.split("/")[-2]) for it in front.requests if it.path.startswith("/v2/")}
    assert asked == {("GET", "tags"), ("HEAD", "manifests")}

    site.publish("1.3")
    site.publish("1.2", image=marked("mended"))
    assert site.apply_after_dry_run() == ["added tool/1.3", "moved tool/1.2", "default tool/1.3", "retired tool/1.1"]
    assert [site.image_of(f"tool/{tag}") for tag in ("1.1", "1.2", "1.3")] == ["1.1", "mended", "1.3"]
    days_pass(13)
    assert site.apply() == []
    days_pass(15)
    assert site.apply_after_dry_run() == ["removed tool/1.1"]
    days_pass(15, gc)
    assert site.apply_after_dry_run() == ["deleted", "deleted"]
    assert sorted(mark_in(path) for path in site.store.glob("images/*/image.sif")) == ["1.3", "mended"]
    assert sorted(path.name for path in (site.modules / "tool").iterdir()) == [".modulerc", "1.2", "1.3"]
    assert sorted(path.name for path in (site.modules / ".sifman").iterdir()) == ["tool@1.2", "tool@1.3"]


@pytest.mark.huge
@pytest.mark.parametrize("system", ["lmod", "tcl"])
def test_module_systems_take_the_default_and_show_a_retirement(site, system):
    site.publish("1.9", "1.10", "2.0rc1")
    site.describe('[modules."a/b.c/tool"]\nimage = "REPO:*"\nkeep = 3\nshpc = true')
    site.apply()
    assert site.load("a/b.c/tool", system) == ("a/b.c/tool/1.10", "")
    assert site.load("a/b.c/tool/1.9/module", system) == ("a/b.c/tool/1.9", "")

    site.describe('[modules."a/b.c/tool"]\nimage = "REPO:2*"\ndefault = "1.9"')
    assert sorted(site.apply())[:2] == ["default a/b.c/tool/1.9", "retired a/b.c/tool/1.10"]
    assert site.load("a/b.c/tool", system) == ("a/b.c/tool/1.9", "")
    loaded, warning = site.load("a/b.c/tool/1.10", system)
    assert (loaded, "is retired" in warning, "use a/b.c/tool/1.9" in " ".join(warning.split())) == (
        "a/b.c/tool/1.10",
        True,
        True,
    )

    site.describe('[modules."a/b.c/tool"]\nimage = "REPO:1.10"')
    assert "restored a/b.c/tool/1.10" in site.apply()
    assert site.load("a/b.c/tool", system) == ("a/b.c/tool/1.10", "")


@pytest.mark.huge
def test_a_whole_entry_leaves_and_other_peoples_modules_stay(site, days_pass, sifman):
    site.publish("1.0", "9")
    site.describe(NEWEST_TWO)
    site.apply()
    sifman(
        "module", "add", f"{site.repository}:9", "--name=own/1", "--dir", site.modules, env={"SIFMAN_STORE": site.store}
    )
    for verb in (["rm", "tool/1.0"], ["refresh", "tool/1.0"], ["add", f"{site.repository}:9", "--name=tool/1.0"]):
        sifman("module", *verb, "--dir", site.modules, status=1, code="foreign-file")
    site.describe("")
    assert site.apply() == ["retired tool/1.0"]
    days_pass(15)
    assert site.apply()[0] == "removed tool/1.0"
    assert sorted(path.name for path in site.modules.iterdir()) == [".sifman", "own"]


def test_a_failure_stops_no_other_entry_and_retires_nothing(site, front):
    site.publish("1.0", "1.1")
    site.describe(NEWEST_TWO)
    site.apply()
    broken = marked("broken")
    site.publish("1.2", image=broken)
    front.tamper = lambda request, reply: (
        setattr(reply, "status", 404) if request.is_download_of(broken.layers[0].digest) else None
    )
    site.describe(
        f'[modules.gone]\nimage = "REPO"\ntags = ["7", "1.0"]\n{NEWEST_TWO}[modules.last]\nimage = "REPO:1.1"'
    )
    expected = [
        "failed gone",
        "added gone/1.0",
        "default gone/1.0",
        "failed tool/1.2",
        "added last/1.1",
        "default last/1.1",
    ]
    assert site.apply() == expected
    front.blocked.add("nvcr.io")
    assert site.apply() == ["failed gone", "failed tool", "failed last"]
    assert site.image_of("tool/1.0") == "1.0"


@pytest.mark.parametrize("tags", ['tags = ["?.?"]\nkeep = 2', 'tags = ["1.0", "1.1", "1.2"]'])
def test_a_withdrawn_version_makes_way_until_that_is_undone(site, front, days_pass, monkeypatch, tags):
    site.publish("1.0", "1.1")
    site.publish("1.2", image=Index([marked("bad")]))
    site.describe(f'[modules.tool]\nimage = "REPO"\n{tags}')
    site.apply()
    monkeypatch.setenv("SIFMAN_STORE", str(site.store))
    withdraw_image(f"{site.repository}:1.2", "a fault", new_session(), all_platforms=True)
    assert site.apply_after_dry_run()[-2:] == ["default tool/1.1", "retired tool/1.2"]
    assert site.image_of("tool/1.0") == "1.0"
    days_pass(15)
    assert site.apply() == ["removed tool/1.2"]
    days_pass(15, gc)
    assert (site.apply(), site.apply()) == (["deleted"], [])
    front.requests = []
    assert (site.apply(), front.manifest_gets()) == ([], [])
    restore_image(f"{site.repository}:1.2", new_session(), all_platforms=True)
    assert site.apply()[:2] == ["added tool/1.2", "default tool/1.2"]


@pytest.mark.huge
def test_a_new_rule_for_signatures_reaches_the_installed_versions(site, registry, tmp_path, monkeypatch):
    signed, signer = marked("signed"), Signer.new(tmp_path / "keys")
    site.publish("1.0")
    site.publish("1.1", image=signed)
    signer.sign(registry, f"{site.repository}:1.1", signed.digest)
    site.describe(NEWEST_TWO)
    site.apply()
    (tmp_path / "config.toml").touch()
    (tmp_path / "policy.toml").write_text(f'[signatures]\n"nvcr.io" = "{signer.key}"')
    monkeypatch.setenv("SIFMAN_SITE_CONFIG", str(tmp_path / "config.toml"))
    assert (site.apply(), site.errors[0].code) == (["rewritten tool/1.1", "failed tool/1.0"], "not-signed")
    monkeypatch.setenv("SIFMAN_OFFLINE", "1")
    assert site.image_of("tool/1.1") == "signed"


def test_somebodys_store_is_not_opened_and_their_module_not_replaced(site, monkeypatch):
    site.publish("1")
    site.describe('[modules.tool]\nimage = "REPO:1"')
    site.store.mkdir(0o700, parents=True)
    monkeypatch.setenv("SIFMAN_STORE", str(site.store))
    where = {"name": "tool/1", "folder": str(site.modules), "commands": (), "syntax": "tcl"}
    own = add_module(f"{site.repository}:1", new_session(), PULL, **where, defaults=WrapperDefaults(env={"A": "b"}))
    for dry_run in (True, False):
        with fails("not-a-site-store", site.store):
            site.apply(dry_run=dry_run)
    assert site.store.stat().st_mode & 0o777 == 0o700

    init_store(str(site.store), group=None, site=True, quota=None, grace=None, reuse=None)
    assert (site.apply_after_dry_run(), site.errors[0].code) == (["failed tool/1"], "foreign-file")
    assert reread(own).extras.env == {"A": "b"}
    remove_module("tool/1", str(site.modules), new_session())
    assert site.apply() == ["added tool/1", "default tool/1"]


@pytest.mark.huge
def test_one_tree_serves_several_platforms(site, caplog):
    site.publish("2", image=Index([marked("own"), marked("other", architecture=OTHER)]))
    site.publish("1")
    site.describe(f'platforms = ["{OTHER}", "linux/{HOST}"]\n[modules.tool]\nimage = "REPO:?"\nkeep = 2')
    assert site.apply_after_dry_run() == ["added tool/2", "added tool/1", "default tool/2"]
    assert [site.image_of("tool/2"), site.image_of("tool/2", OTHER), site.image_of("tool/1")] == ["own", "other", "1"]
    assert f"no image for linux/{OTHER}" in caplog.text
    assert site.apply() == []


@pytest.mark.huge
def test_only_tags_that_run_on_the_partitions_count(site, front):
    for tag, cuda in {"1": "11.4.0", "2": "12.2.0", "3": "13.0.0"}.items():
        site.publish(tag, image=Image([layer(file("which", tag))], {"Env": [f"CUDA_VERSION={cuda}"]}))
    site.describe('[modules.all]\nimage = "REPO:?"\nfits = true\n[modules.new]\nimage = "REPO:?"\nfits = ["new"]')
    assert (site.apply(), [error.code for error in site.errors]) == (["failed all", "failed new"], ["not-surveyed"] * 2)

    card = (GpuDevice(name="GeForce RTX 3090", capability="8.6"),)
    machines = {
        "old": NodeInfo(HOST, "470.57.02", card),
        "new": NodeInfo(HOST, "535.104.05", card),
        "cpu": NodeInfo(HOST, ""),
    }
    record_pool(
        Store(site.store), [Partition(name, "htcondor", "", it, int(time.time())) for name, it in machines.items()]
    )
    assert site.apply() == ["added all/1", "default all/1", "added new/2", "default new/2"]
    front.requests = []
    assert (site.apply(), front.manifest_gets()) == ([], [])


@pytest.mark.huge
def test_what_was_removed_or_changed_in_the_file_is_written_again(site):
    site.publish("1.0")
    site.describe(NEWEST_TWO)
    site.apply()
    damages = [
        (site.modules / "tool/1.0").unlink,
        (site.modules / ".sifman/tool@1.0/bin/tool-exec").unlink,
        lambda: shutil.rmtree(next((site.store / "images").iterdir())),
        lambda: site.describe(NEWEST_TWO + 'env = { A = "1" }'),
    ]
    for damage in damages:
        damage()
        assert (site.apply(), site.image_of("tool/1.0"), site.apply()) == (["rewritten tool/1.0"], "1.0", [])
    (site.modules / "tool/1.0").write_text("#%Module\n# mine\n")
    assert (site.apply_after_dry_run(), site.errors[0].code) == (["failed tool/1.0"], "foreign-file")


@pytest.mark.huge
def test_pinned_imported_built_and_private_images(site, front, sifman, monkeypatch):
    first = marked("first")
    site.publish("1", image=first)
    site.publish("1", image=marked("second"))
    sifman("pull", "-o", "x.sif", f"{site.repository}:1")
    init_store(str(site.store), group=None, site=True, quota=None, grace=None, reuse=None)
    for name in ("nvcr.io/never/pushed:5", "ours/solver:2"):
        sifman("import", "x.sif", "--name", name, env={"SIFMAN_STORE": site.store})
    private = front.push("nvcr.io/private/licensed:1", marked("licensed"))
    monkeypatch.setenv("NGC_API_KEY", "nvapi-s3cret")
    images = {
        "pinned": f"REPO:1@{first.digest}",
        "old": "nvcr.io/never/pushed:5",
        "ours": "ours/solver:2",
        "paid": private,
    }
    text = "".join(f'[modules.{name}]\nimage = "{image}"\n' for name, image in images.items())
    site.describe(text)
    assert [line for line in site.apply() if "default" not in line] == [
        "added pinned/1",
        "added old/5",
        "added ours/2",
        "failed paid/1",
    ]
    assert site.errors[0].code == "private-image"
    site.describe(text + "share = true")
    assert (site.apply(), site.apply()) == (["added paid/1", "default paid/1"], [])
    assert [site.image_of(name) for name in ("pinned/1", "old/5", "ours/2", "paid/1")] == [
        "first",
        "second",
        "second",
        "licensed",
    ]
    sifman("site", "withdraw", "ours/solver:2", "--reason=a fault", env={"SIFMAN_STORE": site.store})
    assert (site.apply(), site.errors[0].code) == (["failed old", "failed ours"], "image-withdrawn")


@pytest.mark.huge
def test_commands_are_renamed_carry_arguments_and_run_for_another_user_whatever_the_umask(people, user, front, outside):
    admin = people("sifman2")
    site = Site(admin.folder(outside / "admin"), front)
    site.publish("1", image=Image([software.busybox()], {"Entrypoint": ["echo", "entered"]}))
    commands = '["cat", "lacking", { say = "/bin/echo \'a  $b\'", "say.2" = ["echo", "2"] }]'
    site.describe(f'[modules.tool]\nimage = "REPO:1"\ncommands = {commands}\nenv = {{ A = "x" }}\nshpc = true')
    admin.umask = 0o077
    applied = admin("site", "apply", "--json", site.file)
    assert ([change["action"] for change in json.loads(applied.stdout)], "no command lacking" in applied.stderr) == (
        ["added", "default"],
        True,
    )
    closed = [path for path in (site.folder / "sw").rglob("*") if not path.stat().st_mode & stat.S_IROTH]
    assert closed == []

    user.env |= {"SIFMAN_OFFLINE": "1", "SIFMAN_SITE_STORES": site.store}
    lines = f"say c; say.2; tool-run x; tool-exec sh -c 'echo $A'; sifman run {site.repository}:1 echo by tag"
    shown = user.shell(f"{shell_with('lmod')}; module use {site.modules}; module load tool; {lines}").stdout
    assert shown.splitlines() == ["a  $b c", "2", "entered x", "x", "by tag"]
    site.describe('[modules.tool]\nimage = "REPO:2"')
    assert "tool: " in admin("site", "apply", site.file, status=1).stderr


@pytest.mark.huge
def test_a_kill_at_any_moment_leaves_every_module_working(site, days_pass, monkeypatch, tmp_path):
    site.publish("1.0", "1.1", "1.2")
    site.describe(NEWEST_TWO.replace("2", "3"))
    site.apply()
    site.describe(NEWEST_TWO)
    site.apply()
    days_pass(15)
    site.publish("1.3")
    site.publish("1.2", image=marked("mended"))
    interpreter = applying.find_interpreter(os.environ)
    monkeypatch.setattr(applying, "find_interpreter", lambda _: interpreter)  # it would take most of the time
    shutil.copytree(tmp_path / "sw", tmp_path / "start")

    def modules():
        names = sorted(f"tool/{path.name}" for path in (site.modules / "tool").glob("[0-9]*"))
        assert re.search(r"module-version (\S+)", (site.modules / "tool/.modulerc").read_text())[1] in names
        return {name: site.image_of(name) for name in names}

    for step in itertools.count(0, 7):
        shutil.rmtree(tmp_path / "sw")
        shutil.copytree(tmp_path / "start", tmp_path / "sw")
        if not (child := os.fork()):
            try:
                kill_before_write(step)
                site.apply()
            finally:
                os._exit(0)
        was_killed = os.waitpid(child, 0)[1] != 0
        assert modules().keys() >= {"tool/1.1", "tool/1.2"}, step
        site.apply()
        assert (modules(), site.errors, site.apply()) == (
            {"tool/1.1": "1.1", "tool/1.2": "mended", "tool/1.3": "1.3"},
            [],
            [],
        ), step
        assert "retired" in (site.modules / "tool/1.1").read_text(), step
        if not was_killed:
            break
    assert step > 100


@pytest.mark.huge
def test_a_full_disk_is_named_and_the_next_run_makes_the_whole_tree(site, sifman, tmp_path):
    site.publish("1.0")
    text = f'store = "store"\nmodule_dir = "sw/modules"\n[modules.tool]\nimage = "{site.repository}:1.0"\n'
    sifman.write(tmp_path / "start/site.toml", text)
    assert interrupt(sifman, "blocks", tmp_path, "site apply site.toml", "--thorough", "--every=2") > 0


def test_a_version_that_moves_to_another_repository_loses_its_old_name_even_after_a_kill(site, front):
    site.publish("1.0")
    site.describe(NEWEST_TWO)
    site.apply()
    front.push(f"{site.repository}-moved:1.0", marked("moved"))
    site.describe(NEWEST_TWO.replace("REPO", "REPO-moved"))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Store, "remove_name", lambda *_: sys.exit("killed"))
        site.apply()
    site.apply()
    assert [record.name for record in Store(site.store).names.all()] == [f"{site.repository}-moved:1.0"]


@pytest.mark.huge
def test_two_first_runs_at_once_install_each_version_once(site, sifman):
    site.publish("1.0", "1.1")
    site.describe(NEWEST_TWO)
    runs = [sifman.start(*sifman.program, "site", "apply", site.file, text=True) for _ in range(2)]
    printed = [run.communicate(timeout=120) for run in runs]
    assert [run.returncode for run in runs] == [0, 0], printed
    assert sorted(out.count("added") for out, _ in printed) == [0, 2]
    assert (site.image_of("tool/1.0"), site.image_of("tool/1.1"), site.apply()) == ("1.0", "1.1", [])


def test_a_withdrawal_in_the_middle_of_a_run_is_followed_by_the_next_run(site, monkeypatch):
    site.publish("1.0", "1.1")
    site.describe(NEWEST_TWO)
    changes = applying.apply_site_file(read_site_file(site.file, os.environ), os.environ, PULL, print, dry_run=False)
    assert next(changes).module == "tool/1.1"
    monkeypatch.setenv("SIFMAN_STORE", str(site.store))
    withdraw_image(f"{site.repository}:1.1", "faulty", new_session(), all_platforms=True)
    assert "failed" not in [change.action for change in changes]
    assert site.apply() == ["default tool/1.0", "retired tool/1.1"]


@pytest.mark.parametrize(
    ("text", "fact"),
    [
        ('[modules.a]\nimage = "x"\nkep = 3', "'keep'"),
        ('[modules.a]\nimage = "x"\nkeep = "3"', "'keep'"),
        ('[modules.a]\nimage = "x"\nkeep = 0', "'keep'"),
        ('[modules.python3.9]\nimage = "x"', "[modules.python3]"),
        ('[modules."a b"]\nimage = "x"', "a b"),
        ('[modules]\na = "x"', "[modules.a]"),
        ('[modules.a]\nimage = "x"\ndefault = 1.10', "'default'"),
        ('[modules.a]\nimage = "x"\nplatforms = ["vax"]', "vax"),
        ('[modules.a]\nimage = "x"\ncommands = ["a", "/bin/a"]', "two commands"),
        ('[modules.a]\nimage = "x"\ncommands = { "../a" = "a" }', "../a"),
        ('[modules.a]\nimage = "x"\ncommands = { a = "b \'c" }', "quote"),
        ('[modules.a]\nimage = "x"\nbinds = ["$NOWHERE"]', "NOWHERE"),
        ('[module.a]\nimage = "x"', "'modules'"),
    ],
)
def test_a_faulty_file_is_refused_whole(tmp_path, text, fact):
    (tmp_path / "site.toml").write_text(f'store = "s"\nmodule_dir = "m"\n{text}')
    with fails("invalid-site-file", "site.toml", fact):
        read_site_file(tmp_path / "site.toml", os.environ)


# shpc's files.

CONTAINER_YAML = """\
docker: quay.io/biocontainers/reader
maintainer: somebody
description: reads things
latest:
  1.9: sha256:aa
tags:
  1.9: sha256:aa
  1.10: sha256:bb
overrides:
  1.10: aliases/1.10.yaml
env:
  DEPTH: 3
aliases:
  reader: /usr/local/bin/reader
  reader.quiet: /usr/local/bin/reader --quiet "a b"
  '[': /usr/bin/[
"""


@pytest.mark.huge
def test_shpcs_files_become_entries(sifman, home):
    sifman.write(home / "registry/reader/container.yaml", CONTAINER_YAML)
    sifman.write(
        home / "registry/reader/aliases/1.10.yaml", "aliases:\n- {name: new, command: new, singularity_options: -c}"
    )
    sifman.write(
        home / "registry/python/container.yaml", "docker: python\ntags: {3.12-slim: x}\nlatest: {3.12-slim: x}"
    )
    sifman.write(home / "registry/zz/container.yaml", "path: local.sif")
    imported = sifman("site", "import", "registry", status=1, code="invalid-shpc-file")
    assert ["'['" in imported.stderr, "'-c'" in imported.stderr] == [True, True]
    (home / "site.toml").write_text(f'store = "s"\nmodule_dir = "m"\n{imported.stdout}')
    python, reader = read_site_file(home / "site.toml", os.environ).entries
    assert (python.name, python.image, python.tags) == ("python", "docker.io/library/python", ("3.12-slim",))
    assert (reader.name, reader.tags, reader.default) == ("quay.io/biocontainers/reader", ("1.10", "1.9"), "1.9")
    assert (reader.options.env, reader.options.is_from_shpc) == ({"DEPTH": "3"}, True)
    program = "/usr/local/bin/reader"
    assert reader.options.commands == {"reader": [program], "reader.quiet": [program, "--quiet", "a b"], "new": ["new"]}

    sifman.write(home / "modules/quay.io/biocontainers/reader/1.9/module.lua", "")
    installed = sifman("site", "import", "--installed=modules", "registry").stdout
    assert ['tags = ["1.9"]' in installed, "python" in installed] == [True, False]
