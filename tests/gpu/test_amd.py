"""AMD GPUs, with a stand-in for the kernel's topology and with Debian's real ROCm libraries."""

import json
import re

import pytest

from sifman.gpu.amd import topology
from tests.container.test_device_query import framework
from tests.lab import software
from tests.lab.amd import MI300X, stand_in_amd, uuid, write_topology
from tests.lab.gpu_code import debians_rocm, installed, rocm_torch, torch
from tests.lab.images import Image, layer
from tests.lab.people import need_root
from tests.lab.tools import ROCM, SYSTEM_PYTHON

LISTS = ("ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
JOB = {"SLURM_JOB_ID": "7", **dict.fromkeys(LISTS, "2,3")}
SHOW = ("sh", "-c", 'echo "$ROCR_VISIBLE_DEVICES|$HIP_VISIBLE_DEVICES|$CUDA_VISIBLE_DEVICES"; ls /dev/kfd /dev/dri')


@pytest.fixture
def amd(user, outside):
    """Gives the node of `user` AMD GPUs, and returns the folder of their topology."""
    need_root("a /sys/class of our own")

    def give(**facts):
        folder = outside / str(len(list(outside.iterdir())))
        user.setup = stand_in_amd(folder, **facts)
        return folder / "class/kfd/kfd/topology/nodes"

    return give


@pytest.mark.parametrize(
    ("variables", "cards"),
    [
        ({}, [0, 1, 2, 3]),
        (JOB, [2, 3]),
        ({"ROCR_VISIBLE_DEVICES": "3,1", "HIP_VISIBLE_DEVICES": "1"}, [1]),
        ({"HIP_VISIBLE_DEVICES": "2", "CUDA_VISIBLE_DEVICES": "0"}, [2]),
        ({"ROCR_VISIBLE_DEVICES": f"{uuid(2)}, 0, 9, 1"}, [2, 0]),
        ({"ROCR_VISIBLE_DEVICES": ""}, []),
        ({"CUDA_VISIBLE_DEVICES": "-1"}, []),
    ],
)
def test_the_variables_pick_among_the_gpus_as_rocm_does(variables, cards, tmp_path, monkeypatch):
    monkeypatch.setattr(topology, "NODES", write_topology(tmp_path))
    visible = topology.visible_gpus(topology.read_topology().gpus, topology.without_double_filter(variables))
    assert [gpu.device.uuid for gpu in visible] == list(map(uuid, cards))


@pytest.mark.parametrize(("version", "target"), [(90010, "gfx90a"), (90402, "gfx942"), (110000, "gfx1100"), (0, None)])
def test_the_kernels_number_is_a_target(version, target):
    assert topology.parse_properties(f"simd_count 4\ngfx_target_version {version}\n").device.gfx_target == target


@pytest.mark.huge
def test_rocms_own_enumerator_reads_the_stand_in_as_sifman_does(user, amd):
    amd(version=MI300X, cards=3)
    theirs = user.call(SYSTEM_PYTHON, ROCM / "usr/bin/rocm_agent_enumerator").stdout.split()
    ours = [gpu["capability"] for gpu in json.loads(user("gpus", "--json").stdout)["gpus"]]
    assert ours == [target for target in theirs if target != "gfx000"] == ["gfx942"] * 3


def test_a_job_gets_its_devices_and_none_of_the_hosts_rocm(anyone, amd, publish):
    amd()
    image = publish(*installed(rocm_torch()), Env=["HIP_VISIBLE_DEVICES=3"])
    env = {**JOB, "APPTAINER_ROCM": "1", "SINGULARITY_ROCM": "1"}
    done = anyone("run", "--runtime-arg=--contain", image, *SHOW, env=env)
    assert done.stdout.split()[:3] == ["2,3||0,1", "/dev/kfd", "/dev/dri:"]
    assert not re.search("(?i)nvidia|cuda|warn", done.stderr)
    line = anyone("run", "--dry-run", image, "true", env=env).stdout
    assert ("--no-rocm" in line, " --rocm" in line, " --nv" in line, "APPTAINER_ROCM=0" in line) == (
        True,
        False,
        False,
        True,
    )


@pytest.mark.huge
def test_only_an_image_without_rocm_gets_the_hosts(user, amd, image, publish):
    amd()
    with_rocm = publish(*debians_rocm())
    assert " --rocm" in user("run", "--dry-run", image, "true").stdout
    assert " --rocm" not in user("run", "--dry-run", with_rocm, "true").stdout
    assert user("check", with_rocm).stdout.startswith("ok")
    assert "rocRAND" in user("check", with_rocm, env={"HSA_OVERRIDE_GFX_VERSION": "9.4.2"}, status=1).stdout
    assert "needs an AMD GPU" in user("check", with_rocm, "--gpu", "A100", "--driver", "580", status=1).stdout
    user("run", image, "true")


@pytest.mark.huge
def test_a_container_gets_no_more_than_the_grant(user, amd, image):
    amd()
    assert user("run", "--env", "HIP_VISIBLE_DEVICES=1", image, *SHOW, env=JOB).stdout.startswith("2,3|1|0,1")
    user("run", "--env", "ROCR_VISIBLE_DEVICES=0", image, "true", env=JOB, status=125, code="gpu-not-granted")
    ungranted = user("run", image, *SHOW, env={"SLURM_JOB_ID": "7"})
    assert ungranted.stdout.startswith("-1|-1|")
    assert 'gpu = "always"' in ungranted.stderr


@pytest.mark.huge
def test_gpus_that_the_control_group_denies_are_skipped(user, amd):
    nodes = amd()
    for number in ("8", "9", "11"):
        (nodes / number / "properties").chmod(0o600)
    report = json.loads(user("gpus", "--json", env={"SLURM_JOB_ID": "7", "ROCR_VISIBLE_DEVICES": "0"}).stdout)
    facts = ("AMD gfx90a", uuid(2), 64 << 30, "0000:c3:00.0", "gfx90a", 110, None)
    assert [tuple(gpu.values()) for gpu in report["gpus"]] == [facts]


@pytest.mark.huge
def test_a_cuda_image_is_told_that_the_gpus_are_amds_and_still_starts(user, amd, publish):
    amd()
    for image in (publish(*installed(torch())), publish(Env=["CUDA_VERSION=12.2.0"])):
        assert "needs an NVIDIA GPU, and the node's are AMD's" in user("run", image, "true").stderr
        user("check", image, status=1)


@pytest.mark.huge
def test_the_query_asks_the_framework_and_names_a_closed_device(user, amd, registry):
    amd()
    layers = [software.busybox(), software.python(), layer(framework("torch"))]
    image = registry.push("test/amd:1", Image(layers, {"Env": [*software.PYTHON_ENV, "PYTHONPATH=/opt/packages"]}))
    assert "PyTorch  1.2 sees 2 GPUs" in user("gpus", image, env=JOB).stdout
    assert "sees 2 of the 4 GPUs" in user("gpus", image, status=1).stderr
    checks = {check["check"]: check for check in json.loads(user("doctor", "--json").stdout)["checks"]}
    assert (checks["driver"]["status"], checks["driver"]["detail"]) == ("ok", "an AMD driver, AMD gfx90a")

    amd(kfd_mode="660")
    assert "/dev/kfd is closed to you" in user("gpus", image, status=1).stderr
    assert "/dev/kfd is closed to you" in user("doctor").stdout
    user("run", "--gpu", image, "true", env=JOB, status=125, code="gpu-shortfall")
