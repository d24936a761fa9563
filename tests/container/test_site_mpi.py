"""Presets with real MPI libraries and their real launchers. Nothing here has a fabric."""

import json
import re

import pytest

from tests.lab.images import Image
from tests.lab.job_logs import header, printed
from tests.lab.mpi import installed_as_in_conda
from tests.lab.tools import MPI, OPEN_MPI, OTHER_MPICH


@pytest.fixture
def built_with(registry, user):
    def pull(prefix):
        name = registry.push(f"test/{prefix.name}:1", Image(installed_as_in_conda(prefix)))
        user("pull", name)
        return name

    return pull


def draft_preset(user, prefix):
    draft = user("doctor", "--mpi", env={"PATH": f"{prefix}/bin:/usr/bin:/bin"}).stdout
    user.write(user.home / ".config/sifman/presets/mpi.toml", draft)
    return draft


def ranks(user, launcher, *arguments, count=3, **options):
    """What the ranks say, without the version's last part."""
    output = user.call(*launcher, "-n", str(count), *user.program, "run", *arguments, "which-mpi", **options).stdout
    return sorted(re.sub(r"(Version:\s*|v)(\d+\.\d+)\S*", r"\2", line) for line in output.splitlines())


def one_job_of(version, count=3):
    return [f"rank {rank} of {count}, sum {sum(range(count))}, {version}" for rank in range(count)]


def test_the_nodes_mpich_takes_the_place_of_the_images_despite_an_rpath(user, built_with):
    image = built_with(OTHER_MPICH)
    assert "MPICH 4.2" in draft_preset(user, MPI)
    assert "Version:\t3.4" in user("run", image, "which-mpi").stdout
    only_shared_memory = {"UCX_TLS": "posix,self", "MPIR_CVAR_NOLOCAL": "1", "MPIR_CVAR_CH4_NETMOD": "ucx"}
    launcher = [MPI / "bin/mpiexec"]
    assert ranks(user, launcher, "--with", "mpi", image, env=only_shared_memory) == one_job_of("MPICH 4.2")


@pytest.mark.huge
@pytest.mark.parametrize("netmod", ["ucx", "ofi"])
def test_every_runtime_swaps_mpich(anyone, built_with, netmod):
    draft_preset(anyone, MPI)
    options = ["--with=mpi", f"--env=MPIR_CVAR_CH4_NETMOD={netmod}", built_with(OTHER_MPICH)]
    assert ranks(anyone, [MPI / "bin/mpiexec"], *options) == one_job_of("MPICH 4.2")


@pytest.mark.huge
@pytest.mark.parametrize("flags", [[], ["--with=mpi"]])
def test_open_mpi_under_mpirun_is_one_job_over_shared_memory(user, built_with, outside, flags):
    assert "Open MPI 5.0" in draft_preset(user, OPEN_MPI)
    launcher = [OPEN_MPI / "bin/mpirun", "--oversubscribe", "--mca", "pml", "ob1", "--mca", "btl", "sm,self"]
    launcher += ["--prtemca", "prte_tmpdir_base", outside]
    assert ranks(user, launcher, *flags, built_with(OPEN_MPI)) == one_job_of("Open MPI 5.0")


@pytest.mark.huge
@pytest.mark.xdist_group("slurm")
def test_ranks_on_two_nodes_of_slurm_are_one_job(user, built_with, cluster):
    draft_preset(user, MPI)
    launcher = ["srun", "--nodes=2", "--mpi=pmi2"]
    assert ranks(user, launcher, "--with=mpi", built_with(OTHER_MPICH), env=cluster) == one_job_of("MPICH 4.2")


@pytest.mark.huge
@pytest.mark.xdist_group("slurm")
def test_a_submitted_job_has_the_preset_and_knows_its_image_by_name(user, built_with, cluster):
    draft_preset(user, MPI)
    image, options = built_with(OTHER_MPICH), ("--wait", "--nodes=2", "--tasks=2", "--mpi=pmi2", "--with=mpi")
    script = "which-mpi; echo $SIFMAN_IMAGE $SIFMAN_DIGEST"
    log = user("submit", *options, image, "sh", "-c", script, env=cluster).stdout.splitlines()[1]
    assert len(re.findall(r"rank [01] of 2, sum 1, MPICH Version:\s*4\.2", printed(log))) == 2
    assert printed(log).count(f"{image} {header(log)['digest']}\n") == 2


@pytest.mark.huge
@pytest.mark.xdist_group("slurm")
def test_ranks_of_slurms_pmix_are_one_job(user, built_with, cluster):
    """The lab's nodes share /tmp, so this takes one. It is not named as its host is, so its ranks must use TCP."""
    launcher = ["srun", "--nodes=1", "--mpi=pmix"]
    env = {**cluster, "OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "tcp,self", "OMPI_MCA_btl_tcp_if_include": "lo"}
    assert ranks(user, launcher, built_with(OPEN_MPI), count=2, env=env) == one_job_of("Open MPI 5.0", count=2)


@pytest.mark.huge
@pytest.mark.parametrize(("on_node", "in_image"), [(MPI, OPEN_MPI), (OPEN_MPI, OTHER_MPICH)])
def test_the_two_families_are_refused_with_both_versions(user, built_with, on_node, in_image):
    image = built_with(in_image)
    draft_preset(user, on_node)
    refusal = user("run", "--with", "mpi", image, "which-mpi", status=125, code="incompatible").stderr
    assert re.search(r"MPICH \d\.\d", refusal)
    assert "Open MPI 5.0" in refusal
    assert "try: an image that is built with" in refusal
    report = json.loads(user("check", "--json", "--with", "mpi", image, status=1).stdout)
    assert (report["verdict"], "Open MPI 5.0" in report["reasons"][0]) == ("fail", True)
    user("module", "add", "--with", "mpi", image, status=1, code="incompatible")
