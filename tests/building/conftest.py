import zipfile

import pytest

from tests.lab import software
from tests.lab.images import Image, layer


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
