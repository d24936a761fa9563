"""Freezing a user's pip packages while pip is at work on them."""

import os

from sifman.base.folders import user_packages_of
from sifman.cluster import frozen_packages
from tests.lab.errors import fails
from tests.lab.sessions import PULL, new_session
from tests.lab.sites import opened


def test_a_job_never_gets_half_of_an_installation(image, monkeypatch):
    local = opened(image)
    site_packages = user_packages_of(local.container.key, os.environ) / "lib/python3.11/site-packages"
    (site_packages / "early-1.dist-info").mkdir(parents=True)
    pack = frozen_packages.add_package_layer

    def pack_while_pip_installs(*arguments, **options):
        (site_packages / "late-1.dist-info").mkdir(exist_ok=True)
        return pack(*arguments, **options)

    monkeypatch.setattr(frozen_packages, "add_package_layer", pack_while_pip_installs)
    with fails("file-changed", "pip"):
        frozen_packages.with_frozen_packages(local, new_session(), PULL)
    assert frozen_packages.with_frozen_packages(local, new_session(), PULL).layer
