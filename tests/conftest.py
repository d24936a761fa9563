import os
import shutil
import sys
import tempfile
import zlib
from pathlib import Path

import pytest
import requests
from hypothesis import HealthCheck, settings

from sifman.base.files import remove_tree
from sifman.registry import connections, faults
from tests.lab import installation, software
from tests.lab.condor import condor
from tests.lab.driver import stand_in_driver
from tests.lab.images import Image, layer
from tests.lab.keepers import end_keepers_below
from tests.lab.packages import apt_repository, conda_channel, wheel, with_pip  # noqa: F401
from tests.lab.people import Person, account, need_root
from tests.lab.projects import equip, index, tool, uv_folder  # noqa: F401
from tests.lab.registry import distribution, free_port
from tests.lab.runtimes import Runtime
from tests.lab.slurm import slurm
from tests.lab.tools import APPTAINER, RUNTIMES, TOOLS

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

_QUICK = ("cli/test_voice.py", "images/test_pull.py", "base/test_reference.py", "gpu/test_verdict.py")
_WAYS = ("shared mount", "own mount")
_KEPT = ("PATH", "CI", "LANG", "LAB_TOOLS", "LD_LIBRARY_PATH", "PYTEST_")


def pytest_addoption(parser):
    parser.addoption("--sample", action="store_true", help="thin out the largest tables of cases, to fit into CI")
    parser.addoption("--quick", action="store_true", help="only enough tests to try another Python")


def _is_in_sample(item):
    """A test for all runtimes, or for both ways of mounting, gets one of them, which differs from test to test."""
    lot = zlib.crc32(item.originalname.encode())
    if "crash" in item.fixturenames:
        return any(verb in item.name for verb in ("[pull", "[gc"))
    cases = _cases_of(item)
    runtime, way = list(RUNTIMES)[lot % len(RUNTIMES)], _WAYS[lot // len(RUNTIMES) % len(_WAYS)]
    is_only_way = cases.get("runtime", APPTAINER) != APPTAINER
    is_chosen = cases.get("runtime", runtime) == runtime and (is_only_way or cases.get("way", way) == way)
    return is_chosen and not item.get_closest_marker("huge")


def _cases_of(item):
    return getattr(getattr(item, "callspec", None), "params", {})


def _is_repetition(item):
    """Of the lab's runtimes only one mounts with FUSE, so the others have only one way."""
    cases = _cases_of(item)
    return cases.get("way") == "own mount" and cases.get("runtime", APPTAINER) != APPTAINER


def _sample(items):
    """Of a table whose every case starts sifman as a program, only the last case stays."""
    tables = {}
    for item in filter(_is_in_sample, items):
        is_costly = {"sifman", "people"} & set(item.fixturenames) and "crash" not in item.fixturenames
        tables.setdefault((item.path, item.originalname) if is_costly else item, []).append(item)
    return {cases[-1] for cases in tables.values()}


def _is_quick(item):
    """These load every module, and pull and run. The wheel's tests always use the system's Python."""
    is_slow = {"distributions", "runtime"} & set(item.fixturenames) or item.get_closest_marker("slow")
    return str(item.path).endswith(_QUICK) and not is_slow


def _quick(items):
    return set(filter(_is_quick, items))


def pytest_generate_tests(metafunc):
    """The launch tests run with a shared mount and without."""
    is_about_one_way = metafunc.definition.get_closest_marker("one_way")
    if "way" in metafunc.fixturenames and metafunc.definition.path.parent.name == "launch" and not is_about_one_way:
        metafunc.parametrize("way", _WAYS, indirect=True)


def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if not _is_repetition(item)]
    for option, choose in (("sample", _sample), ("quick", _quick)):
        if config.getoption(option):
            kept = choose(items)
            config.hook.pytest_deselected(items=[item for item in items if item not in kept])
            items[:] = [item for item in items if item in kept]


@pytest.fixture(scope="session")
def _short_bundle(tmp_path_factory):
    """One public authority. No test needs the system's, and loading them takes 0.1 s for each call."""
    end = b"-----END CERTIFICATE-----\n"
    path = tmp_path_factory.mktemp("authorities") / "bundle.pem"
    path.write_bytes(Path(requests.utils.DEFAULT_CA_BUNDLE_PATH).read_bytes().partition(end)[0] + end)
    return str(path)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, _short_bundle):
    """Every test starts with an empty home, no settings, and a proxy that leads nowhere."""
    for name in list(os.environ):
        if not name.startswith(_KEPT):
            monkeypatch.delenv(name)
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("SIFMAN_SITE_CONFIG", "CONTAINERS_REGISTRIES_CONF", "SLURM_CONF"):  # Slurm would ask the DNS for it
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(faults, "FIRST_WAIT_SECONDS", 0.001)
    monkeypatch.setattr(connections, "_SYSTEM_BUNDLES", [_short_bundle])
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
    end_keepers_below(folder)
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    with distribution(tmp_path_factory.mktemp("registry")) as started:
        yield started


@pytest.fixture(scope="session")
def _front(registry, open_folder):
    from tests.lab.front import proxy  # noqa: PLC0415  (the tests for a real card run without its libraries)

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


@pytest.fixture(scope="session")
def distributions(open_folder):
    return installation.build(open_folder)


@pytest.fixture(scope="session")
def installed(distributions, open_folder):
    return installation.install(distributions[1], open_folder / "venv")


@pytest.fixture
def sifman(home):
    """The command line, under the Python and the account that run the tests, with Apptainer on PATH."""
    path = f"{TOOLS / APPTAINER / 'bin'}:/usr/bin:/bin"
    return Person([sys.executable, "-m", "sifman"], home, env={"PATH": path, "TMPDIR": str(home.parent)})


@pytest.fixture
def way(request):
    """How the image is mounted, where the runtime uses FUSE."""
    return getattr(request, "param", "shared mount")


@pytest.fixture
def people(installed, apptainer, open_folder, way):
    """Gives an ordinary account an empty home, the installed wheel, and Apptainer on PATH."""
    top = Path(tempfile.mkdtemp(dir=open_folder))
    top.chmod(0o755)

    def person(name):
        (top / name).mkdir(0o755)
        made = Person([installed], top / name / "home", account(name), {"PATH": f"{apptainer.bin}:/usr/bin:/bin"})
        made.folder(made.home)
        made.env["TMPDIR"] = made.folder(top / name / "tmp")
        if way == "own mount":
            made.env["SIFMAN_SHARED_MOUNT"] = "false"
        return made

    yield person
    end_keepers_below(top)
    remove_tree(top)


@pytest.fixture
def user(people):
    return people("sifman1")


@pytest.fixture
def anyone(user, runtime):
    """That account, with each of the runtimes in turn."""
    user.env["PATH"] = f"{runtime.bin}:/usr/bin:/bin"
    return user


@pytest.fixture
def outside(user):
    """The user's folder on a file system that no runtime mounts by itself."""
    folder = Path(tempfile.mkdtemp(prefix="sifman-test-", dir="/mnt" if os.geteuid() == 0 else user.account.pw_dir))
    folder.chmod(0o755)
    yield user.own(folder)
    end_keepers_below(folder)
    remove_tree(folder)


@pytest.fixture(scope="session")
def cluster(open_folder):
    with slurm(open_folder / "slurm") as variables:
        yield variables


@pytest.fixture(scope="session")
def pool():
    need_root("HTCondor")
    # Not in /var/tmp, because its jobs get one of their own.
    with tempfile.TemporaryDirectory(prefix="sifman-test-", dir="/mnt") as folder:
        Path(folder).chmod(0o755)
        with condor(Path(folder)) as started:
            yield started


@pytest.fixture
def publish(registry):
    """Push busybox with more files and a configuration, and return its name on the loopback registry."""

    def push(*members, **config):
        image = Image([software.busybox(), layer(*members)], config)
        return registry.push(f"test/busybox:{image.digest[-12:]}", image)

    return push


@pytest.fixture
def image(publish):
    return publish()


@pytest.fixture
def python_image(registry):
    return registry.push("test/python:3", Image([software.busybox(), software.python()], {"Env": software.PYTHON_ENV}))


@pytest.fixture
def odd_words():
    return ["", "a b", "it's", '"q"', "$HOME", "$(echo x)", "`id`", "100%j", "[x]", "{y}", "a\\", "#", ";", "é", "--"]


@pytest.fixture
def node(sifman, tmp_path, apptainer):
    """Gives the node of `sifman` a driver, or another one."""
    if os.path.exists("/proc/driver/nvidia"):
        pytest.skip("this node has a real driver")
    sifman.env["PATH"] = f"{tmp_path}/driver/bin:{sifman.env['PATH']}"
    return lambda *facts, **more: stand_in_driver(tmp_path / "driver", *facts, **more)
