"""A stand-in NVIDIA driver that a real `--nv` finds. No system file changes."""

import functools
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from sifman.gpu.tables import tables

A100, GEFORCE, V100 = ("NVIDIA A100-SXM4-40GB", "8.0"), ("NVIDIA GeForce RTX 3090", "8.6"), ("Tesla V100-SXM2", "7.0")

_SMI = """\
#!/bin/sh
echo "$*" 2>/dev/null >> "$HOME/nvidia-smi.log"
case "$*" in
    *compute_cap*) if [ {branch} -lt 510 ]; then echo 'Field "compute_cap" is not a valid field to query.'; exit 2; fi
        first='{capability}, ' ;;
    --query*) first= ;;
    -L) exit 0 ;;
    *) echo '| NVIDIA-SMI {driver}   Driver Version: {driver}   CUDA Version: {cuda}  |'; exit 0 ;;
esac
{rows}
"""


def uuid(card):
    return "GPU-" + "-".join(f"a{card}" * pairs for pairs in (4, 2, 2, 2, 6))


@functools.cache
def libcuda(card=A100, cuda=(13, 0), cards=2):
    name, capability = card
    major, minor = capability.split(".")
    facts = {"NAME": f'"{name}"', "MAJOR": major, "MINOR": minor, "CARDS": cards, "CUDA": cuda[0] * 1000 + cuda[1] * 10}
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *(f"-D{key}={value}" for key, value in facts.items())]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["gcc", *flags, "-o", f"{folder}/library", Path(__file__).with_suffix(".c")], check=True)
        return Path(folder, "library").read_bytes()


def stand_in_driver(folder, driver="580.95.05", card=A100, cards=2):
    """It counts once the returned folder leads PATH. Its nvidia-smi logs each call in the caller's home."""
    if os.path.exists("/proc/driver/nvidia"):
        pytest.skip("this node has a real driver")
    for name in ("lib", "bin"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    cuda = tables().cuda_of(driver)
    (folder / "lib/libcuda.so.1").write_bytes(libcuda(card, cuda, cards))
    rows = (f'echo "${{first}}{uuid(at)}, 00000000:0{at + 7}:00.0, {driver}, 40960, {card[0]}"' for at in range(cards))
    facts = {"branch": driver.partition(".")[0], "driver": driver, "cuda": f"{cuda[0]}.{cuda[1]}"}
    listing = f"\tlibcuda.so.1 (libc6) => {folder}/lib/libcuda.so.1"
    scripts = {
        "ldconfig": f"#!/bin/sh\necho '1 libs found'; echo '{listing}'\n",
        "nvidia-smi": _SMI.format(**facts, capability=card[1], rows="\n".join(rows)),
    }
    for name, text in scripts.items():
        (folder / "bin" / name).write_text(text)
        (folder / "bin" / name).chmod(0o755)
    return folder / "bin"


def ngc_pytorch(release, cuda, driver, targets="7.5 8.0 8.6 9.0 10.0 12.0+PTX"):
    """The variables and the false label of NGC's PyTorch images."""
    env = {
        "CUDA_VERSION": cuda,
        "CUDA_DRIVER_VERSION": driver,
        "NVIDIA_REQUIRE_CUDA": "cuda>=9.0",
        "_CUDA_COMPAT_PATH": "/usr/local/cuda/compat",
        "NVIDIA_PYTORCH_VERSION": release,
        "TORCH_CUDA_ARCH_LIST": targets,
    }
    return {"Env": [f"{name}={value}" for name, value in env.items()], "Labels": {"com.nvidia.cuda.version": "9.0"}}
