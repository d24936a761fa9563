"""A tiny image made of this node's own sh and stat, for trying the runtime without a network."""

from __future__ import annotations

import io
import re
import shlex
import shutil
import subprocess
import tarfile
from collections.abc import Generator, Iterable, Mapping
from pathlib import Path

from sifman.base.log import logger
from sifman.base.oci import ImageConfig, Layer, OciImage, digest_of, no_progress
from sifman.base.platform import host_platform
from sifman.sif.convert import convert


def write_probe_image(target: Path) -> None:
    """Write the image as a SIF to the new file `target`, which must lie in a scratch folder."""
    programs = {"bin/sh": "/bin/sh", "bin/stat": shutil.which("stat") or "/bin/true"}
    libraries = _libraries_of(programs.values())
    archive = _tar_of(programs, libraries)

    def read_layer(layer: Layer) -> Generator[bytes, None, None]:
        yield archive

    digest = digest_of(archive)
    library_folders = sorted({str(Path(library).parent) for library in libraries})
    image = OciImage(
        origin=f"localhost/probe@{digest}",
        digest=digest,
        platform=host_platform(),
        created=0,
        config=ImageConfig(env={"LD_LIBRARY_PATH": ":".join(library_folders)}),
        layers=(Layer(digest=digest, size=len(archive), media_type="tar", diff_id=digest),),
    )
    convert(image, read_layer, target, no_progress)


def _libraries_of(programs: Iterable[str]) -> list[str]:
    """Return the paths of the shared libraries that the programs load."""
    command = ["ldd", *programs]
    logger.debug("running %s", shlex.join(command))
    output = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    return sorted(set(re.findall(r"(/\S+) \(", output)))


def _tar_of(programs: Mapping[str, str], libraries: Iterable[str]) -> bytes:
    """Return the image's only layer. `programs` has the path of each on this node, keyed by its path in the image."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", dereference=True) as archive:
        for path_in_image, path in programs.items():
            archive.add(path, path_in_image)
        for path in libraries:
            archive.add(path)
        for path in ("etc/passwd", "etc/group"):
            archive.addfile(tarfile.TarInfo(path))
    return buffer.getvalue()
