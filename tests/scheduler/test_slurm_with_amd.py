"""Against a real Slurm whose one node has four stand-in MI250X, with a GPU resource and without."""

import json
from contextlib import ExitStack

import pytest

from tests.lab.amd import stand_in_amd
from tests.lab.gpu_code import installed, rocm_torch, torch
from tests.lab.slurm import slurm_of_one_node
from tests.scheduler.test_slurm import finished

pytestmark = [pytest.mark.xdist_group("slurm"), pytest.mark.huge]
SHOW = ("sh", "-c", 'echo "$ROCR_VISIBLE_DEVICES|$CUDA_VISIBLE_DEVICES"')


@pytest.fixture
def start_cluster(user, open_folder, request):
    folder = open_folder / request.node.name[:30]
    with ExitStack() as stack:

        def start(*, has_gpu_resource):
            setup = stand_in_amd(folder / "amd")
            user.env |= stack.enter_context(slurm_of_one_node(folder, setup, has_gpu_resource=has_gpu_resource))

        yield start


def test_slurms_double_filter_does_not_hide_the_grant(user, start_cluster, publish):
    start_cluster(has_gpu_resource=True)
    image = publish(*installed(rocm_torch()))
    assert "AMD gfx90a" in user("survey").stdout
    assert "in the partition normal from unknown to ok" in user("pull", image).stderr
    assert json.loads(user("check", "--json", image).stdout)["verdict"] == "ok"
    inside = [
        "srun",
        "--gres=gpu:2",
        "sh",
        "-c",
        'export ROCR_VISIBLE_DEVICES=2,3 CUDA_VISIBLE_DEVICES=2,3; "$@"',
        "sh",
    ]
    assert user.call(*inside, *user.program, "run", image, *SHOW).stdout == "2,3|0,1\n"
    assert finished(user, "--gpus", "2", image, *SHOW) == "0,1|0,1\n"
    assert finished(user, image, *SHOW).endswith('gpu = "always")\n-1|\n')
    assert "needs an NVIDIA GPU" in user("submit", "--dry-run", "--gpus=1", publish(*installed(torch())), "true").stderr


def test_a_cluster_without_a_gpu_resource_gives_each_job_its_nodes_gpus(user, start_cluster, publish):
    start_cluster(has_gpu_resource=False)
    image = publish(*installed(rocm_torch("gfx90a")))
    before_any_survey = user.call("srun", *user.program, "run", "--dry-run", image, "true")
    assert "no GPU resource" in before_any_survey.stderr
    assert user.call("srun", *user.program, "gpus").stdout.count("AMD gfx90a") == 4
    assert "no GPU resource" in user("doctor").stdout
    assert "no GPU resource" in user("survey").stderr
    assert user("submit", "--dry-run", image, "true").stderr == ""
    assert finished(user, "--gpus", "1", image, *SHOW) == "|\n"
    assert "gfx942" in user("submit", "--dry-run", publish(*installed(rocm_torch("gfx942"))), "true").stderr
