"""The image that the benchmarks pull: Python, three CUDA libraries and TensorFlow.

This is a set-up step, like `tests.lab.setup`: it fetches the packages once, and keeps the layers.
"""

import gzip
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

from tests.lab import software
from tests.lab.images import HOST, OCI, descriptor, digest, file, layer
from tests.lab.setup import scratch, step
from tests.lab.tools import TOOLS

FOLDER = TOOLS / "reference-image"
PACKAGES = [
    ["nvidia-cublas-cu12==12.4.5.8", "nvidia-cufft-cu12==11.2.1.3", "nvidia-cusparse-cu12==12.3.1.170"],
    ["tensorflow-cpu==2.18.0"],
]
_SITE = f"usr/local/{sys.platlibdir}/{Path(sysconfig.get_path('stdlib')).name}/site-packages"


def make(folder, groups):
    blobs, libraries = [], {}
    for packages in groups:
        with scratch() as work:
            subprocess.run([sys.executable, "-m", "pip", "install", "-qq", "-t", work / "tree", *packages], check=True)
            listing = subprocess.run(["ldd", *work.glob("tree/**/*.so*")], capture_output=True, text=True).stdout
            libraries |= dict(re.findall(r"(\S+) => (/(?:usr/)?lib\S+)", listing))
            with tarfile.open(work / "layer.tar", "w") as archive:
                archive.add(work / "tree", _SITE)
            with open(work / "layer.tar", "rb") as plain, gzip.GzipFile(work / "blob", "wb", 6, mtime=0) as packed:
                shutil.copyfileobj(plain, packed)
            blobs.append(_keep(work / "blob", _digest_of(work / "layer.tar"), folder))

    system = layer(*(file(f"lib/{name}", Path(path).read_bytes(), 0o755) for name, path in sorted(libraries.items())))
    for small in (system, software.python(), software.busybox()):
        (folder / "blob").write_bytes(small.blob)
        blobs.insert(0, _keep(folder / "blob", small.diff_id, folder))
    rootfs = {"type": "layers", "diff_ids": [diff_id for _, diff_id in blobs]}
    fields = {"os": "linux", "architecture": HOST, "config": {"Env": software.PYTHON_ENV}, "rootfs": rootfs}
    config = json.dumps(fields).encode()
    (folder / digest(config)).write_bytes(config)
    manifest = {"schemaVersion": 2, "mediaType": OCI["manifest"], "config": descriptor(config, OCI["config"])}
    (folder / "manifest.json").write_text(json.dumps({**manifest, "layers": [entry for entry, _ in blobs]}))


def push(registry):
    """Returns the image's name and the size of its download."""
    for blob in FOLDER.glob("sha256:*"):
        with open(blob, "rb") as data:
            registry.push_blob("bench/tensorflow", blob.name, data)
    manifest = (FOLDER / "manifest.json").read_bytes()
    registry.push_manifest("bench/tensorflow:1", manifest, OCI["manifest"])
    return f"{registry.host}/bench/tensorflow:1", sum(entry["size"] for entry in json.loads(manifest)["layers"])


def _keep(blob, diff_id, folder):
    entry = {"mediaType": OCI["layer"], "digest": _digest_of(blob), "size": blob.stat().st_size}
    blob.rename(folder / entry["digest"])
    return entry, diff_id


def _digest_of(path):
    found = hashlib.sha256()
    with open(path, "rb") as data:
        while chunk := data.read(1 << 20):
            found.update(chunk)
    return f"sha256:{found.hexdigest()}"


if __name__ == "__main__":
    os.umask(0o022)
    step(FOLDER, PACKAGES, make)
