"""The guide for administrators. One ordinary account follows it, and another uses the result under real Lmod."""

import re
import shlex

import pytest

from tests.lab import software
from tests.lab.front import proxy
from tests.lab.images import Image, file, layer
from tests.lab.manual import blocks, follow, own_clone
from tests.lab.registry import distribution

PAGE = "administrators.md"
CUDA_OF_TAG = {"24.08-py3": "12.6.0", "24.09-py3": "12.6.1", "24.10-py3": "12.6.2", "29.01-py3": "19.0.0"}
SAMTOOLS = "quay.io/biocontainers/samtools"


def pytorch(tag):
    version = "2.5.0" if tag == "24.10-py3" else "2.5.1"
    metadata = file(
        f"{software.SITE_PACKAGES}/torch-{version}.dist-info/METADATA", f"Name: torch\nVersion: {version}\n"
    )
    config = {"Env": [*software.PYTHON_ENV, f"CUDA_VERSION={CUDA_OF_TAG[tag]}", f"RELEASE={tag}"]}
    return Image([software.busybox(), software.python(), layer(metadata)], config)


@pytest.fixture
def admin(people):
    return people("sifman2")


@pytest.fixture
def registries(admin, tmp_path):
    """Only the administrator can reach them. The suite's own registry would list the tags of other tests too."""
    with distribution(tmp_path) as registry, proxy(registry, admin.home.parent) as front:
        for tag in CUDA_OF_TAG:
            front.push(f"nvcr.io/nvidia/pytorch:{tag}", pytorch(tag))
        admin.env |= {"https_proxy": front.url, "SSL_CERT_FILE": front.ca_file}
        yield front


def install_shpc(folder, admin, front):
    """Lay out what shpc has after one install: its registry, its module, and the SIF that Apptainer has pulled."""
    image = Image([software.busybox(), layer(file("bin/samtools", "#!/bin/sh\necho aligned", 0o755))])
    front.push(f"{SAMTOOLS}:1.21", image)
    recipe = f"docker: {SAMTOOLS}\ntags: {{'1.21': '{image.digest}'}}\naliases: {{samtools: /bin/samtools}}\n"
    admin.write(folder / "registry" / SAMTOOLS / "container.yaml", recipe)
    admin.write(folder / "modules" / SAMTOOLS / "1.21/module.lua", "")
    sif = admin.folder(folder / "containers" / SAMTOOLS / "1.21") / f"samtools-1.21-{image.digest}.sif"
    admin.call("apptainer", "pull", sif, f"docker://{SAMTOOLS}@{image.digest}")
    return image


@pytest.mark.huge
@pytest.mark.xdist_group("slurm")
def test_the_administrators_guide(admin, user, registries, cluster, outside):
    top = admin.folder(outside / "top")
    admin.folder(top / "scratch").chmod(0o1777)

    def here(text):
        """The lab has no wheels of the optional parts, and its group has another name."""
        text = re.sub(r"/(sw|scratch)\b", rf"{top}/\1", text)
        return text.replace("[conda,uv,signatures]", "").replace("swadmin", "sifman2")

    wheels, install, profile, store, apply, shpc, usage, withdraw = map(here, blocks(PAGE))
    settings, site_file, policy = map(here, blocks(PAGE, "toml"))
    admin.env |= cluster
    for person in (admin, user):
        person.env["USER"] = person.account.pw_name
    user.env["SIFMAN_OFFLINE"] = "1"
    user.write(user.home / "train.py", "import os; print(os.environ['RELEASE'])")

    follow(admin, f"cd {own_clone(admin)}", wheels)
    admin.env["PIP_FIND_LINKS"] = None
    follow(admin, install)
    admin.write(top / "sw/sifman/config.toml", settings)
    admin.write(top / "sw/sifman/site.toml", site_file)
    admin.umask = 0o077
    follow(admin, profile, store)
    assert [re.sub(r"\(\w+\)", "(...)", follow(admin, profile, apply))] == blocks(PAGE, "text")
    assert follow(user, profile, *blocks(PAGE, "bash")).split() == ["24.10-py3", "24.09-py3"]

    samtools = install_shpc(top / "sw/shpc", admin, registries)
    registries.requests = []
    assert f"added      {SAMTOOLS}/1.21" in follow(admin, profile, shpc)
    assert not any(request.is_download_of(samtools.layers[-1].digest) for request in registries.requests)
    assert follow(user, profile, f"module load {SAMTOOLS}/1.21/module", "samtools") == "aligned\n"

    (crontab,) = map(here, blocks(PAGE, "crontab"))
    reachable = [f"{name}={admin.env[name]}" for name in ("https_proxy", "SSL_CERT_FILE")]
    by_cron = admin.call("env", "-i", f"HOME={admin.home}", "LOGNAME=sifman2", *reachable, *shlex.split(crontab)[5:])
    assert (by_cron.stdout, by_cron.stderr) == ("", "")
    used = re.findall(r"(?m)^(\S+/\S+) +([0-9]+) +([0-9]+)", follow(admin, profile, usage))
    assert sorted(used) == [
        ("pytorch/24.09-py3", "0", "0"),
        ("pytorch/24.10-py3", "1", "1"),
        (f"{SAMTOOLS}/1.21", "1", "1"),
    ]

    found, _, changes = follow(admin, profile, withdraw).partition("added")
    assert ("24.10-py3" in found, "24.09-py3" in found, "retired    pytorch/24.10-py3" in changes) == (
        True,
        False,
        True,
    )
    assert follow(user, profile, "module load pytorch", "python train.py") == "24.09-py3\n"
    refusal = follow(user, profile, "module load pytorch/24.10-py3 2>&1", "! python train.py 2>&1")
    assert ("use pytorch/24.09-py3" in " ".join(refusal.split()), "a security fault" in refusal) == (True, True)

    admin.write(top / "sw/sifman/policy.toml", policy)
    assert "policy.toml" in follow(user, profile, "! sifman pull ubuntu:24.04 2>&1")
    assert follow(user, profile, f"module load {SAMTOOLS}", "samtools") == "aligned\n"
    assert follow(admin, profile, apply) == ""
