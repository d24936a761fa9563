import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.lab.front import proxy
from tests.lab.registry import distribution, free_port
from tests.lab.runtimes import Runtime
from tests.lab.tools import APPTAINER, RUNTIMES

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

_KEPT = ("PATH", "CI", "LANG", "LAB_TOOLS", "LD_LIBRARY_PATH", "PYTEST_")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Every test starts with an empty home, no settings, and a proxy that leads nowhere."""
    for name in list(os.environ):
        if not name.startswith(_KEPT):
            monkeypatch.delenv(name)
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("SIFMAN_SITE_CONFIG", os.devnull)
    for name in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    return tmp_path / "home"


@pytest.fixture
def store(home):
    return home / ".local/share/sifman"


@pytest.fixture(scope="session")
def open_folder():
    """A folder that every account can enter; pytest's own are private."""
    folder = Path(tempfile.mkdtemp(prefix="sifman-test-", dir="/var/tmp"))
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    with distribution(tmp_path_factory.mktemp("registry")) as started:
        yield started


@pytest.fixture(scope="session")
def _front(registry, open_folder):
    with proxy(registry, open_folder) as started:
        yield started


@pytest.fixture
def front(_front, home, monkeypatch):
    """nvcr.io and Docker Hub, under their real names."""
    _front.reset()
    monkeypatch.setenv("https_proxy", _front.url)
    monkeypatch.setenv("SSL_CERT_FILE", str(_front.ca_file))
    return _front


@pytest.fixture
def apptainer():
    return Runtime(APPTAINER)


@pytest.fixture(params=RUNTIMES)
def runtime(request):
    return Runtime(request.param)
