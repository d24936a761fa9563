"""An image's contents in `pull`, `check`, `run` and `submit`, and where they are kept."""

import json
import shutil

import pytest

import sifman as library
from sifman.images import inspect
from sifman.images.gc import collect_garbage
from tests.gpu.test_contents_verdict import TORCH_FOR_12_6
from tests.lab.driver import V100, libcuda, ngc_pytorch
from tests.lab.front import LOGINS
from tests.lab.gpu_code import installed, torch
from tests.lab.images import Image, file, layer
from tests.lab.sessions import new_session
from tests.lab.trees import make_sif, unsquash

ON_V100 = ("--driver", "580.95.05", "--gpu", "V100")
NO_CODE = "has code for capability 7.5 to 12.0"


def checked(sifman, *arguments, status=0):
    report = json.loads(sifman("check", "--json", *arguments, status=status).stdout)
    return report["verdict"], report["basis"]


def records(store):
    return sorted(path.name.partition(".")[2] for path in store.glob("contents/*"))


@pytest.fixture
def pip_torch(publish):
    return publish(*installed(torch()))


@pytest.fixture
def reads(monkeypatch):
    """The images that are read."""
    paths, real = [], inspect.inspect_image
    monkeypatch.setattr(inspect, "inspect_image", lambda path: paths.append(path) or real(path))
    return paths


def test_a_pull_reports_the_verdict_that_the_contents_change_and_run_only_warns(sifman, pip_torch, node):
    node("580.95.05", V100)
    assert checked(sifman, pip_torch) == ("unknown", "description")
    assert (
        f"on this node from unknown to fail: PyTorch 2.14.1 in this image {NO_CODE}" in sifman("pull", pip_torch).stderr
    )
    assert checked(sifman, pip_torch, status=1) == ("fail", "contents")
    assert NO_CODE in sifman("run", pip_torch, "true").stderr


@pytest.mark.huge
def test_the_contents_lift_a_refusal_once_they_are_recorded(sifman, publish, node, store):
    node("580.95.05", V100)
    image = publish(*installed(TORCH_FOR_12_6), Env=["CUDA_VERSION=13.0.1"])
    sifman("run", image, "true", status=125, code="incompatible")
    assert "from fail to ok" in sifman("pull", image).stderr
    assert sifman("run", image, "true").stderr == ""

    shutil.rmtree(store / "contents")  # as in a store of the first release
    sifman("run", image, "true", status=125, code="incompatible")
    assert not records(store)
    assert checked(sifman, image) == ("ok", "contents")
    sifman("run", image, "true")


@pytest.mark.huge
def test_what_fails_by_its_description_too_is_still_refused(sifman, publish, node):
    node("580.95.05", V100)
    image = publish(*installed(torch()), **ngc_pytorch("25.09", "13.0.1", "580.82.07"))
    sifman("pull", image)
    assert NO_CODE in sifman("run", image, "true", status=125, code="incompatible").stderr


@pytest.mark.huge
def test_the_bases_cuda_keeps_its_forward_compatibility_beside_an_older_framework(sifman, publish, node):
    node("570.86.10")
    compat = file("usr/local/cuda/compat/libcuda.so.1", libcuda())
    image = publish(*installed(TORCH_FOR_12_6), compat, Env=["CUDA_VERSION=13.0.1"])
    assert sifman("run", image, "sh", "-c", "echo $LD_LIBRARY_PATH").stdout.startswith("/usr/local/cuda/compat:")


def test_htcondor_asks_for_the_gpus_that_the_code_runs_on(sifman, publish):
    image = publish(*installed(torch()), Env=["CUDA_VERSION=11.2.2"])
    text = sifman("submit", "--scheduler=htcondor", "--dry-run", "--gpus=1", image, "true").stdout
    limits = "(Capability >= 7.5) && (MaxSupportedVersion =?= undefined || MaxSupportedVersion >= 13000)"
    assert f"require_gpus = {limits}\n" in text


@pytest.mark.huge
def test_a_file_and_a_folder_are_read_too(sifman, tmp_path):
    sif = make_sif(Image([layer(*installed(torch()))]), tmp_path / "x.sif")
    for image in (sif, unsquash(sif)):
        assert checked(sifman, image, *ON_V100, status=1) == ("fail", "contents")
        assert "PyTorch 2.14.1 for CUDA 13.0: sm_75 sm_80" in sifman("info", image).stdout
    sif.unlink()
    make_sif(Image([layer(*installed(TORCH_FOR_12_6))]), sif)
    assert checked(sifman, sif, *ON_V100) == ("ok", "contents")


def test_an_image_is_read_once_and_its_records_go_with_it(pip_torch, reads, store):
    library.pull(pip_torch)
    (framework,) = library.info(pip_torch).frameworks
    assert (framework.name, framework.version, framework.cuda, framework.rocm) == ("PyTorch", "2.14.1", "13.0", None)
    assert (len(reads), records(store)) == (1, ["gpu.json", "packages.json"])
    library.rm(pip_torch)
    assert not records(store)


@pytest.mark.parametrize("damage", ["{", '{"reader": 0}', '{"reader": 1, "frameworks": [{}]}'])
def test_a_record_that_cannot_be_used_is_made_again(pip_torch, reads, store, damage):
    library.pull(pip_torch)
    next(store.glob("contents/*.gpu.json")).write_text(damage)
    assert library.info(pip_torch).frameworks == library.info(pip_torch).frameworks != ()
    assert len(reads) == 2


def test_a_sites_image_is_recorded_in_the_users_store_for_as_long_as_it_is_there(
    pip_torch, reads, store, tmp_path, monkeypatch
):
    site = tmp_path / "site"
    with monkeypatch.context() as as_administrator:
        as_administrator.setenv("SIFMAN_STORE", str(site))
        library.pull(pip_torch)
    shutil.rmtree(site / "contents")
    monkeypatch.setenv("SIFMAN_SITE_STORES", str(site))
    assert library.info(pip_torch).frameworks
    collect_garbage(new_session())
    assert library.info(pip_torch).frameworks
    assert (len(reads), records(site), len(records(store))) == (2, [], 2)
    shutil.rmtree(site / "images")
    collect_garbage(new_session())
    assert not records(store)


def test_a_private_images_records_are_closed_to_others(front, store, monkeypatch):
    name = front.push("nvcr.io/private/torch:1", Image([layer(*installed(torch()))]))
    monkeypatch.setenv("NGC_API_KEY", LOGINS["nvcr.io"][1])
    assert library.pull(name).private
    assert [path.stat().st_mode & 0o777 for path in store.glob("contents/*")] == [0o600, 0o600]
