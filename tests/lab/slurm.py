"""A real one-node Slurm on loopback, with two stand-in GPUs."""

import os
import subprocess
from contextlib import ExitStack, contextmanager

from tests.lab.people import FUSE, need_root, wait_for
from tests.lab.registry import free_port
from tests.lab.tools import need

_SETTINGS = """\
ClusterName=lab
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={controller_port}
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
ReturnToService=2
KillWait=20
MailProg=/bin/true
GresTypes=gpu
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port={node_port} CPUs=2 Gres=gpu:2
PartitionName=gpu Nodes=n1 Default=YES State=UP
"""


@contextmanager
def slurm(folder):
    """Yields the variables that lead Slurm's commands to it."""
    need_root("Slurm")
    for name in ("state", "spool", "dev"):
        (folder / name).mkdir(parents=True)
    settings = _SETTINGS.format(folder=folder, controller_port=free_port(), node_port=free_port())
    (folder / "slurm.conf").write_text(settings)
    (folder / "gres.conf").write_text(f"NodeName=n1 Name=gpu File={folder}/nvidia[0-1]\n")
    for number, device in enumerate(("/dev/null", "/dev/zero")):  # Slurm wants character devices
        (folder / f"nvidia{number}").symlink_to(device)
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(1024))
    variables = {"SLURM_CONF": str(folder / "slurm.conf")}
    environment = {**os.environ, **variables}

    with ExitStack() as stack:
        log = stack.enter_context(open(folder / "log", "w"))

        def start(*command):
            process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            stack.callback(process.wait)
            stack.callback(process.terminate)

        files = {"key-file": "key", "socket": "sock", "pid-file": "pid", "seed-file": "seed"}
        start(need("munged"), "-F", "--force", *(f"--{flag}={folder}/munge.{end}" for flag, end in files.items()))
        wait_for((folder / "munge.sock").exists)
        start(need("slurmctld"), "-D", "-c")
        with_fuse = ["unshare", "--mount", "sh", "-c", f'{FUSE} && shift && exec "$@"', folder / "dev", "666"]
        start(*with_fuse, need("slurmd"), "-D", "-N", "n1")
        idle = ["timeout", "2", "sinfo", "-h", "-t", "idle", "-o", "%D"]
        wait_for(lambda: subprocess.run(idle, env=environment, capture_output=True).stdout.strip() == b"1")
        yield variables
