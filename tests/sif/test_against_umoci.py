"""Random stacks of layers give the same tree as umoci, apart from the differences in docs/images.md."""

import posixpath
import random
import shutil
import subprocess
import tarfile

import pytest

from sifman.sif.assembly import export
from tests.lab.images import Image, Layer, file, folder, hard_link, member, symlink, tar
from tests.lab.tools import need
from tests.lab.trees import make_sif, snapshot, unsquash

NAMES = ["a", "b", "c", "d e", "é", "l" * 120]
SIZES = [0, 1, 100, 5000, 70_000, 131_071, 131_072, 131_073, 300_000]


def umoci_tree(layers, target):
    layout = Image(layers).write_layout(target / "layout")
    command = [
        need("umoci"),
        "--log=error",
        "raw",
        "unpack",
        "--rootless",
        "--image",
        f"{layout}:latest",
        target / "umoci",
    ]
    subprocess.run(command, check=True, umask=0o022)
    return snapshot(target / "umoci")


def random_layer(rng, lower):
    """A layer that is valid on top of `lower`, which is what umoci made of the layers so far."""
    kinds = {path: state.kind for path, state in lower.items()}
    members, touched = [], set()

    def free(path):
        return not any(other == path or other.startswith(path + "/") for other in touched)

    def clear(path):
        for other in [other for other in kinds if other.startswith(path + "/")]:
            del kinds[other]

    markers = []
    for path in rng.sample(sorted(kinds), min(len(kinds), rng.randrange(3))):
        if path not in kinds or not free(path):
            continue
        parent, name = posixpath.split(path)
        clear(path)
        touched.add(path + "/.marked")  # nothing may replace the folders above a marker
        if kinds[path] == "d" and rng.random() < 0.6:
            markers.append(file(f"{path}/.wh..wh..opq"))
        else:
            markers.append(file(posixpath.join(parent, ".wh." + name)))
            del kinds[path]

    for _ in range(rng.randrange(3, 14)):
        folders = ["", *sorted(path for path, kind in kinds.items() if kind == "d")]
        real = spelled = rng.choice(folders)
        links = {
            path: state.content[1:]
            for path, state in lower.items()
            if kinds.get(path) == state.kind == "l" and path not in touched and state.content[1:] in folders
        }
        if links and rng.random() < 0.4:
            spelled, real = rng.choice(sorted(links.items()))
        name = rng.choice(NAMES) if rng.random() < 0.8 else f"{rng.choice(NAMES)}/{rng.choice(NAMES)}"
        path, parent = posixpath.join(real, name), posixpath.dirname(posixpath.join(real, name))
        if (
            not free(path)
            or (parent and kinds.get(parent, "d") != "d")
            or (not free(parent + "/.marked") and parent not in kinds)
        ):
            continue
        written = rng.choice(["", "./", "/"]) + posixpath.join(spelled, name)
        targets = sorted(
            other for other, kind in kinds.items() if kind == "-" and not f"{other}/".startswith(path + "/")
        )
        kind = rng.choice("---dddllhp")
        if kind == "h" and targets:
            target = rng.choice(targets)
            members.append(hard_link(written, target))
            touched.add(target)
            kind = "-"
        elif kind == "d":
            members.append(folder(written, rng.choice([0o755, 0o700, 0o1777, 0o2775])))
        elif kind == "l":
            members.append(symlink(written, "/" + rng.choice(folders)))
        elif kind == "p":
            members.append(member(written, tarfile.FIFOTYPE, 0o644))
        else:
            kind, size = "-", rng.choice(SIZES)
            data = rng.choice([rng.randbytes(size), bytes(size), (rng.randbytes(50) * size)[:size]])
            mode = rng.choice([0o644, 0o600, 0o755, 0o4711, 0o400])
            members.append(file(written, data, mode, mtime=rng.randrange(2**31), uid=rng.choice([0, 1000])))
        if kind != "d" or kinds.get(path) != "d":
            clear(path)
        kinds.update({parent: "d"} if parent else {}, **{path: kind})
        touched |= {path, spelled + "/.marked"}

    for marker in markers:
        late = marker[0].name.endswith("opq")
        members.insert(rng.randint(0, len(members)) if late else 0, marker)
    return Layer.of(tar(*members, format=rng.choice([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])))


def made_readable(state):
    if state.kind == "d":
        return state._replace(mode=state.mode & 0o1777 | 0o755)
    return state._replace(mode=state.mode & 0o777 | 0o444 | (0o111 if state.mode & 0o111 else 0))


@pytest.mark.parametrize("seed", range(60))
def test_a_random_stack_gives_umocis_tree(seed, tmp_path):
    rng = random.Random(seed)
    layers, expected = [], {}
    for number in range(rng.randrange(2, 6)):
        layers.append(random_layer(rng, expected))
        expected = umoci_tree(layers, tmp_path / str(number))
    expected = {path: made_readable(state) for path, state in expected.items()}

    stored = make_sif(Image(layers), tmp_path / "stored.sif")
    with open(tmp_path / "copy.sif", "w+b") as copy:
        export(stored, copy)
    assert snapshot(unsquash(stored)) == expected
    assert snapshot(unsquash(tmp_path / "copy.sif")) == expected
    shutil.rmtree(tmp_path)
