"""A tiny image made of this node's own sh and stat, for trying the runtime without a network."""

from __future__ import annotations

import io
import re
import shutil
import subprocess
import tarfile
from collections.abc import Generator
from pathlib import Path

from sifman.base.oci import Config, Layer, OciImage, digest_of, no_progress
from sifman.base.platform import host_platform
from sifman.sif.convert import convert


def write_probe_image(target: Path) -> None:
    programs = {"bin/sh": "/bin/sh", "bin/stat": shutil.which("stat") or "/bin/true"}
    listing = subprocess.run(["ldd", *programs.values()], capture_output=True, text=True, check=False).stdout
    libraries = sorted(set(re.findall(r"(/\S+) \(", listing)))
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", dereference=True) as archive:
        for name, path in programs.items():
            archive.add(path, name)
        for path in libraries:
            archive.add(path)
        for path in ("etc/passwd", "etc/group"):
            archive.addfile(tarfile.TarInfo(path))
    data = buffer.getvalue()

    def read(layer: Layer) -> Generator[bytes, None, None]:
        yield data

    digest = digest_of(data)
    config = Config(env={"LD_LIBRARY_PATH": ":".join(sorted({str(Path(path).parent) for path in libraries}))})
    layers = (Layer(digest, len(data), "tar", digest),)
    convert(
        OciImage(f"localhost/probe@{digest}", digest, host_platform(), 0, config, layers), read, target, no_progress
    )
