"""The runtime's own variables and directives count as its flags do."""

import shlex

import pytest

from tests.lab.driver import stand_in_driver
from tests.lab.people import need_root


@pytest.fixture
def resident(anyone):
    """The user with HOME as their account has it, so that the runtime mounts it by itself."""
    need_root("mounting")
    home = anyone.account.pw_dir
    anyone.write(anyone.home / "project/in", "mine")
    anyone.write(anyone.home / "secret", "")
    anyone.setup = f"mount --bind {anyone.home} {home} && cd {home}/project"
    anyone.env |= {"HOME": home, "PWD": f"{home}/project"}
    return anyone


ONE_ID = {"APPTAINER_IGNORE_SUBUID": "1", "APPTAINER_IGNORE_FAKEROOT_COMMAND": "1"}
SHOW = ("sh", "-c", "cat in; test -e ~/secret || echo ' alone'")


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        ([], {"SINGULARITY_NO_HOME": "1"}),
        ([], {"SINGULARITY_NO_MOUNT": "home"}),
        ([], {"SINGULARITY_CONTAIN": "true"}),
        (["--runtime-arg", "--no-mount tmp,home"], {}),
        (["--runtime-arg=-ec"], {}),
    ],
)
def test_without_home_a_working_directory_under_it_still_works(resident, image, flags, env):
    assert resident("run", *flags, image, *SHOW, env=env).stdout == "mine alone\n"


def test_a_site_that_mounts_no_home_gets_none(resident, runtime, image):
    assert resident("run", image, *SHOW, env={"SINGULARITY_NO_HOME": "false"}).stdout == "mine"
    resident.setup = f"{runtime.configured(resident, mount_home='no')} && {resident.setup}"
    assert resident("run", image, *SHOW).stdout == "mine alone\n"


@pytest.mark.parametrize("runtime", ["apptainer-1.4"], indirect=True)
@pytest.mark.parametrize("name", ["APPTAINER_NO_HOME", "APPTAINER_FAKEROOT"])
def test_apptainers_own_variables_count(resident, image, name):
    assert resident("run", image, "cat", "in", env={name: "1", **ONE_ID}).stdout == "mine"


def test_without_the_hosts_tmp_a_working_directory_under_it_still_works(anyone, runtime, image):
    anyone.setup = runtime.configured(anyone, mount_tmp="no")
    project = anyone.write(anyone.home.parent / "project/in", "mine").parent
    assert str(project).startswith("/var/tmp/")
    assert anyone("run", image, "cat", "in", cwd=project).stdout == "mine"


def test_where_users_may_bind_nothing_the_program_starts_at_home(resident, runtime, image, outside):
    resident.setup = f"{runtime.configured(resident, user_bind_control='no')} && {resident.setup}"
    assert resident("run", image, "cat", "in").stdout == "mine"
    resident.setup += f" && cd {outside}"
    done = resident("run", image, "pwd")
    assert (done.stdout, f"not in {outside}" in done.stderr) == (f"{resident.account.pw_dir}\n", True)


def test_a_clean_environment_by_variable_keeps_the_jobs(anyone, image):
    env = {"SINGULARITY_CLEANENV": "1", "SINGULARITY_PWD": "/etc", "SLURM_JOB_ID": "7", "OTHER": "1"}
    assert anyone("run", image, "sh", "-c", "echo $SLURM_JOB_ID $OTHER $PWD", env=env).stdout == "7 /etc\n"


def test_the_variable_for_nv_gives_no_gpu_to_a_job_without_a_grant(anyone, image, outside):
    env = {"SINGULARITY_NV": "1", "SLURM_JOB_ID": "7", "PATH": f"{stand_in_driver(outside / 'd')}:{anyone.env['PATH']}"}
    assert anyone("run", image, "ls", "/.singularity.d/libs", env=env).stdout == ""


@pytest.mark.parametrize(
    ("version", "flags", "is_passed"),
    [("4.0.3", [], True), ("4.3.1", ["--runtime-arg=--oci"], False), ("3.11.5", [], False)],
)
def test_singularityce_4_is_kept_out_of_its_oci_mode(sifman, image, version, flags, is_passed):
    """No SingularityCE 4 can be installed in the lab, so only its version is played."""
    program = sifman.write(sifman.home / "singularity", f"#!/bin/sh\necho singularity-ce version {version}", 0o755)
    line = sifman("run", "--dry-run", *flags, image, "true", env={"SIFMAN_RUNTIME": program}).stdout
    assert ("--no-oci" in shlex.split(line)) == is_passed
