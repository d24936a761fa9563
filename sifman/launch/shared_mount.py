"""Shared mounts: one FUSE mount of an image for all of a user's containers that would be killed together.

The kernel keeps a mount's inflated pages for as long as the mount lives, so later containers find the libraries in
memory. A keeper (`mount_keeper.py`) holds each mount, and is found by the name of its socket. Binding that name is
also the lock by which one of many ranks becomes the one that mounts.
"""

from __future__ import annotations

import errno
import os
import re
import resource
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from sifman._launcher.attach import MountTicket, ask_keeper
from sifman.base.files import sha256_hex
from sifman.base.log import ignoring, logger
from sifman.base.programs import own_program
from sifman.base.version import VERSION
from sifman.launch import mount_keeper
from sifman.launch.mount_keeper import KeeperOrder
from sifman.launch.runtime import Runtime

IDLE_SECONDS = 150
"""How often a keeper looks whether its mount is in use. It ends between one and two such periods after the last use."""

_JOB_STEP_VARIABLES = (
    "SLURM_JOB_ID SLURM_STEP_ID SLURMD_NODENAME _CONDOR_SCRATCH_DIR _CONDOR_JOB_AD PBS_JOBID LSB_JOBID LSB_JOBINDEX "
    "JOB_ID SGE_TASK_ID FLUX_JOB_ID"
)
_INHERITED_LIMITS = (resource.RLIMIT_CPU, resource.RLIMIT_AS, resource.RLIMIT_DATA)
_KEEPER_START_SECONDS = 30
_MOST_KEEPER_STARTS = 2
_RETRY_SECONDS = 0.005
_QUESTION_SECONDS = 2


@dataclass(frozen=True)
class SharedMount:
    """A mount that containers can share. It need not exist yet."""

    address: str
    """The name of its keeper's socket."""
    order: KeeperOrder
    keeper_environ: Mapping[str, str] = field(repr=False)
    layer: SharedMount | None = None
    """The mount of the package layer that goes over this image. It has a keeper of its own."""

    def ticket(self) -> MountTicket:
        """Return a ticket for the mount, after making the mount if need be. OSError says why that is impossible."""
        ticket = self._own_ticket()
        try:
            ticket.layer = self.layer.ticket() if self.layer else None
        except OSError:
            ticket.close()
            raise
        return ticket

    def _own_ticket(self) -> MountTicket:
        deadline = time.monotonic() + _KEEPER_START_SECONDS
        keepers_started = 0
        while True:
            try:
                return MountTicket(self.address)
            except (ConnectionError, BlockingIOError):  # there is no keeper, or it has a long queue
                if keepers_started == _MOST_KEEPER_STARTS or time.monotonic() > deadline:
                    raise
            if self._start_keeper():
                keepers_started += 1
            else:
                time.sleep(_RETRY_SECONDS)

    def _start_keeper(self) -> bool:
        """Start the keeper, and return True. Return False if another process has its socket's name."""
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            try:
                listener.bind(f"\0{self.address}")
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    return False
                raise
            listener.listen(socket.SOMAXCONN)
            logger.debug("starting a keeper at %s, with %s", self.address, self.order)
            subprocess.run(
                [*own_program(mount_keeper), *self.order],
                stdin=listener.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env=self.keeper_environ,
                start_new_session=True,
                check=False,
            )
        return True


@dataclass(frozen=True)
class RunningKeeper:
    """One of this user's keepers on this node, in any job."""

    address: str
    image: Path
    """The real path of the image that it has mounted."""

    def end_if_idle(self) -> bool:
        """End the mount unless a container is using it, and return whether it has ended."""
        with ignoring(OSError):
            return ask_keeper(self.address, mount_keeper.END_IF_IDLE, _QUESTION_SECONDS)[0] == mount_keeper.ENDED
        return False


def describe_shared_mount(
    image: Path,
    *,
    offset: int,
    helper: str,
    runtime: Runtime,
    use_marker: Path | None,
    environ: Mapping[str, str],
    is_layer: bool = False,
) -> SharedMount:
    """Return the mount of an image that this process shares with others. Nothing is mounted yet."""
    order = KeeperOrder(
        image=os.path.realpath(image),
        offset=str(offset),
        helper=os.path.abspath(helper),
        # The runtime has that folder's parent to itself, and no container needs to see it.
        mount_point=str(Path(runtime.session_folder).with_name("sifman")),
        idle_seconds=str(IDLE_SECONDS),
        use_marker=os.path.abspath(use_marker) if use_marker else "",
        # A layer's readers are in the user namespace of its base's keeper, which allow_other would shut out.
        access="" if is_layer else "allow_other",
    )
    file = image.stat()
    identity = (VERSION, order, file.st_dev, file.st_ino, file.st_size, file.st_ctime_ns, *_sharing_group(environ))
    return SharedMount(
        address=_address_prefix() + sha256_hex(ascii(identity))[:32],
        order=order,
        # A Python from a site's module may find its own library only through this variable.
        keeper_environ={name: environ[name] for name in ["LD_LIBRARY_PATH"] if name in environ},
    )


def running_keepers() -> list[RunningKeeper]:
    """Return this user's keepers on this node that answer, and that have a mount."""
    keepers = []
    for address in sorted(set(_listed_addresses())):
        with ignoring(OSError):
            image, _ = ask_keeper(address, mount_keeper.DESCRIBE, _QUESTION_SECONDS)
            keepers.append(RunningKeeper(address=address, image=Path(image)))
    return keepers


def _listed_addresses() -> Iterator[str]:
    with suppress(FileNotFoundError):  # some sandboxed kernels have no such list
        sockets = os.fsdecode(Path("/proc/net/unix").read_bytes())
        yield from re.findall(rf"(?m) @({_address_prefix()}[0-9a-f]+)$", sockets)


def _address_prefix() -> str:
    return f"sifman-mount/{os.geteuid()}/"


def _sharing_group(environ: Mapping[str, str]) -> Iterator[object]:
    """Yield what processes must have in common to share a mount.

    The helper must not be killed before any of them, so they are in one job step, control group and PID namespace.
    It also inherits the groups and the limits of the first of them.
    """
    yield from (environ.get(name) for name in _JOB_STEP_VARIABLES.split())
    with ignoring(OSError):  # Slurm gives each rank a group of its own, and kills them together
        yield re.sub(rb"(?m)/task_\d+$", b"", Path("/proc/self/cgroup").read_bytes())
    yield from (os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "user"))
    yield os.getegid(), sorted(os.getgroups())
    yield from map(resource.getrlimit, _INHERITED_LIMITS)
