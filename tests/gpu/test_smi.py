"""Reading what nvidia-smi and the kernel's files say."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sifman.base.programs import CommandResult
from sifman.gpu.node_info import visible_devices
from sifman.gpu.nvidia import driver as nvidia_driver
from sifman.gpu.nvidia import smi
from tests.lab.errors import fails

QUERY = """\
13:4: not a valid test operator: (
9.0, GPU-b2acda36-0001, 00000000:07:00.0, 570.86.15, [Insufficient Permissions], NVIDIA H200
7.0, GPU-c0ffee00-0002, 00000000:08:00.0, 570.86.15, 12288, NVIDIA TITAN V
[N/A], GPU-c0ffee11-0003, [Not Supported], 570.86.15, [N/A], NVIDIA A100, rebadged
"""
LISTING = """\
GPU 0: NVIDIA H200 (UUID: GPU-b2acda36-0001)
  MIG 2g.35gb     Device  0: (UUID: MIG-b05c0034-0001)
  MIG 1g.18gb     Device  1: (UUID: MIG-GPU-b2acda36-0001/3/0)
GPU 1: NVIDIA TITAN V (UUID: GPU-c0ffee00-0002)
"""


def test_values_that_are_withheld_stay_unknown():
    inventory = smi.parse(QUERY, LISTING)
    assert inventory.driver == "570.86.15"
    assert [(gpu.name, gpu.capability, gpu.memory) for gpu in inventory.cards] == [
        ("NVIDIA H200", "9.0", None),
        ("NVIDIA TITAN V", "7.0", 12288 << 20),
        ("NVIDIA A100, rebadged", None, None),
    ]
    assert [(device.name, device.memory) for device in inventory.cards[0].slices] == [
        ("NVIDIA H200 MIG 2g.35gb", 35e9),
        ("NVIDIA H200 MIG 1g.18gb", 18e9),
    ]


@pytest.mark.parametrize(
    ("banner", "driver", "cuda"),
    [
        ("| NVIDIA-SMI 570.133.07      Driver Version: 570.133.07     CUDA Version: 12.8     |", "570.133.07", "12.8"),
        ("| NVIDIA-SMI 610.78          KMD Version: 610.78        CUDA UMD Version: 13.3     |", "610.78", "13.3"),
        ("| NVIDIA-SMI 396.54          Driver Version: 396.54                    |", "396.54", None),
    ],
)
def test_each_form_of_the_banner(banner, driver, cuda):
    assert smi.parse("", banner=banner) == smi.Inventory(driver, (), cuda)


@pytest.mark.parametrize(
    ("line", "driver"),
    [
        ("NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.163.01  Tue Apr  8 12:41:17 UTC 2025", "550.163.01"),
        ("NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  595.84  Release Build  (a@b)", "595.84"),
    ],
)
def test_each_form_of_the_kernels_version(line, driver):
    assert nvidia_driver.parse_kernel_version(f"{line}\nGCC version:  gcc version 12.2.0\n") == driver


@pytest.mark.parametrize(
    ("visible", "endings"),
    [
        (None, ["0001", "/3/0", "0002", "0003"]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("2,1", ["0003", "0002"]),
        ("1,7,2", ["0002"]),
        ("GPU-c0ffee11, GPU-c0ffee00", ["0003", "0002"]),
        ("GPU-c0ffee", []),
        ("MIG-GPU-b2acda36-0001/3/0", ["/3/0"]),
    ],
)
def test_the_visible_devices(visible, endings):
    assert [gpu.uuid[-4:] for gpu in visible_devices(smi.parse(QUERY, LISTING).cards, visible)] == endings


def test_an_old_nvidia_smi_is_asked_again_without_the_capability(node):
    inventory = nvidia_driver.smi_inventory(str(node("470.57.02") / "nvidia-smi"), os.environ)
    assert (inventory.driver, inventory.cuda, len(inventory.cards)) == ("470.57.02", "11.4", 2)
    assert (inventory.cards[0].capability, inventory.cards[0].compute_capability) == (None, (8, 0))


def test_a_hung_nvidia_smi_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(smi, "TIMEOUT_SECONDS", 0.2)
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\ntrap '' TERM\nsleep 3 &\nexec sleep 1000\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    with fails("nvidia-smi-failed", "hangs"):
        nvidia_driver.smi_inventory(str(tmp_path / "nvidia-smi"), os.environ)


def test_a_failure_is_put_in_words():
    with fails("nvidia-smi-failed", "status 9", "driver is not loaded"):
        smi.take_inventory(lambda arguments: CommandResult(9, "", ""))


@given(st.lists(st.sampled_from([*QUERY.split(), *LISTING.split(), "\n", ",", "²", "9" * 5000])).map(" ".join))
def test_any_output_is_read(text):
    *_, titan, a100 = gpus = smi.parse(f"{text}\n{QUERY}", text, text).cards
    assert (titan.name, a100.name) == ("NVIDIA TITAN V", "NVIDIA A100, rebadged")
    assert all(gpu.name for gpu in gpus)
