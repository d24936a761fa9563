"""A cold `sifman pull` against a cold `apptainer pull`, from a Distribution registry on loopback."""

import argparse
import subprocess

from benchmarks import reference_image
from benchmarks.measure import SIFMAN, empty_home, environment, measure
from tests.lab.registry import distribution

_PRODUCT = "import tensorflow as tf; print(tf.__version__, tf.matmul([[2.0, 3.0]], [[4.0], [5.0]]).numpy())"


def pull(label, command, home):
    subprocess.run(["sync"], check=True)
    cost = measure(command, home)
    size = max(path.stat().st_size for path in home.rglob("*.sif")) / 1e6
    figures = (
        f"{cost.seconds:.1f} s, {cost.cpu_seconds:.1f} CPU s, {cost.megabytes:.0f} MB of memory, SIF {size:.0f} MB"
    )
    print(f"{label}: {figures}", flush=True)
    return cost.seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-apptainer", action="store_true", help="skip the comparison, which takes minutes")
    compare = not parser.parse_args().no_apptainer
    with empty_home() as folder, distribution(folder) as registry:
        name, size = reference_image.push(registry)
        print(f"download: {size / 1e6:.0f} MB", flush=True)
        times = []
        for last in (False, False, True):
            with empty_home() as home:
                times.append(pull("sifman pull", [*SIFMAN, "pull", name], home))
                if last:
                    check = [*SIFMAN, "run", name, "python", "-c", _PRODUCT]
                    print("TensorFlow in it:", subprocess.check_output(check, env=environment(home), text=True).strip())
        if compare:
            with empty_home() as home:
                theirs = pull("apptainer pull", ["apptainer", "pull", "--no-https", "x.sif", f"docker://{name}"], home)
            print(f"ratio to the median: {theirs / sorted(times)[1]:.1f}")


if __name__ == "__main__":
    main()
