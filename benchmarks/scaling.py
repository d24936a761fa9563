"""Ten times the files, and ten times the bytes."""

import random
import tarfile

from benchmarks import reference_image
from benchmarks.measure import cold, empty_home, installed_sifman, show
from tests.lab.registry import distribution


def layer(folder, files, size):
    """Half of each file is noise."""
    noise = random.Random(0)
    with open(folder / "layer.tar", "wb") as tar:
        for number in range(files):
            info = tarfile.TarInfo(f"usr/lib/python3/site-packages/package{number // 1000}/module_{number}.py")
            info.size = size
            tar.write(info.tobuf() + noise.randbytes(size // 2).ljust(size + -size % 512, b"x"))
    return reference_image.keep(folder / "layer.tar", folder)


def main():
    with installed_sifman() as sifman, empty_home() as folder, distribution(folder) as registry:
        for files, size in ((100_000, 100), (1_000_000, 100), (20, 10**7), (200, 10**7)):
            name = reference_image.push(registry, f"{files}x{size}", [layer(folder, files, size)])
            show(f"{files:,} files of {size:,} bytes", *cold([sifman, "pull", name]))


if __name__ == "__main__":
    main()
