"""Stages: images unpacked on a node's local disk, private to one user.

PLACE/sifman-UID/stages/KEY/root    the tree; the folder KEY appears by one rename
PLACE/sifman-UID/stages/KEY/ready   empty
PLACE/sifman-UID/stages/KEY.lock
"""

from __future__ import annotations

import fcntl
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.files import append_range, remove_tree
from sifman.base.folders import private_folder
from sifman.base.log import ignoring, logger
from sifman.base.text import excerpt, format_duration, format_size
from sifman.base.waiting import Wait
from sifman.launch.host import Host

LOCK_SECONDS = 3600
_JOB_FOLDERS = ("SLURM_TMPDIR", "_CONDOR_SCRATCH_DIR", "PBS_JOBFS", "LOCAL_SCRATCH", "TMPDIR")
_ELSEWHERE = "sifman stage --clean, or set stage_dir to a local disk with room"


def places(stage_dir: Path | None, environ: Mapping[str, str]) -> list[Path]:
    """Where stages may be, best first."""
    if stage_dir:
        return [stage_dir]
    folders = [*(environ.get(name, "") for name in _JOB_FOLDERS), "/tmp", "/var/tmp"]
    return [Path(folder) for folder in dict.fromkeys(folders) if os.path.isabs(folder) and os.path.isdir(folder)]


def choose_place(stage_dir: Path | None, environ: Mapping[str, str], host: Host, *, asked: bool) -> Path | None:
    """A stage in memory counts against the job's limit, so it goes there only if the user asked for one."""
    for place in places(stage_dir, environ):
        file_system = host.file_system_of(os.path.realpath(place))
        usable = stage_dir or (os.access(place, os.W_OK) and not file_system.is_network and not _is_noexec(place))
        if usable and (asked or not file_system.is_memory):
            return place
    return None


def unpack_sandbox(
    image: Path, offset: int, key: str, place: Path, unsquashfs: str, why: str = "", *, cpus: int = 1
) -> Path:
    """The unpacked tree. Of many processes that ask at once, one unpacks and the others wait for it."""
    with wrap_os_error(f"stage the image in {place}", when_unusable=_ELSEWHERE):
        folder = private_folder(place) / "stages" / key
        if (folder / "ready").exists():
            return folder / "root"
        folder.parent.mkdir(exist_ok=True)
        with _locked(folder):
            if not (folder / "ready").exists():
                _unpack(image, offset, folder, unsquashfs, why, cpus)
    return folder / "root"


def remove_sandboxes(place: Path, key: str | None = None) -> Iterator[tuple[Path, bool]]:
    """Remove stages, or the one with this key. Yields each with whether it went: those in use stay."""
    with wrap_os_error(f"clean up in {place}"):
        if not os.path.lexists(place / f"sifman-{os.getuid()}" / "stages"):
            return
        stages = private_folder(place) / "stages"
        for name in sorted({entry.name.partition(".")[0] for entry in stages.iterdir() if entry.is_dir()}):
            if key in (None, name):
                with _locked(stages / name):
                    idle = not _in_use(stages / name / "root")
                    if idle:
                        _remove(stages / name)
                yield stages / name / "root", idle


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    # A local disk, so flock can be trusted; and the kernel frees the lock of a killed process.
    with open(folder.with_suffix(".lock"), "a") as lock:
        wait, awaited = Wait(LOCK_SECONDS), f"another process of yours, which is unpacking or removing {folder}"
        while not _take(lock.fileno()):
            if not wait.pause(lambda: awaited):
                raise SifmanError(
                    f"waited {format_duration(LOCK_SECONDS)} for {awaited}",
                    f"fuser -v {shlex.quote(lock.name)}",
                    code="waited-too-long",
                )
        yield


def _take(lock: int) -> bool:
    with ignoring(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _remove(folder: Path) -> None:
    (folder / "ready").unlink(missing_ok=True)
    for path in (folder, *folder.parent.glob(f"{folder.name}.draft-*")):
        remove_tree(path)


def _unpack(image: Path, offset: int, folder: Path, unsquashfs: str, why: str, cpus: int) -> None:
    _remove(folder)
    draft = folder.with_suffix(f".draft-{os.getpid()}")
    draft.mkdir()
    try:
        # Older than every other file, so that a cleaner of /tmp which goes by age takes it first.
        (draft / "ready").touch()
        source = ["-offset", str(offset), str(image)]
        if not _takes_offset(unsquashfs):
            source = [str(draft / "partition")]
            with open(image, "rb") as whole, open(source[0], "wb") as partition:
                append_range(partition, whole, offset, image.stat().st_size - offset)

        size = _unpacked_size(_call(unsquashfs, "-lls", *source))
        free = shutil.disk_usage(draft).free
        if size > free:
            raise SifmanError(
                f"staging the image needs {format_size(size)}, but {folder.parent} has {format_size(free)} free",
                _ELSEWHERE,
                code="no-space",
            )
        logger.info("unpacking %s into %s%s", format_size(size), folder, why and f", because {why}")
        threads = str(cpus)
        small = ["-processors", threads, "-data-queue", "32", "-frag-queue", "32"]
        _call(unsquashfs, "-no-progress", "-no-xattrs", *small, "-dest", str(draft / "root"), *source)
        (draft / "partition").unlink(missing_ok=True)
        draft.rename(folder)
    finally:
        remove_tree(draft)


def _takes_offset(unsquashfs: str) -> bool:
    answer = subprocess.run([unsquashfs, "-version"], stdin=subprocess.DEVNULL, capture_output=True, check=False)
    found = re.search(rb"version (\d+)\.(\d+)", answer.stdout)
    return not found or (int(found[1]), int(found[2])) >= (4, 4)


def _call(*command: str) -> bytes:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False, umask=0o022)
    complaints = [line for line in done.stderr.splitlines() if line.strip()]
    only_devices = done.returncode == 2 and all(b"not superuser" in line for line in complaints)
    if done.returncode and not only_devices:
        cause = excerpt(complaints[0], 200) if complaints else f"exit status {done.returncode}"
        raise SifmanError(
            f"unsquashfs cannot unpack the image: {cause}",
            _ELSEWHERE if "space" in cause else None,
            code="cannot-unpack",
        )
    return done.stdout


def _unpacked_size(listing: bytes) -> int:
    sizes = re.findall(rb"(?m)^[-dl]\S{9} \S+ +(\d+) ", listing)
    return sum(int(size) + -int(size) % 4096 for size in sizes)


def _is_noexec(place: Path) -> bool:
    return bool(os.statvfs(place).f_flag & os.ST_NOEXEC)


def _in_use(root: Path) -> bool:
    mark = b"_CONTAINER=" + os.fsencode(root) + b"\0"
    for process in filter(str.isdigit, os.listdir("/proc")):
        with ignoring(OSError):
            if mark in Path("/proc", process, "environ").read_bytes():
                return True
    return False
