"""SIFs made by the converter, and what other programs find in them."""

import hashlib
import os
import shlex
import shutil
import stat
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from sifman.base.json_object import JsonObject
from sifman.base.oci import ImageConfig, Layer, OciImage, no_progress
from sifman.base.platform import Platform
from sifman.sif import sif_format
from sifman.sif.convert import convert
from tests.lab.file_systems import private_mounts
from tests.lab.images import MTIME, digest
from tests.lab.tools import need

METADATA_NAMES = {".singularity.d", "singularity", "environment", ".run", ".exec", ".shell", ".test"}
MOUNT_POINTS = {"dev", "proc", "sys", "etc", "home", "root", "tmp", "var"}
ADDED = METADATA_NAMES | MOUNT_POINTS
"""The top-level names that the converter adds to every image."""


def make_sif(image, target, chunk=50_000):
    """Convert a test's image to the SIF `target`, and return that. Its layers arrive `chunk` bytes at a time."""
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        draft = Path(scratch, "draft.sif")
        convert(as_oci_image(image), layer_reader(image, chunk), draft, no_progress)
        draft.replace(target).chmod(0o644)
    return target


def as_oci_image(image):
    """Return a test's image in the form that the converter takes."""
    layers = tuple(
        Layer(digest=digest(layer.blob), size=len(layer.blob), media_type="gzip", diff_id=layer.diff_id)
        for layer in image.layers
    )
    return OciImage(
        origin=f"example.org/test@{image.digest}",
        digest=image.digest,
        platform=Platform(image.architecture),
        created=MTIME,
        config=ImageConfig.read(JsonObject(image.config, "the test's configuration")),
        layers=layers,
    )


def layer_reader(image, chunk=50_000):
    """Return the function by which the converter reads the layers of a test's image."""
    blobs = image.blobs

    def read_layer(layer):
        for start in range(0, layer.size, chunk):
            yield blobs[layer.digest][start : start + chunk]

    return read_layer


def partition_offset(path):
    """Return where the file system starts in a SIF."""
    with open(path, "rb") as file:
        return sif_format.read_header(file).root.offset


def unsquash(path):
    """Unpack a SIF with unsquashfs into a folder beside it, and return that folder."""
    target = path.with_suffix(".tree")
    command = [need("unsquashfs"), "-q", "-n", "-strict-errors", "-o", str(partition_offset(path)), "-d", target, path]
    subprocess.run(command, check=True, umask=0)
    return target


@contextmanager
def mounted(path, driver):
    """Mount a SIF's file system with the `kernel` or with `squashfuse`, and yield its root."""
    target = Path(tempfile.mkdtemp(dir=path.parent))
    offset = f"offset={partition_offset(path)}"
    if driver == "kernel":
        command = ["mount", "-t", "squashfs", "-o", f"ro,loop,{offset}", path, target]
    else:
        command = [need("squashfuse_ll"), "-o", offset, path, target]
    with private_mounts(shlex.join(map(str, command))) as root:
        yield root / target.relative_to("/")


class PathSnapshot(NamedTuple):
    """What two trees must agree on for one path."""

    kind: str
    """The first letter that `ls -l` shows."""
    mode: int
    content: object
    """The hash of a file, or the target of a link."""
    mtime: object
    names: frozenset
    """All names of the same inode."""


def snapshot(root, skip=ADDED):
    """Return a PathSnapshot of all below `root`, keyed by relative path. The top-level names in `skip` are left out."""
    paths = []
    for parent, folders, files in os.walk(root):
        if parent == str(root):
            folders[:], files[:] = (sorted(set(names) - skip) for names in (folders, files))
        paths += [Path(parent, name) for name in folders + files]
    inodes = {}
    for path in paths:
        inodes.setdefault(path.lstat().st_ino, set()).add(str(path.relative_to(root)))

    tree = {}
    for path in paths:
        status = path.lstat()
        kind = stat.filemode(status.st_mode)[0]
        content = mtime = None
        if kind == "l":
            content = os.readlink(path)
        elif kind == "-":
            content, mtime = hashlib.sha256(path.read_bytes()).hexdigest(), int(status.st_mtime)
        tree[str(path.relative_to(root))] = PathSnapshot(
            kind=kind,
            mode=stat.S_IMODE(status.st_mode),
            content=content,
            mtime=mtime,
            names=frozenset(inodes[status.st_ino]),
        )
    return tree


def contents(root):
    """Return a short form of a tree for exact expectations: for each path a file's text, `-> target` or `/`."""

    def describe(path):
        if path.is_symlink():
            return f"-> {os.readlink(path)}"
        if path.is_dir():
            return "/"
        return path.read_text() if path.is_file() else "special"

    return {name: describe(root / name) for name in snapshot(root)}


def mark_in(sif):
    """Return the text by which a SIF of a `marked` image tells which one it is."""
    with tempfile.TemporaryDirectory() as folder:
        return contents(unsquash(Path(shutil.copy(sif, folder))))["which"]
