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
from sifman.base.oci import Config, Layer, OciImage
from sifman.base.platform import Platform
from sifman.sif import sif_format
from sifman.sif.convert import convert
from tests.lab.file_systems import private_mounts
from tests.lab.images import MTIME, digest
from tests.lab.tools import need

ADDED = {".singularity.d", "singularity", "environment", ".run", ".exec", ".shell", ".test"}
ADDED |= {"dev", "proc", "sys", "etc", "home", "root", "tmp", "var"}


def make_sif(image, target, chunk=50_000):
    blobs = image.blobs

    def read(layer):
        yield from (blobs[layer.digest][at : at + chunk] for at in range(0, layer.size, chunk))

    layers = tuple(Layer(digest(item.blob), len(item.blob), "gzip", item.diff_id) for item in image.layers)
    config = Config.read(JsonObject(image.config, "the test's configuration"))
    platform = Platform(image.architecture)
    source = OciImage(f"example.org/test@{image.digest}", image.digest, platform, MTIME, config, layers)
    with tempfile.TemporaryDirectory(dir=target.parent) as work:
        convert(source, read, Path(work, "draft.sif"), lambda done, total: None)
        Path(work, "draft.sif").replace(target).chmod(0o644)
    return target


def partition_offset(path):
    with open(path, "rb") as file:
        return sif_format.read_header(file).root.offset


def unsquash(path):
    target = path.with_suffix(".tree")
    command = [need("unsquashfs"), "-q", "-n", "-strict-errors", "-o", str(partition_offset(path)), "-d", target, path]
    subprocess.run(command, check=True, umask=0)
    return target


@contextmanager
def mounted(path, driver):
    """Mount the partition with the `kernel` or with `squashfuse`."""
    target = Path(tempfile.mkdtemp(dir=path.parent))
    offset = f"offset={partition_offset(path)}"
    if driver == "kernel":
        command = ["mount", "-t", "squashfs", "-o", f"ro,loop,{offset}", path, target]
    else:
        command = [need("squashfuse_ll"), "-o", offset, path, target]
    with private_mounts(shlex.join(map(str, command))) as root:
        yield root / target.relative_to("/")


class Item(NamedTuple):
    kind: str
    mode: int
    content: object
    mtime: object
    names: frozenset
    """All names of the same inode."""


def snapshot(root, skip=ADDED):
    """Everything below `root`, apart from the top-level names in `skip`."""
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
        content = os.readlink(path) if kind == "l" else None
        if kind == "-":
            content = hashlib.sha256(path.read_bytes()).hexdigest()
        mtime = int(status.st_mtime) if kind == "-" else None
        names = frozenset(inodes[status.st_ino])
        tree[str(path.relative_to(root))] = Item(kind, stat.S_IMODE(status.st_mode), content, mtime, names)
    return tree


def contents(root):
    """A short form for exact expectations: a file's text, `-> target` or `/`."""

    def describe(path):
        if path.is_symlink():
            return f"-> {os.readlink(path)}"
        return "/" if path.is_dir() else path.read_text() if path.is_file() else "special"

    return {name: describe(root / name) for name in snapshot(root)}


def mark_in(sif):
    with tempfile.TemporaryDirectory() as folder:
        return contents(unsquash(Path(shutil.copy(sif, folder))))["which"]
