"""A real HTCondor pool on loopback, with two stand-in GPUs, run by an ordinary account.

Its daemons see Debian 13's /usr, in a mount namespace of their own.
"""

import os
import signal
import subprocess
from contextlib import contextmanager

from tests.lab import software
from tests.lab.images import Image, file, layer
from tests.lab.people import FUSE, account, wait_for
from tests.lab.registry import free_port
from tests.lab.tools import APPTAINER, CONDOR, TOOLS, missing
from tests.lab.trees import make_sif

_SETTINGS = """\
RELEASE_DIR = /usr
LIBEXEC = {folder}/libexec
LOCAL_DIR = {folder}
LOCK = $(LOG)
RUN = $(LOG)
DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD STARTD
CONDOR_HOST = 127.0.0.1
COLLECTOR_HOST = 127.0.0.1:{port}
NETWORK_INTERFACE = 127.0.0.1
SEC_DEFAULT_AUTHENTICATION = REQUIRED
SEC_DEFAULT_AUTHENTICATION_METHODS = FS
ALLOW_READ = *
SINGULARITY = {folder}/apptainer
MACHINE_RESOURCE_INVENTORY_GPUs = {folder}/gpus
ENVIRONMENT_FOR_AssignedGPUs = CUDA_VISIBLE_DEVICES=/CUDA//
NEGOTIATOR_INTERVAL = 1
UPDATE_INTERVAL = 2
CLAIM_WORKLIFE = 0
FILETRANSFER_PLUGINS = {folder}/federation
"""
_SAME = {
    "false": "BIND_ALL_INTERFACES ENABLE_IPV6 USE_SHARED_PORT RUNBENCHMARKS",
    "NONE": "CONDOR_DEVELOPERS CONDOR_DEVELOPERS_COLLECTOR",
    "sifman1@*": "ALLOW_WRITE ALLOW_DAEMON ALLOW_NEGOTIATOR ALLOW_ADMINISTRATOR",
    "1": "NEGOTIATOR_CYCLE_DELAY NEGOTIATOR_MIN_INTERVAL SCHEDD_MIN_INTERVAL",
}
_GPUS = """\
DetectedGPUs="GPU-aaaa0000, GPU-bbbb1111"
GPU_aaaa0000=[ id="GPU-aaaa0000"; DeviceName="Tesla V100"; Capability=7.0; DriverVersion=12.2; NvidiaDriver="535.104.05"; MaxSupportedVersion=12020; ]
GPU_bbbb1111=[ id="GPU-bbbb1111"; DeviceName="NVIDIA A100"; Capability=8.0; DriverVersion=12.2; NvidiaDriver="535.104.05"; MaxSupportedVersion=12020; ]
"""  # noqa: E501
# The pool's only transfer plugin. The address osdf:///PATH or pelican://HOST/PATH stands for the file /PATH.
_FEDERATION = """\
if [ "$1" = -classad ]; then
    printf '%s\\n' 'PluginVersion = "1"' 'PluginType = "FileTransfer"' 'SupportedMethods = "osdf,pelican"'
else
    cp "/${1#*://*/}" "$2"
fi"""


def _script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def _clients(folder):
    """They run on this machine through Debian 13's own loader."""
    loader = next(CONDOR.glob("usr/lib/*/ld-linux*"))
    libraries = f"{loader.parent}:{CONDOR}/usr/lib:{CONDOR}/usr/lib/condor"
    folder.mkdir()
    for program in CONDOR.glob("usr/bin/condor_*"):
        _script(folder / program.name, f'exec {loader} --library-path {libraries} {program} "$@"')
    return folder


def _libexec(folder):
    """SIF jobs stay idle unless the node can run exit_37.sif, which Debian leaves out."""
    folder.mkdir()
    for entry in (CONDOR / "usr/libexec/condor").iterdir():
        (folder / entry.name).symlink_to(f"/usr/libexec/condor/{entry.name}")
    make_sif(Image([software.busybox(), layer(file("exit_37", "#!/bin/sh\nexit 37\n", 0o755))]), folder / "exit_37.sif")


@contextmanager
def condor(folder):
    """Yields the variables that lead to it, and the folder of its commands."""
    if not (CONDOR / "usr/sbin/condor_master").exists():
        missing("HTCondor is not installed: run make test")
    owner = account()
    for name in ("log", "spool", "execute", "dev"):
        (folder / name).mkdir(parents=True)
        os.chown(folder / name, owner.pw_uid, owner.pw_gid)
    same = "".join(f"{key} = {value}\n" for value, keys in _SAME.items() for key in keys.split())
    (folder / "config").write_text(_SETTINGS.format(folder=folder, port=free_port()) + same)
    _script(folder / "gpus", f"cat <<'END'\n{_GPUS}END")
    _script(folder / "apptainer", f'PATH={TOOLS / APPTAINER}/bin:/usr/bin exec apptainer "$@"')
    _script(folder / "federation", _FEDERATION)
    _libexec(folder / "libexec")
    commands, variables = _clients(folder / "bin"), {"CONDOR_CONFIG": str(folder / "config")}
    become = ["setpriv", f"--reuid={owner.pw_uid}", f"--regid={owner.pw_gid}", "--init-groups"]
    script = f'{FUSE} && mount --bind {CONDOR}/usr /usr && shift && exec "$@"'
    command = ["unshare", "--mount", "sh", "-c", script, folder / "dev", "666", *become, "condor_master", "-f"]
    environment = {"PATH": "/usr/bin:/usr/sbin", **variables}
    with subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, cwd="/") as master:
        try:
            for question in (["-af", "HasSIF"], ["-schedd", "-af", "true"]):
                status = [*become, commands / "condor_status", *question]
                wait_for(lambda: b"true" in subprocess.run(status, env=environment, capture_output=True).stdout)  # noqa: B023
            yield variables, commands
        finally:
            master.send_signal(signal.SIGQUIT)  # a fast shutdown
