"""The image that the benchmarks pull: a minimal Debian with Python, cuBLAS and cuFFT, and TensorFlow.

This is a set-up step, like `tests.lab.setup`: it fetches the packages once, and keeps the layers. It also
keeps all of them as one layer.
"""

import gzip
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile

from tests.lab.images import HOST, OCI, descriptor, digest
from tests.lab.setup import own_apt, scratch, step
from tests.lab.tools import SYSTEM_PYTHON, TOOLS

FOLDER = TOOLS / "reference-image"
PACKAGES = {
    "debian": ["base-files", "bash", "coreutils", "dash", "grep", "libstdc++6", "python3", "sed"],
    "cuda": ["nvidia-cublas-cu12==12.9.1.4", "nvidia-cufft-cu12==11.4.1.4"],
    "tensorflow": ["tensorflow-cpu==2.18.0"],
}


def make(folder, groups):
    layers = {}
    with scratch() as work:
        (work / "status").touch()
        (work / "debian").mkdir()
        with own_apt(work / "debian", f"Dir::State::status={work}/status", "Debug::NoLocking=1") as apt:
            apt("install", "--download-only", "--no-install-recommends", "-y", *groups["debian"])
        (library,) = work.glob("debian/usr/lib/python3.*")
        subprocess.run([SYSTEM_PYTHON, "-m", "compileall", "-qq", library], check=False)
        for name, line in {"passwd": "root:x:0:0::/root:/bin/sh\n", "group": "root:x:0:\n"}.items():
            (work / "debian/etc" / name).write_text(line)
        for name in ("cuda", "tensorflow"):
            target = work / name / "usr/local/lib" / library.name / "dist-packages"
            pip = [sys.executable, "-m", "pip", "--python", SYSTEM_PYTHON, "install", "-qq", "-t", target]
            subprocess.run([*pip, *groups[name]], check=True)
        for name, trees in {**{name: [name] for name in groups}, "single": list(groups)}.items():
            with tarfile.open(work / "layer.tar", "w") as archive:
                for tree in trees:
                    archive.add(work / tree, ".")
            layers[name] = keep(work / "layer.tar", folder)
    (folder / "layers.json").write_text(json.dumps(layers))


def keep(tar, folder):
    """Compresses it into `folder`, as Docker would."""
    with open(tar, "rb") as plain, gzip.GzipFile(folder / "blob", "wb", 6, mtime=0) as packed:
        shutil.copyfileobj(plain, packed, 1 << 20)
    entry = {"mediaType": OCI["layer"], "digest": _digest_of(folder / "blob"), "size": (folder / "blob").stat().st_size}
    path = (folder / "blob").rename(folder / entry["digest"])
    return {"descriptor": entry, "diff_id": _digest_of(tar), "unpacked": tar.stat().st_size, "path": str(path)}


def layers(*names):
    kept = json.loads((FOLDER / "layers.json").read_text())
    return [kept[name] for name in names or PACKAGES]


def push(registry, tag, chosen):
    """Returns the image's name."""
    for item in chosen:
        with open(item["path"], "rb") as data:
            registry.push_blob("bench/image", item["descriptor"]["digest"], data)
    rootfs = {"type": "layers", "diff_ids": [item["diff_id"] for item in chosen]}
    config = json.dumps({"os": "linux", "architecture": HOST, "config": {}, "rootfs": rootfs}).encode()
    registry.push_blob("bench/image", digest(config), config)
    manifest = {"schemaVersion": 2, "mediaType": OCI["manifest"], "config": descriptor(config, OCI["config"])}
    manifest["layers"] = [item["descriptor"] for item in chosen]
    registry.push_manifest(f"bench/image:{tag}", json.dumps(manifest).encode(), OCI["manifest"])
    return f"{registry.host}/bench/image:{tag}"


def _digest_of(path):
    found = hashlib.sha256()
    with open(path, "rb") as data:
        while chunk := data.read(1 << 20):
            found.update(chunk)
    return f"sha256:{found.hexdigest()}"


if __name__ == "__main__":
    os.umask(0o022)
    step(FOLDER, PACKAGES, make)
