"""Fixtures for pip and conda: wheels, an image with pip, and a channel on loopback."""

import bz2
import functools
import hashlib
import json
import shutil
import subprocess
import zipfile
from http.server import SimpleHTTPRequestHandler

import pytest

from sifman.base.files import sha256_hex
from tests.lab import software
from tests.lab.images import Image, file, layer, tar
from tests.lab.servers import serving
from tests.lab.tools import PYTHON_CHANNEL, missing

# It stands in for TensorFlow, and counts the GPUs that the driver shows.
TENSORFLOW = """
import ctypes
__version__ = "stand-in"
class config:
    list_logical_devices = staticmethod(lambda kind: [])
    def list_physical_devices(kind):
        cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
        cuda.cuInit(0), cuda.cuDeviceGetCount(ctypes.byref(count))
        return [kind] * count.value
"""


@pytest.fixture
def wheel(tmp_path):
    """Writes a real wheel into the folder `wheel.folder`."""

    def write(name, version, files, requires=(), script=None):
        info = f"{name}-{version}.dist-info"
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        members = {
            **files,
            f"{info}/METADATA": metadata + "".join(f"Requires-Dist: {item}\n" for item in requires),
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            f"{info}/entry_points.txt": f"[console_scripts]\n{script}\n" if script else "",
        }
        members[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in (*members, f"{info}/RECORD"))
        with zipfile.ZipFile(write.folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
            for path, text in members.items():
                archive.writestr(path, text)
        return members

    write.folder = tmp_path / "wheels"
    write.folder.mkdir()
    return write


@pytest.fixture
def with_pip(registry):
    def push(*members, Env=()):
        layers = [software.busybox(), software.python(), software.packages("pip"), layer(*members)]
        image = Image(layers, {"Env": [*software.PYTHON_ENV, *Env]})
        return registry.push(f"test/pip:{image.digest[-12:]}", image)

    return push


@pytest.fixture
def apt_repository(tmp_path):
    """A repository on loopback with one real Debian package."""
    tree, folder = tmp_path / "deb", tmp_path / "repository"
    control = "Package: greet\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: greets\n"
    for name, text in {"DEBIAN/control": control, "usr/bin/greet": "#!/bin/sh\necho from apt\n"}.items():
        (tree / name).parent.mkdir(parents=True)
        (tree / name).write_text(text)
        (tree / name).chmod(0o755)
    folder.mkdir()
    subprocess.run(["dpkg-deb", "--root-owner-group", "-Zgzip", "-b", tree, folder / "greet.deb"], check=True)
    data = (folder / "greet.deb").read_bytes()
    (folder / "Packages").write_text(
        f"{control}Filename: ./greet.deb\nSize: {len(data)}\nSHA256: {hashlib.sha256(data).hexdigest()}\n"
    )
    with serving(functools.partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        yield f"deb [trusted=yes] http://127.0.0.1:{server.server_port} ./\n"


PLACEHOLDER = "/placeholder" * 10


def add_toolkit(channel, version):
    """With a prefix to replace, a post-link script and an activation script."""
    files = {
        "bin/toolkit": f"#!/bin/sh\necho {version} {PLACEHOLDER}",
        "bin/.cudatoolkit-post-link.sh": 'echo linked > "$PREFIX/linked"',
        "etc/conda/activate.d/toolkit.sh": 'export TOOLKIT_HOME="$CONDA_PREFIX/toolkit"',
    }
    add_package(channel, "cudatoolkit", version, files, [f"__cuda >={version.partition('.')[0]}"])


def add_package(channel, package, version, files, depends):
    index = {"name": package, "version": version, "build": "0", "build_number": 0, "subdir": "noarch"}
    index |= {"noarch": "generic", "depends": depends}
    placeholder = {"prefix_placeholder": PLACEHOLDER, "file_mode": "text"}
    paths = [
        {"_path": path, "path_type": "hardlink", "size_in_bytes": len(text), "sha256": sha256_hex(text)}
        | (placeholder if PLACEHOLDER in text else {})
        for path, text in files.items()
    ]
    files |= {"info/index.json": json.dumps(index), "info/paths.json": json.dumps({"paths": paths, "paths_version": 1})}
    data = bz2.compress(tar(*(file(path, text, 0o755) for path, text in files.items())))
    (channel / "noarch" / (name := f"{package}-{version}-0.tar.bz2")).write_bytes(data)
    listing = json.loads((channel / "noarch/repodata.json").read_text())
    listing.setdefault("packages", {})[name] = {**index, "size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    (channel / "noarch/repodata.json").write_text(json.dumps(listing))


@pytest.fixture
def conda_channel(tmp_path):
    if not PYTHON_CHANNEL.exists():
        missing("there is no conda channel: run make test")
    folder = shutil.copytree(PYTHON_CHANNEL, tmp_path / "channel")
    for version in ("11.2", "11.8", "12.4"):
        add_toolkit(folder, version)
    add_package(
        folder, "tensorflow-gpu", "2", {"lib/python3.11/site-packages/tensorflow.py": TENSORFLOW}, ["cudatoolkit"]
    )
    with serving(functools.partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        yield f"http://127.0.0.1:{server.server_port}"
