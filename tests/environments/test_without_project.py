"""`pip install` in a plain image."""

import json
from pathlib import Path

import pytest

from tests.lab import software
from tests.lab.images import Image, file, symlink
from tests.lab.job_logs import printed
from tests.lab.people import wait_for
from tests.lab.projects import Checkout, installed, vendor_layers

LIBRARY = software.SITE_PACKAGES.removeprefix("usr/local/").removesuffix("/site-packages")
SHOW = "import importlib.util as u; print([__import__(n).VERSION for n in ('tiny', 'metrics') if u.find_spec(n)])"


@pytest.fixture
def user(user, equip):
    return equip(user)


def pip(user, image, *arguments, **options):
    return user("run", image, "python3", "-m", "pip", "install", *arguments, **options)


@pytest.mark.huge
def test_packages_are_listed_and_never_left_behind_in_silence(user, registry):
    name = registry.push("test/moving:1", Image(vendor_layers(), {"Env": software.PYTHON_ENV}))
    pip(user, name, "tiny")
    old = json.loads(user("info", name, "--json").stdout)
    assert old["added_packages"] == ["tiny==1"]
    assert "tiny==1" in user("info", name).stdout

    user("alias", "set", "mine", name)
    registry.push("test/moving:1", Image(vendor_layers(file("new")), {"Env": software.PYTHON_ENV}))
    assert f"sifman run {name} pip install tiny==1" in user("update", name).stderr
    assert "sifman run mine pip install tiny==1" in user("alias", "set", "mine", name).stderr
    folder = user("rm", "--force", old["digest"]).stderr.partition("still in ")[2].splitlines()[0]
    assert list(Path(folder).glob("lib/*/site-packages/tiny"))


@pytest.mark.xdist_group("slurm")
@pytest.mark.huge
def test_a_job_has_the_packages_of_the_moment_of_its_submission(user, base, cluster, index):
    user.env |= cluster

    def submit(*command):
        return user("submit", "--set", "hold", "--no-gpu", base, *command).stdout.splitlines()

    jobs = [submit("python", "-c", SHOW)]
    index.add("tiny", "1", script="tiny = tiny:main")
    pip(user, base, "tiny")
    jobs.append(submit("python", "-c", SHOW))
    jobs.append(submit("sh", "-c", 'tiny; python -m pip install -q metrics 2>/dev/null; python -c "$0"', SHOW))
    assert len(json.loads(user("ls", "--json").stdout)) == 2

    index.add("tiny", "2")
    pip(user, base, "--upgrade", "tiny")
    user("gc", "--unused-for", "0", "--force")
    user.call("scontrol", "release", ",".join(job for job, _ in jobs))
    wait_for(lambda: not user.call("squeue", "-h").stdout)
    assert [printed(log) for _, log in jobs] == ["[]\n", "['1']\n", "tiny 1\n['1', '1']\n"]
    assert user("run", base, "python", "-c", SHOW).stdout == "['2']\n"


@pytest.mark.huge
def test_an_editable_install_from_another_checkout_gets_a_warning(user, base):
    first = Checkout(user, user.home / "first")
    first.make_package("first")
    second = first.clone(user, "second")
    pip(user, base, "-e", ".", cwd=first.folder)
    for _ in range(2):
        assert f"editable from {first.folder}" in second("run", base, "demo").stderr
    assert first("run", base, "demo").stderr == user("run", base, "demo").stderr == ""


def test_pip_works_in_an_externally_managed_image(user, registry):
    markers = [file(f"{top}/{LIBRARY}/EXTERNALLY-MANAGED", "[externally-managed]\n") for top in ("usr", "usr/local")]
    image = registry.push("test/managed:1", Image(vendor_layers(*markers), {"Env": software.PYTHON_ENV}))
    pip(user, image, "tiny")
    assert user("run", image, "python", "-c", SHOW).stdout == "['1']\n"


@pytest.mark.parametrize("flags", [["--user"], []], ids=str)
def test_pip_works_in_an_image_with_a_venv(user, registry, flags):
    site = f"opt/venv/{LIBRARY}/site-packages"
    members = [
        file("opt/venv/pyvenv.cfg", "home = /usr/local/bin\ninclude-system-site-packages = false\n"),
        symlink("opt/venv/bin/python3", "/usr/local/bin/python3"),
        symlink(f"{site}/pip", f"/{software.SITE_PACKAGES}/pip"),
        file(f"{site}/sitecustomize.py", "import builtins; builtins.OWN = 'own'"),
        *installed("numpy", "1.26", into=site),
    ]
    env = [*software.PYTHON_ENV, "PATH=/opt/venv/bin:/bin"]
    image = registry.push("test/venv:1", Image(vendor_layers(*members), {"Env": env}))
    pip(user, image, *flags, "tiny", "numpy>=2")
    user.write(user.home / "src/mine.py", "")
    code = "import importlib.util as u, mine, numpy, tiny; print(numpy.VERSION, OWN, u.find_spec('torch'))"
    assert user("run", image, "python3", "-c", code, env={"PYTHONPATH": "src"}).stdout == "2.1 own None\n"
