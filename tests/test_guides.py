"""The guides, with the commands taken from their pages. An ordinary account runs them, from the installed wheel."""

import re
import shutil
from pathlib import Path

import pytest
import rattler

from benchmarks import reference_image
from tests.lab import software
from tests.lab.images import Image, Layer, file, layer, symlink
from tests.lab.job_logs import printed
from tests.lab.manual import blocks, follow
from tests.lab.packages import TENSORFLOW
from tests.lab.projects import VENDORS_TORCH, vendor_layers
from tests.lab.pytorch import TRAINING, pytorch_image
from tests.lab.tools import missing
from tests.lab.trees import make_sif, unsquash

KERAS = """
import numpy, tensorflow as tf
x = numpy.random.default_rng(0).uniform(-1, 1, (256, 1))
model = tf.keras.Sequential([tf.keras.layers.Dense(1)])
model.compile(tf.keras.optimizers.SGD(0.2), "mse")
assert model.fit(x, 3 * x + 1, epochs=10, verbose=0).history["loss"][-1] < 1e-3
print("trained")
"""
STAND_IN = "import tensorflow\nprint('trained')"
slurm = pytest.mark.xdist_group("slurm")


@pytest.fixture
def user(user):
    user.env["PATH"] = f"{user.program[0].parent}:{user.env['PATH']}"
    user.write(user.home / "train.py", STAND_IN)
    return user


@pytest.fixture(params=[pytest.param(False, id="small"), pytest.param(True, id="real", marks=pytest.mark.tensorflow)])
def is_real(request):
    return request.param


@pytest.fixture
def layers(is_real, user):
    """The layers of an image with TensorFlow: the stand-in, or the real one, which is built for CPUs."""
    if not is_real:
        return [
            software.busybox(),
            software.python(),
            layer(file(f"{software.SITE_PACKAGES}/tensorflow.py", TENSORFLOW)),
        ]

    if not reference_image.FOLDER.exists():
        missing("there is no reference image: run make bench")
    user.write(user.home / "train.py", KERAS)
    real = [
        Layer((reference_image.FOLDER / record["descriptor"]["digest"]).read_bytes(), record["diff_id"])
        for record in reference_image.layers("debian", "tensorflow")
    ]
    return [*real, layer(symlink("usr/bin/python", "python3"))]


def tensorflow(layers, cuda):
    return Image(layers, {"Env": [*software.PYTHON_ENV, f"CUDA_VERSION={cuda}"]})


@slurm
@pytest.mark.huge
def test_your_own_project(user, front, cluster, equip, index):
    front.push("nvcr.io/nvidia/pytorch:24.10-py3", Image(vendor_layers(), {"Env": software.PYTHON_ENV}))
    index.add("ipykernel", "6.29", files={"ipykernel.py": "__version__ = '6.29'"})
    equip(user).env |= cluster
    project = user.home / "my-project"
    user.write(project / "train.py", "import lightning, torch; print('trained with', torch.VERSION)")
    user.write(user.home / ".gitconfig", "[user]\nname = Somebody\nemail = somebody@example.org\n")
    user.call("sh", "-c", "git init -q && git add train.py", cwd=project)
    assert follow(user, *blocks("project.md")).count(f"trained with {VENDORS_TORCH}") == 3
    assert printed(next(project.glob("sifman-*.log"))) == f"trained with {VENDORS_TORCH}\n"
    assert [(project / "sifman.toml").read_text()] == blocks("project.md", "toml")


@slurm
def test_an_interactive_job(user, front, cluster, layers, is_real):
    front.push("nvcr.io/nvidia/tensorflow:21.12-tf2-py3", tensorflow(layers, "11.5.0"))
    user.env |= cluster
    before, job, inside = blocks("interactive.md")
    assert "21.12-tf2-py3" in follow(user, before)
    screen = user.call("script", "-qec", job, "/dev/null", input=f"{inside}exit\n".encode()).stdout
    assert ("sees 0 of the 2 GPUs" if is_real else "sees 2 GPUs") in screen
    assert "trained" in screen


@slurm
def test_docker_hub(user, front, cluster, layers):
    for tag in ("latest-gpu", "2.15.0-gpu"):
        front.push(f"docker.io/tensorflow/tensorflow:{tag}", tensorflow(layers, "12.3.0"))
    front.push("docker.io/intelaipg/intel-optimized-tensorflow:latest-py3", Image([software.busybox()]))
    user.env |= cluster
    run, check, module = blocks("docker-hub.md")
    assert follow(user, run, module).count("trained") == 2
    verdicts = re.findall(r"(?m)^(ok|fail): .* on (\w+)$", follow(user, "set +e", check, "true"))
    assert [partition for _, partition in verdicts] == ["cpu", "gpu", "old"]


@slurm
def test_conda(user, front, cluster, conda_channel, outside, layers, is_real):
    """The channel's TensorFlow is a stand-in, so the real one comes with the base."""
    user.env["PYTHONPATH"] = shutil.copytree(Path(rattler.__file__).parent, outside / "rattler").parent  # the extra
    small = Image([software.busybox(), software.libc()], {"Env": ["LD_LIBRARY_PATH=/lib"]})
    real = Image(layers, {"Env": ["PYTHONPATH=/usr/local/lib/python3.11/dist-packages"]})
    front.push("docker.io/library/debian:12-slim", real if is_real else small)
    user.env |= {**cluster, "SIFMAN_CONDA_CHANNEL": conda_channel}
    user.write(user.home / "environment.yml", *blocks("conda.md", "yaml"))
    follow(user, *blocks("conda.md"))
    assert printed(next(user.home.glob("sifman-*.log"))).splitlines()[-1 if is_real else 0 :] == ["trained"]


@slurm
@pytest.mark.huge
def test_many_tasks_and_many_nodes(user, front, cluster):
    front.push("nvcr.io/nvidia/pytorch:24.10-py3", pytorch_image())
    user.env |= cluster
    user.write(user.home / "train.py", TRAINING)
    user.write(user.home / "job.sbatch", *blocks("many-tasks.md", "bash"))
    shown = "".join(follow(user, block) for block in blocks("many-tasks.md"))
    tasks = [*((seed, 0.1) for seed in range(4)), (0, 0.001), (0, 0.0003)]
    logs = sorted(map(printed, user.home.glob("sifman-*_*.log")))
    assert logs == sorted(f"alone with seed {seed} and lr {lr}\n" for seed, lr in tasks)
    assert printed(user.home / "two-nodes.log").count("the mean of the ranks is 1.5") == 4
    assert printed(user.home / "from-script.log") == "alone with seed 7 and lr 0.1\n"
    assert blocks("many-tasks.md", "text")[-1] in re.sub(r"sha256:\w+", "sha256:...", shown)
    assert shown.count(" completed ") == 4


@pytest.mark.xdist_group("htcondor")
def test_htcondor(user, pool, layers, outside):
    variables, commands = pool
    user.env |= {**variables, "PATH": f"{commands}:{user.env['PATH']}"}
    tree = unsquash(make_sif(tensorflow(layers, "12.2.0"), outside / "x.sif"))
    (block,) = blocks("htcondor.md")
    follow(user, re.sub(r"/cvmfs/\S+", str(tree), block))
    assert next(user.home.glob("sifman-*.0.out")).read_text() == "trained\n"


def test_layered(user, front, registry, wheel, layers, is_real):
    """TensorFlow is in the base already, so its wheel is empty."""
    wheel("tensorflow", "2.18.0", {})
    wheel("nvidia_cuda_runtime_cu12", "12.5.82", {})
    wheels = layer(*(file(f"wheels/{path.name}", path.read_bytes()) for path in wheel.folder.iterdir()))
    env = [*software.PYTHON_ENV, "PIP_NO_INDEX=1", "PIP_FIND_LINKS=/wheels", "PIP_BREAK_SYSTEM_PACKAGES=1"]
    env.append(f"PYTHONPATH=/{software.SITE_PACKAGES}")  # for pip, under Debian's Python
    front.push("docker.io/library/python:3.11-slim", Image([*layers, software.packages("pip"), wheels], {"Env": env}))
    text = "".join(blocks("layered.md")).replace("registry.example.org", registry.host)
    test = "tensorflow-test --cpu" if is_real else "tensorflow-test 2>&1 || true"
    shown = follow(user, text.replace("tensorflow-test", test), "sifman ls")
    assert ("PASSED" if is_real else "TensorFlow sees no GPU") in shown
    assert re.search(r"(?m)^ml/production .* 12\.5 ", shown)
