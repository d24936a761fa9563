"""The main job, with no settings, from installed copies."""

import functools
import os
import subprocess
import tarfile
import zipfile
from http.server import SimpleHTTPRequestHandler

import pytest

import sifman as api
from tests.lab import installation, software
from tests.lab.images import DOCKER, Image, Index, file, layer
from tests.lab.servers import serving
from tests.lab.tools import CHANNEL, CHECKOUT

NGC = "nvcr.io/nvidia/tensorflow:21.12-tf2-py3"


def do_the_main_job(person, front, folder):
    layers = [software.busybox(), software.python(), layer(file("entry", "#!/bin/sh\necho banner", 0o755))]
    image = Image(layers, {"Env": software.PYTHON_ENV, "Entrypoint": ["/entry"]}, types=DOCKER)
    front.push(NGC, image)
    front.push("docker.io/tensorflow/tensorflow:latest-gpu", Index([Image(layers[:2], {"Env": software.PYTHON_ENV})]))
    for script in ("train.py", "myCNN.py"):
        person.write(folder / script, "import sys; print(sys.argv[0], sys.prefix); open('model', 'a').write('x')")

    path = person("pull", NGC).stdout
    assert path == f"{person.home}/.local/share/sifman/images/{image.digest.replace(':', '-')}/image.sif\n"
    front.reset()
    assert person("run", NGC, "python", "train.py", cwd=folder).stdout == "train.py /usr/local\n"
    assert front.requests == []
    done = person("run", "docker://tensorflow/tensorflow:latest-gpu", "python", "myCNN.py", cwd=folder)
    assert done.stdout == "myCNN.py /usr/local\n"
    assert (folder / "model").read_text() == "xx"


def test_the_wheel_does_the_main_job_for_an_ordinary_user(user, front, outside):
    do_the_main_job(user, front, outside)


@pytest.mark.huge
def test_the_checkout_does_the_main_job_for_the_account_that_tests(sifman, front, outside):
    do_the_main_job(sifman, front, outside)


@pytest.mark.huge
def test_an_install_from_a_git_url_does_the_main_job(user, front, outside, tmp_path, open_folder):
    source = installation.copy_checkout(tmp_path / "source")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for step in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        installation.call("git", *step, cwd=source)
    user.program = [installation.install(f"git+{source.as_uri()}", open_folder / "from-git")]
    do_the_main_job(user, front, outside)


def test_the_recipes_and_the_catalogue_ship(distributions):
    wanted = [
        "registry_index.json",
        *(path.relative_to(CHECKOUT) for path in (CHECKOUT / "recipes").rglob("*") if path.is_file()),
    ]
    with tarfile.open(distributions[0]) as sdist, zipfile.ZipFile(distributions[1]) as wheel:
        for name in wanted:
            assert wheel.read(f"sifman/{name}") == (CHECKOUT / name).read_bytes()
            assert sdist.extractfile(f"sifman-{api.__version__}/{name}").read() == (CHECKOUT / name).read_bytes()
        assert "sifman/py.typed" in wheel.namelist()


@pytest.fixture
def channel():
    with serving(functools.partial(SimpleHTTPRequestHandler, directory=CHANNEL)) as server:
        yield f"http://127.0.0.1:{server.server_port}"


def test_without_a_runtime_run_says_how_to_install_one_and_that_works(sifman, image, channel, store, tmp_path):
    (tmp_path / "bin").mkdir()
    sifman.env["PATH"] = tmp_path / "bin"
    assert "try: sifman runtime install" in sifman("run", image, "true", status=125, code="no-runtime").stderr

    assert (
        "apptainer" in sifman("runtime", "install", "--channel", f"{channel}/x", status=1, code="conda-failed").stderr
    )
    assert os.listdir(store / "runtime") == []

    assert sifman("runtime", "install", "--channel", channel).stdout == f"{store}/runtime/current/bin/apptainer\n"
    assert sifman("run", image, "echo", "hello").stdout == "hello\n"
    assert "apptainer 1.4.5 is installed" in sifman("runtime", "install").stderr
    assert list(store.glob("runtime/current/conda-meta/libfuse3-*")) == []

    first = (store / "runtime/current").resolve()
    (first / "conda-meta/libfuse3-3.18.2-h9a46e9c_0.json").touch()  # as release 0.1.0 installed it
    sifman("runtime", "install", "--channel", channel)
    assert (store / "runtime/current").resolve() != first


def test_without_the_extra_the_installer_says_what_to_add(user):
    assert "pip install py-rattler" in user("runtime", "install", status=1, code="missing-package").stderr


@pytest.mark.huge
def test_the_demo_pulls_and_runs(sifman):
    done = sifman.call(sifman.program[0], "-m", "tests.lab.demo", cwd=CHECKOUT)
    assert "learned y = 3.00 x + 1.00" in done.stdout
    assert subprocess.run(["find", sifman.home, "-name", "*.sif"], capture_output=True).stdout == b""


def test_the_demo_takes_any_image(sifman, image):
    done = sifman.call(sifman.program[0], "-m", "tests.lab.demo", cwd=CHECKOUT, env={"DEMO_IMAGE": image})
    assert "ID=testimage" in done.stdout
