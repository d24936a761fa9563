"""A site with a folder for its settings and its policy, and a store. No test touches the machine's /etc/sifman."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest

from sifman.base import policy_file
from sifman.base.oci import no_progress
from sifman.images.aliases import point_alias
from sifman.images.ingest import add_file
from sifman.images.local import open_local
from sifman.images.store_setup import init_store
from sifman.store.records import HistoryEntry
from tests.lab.sessions import PULL, new_session


class Site:
    """Sets the test's own environment, which the programs that it starts inherit."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.store = folder, folder / "store"
        self.policy_file = folder / "policy.toml"
        self.system_policy_file = folder / "etc/policy.toml"
        """It stands for /etc/sifman/policy.toml, but only within the test's own process."""
        self.system_policy_file.parent.mkdir(parents=True)
        self._monkeypatch = monkeypatch
        init_store(str(self.store), group=None, site=True, quota=None, grace=None, reuse=None)
        (folder / "config.toml").write_text('site_stores = ["store"]\n')
        monkeypatch.setenv("SIFMAN_SITE_CONFIG", str(folder / "config.toml"))
        monkeypatch.setattr(policy_file, "SYSTEM_FOLDER", self.system_policy_file.parent)

    def rules(self, *lines):
        self.policy_file.write_text("".join(f"{line}\n" for line in lines))

    def allow(self, *places):
        self.rules(f"allow = {list(map(os.fspath, places))}")

    def require_signature(self, scope, *keys):
        self.rules("[signatures]", f'"{scope}" = {list(map(os.fspath, keys))}')

    @contextmanager
    def administered(self):
        """Within this, sifman writes to the site's store."""
        with self._monkeypatch.context() as patch:
            patch.setenv("SIFMAN_STORE", str(self.store))
            yield


def opened(image, platform=None):
    """Do what every start does first."""
    return open_local(image, new_session(platform), PULL)


def adopt(file, *, alias=None, name=None, resolved=None):
    """Store a file as `import` does, perhaps under the name and the digest that a registry has. Return its digest."""
    session = new_session()
    store, platform = session.stores.writable, str(session.platform)
    image = add_file(store, Path(file).absolute(), session, no_progress)
    digest = image.record.digest
    if alias:
        point_alias(alias, image, "", session, "import")
    if name:
        store.point(name, platform, HistoryEntry(digest, resolved or digest, action="import"))
        store.record_index(resolved or digest, platform, digest)
    return digest


@pytest.fixture
def site(home, tmp_path, monkeypatch):
    return Site(tmp_path / "site", monkeypatch)
