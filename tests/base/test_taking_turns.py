"""Commands that read, change and write the same files lose nothing when they run at once."""

import json
import os
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import sifman as api
from sifman import SifmanError
from sifman.base import files, settings_file
from sifman.base.oci import no_progress
from sifman.base.project import require_project
from sifman.base.settings import load_settings, user_file
from sifman.cluster import kernels, modules, workflow_links
from sifman.images import import_sif, lock, store_setup
from sifman.images.verify import verify_images
from sifman.launch.request import WrapperDefaults
from sifman.registry.authfile import Credential, own_authfile, store_login
from sifman.store.store import Store
from tests.lab.images import marked
from tests.lab.sessions import PULL, new_session
from tests.lab.trees import make_sif


@pytest.fixture
def together(monkeypatch):
    """Return a function that calls another for several arguments at once, on a busy cluster's slow file system."""

    def run(function, arguments):
        flush, start = files.flush, threading.Barrier(len(arguments))

        def call_with_the_others(argument):
            start.wait(30)
            return function(argument)

        def flush_slowly(file):
            time.sleep(0.03)
            return flush(file)

        with monkeypatch.context() as patch, ThreadPoolExecutor(len(arguments)) as pool:
            patch.setattr(files, "flush", flush_slowly)
            return list(pool.map(call_with_the_others, arguments))

    return run


@pytest.fixture
def images(registry):
    return [api.pull(registry.push(f"test/turns:{number}", marked(str(number)))).name for number in range(3)]


def held():
    return {image.digest for image in api.ls() if image.holds}


def pinned_in(*paths):
    return {digest for path in paths for digest in re.findall(r"@(sha256:[0-9a-f]{64})", path.read_text())}


def test_a_module_is_of_one_image_and_holds_it(together, images, home):
    options = {"name": "tool/1", "folder": home / "m", "commands": (), "syntax": "tcl", "defaults": WrapperDefaults()}
    together(lambda image: modules.add_module(image, new_session(), PULL, **options), images)
    written = [path for path in (home / "m").rglob("*") if path.is_file()]
    assert len(written) == 4
    assert pinned_in(*written) == held()
    assert len(held()) == 1


def test_a_kernel_is_of_one_image_and_holds_it(together, images, home, monkeypatch):
    monkeypatch.setattr(kernels, "_ipykernel_version", lambda *arguments: (6, 29))
    options = {"name": "one", "title": None, "folder": home / "k", "defaults": WrapperDefaults()}
    together(lambda image: kernels.add_kernel(image, new_session(), PULL, **options), images)
    assert pinned_in(home / "k/one/start", home / "k/one/kernel.json") == held()
    assert len(held()) == 1


def test_every_setting_is_kept(together):
    values = {"timeout": "5", "jobs": "3", "gpu": "never"}
    together(lambda key: settings_file.set_setting(user_file(os.environ), key, [values[key]]), list(values))
    assert {key: str(getattr(load_settings(os.environ), key)) for key in values} == values


def test_every_login_is_kept(together):
    hosts = ["a.example.org", "b.example.org", "c.example.org"]
    together(lambda host: store_login(host, Credential("me", "secret", "the test"), os.environ), hosts)
    assert sorted(json.loads(own_authfile(os.environ).read_text())["auths"]) == hosts


def test_every_rule_of_a_store_is_kept(together, store):
    unchanged = {"group": None, "site": False, "quota": None, "grace": None, "reuse": None}
    together(
        lambda rule: store_setup.init_store(store, **unchanged | rule), [{"quota": 5}, {"grace": 7}, {"reuse": True}]
    )
    config = Store(store).config
    assert (config.quota, config.grace, config.reuse) == (5, 7, True)


def test_every_update_of_a_lock_file_is_kept(together, registry, tmp_path):
    names = {name: registry.push(f"test/locked:{name}", marked("old")) for name in "abc"}
    (tmp_path / "sifman.toml").write_text("[images]\n" + "".join(f'{name} = "{names[name]}"\n' for name in names))
    lock.lock_images(require_project(), new_session())
    for name in names:
        registry.push(f"test/locked:{name}", marked("new"))
    together(lambda name: lock.lock_images(require_project(), new_session(), renewed=[name]), list(names))
    assert (tmp_path / "sifman.lock").read_text().count(marked("new").digest) == 3


def test_a_link_holds_the_image_that_it_leads_to(together, registry, home):
    """Nextflow gives these three the same file name."""
    names = [api.pull(registry.push(name, marked(name))).name for name in ("a/b-c/d:1", "a-b/c/d:1", "a/b/c-d:1")]
    options = {"tool": "nextflow", "folder": home}
    (link,) = set(together(lambda name: workflow_links.link_image(name, new_session(), PULL, **options), names))
    assert held() == {link.resolve().parent.name.replace("-", ":")}


def test_two_files_of_one_name_do_not_both_get_the_alias(together, tmp_path):
    def import_from(folder):
        try:
            return import_sif.import_file(folder / "x.sif", new_session(), no_progress).name
        except SifmanError as error:
            assert "imported/x" in str(error)
            return error.code

    for name in "ab":
        (tmp_path / name).mkdir()
        make_sif(marked(name), tmp_path / name / "x.sif")
    outcomes = together(import_from, [tmp_path / "a", tmp_path / "b"])
    assert sorted(outcomes) == ["imported/x", "name-taken"]


@pytest.mark.parametrize("repair", [False, True])
def test_verify_raises_no_alarm_about_an_image_that_is_removed_meanwhile(images, repair):
    reports = verify_images((), new_session(), PULL, repair=repair)
    first = next(reports)
    removed, other = (name for name in images if name != first.name)
    api.rm(removed)
    assert [(report.name, report.status) for report in reports] == [(other, "ok")]
    assert len(api.ls()) == 2
