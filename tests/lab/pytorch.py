"""An image with real PyTorch for CPUs, and a script that trains with it on several ranks."""

import functools
import io
import re
import tarfile

from tests.lab import software
from tests.lab.images import Image, Layer
from tests.lab.tools import PYTORCH, missing

TRAINING = """\
import argparse, os

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()
if "RANK" not in os.environ:
    print(f"alone with seed {arguments.seed} and lr {arguments.lr}")
    raise SystemExit

import torch, torch.distributed as distributed

distributed.init_process_group("gloo")
rank = distributed.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
model(torch.tensor([[float(rank)]])).backward()  # the gradient is the rank, until DDP has averaged it
place = "rank {RANK} of {WORLD_SIZE} on node {NODE_RANK} ({SLURMD_NODENAME})".format(**os.environ)
mean = model.module.weight.grad.item()
os.write(1, f"{place}: the mean of the ranks is {mean}, and lr is {arguments.lr}\\n".encode())
distributed.destroy_process_group()
"""
_UNWANTED = re.compile(r"opt/conda/(include|share|conda-meta)$|.*\.a$")


@functools.cache
def pytorch_image():
    """Return the image. Its ranks talk on loopback."""
    if not PYTORCH.exists():
        missing("PyTorch is not installed: run make test")
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.add(PYTORCH, "opt/conda", filter=lambda member: None if _UNWANTED.match(member.name) else member)
    env = ["PATH=/opt/conda/bin:/usr/bin:/bin", "LD_LIBRARY_PATH=/lib", "GLOO_SOCKET_IFNAME=lo"]
    return Image([software.busybox(), software.libc(), Layer.of(archive.getvalue())], {"Env": env})
