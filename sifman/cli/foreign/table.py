"""The table of Apptainer's and Docker's flags, each with what it means here.

A flag that sifman's verb has too, with the same meaning, needs no row.
"""

from __future__ import annotations

from sifman.cli.foreign import meanings
from sifman.cli.foreign.flags import Flags, as_typed, declare
from sifman.cli.foreign.meanings import nothing, refused, same_as, to_runtime

_SERVICE = "sifman service start NAME IMAGE COMMAND, or sifman submit"
_OWN_NETWORK = refused("the container uses the node's own network", "leave it out")
_NO_ROOT = "a container has your own rights, and no more"
_NODES_NAMESPACE = refused(
    "only Docker's value host can be honoured",
    "leave it out; or sifman exec, if you mean Apptainer's flag",
    unless="host|keep-id",
)
_NO_SANDBOX = refused("images are kept as SIF files", "sifman stage IMAGE, which unpacks one")

_APPTAINER_FETCHING: Flags = {
    **declare(nothing, "--disable-cache", "--no-https", "--nohttps"),
    **declare(refused("sifman keeps your logins itself", "sifman login REGISTRY"), "--docker-login", "--authfile FILE"),
    **declare(refused("sifman asks no Docker daemon", "docker save, and docker-archive:FILE"), "--docker-host SOCKET"),
}

APPTAINER_EXEC: Flags = {
    **_APPTAINER_FETCHING,
    **declare(meanings.all_gpus, "--nv", "--rocm"),
    **declare(as_typed, "-B --bind SRC:DST", "--env-file FILE", "--writable-tmpfs"),
    **declare(same_as("--clean-env"), "-e --cleanenv"),
    **declare(same_as("--workdir"), "--pwd DIR", "--cwd DIR"),
    **declare(meanings.apptainer_variables, "--env LIST"),
    **declare(meanings.mount, "--mount FIELDS"),
    **declare(refused("this is Apptainer's exec, not Docker's", "sifman service exec NAME COMMAND"), "-t"),
    **declare(
        to_runtime,
        *("-c --contain", "-C --containall", "--compat", "--no-home", "-H --home DIR", "--no-mount LIST"),
        *("-W --workdir DIR", "-S --scratch DIR", "-o --overlay FILE", "-w --writable", "--fusemount SPEC"),
        *("-f --fakeroot", "-u --userns", "-p --pid", "--no-pid", "-i --ipc", "--uts", "--hostname NAME", "--sharens"),
        *("-n --net", "--network NAME", "--network-args ARGS", "--netns-path PATH", "--dns LIST"),
        *("--app NAME", "--no-eval", "--no-init", "--no-umask", "--unsquash", "--nvccli", "--oci", "--no-oci"),
        *("--add-caps LIST", "--drop-caps LIST", "--allow-setuid", "--keep-privs", "--no-privs", "--security LIST"),
        *("--apply-cgroups FILE", "--cpus N", "--cpu-shares N", "--cpuset-cpus LIST", "--cpuset-mems LIST"),
        *("--memory SIZE", "--memory-reservation SIZE", "--memory-swap SIZE", "--oom-kill-disable", "--pids-limit N"),
        *("--blkio-weight N", "--blkio-weight-device SPEC", "--passphrase", "--pem-path FILE", "--shell PROGRAM"),
        *("--device NAME", "--cdi-dirs LIST", "--data SRC:DST", "--tmpdir DIR"),
    ),
}
"""The flags of `apptainer exec`, `run` and `shell`, and those of SingularityCE."""

DOCKER_RUN: Flags = {
    **declare(meanings.chosen_gpus, "--gpus WHICH"),
    **declare(meanings.docker_runtime, "--runtime NAME"),
    **declare(meanings.device, "--device PATH"),
    **declare(meanings.volume, "-v --volume SRC:DST"),
    **declare(meanings.docker_workdir, "-w DIR"),
    **declare(meanings.docker_variable, "-e NAME=VALUE"),
    **declare(meanings.published_port, "-p --publish OUTER:INNER"),
    **declare(meanings.network, "--net --network NAME"),
    **declare(meanings.user, "-u --user NAME"),
    **declare(meanings.own_platform, "--platform PLATFORM"),
    **declare(
        nothing,
        *("--rm", "-i --interactive", "-t --tty", "--init", "--read-only", "--name NAME", "-l --label TEXT"),
        *("--shm-size SIZE", "--ulimit LIMIT", "--expose PORT", "--group-add GROUP"),
    ),
    **declare(_NODES_NAMESPACE, "--ipc MODE", "--pid MODE", "--uts MODE", "--userns MODE", "--cgroupns MODE"),
    **declare(refused("sifman run stays in the foreground", _SERVICE), "-d --detach"),
    **declare(refused("nothing restarts a container", _SERVICE, unless="no"), "--restart POLICY"),
    **declare(refused(_NO_ROOT, "leave it out: the GPUs and the node's other devices work without it"), "--privileged"),
    **declare(refused(_NO_ROOT, "leave it out", unless="(CAP_)?(SYS_PTRACE|IPC_LOCK|SYS_NICE)"), "--cap-add NAME"),
    **declare(
        refused(_NO_ROOT, "leave it out", unless="(seccomp|apparmor)[=:]unconfined|label[=:]disable"),
        "--security-opt OPTION",
    ),
    **declare(_OWN_NETWORK, "-P --publish-all", "--add-host HOST", "--link NAME"),
    **declare(refused("there are no volumes here", "-v /a/folder:/where/inside"), "--volumes-from NAME", "--tmpfs DIR"),
    **declare(refused("a stored tag stays as it is", "sifman update IMAGE first", unless="missing"), "--pull WHEN"),
    **declare(
        refused("on a cluster, the scheduler sets a job's limits", "sifman submit --cpus N --memory SIZE"),
        *("--cpus N", "-m --memory SIZE", "--memory-swap SIZE"),
    ),
}
"""The flags that only `docker run` has, or to which it gives another meaning than Apptainer does."""

APPTAINER_PULL: Flags = {
    **_APPTAINER_FETCHING,
    **declare(meanings.architecture, "--arch NAME"),
    **declare(nothing, "--no-cleanup"),
    **declare(nothing, "-F --force", "--name FILE", "--dir DIR"),  # `lines` reads these with the operands
    **declare(_NO_SANDBOX, "--sandbox"),
    **declare(refused("sifman pulls from OCI registries", "an image with docker:// or oras://"), "--library URL"),
}

APPTAINER_BUILD: Flags = {
    **_APPTAINER_FETCHING,
    **declare(same_as("--force"), "-F"),
    **declare(nothing, "--fakeroot", "--userns", "--fix-perms", "--no-cleanup", "--warn-unused-build-args"),
    **declare(_NO_SANDBOX, "-s --sandbox", "-u --update"),
    **declare(refused("sifman builds on this machine, and needs no root for that", "leave it out"), "-r --remote"),
    **declare(same_as("--no-test"), "-T --notest"),
}

DOCKER_BUILD: Flags = {
    **declare(same_as("--name"), "-t --tag NAME"),
    **declare(same_as("--force"), "--no-cache"),
    **declare(meanings.own_platform, "--platform PLATFORM"),
    **declare(nothing, "--rm", "--force-rm", "--load", "--progress STYLE", "--shm-size SIZE", "--ulimit LIMIT"),
    **declare(refused("a stored base stays as it is", "sifman update BASE first"), "--pull"),
    **declare(refused("a build ends in the store", "sifman push NAME oras://REGISTRY/NAME:TAG afterwards"), "--push"),
}

APPTAINER_ITSELF: Flags = declare(
    as_typed, "-q --quiet", "-s --silent", "-v --verbose", "-d --debug", "--nocolor", "-c --config FILE"
)
"""The flags that stand before one of Apptainer's verbs."""
