"""Sandboxes: images unpacked on a node's local disk, private to one user. Users know a sandbox as a stage.

A place is a folder, such as /tmp, that holds the sandboxes of any number of users:

    PLACE/sifman-UID/stages/KEY/root    the image's files; the folder KEY appears by one rename
    PLACE/sifman-UID/stages/KEY/ready   an empty file, without which the sandbox is unpacked again
    PLACE/sifman-UID/stages/KEY.lock    locked by whoever unpacks or removes the sandbox
"""

from __future__ import annotations

import fcntl
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.files import append_range, remove_tree
from sifman.base.folders import private_folder
from sifman.base.log import logger
from sifman.base.text import excerpt, format_duration, format_size
from sifman.base.waiting import Wait
from sifman.launch.host import Host

READY_FILE = "ready"
"""The file beside a sandbox's root that says that the sandbox is whole."""
LOCK_SECONDS = 3600
"""How long a process waits for another that is unpacking or removing the same sandbox."""
_JOB_FOLDER_VARIABLES = ("SLURM_TMPDIR", "_CONDOR_SCRATCH_DIR", "PBS_JOBFS", "LOCAL_SCRATCH", "TMPDIR")
_MAKE_ROOM = "sifman stage --clean, or set stage_dir to a local disk with room"
_DISK_BLOCK_BYTES = 4096
_SMALL_QUEUES = ("-data-queue", "32", "-frag-queue", "32")
"""Keeps down the memory that unsquashfs takes. The numbers are megabytes."""
_UNSQUASHFS_WITH_OFFSET = (4, 4)
_UNSQUASHFS_NON_FATAL_STATUS = 2
_LONGEST_COMPLAINT = 200


def places(stage_dir: Path | None, environ: Mapping[str, str]) -> list[Path]:
    """Return the folders in which sandboxes may be, the best first. The setting `stage_dir` replaces all others."""
    if stage_dir:
        return [stage_dir]
    folders = [*(environ.get(name, "") for name in _JOB_FOLDER_VARIABLES), "/tmp", "/var/tmp"]
    return [Path(folder) for folder in dict.fromkeys(folders) if os.path.isabs(folder) and os.path.isdir(folder)]


def choose_place(stage_dir: Path | None, environ: Mapping[str, str], host: Host, *, asked: bool) -> Path | None:
    """Return the best folder for a new sandbox, or None if there is none.

    A sandbox in memory counts against the job's limit, so it goes there only if the user has `asked` for one.
    """
    for place in places(stage_dir, environ):
        file_system = host.file_system_of(os.path.realpath(place))
        if not stage_dir and not os.access(place, os.W_OK):
            drawback = "it is not writable"
        elif not stage_dir and file_system.is_network:
            drawback = "it is on the network"
        elif not stage_dir and os.statvfs(place).f_flag & os.ST_NOEXEC:
            drawback = "it is mounted noexec"
        elif file_system.is_memory and not asked:
            drawback = "it is in memory"
        else:
            logger.debug("the place for a sandbox is %s (%s)", place, file_system.kind)
            return place
        logger.debug("%s (%s) is no place for a sandbox, because %s", place, file_system.kind, drawback)
    return None


def unpack_sandbox(
    image: Path,
    *,
    offset: int,
    key: str,
    place: Path,
    unsquashfs: str,
    reason: str | None = None,
    cpus: int = 1,
) -> Path:
    """Return the root of an image's sandbox, after unpacking the image unless that has been done.

    Of many processes that ask at once, one unpacks and the others wait for it. `offset` is where the squashfs starts in
    the file. `reason` tells a user who did not ask for a sandbox why one is made.
    """
    with wrap_os_error(f"stage the image in {place}", when_unusable=_MAKE_ROOM):
        folder = private_folder(place) / "stages" / key
        if (folder / READY_FILE).exists():
            logger.debug("the sandbox %s is there already", folder)
            return folder / "root"
        folder.parent.mkdir(exist_ok=True)
        with _locked(folder):
            if (folder / READY_FILE).exists():
                logger.debug("another process has unpacked the sandbox %s meanwhile", folder)
            else:
                _unpack(image, folder, offset=offset, unsquashfs=unsquashfs, reason=reason, cpus=cpus)
    return folder / "root"


def remove_sandboxes(place: Path, key: str | None = None) -> Iterator[tuple[Path, bool]]:
    """Remove this user's sandboxes in a place, or only the one with this key. Those that are in use stay.

    Yield the root of each, and whether it was removed.
    """
    with wrap_os_error(f"clean up in {place}"):
        if not os.path.lexists(place / f"sifman-{os.getuid()}" / "stages"):
            return
        parent = private_folder(place) / "stages"
        for name in sorted({entry.name.partition(".")[0] for entry in parent.iterdir() if entry.is_dir()}):
            if key in (None, name):
                folder = parent / name
                with _locked(folder):
                    is_idle = not _is_in_use(folder / "root")
                    if is_idle:
                        _remove(folder)
                yield folder / "root", is_idle


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Hold a sandbox's lock. The disk is local, so flock can be trusted; and the kernel frees a killed process's."""
    with open(folder.with_suffix(".lock"), "a") as lock:
        wait = Wait(LOCK_SECONDS)
        awaited = f"another process of yours, which is unpacking or removing {folder}"
        while not _try_lock(lock.fileno()):
            if not wait.pause(lambda: awaited):
                raise SifmanError(
                    f"waited {format_duration(LOCK_SECONDS)} for {awaited}",
                    f"fuser -v {shlex.quote(lock.name)}",
                    code="waited-too-long",
                )
        logger.debug("took the lock %s", lock.name)
        yield


def _try_lock(descriptor: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _remove(folder: Path) -> None:
    """Remove a sandbox, and the drafts of it that killed processes have left."""
    (folder / READY_FILE).unlink(missing_ok=True)
    for path in (folder, *folder.parent.glob(f"{folder.name}.draft-*")):
        remove_tree(path)


def _unpack(image: Path, folder: Path, *, offset: int, unsquashfs: str, reason: str | None, cpus: int) -> None:
    """Unpack the image into a draft, and rename that to `folder`."""
    _remove(folder)
    draft = folder.with_suffix(f".draft-{os.getpid()}")
    draft.mkdir()
    try:
        # Older than every other file, so that a cleaner of /tmp which goes by age takes it first.
        (draft / READY_FILE).touch()
        squashfs_copy = draft / "partition"
        if _takes_offset(unsquashfs):
            source = ["-offset", str(offset), str(image)]
        else:
            logger.debug("%s has no -offset, so the squashfs is copied out of the image first", unsquashfs)
            with open(image, "rb") as whole, open(squashfs_copy, "wb") as partition:
                append_range(partition, whole, offset, image.stat().st_size - offset)
            source = [str(squashfs_copy)]

        size = _unpacked_size(_run_unsquashfs(unsquashfs, "-lls", *source))
        free = shutil.disk_usage(draft).free
        if size > free:
            raise SifmanError(
                f"staging the image needs {format_size(size)}, but {folder.parent} has {format_size(free)} free",
                _MAKE_ROOM,
                code="no-space",
            )
        logger.info("unpacking %s into %s%s", format_size(size), folder, f", because {reason}" if reason else "")
        options = ["-no-progress", "-no-xattrs", "-processors", str(cpus), *_SMALL_QUEUES]
        _run_unsquashfs(unsquashfs, *options, "-dest", str(draft / "root"), *source)
        squashfs_copy.unlink(missing_ok=True)
        draft.rename(folder)
    finally:
        remove_tree(draft)


def _takes_offset(unsquashfs: str) -> bool:
    """Return whether this unsquashfs has the flag `-offset`. One that does not tell its version is taken to."""
    result = subprocess.run([unsquashfs, "-version"], stdin=subprocess.DEVNULL, capture_output=True, check=False)
    version = re.search(rb"version (\d+)\.(\d+)", result.stdout)
    return not version or (int(version[1]), int(version[2])) >= _UNSQUASHFS_WITH_OFFSET


def _run_unsquashfs(*argv: str) -> bytes:
    """Return the output of unsquashfs. It is no failure that an ordinary user cannot make the image's device files."""
    logger.debug("running %s", shlex.join(argv))
    result = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, check=False, umask=0o022)
    complaints = [line for line in result.stderr.splitlines() if line.strip()]
    logger.debug("unsquashfs ended with status %d and %d complaints", result.returncode, len(complaints))
    lacks_only_devices = result.returncode == _UNSQUASHFS_NON_FATAL_STATUS and all(
        b"not superuser" in line for line in complaints
    )
    if result.returncode and not lacks_only_devices:
        cause = excerpt(complaints[0], _LONGEST_COMPLAINT) if complaints else f"exit status {result.returncode}"
        raise SifmanError(
            f"unsquashfs cannot unpack the image: {cause}",
            _MAKE_ROOM if "space" in cause else None,
            code="cannot-unpack",
        )
    return result.stdout


def _unpacked_size(listing: bytes) -> int:
    """Return the space that the files in the output of `unsquashfs -lls` take, each rounded up to whole blocks."""
    sizes = map(int, re.findall(rb"(?m)^[-dl]\S{9} \S+ +(\d+) ", listing))
    return sum(size + -size % _DISK_BLOCK_BYTES for size in sizes)


def _is_in_use(root: Path) -> bool:
    """Return whether a process runs in this sandbox. The runtime names it in APPTAINER_CONTAINER or its like."""
    mark = b"_CONTAINER=" + os.fsencode(root) + b"\0"
    for process in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):  # another user's, or gone
            if mark in Path("/proc", process, "environ").read_bytes():
                logger.debug("process %s is using the sandbox %s", process, root)
                return True
    return False
