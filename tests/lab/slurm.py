"""A real Slurm on loopback: two nodes with stand-in A100s, one with a GeForce and an old driver, one with no GPU."""

import os
import subprocess
from contextlib import ExitStack, contextmanager

from tests.lab.driver import A100, GEFORCE, stand_in_driver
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
SlurmdSpoolDir={folder}/%n/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n/pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
ReturnToService=2
KillWait=20
MaxArraySize=4001
MailProg=/bin/true
TaskProlog={folder}/prolog
NodeName=DEFAULT CPUs=2 RealMemory=4000 TmpDisk=4000
"""
_FOUR_NODES = """\
GresTypes=gpu
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[0]} Gres=gpu:4
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[1]} Gres=gpu:4
NodeName=n3 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[2]} Gres=gpu:4
NodeName=n4 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[3]}
PartitionName=gpu Nodes=n[1-2] Default=YES State=UP
PartitionName=old Nodes=n3 State=UP
PartitionName=cpu Nodes=n4 State=UP
"""
_ONE_NODE = """\
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[0]} %s
PartitionName=normal Nodes=n1 Default=YES State=UP
"""
_DRIVERS = {"n1": ("580.95.05", A100), "n2": ("580.95.05", A100), "n3": ("470.57.02", GEFORCE), "n4": None}


def slurm_of_one_node(folder, setup, *, has_gpu_resource):
    """Another cluster. `setup` is the shell commands that give its node GPUs."""
    nodes = _ONE_NODE % ("Gres=gpu:4\nGresTypes=gpu" if has_gpu_resource else "")
    return slurm(folder, nodes, {"n1": None}, setup)


@contextmanager
def slurm(folder, nodes=_FOUR_NODES, drivers=_DRIVERS, setup="true"):
    """Yields the variables that lead Slurm's commands to it."""
    need_root("Slurm")
    for name in ("state", "dev", *(f"{node}/spool" for node in drivers)):
        (folder / name).mkdir(parents=True)
    for node, facts in drivers.items():
        if facts:
            stand_in_driver(folder / node, *facts, cards=4)
    (folder / "prolog").write_text(f'#!/bin/sh\necho "export PATH={folder}/$SLURMD_NODENAME/bin:$PATH"\n')
    (folder / "prolog").chmod(0o755)
    ports = [free_port() for _ in drivers]
    settings = (_SETTINGS + nodes).format(folder=folder, controller_port=free_port(), ports=ports)
    (folder / "slurm.conf").write_text(settings)
    if "GresTypes" in nodes:
        (folder / "gres.conf").write_text(f"NodeName=n[1-3] Name=gpu File={folder}/nvidia[0-3]\n")
    for number, device in enumerate(
        ("/dev/null", "/dev/zero", "/dev/full", "/dev/urandom")
    ):  # Slurm wants character devices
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
        with_fuse = [
            "unshare",
            "--mount",
            "sh",
            "-c",
            f'{FUSE} && {setup} && shift && exec "$@"',
            folder / "dev",
            "666",
        ]
        for node in drivers:
            start(*with_fuse, need("slurmd"), "-D", "-N", node)
        idle = ["timeout", "2", "sinfo", "-h", "-t", "idle", "-o", "%D"]
        wait_for(
            lambda: subprocess.run(idle, env=environment, capture_output=True).stdout.strip() == b"%d" % len(drivers)
        )
        yield variables
