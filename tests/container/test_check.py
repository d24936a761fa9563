"""`check`, `--fits`, and the checks in `pull` and `run`."""

import json

import pytest

from tests.lab import software
from tests.lab.driver import A100, GEFORCE, V100, libcuda, ngc_pytorch, stand_in_driver
from tests.lab.images import HOST, Image, Index, file, layer
from tests.lab.people import need_root

REPOSITORY = "nvcr.io/nvidia/pytorch"
RELEASES = {
    "21.12": ("11.5.0", "495.29.05"),
    "22.12": ("11.8.0", "520.61.05"),
    "24.10": ("12.6.2", "560.35.03"),
    "25.01": ("12.8.0", "570.86.10"),
    "25.09": ("13.0.1", "580.82.07"),
}
COMPAT = "/usr/local/cuda/compat/lib.real"
SHOW_PATH = ("sh", "-c", "echo $LD_LIBRARY_PATH")


def release(name, facts=None, compat=True):
    libraries = layer(file(f"{COMPAT}/libcuda.so.1" if compat else "none", libcuda()), file("release", name))
    targets = "7.5 8.0 9.0" if name > "25" else "6.0 7.0 8.0"
    return Image([software.busybox(), libraries], ngc_pytorch(name, *facts or RELEASES[name], targets))


@pytest.fixture
def ngc(front):
    images = {name: release(name) for name in RELEASES}
    for name, image in images.items():
        front.push(f"{REPOSITORY}:{name}-py3", image)
    return images


def verdict(sifman, *arguments, status=0):
    result = json.loads(sifman("check", *arguments, "--json", status=status).stdout)
    assert result["reasons"]
    assert all(isinstance(reason, str) for reason in result["reasons"])
    return result["verdict"]


def test_check_reads_no_layer_and_fails_only_on_fail(sifman, front, ngc, store):
    name = f"{REPOSITORY}:25.09-py3"
    assert verdict(sifman, name, "--driver", "580.95.05", "--gpu", "A100") == "ok"
    assert verdict(sifman, name, "--driver", "535.104.05", "--gpu", "8.0") == "warn"
    assert verdict(sifman, name, "--driver", "470.57.02", "--gpu", "A100", status=1) == "fail"
    assert not any(front.downloads(blob.digest) for blob in ngc["25.09"].layers)
    assert not store.exists()


def test_check_needs_no_network_for_a_stored_image_or_a_file(sifman, front, ngc, node):
    sifman("pull", "-o", "copy.sif", "pytorch:25.01-py3")
    sifman("alias", "set", "ml/testing", "pytorch:25.01-py3")
    node("570.86.10", V100)
    front.reset()
    for image in ("pytorch:25.01-py3", "ml/testing", "copy.sif"):
        assert "capability 7.5" in sifman("check", image, status=1).stdout
    assert not front.requests


def test_a_login_node_gives_no_verdict_and_says_how_to_get_one(sifman, ngc, node):
    done = sifman("check", "pytorch:25.09-py3")
    assert done.stdout.startswith("unknown")
    assert "--driver" in done.stderr
    assert sifman("check", "pytorch:25.09-py3", "--gpu", "A100").stderr == ""
    assert "--driver" in sifman("tags", "pytorch", "--fits", status=1, code="driver-unknown").stderr
    refusal = sifman("check", "pytorch:25.09-py3", "--driver", "12.2", status=1, code="invalid-argument").stderr
    assert "'12.2'" in refusal
    assert "try: --driver" in refusal


def test_an_image_for_another_processor_fails(sifman, registry):
    name = registry.push("test/power:1", Index([Image([layer(file("x"))], architecture="s390x")]))
    assert f"no image for linux/{HOST}" in sifman("check", name, status=1).stdout
    assert verdict(sifman, name, "--platform", "s390x") == "unknown"


def test_intels_build_is_refused_on_an_amd_node(user, front):
    name = front.push("docker.io/intelaipg/intel-optimized-tensorflow:latest-py3", Image([software.busybox()]))
    assert (verdict(user, name, "--cpu", "Intel"), verdict(user, name, "--cpu", "amd", status=1)) == ("ok", "fail")
    cpuinfo = user.write(user.home / "cpuinfo", "vendor_id\t: AuthenticAMD\nflags\t\t: sse2 avx2\n")
    need_root("another /proc/cpuinfo")
    user.setup = f"mount --bind {cpuinfo} /proc/cpuinfo"
    assert "AuthenticAMD" in user("run", name, "true", status=125, code="incompatible").stderr


def test_tags_shows_a_verdict_for_each_recent_tag(sifman, front):
    for name in RELEASES:
        front.push(f"nvcr.io/fits/pytorch:{name}-py3", release(name))
    front.registry.push_manifest("nvcr.io/fits/pytorch:26.01-py3", Index([]).manifest, Index([]).media_type)
    flags = ["--fits", "--driver", "535.104.05", "--gpu", "RTX 3090", "--last", "5", "--json"]
    tags = json.loads(sifman("tags", "nvcr.io/fits/pytorch", *flags).stdout)
    expected = {"26.01": "fail", "25.09": "fail", "25.01": "warn", "24.10": "warn", "22.12": "ok"}
    assert {tag["tag"][:5]: tag["verdict"] for tag in tags} == expected


@pytest.mark.huge
def test_pull_takes_the_newest_tag_that_runs_with_few_requests(sifman, front, node):
    for month in (f"{year}.{month:02}" for year in range(21, 27) for month in range(1, 13)):
        facts = RELEASES[max((name for name in RELEASES if name <= month), default="21.12")]
        config = ngc_pytorch(month, *facts, "7.5 8.0" if month > "25" else "7.0 8.0")
        front.push(f"nvcr.io/many/pytorch:{month}-py3", Image([layer(file("x"))], config))
    for driver, card, tag in [
        ("470.57.02", GEFORCE, "24.09"),
        ("580.95.05", V100, "24.12"),
        ("580.95.05", A100, "26.12"),
    ]:
        node(driver, card)
        front.reset()
        assert f"pytorch:{tag}-py3 is the newest" in sifman("pull", "--fits", "nvcr.io/many/pytorch:*-py3").stderr
        assert len(front.manifest_gets()) <= 9
        sifman("path", f"nvcr.io/many/pytorch:{tag}-py3")
    node("390.46", V100)
    refusal = sifman("pull", "--fits", "nvcr.io/many/pytorch", status=1, code="no-compatible-tag").stderr
    assert "driver 450.80.02" in refusal


def test_pull_warns_before_it_downloads(sifman, ngc, node):
    node("470.57.02")
    notes = sifman("pull", f"{REPOSITORY}:25.09-py3").stderr
    assert notes.index("will not run") < notes.index("pulling")
    assert "driver" not in sifman("pull", f"{REPOSITORY}:21.12-py3").stderr


def test_run_refuses_a_certain_failure_before_the_download_and_names_a_better_tag(sifman, front, ngc, node):
    node("470.57.02", GEFORCE)
    name = f"{REPOSITORY}:25.09-py3"
    refusal = sifman("run", name, "true", status=125, code="incompatible").stderr
    assert "driver 580" in refusal
    assert f"try: {REPOSITORY}:22.12-py3" in refusal
    assert not front.downloads(ngc["25.09"].layers[1].digest)
    sifman("run", "--no-check", name, "true")
    sifman("run", name, "true", status=125, code="incompatible")
    for flags, env in [(["--no-gpu"], {}), ([], {"SIFMAN_CHECK": "0"}), ([], {"CUDA_VISIBLE_DEVICES": ""})]:
        sifman("run", *flags, name, "true", env=env)


def test_run_switches_on_forward_compatibility_only_where_nothing_else_serves(sifman, ngc, node):
    def first_folder(*flags):
        done = sifman("run", *flags, f"{REPOSITORY}:25.09-py3", *SHOW_PATH)
        return done.stdout.strip().split(":")[0], "switched on" in done.stderr

    node("535.104.05")
    assert first_folder() == (COMPAT, True)
    assert first_folder("--no-cuda-compat", "--no-check") == ("/.singularity.d/libs", False)
    sifman("run", "--no-cuda-compat", f"{REPOSITORY}:25.09-py3", "true", status=125, code="incompatible")
    node("580.95.05")
    (sifman.home / ".cache/sifman/nodes").rename(sifman.home / "before the reboot")
    assert first_folder() == ("/.singularity.d/libs", False)
    assert first_folder("--cuda-compat") == (COMPAT, False)


def test_an_image_whose_libraries_were_removed_is_refused_once_that_shows(sifman, registry, node):
    node("535.104.05")
    name = registry.push("test/slim:1", release("25.09", compat=False))
    assert "libraries are missing" in sifman("run", name, "true", status=125, code="incompatible").stderr
    forced = sifman("run", "--cuda-compat", "--no-check", name, "true", status=125, code="missing-in-image")
    assert "leave out --cuda-compat" in forced.stderr


def test_a_warm_run_starts_no_nvidia_smi_but_a_refusal_asks_again(sifman, ngc, node):
    node("535.104.05")
    log = sifman.home / "nvidia-smi.log"
    sifman("pull", f"{REPOSITORY}:24.10-py3", f"{REPOSITORY}:25.09-py3")
    log.unlink()
    assert sifman("run", f"{REPOSITORY}:24.10-py3", "true").stderr == ""
    sifman("run", f"{REPOSITORY}:25.09-py3", "true")
    assert not log.exists()
    sifman("run", "--no-cuda-compat", f"{REPOSITORY}:25.09-py3", "true", status=125, code="incompatible")
    assert log.exists()


def test_granted_gpus_that_cannot_be_had_are_a_warning_or_an_error(sifman, image, node):
    job = {"SLURM_JOB_ID": "7", "CUDA_VISIBLE_DEVICES": "0"}
    for cause in ("no NVIDIA driver", "ldconfig"):
        assert cause in sifman("run", image, "true", env=job).stderr
        assert cause in sifman("run", "--gpu", image, "true", env=job, status=125, code="gpu-shortfall").stderr
        (node() / "ldconfig").write_text("#!/bin/sh\necho '0 libs found'\n")


def test_the_kernels_files_spare_nvidia_smi_and_show_a_missing_uvm(user, ngc, outside):
    need_root("a /proc/driver of our own")
    user.env["PATH"] = f"{stand_in_driver(outside / 'driver')}:{user.env['PATH']}"
    user.write(outside / "nvidia/version", "NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.104.05  Sat Aug 19\n")
    user.write(outside / "nvidia/gpus/0000:07:00.0/information", "Model: \t\t Tesla T4\nGPU UUID: \t GPU-1234\n")
    user.setup = f"mount --bind {outside} /proc/driver"
    job = {"SLURM_JOB_ID": "7", "CUDA_VISIBLE_DEVICES": "0"}
    notes = user("run", "--dry-run", f"{REPOSITORY}:25.09-py3", "true", env=job).stderr
    assert "the node has 535.104.05" in notes
    assert "nvidia-uvm is missing" in notes
    assert not (user.home / "nvidia-smi.log").exists()


def test_the_debug_log_tells_the_node_the_requirements_and_each_reason(sifman, ngc, node):
    node("470.57.02")
    log = sifman("-v", "check", "pytorch:25.09-py3", status=1).stderr
    for fact in ("driver '470.57.02'", "A100", "cuda=(13, 0)", "driver-too-old", "gpu-ok"):
        assert fact in log
