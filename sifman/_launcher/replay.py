"""Repeating a recorded start with other arguments, if the planner would come to the same result."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` would load `enum`
import os
import select

from sifman._launcher.attach import MountTicket
from sifman._launcher.call import Call
from sifman._launcher.files import link_target, links_in, refresh, shape_of, version_of
from sifman._launcher.paths import SCANNED_ENTRIES, PathWalker, is_system_path, is_within, paths_in_arguments
from sifman._launcher.record import Record, read_record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from typing import NoReturn

_MOST_ARGUMENTS = 200
"""The planner has shortcuts for thousands of file names, and is then the faster of the two."""
_CHECK_SECONDS = 1


def replay(entry_point: str, words: Sequence[str]) -> Call | None:
    """Become the runtime, if a record of this start still holds. Otherwise return the call, for the planner.

    None says that not even a record could be made of it, as in a working directory that has been removed.
    """
    try:
        call = Call(entry_point, words)
    except OSError:
        return None
    if found := find_record(call):
        record, arguments = found
        try:
            if record.shared_mount:
                address, mount_point = record.shared_mount
                ticket = MountTicket(address)
                ticket.layer = MountTicket(record.layer_keeper) if record.layer_keeper else None
                ticket.attach(mount_point)
            become_runtime([*record.argv, *arguments], record.environment(call.environ), record.usage)
        except OSError:  # the planner makes a new mount, or reports the error
            pass
    return call


def find_record(call: Call) -> tuple[Record, list[str]] | None:
    """Return the record that holds for a call, and the arguments that follow its head. The image is marked as used."""
    for length, name in call.record_names().items():
        record, arguments = read_record(name), call.words[length:]
        if record and (record.takes_arguments or not arguments):
            return (record, arguments) if _can_pass_on(arguments) and _holds_in_time(record, arguments) else None
    return None


def become_runtime(argv: list[str], environment: Mapping[str, str], usage: bytes | None = None) -> NoReturn:
    """Replace this process with the runtime, so that signals, descriptors and the exit status are the program's.

    `usage` is what the site is told of the start.
    """
    if usage:
        from sifman._launcher.usage import leave_record  # noqa: PLC0415  (most sites record nothing)

        leave_record(usage)
    ignored_by_python = (_signal.SIGPIPE, _signal.SIGXFSZ)  # exec would pass that on
    for number in ignored_by_python:
        _signal.signal(number, _signal.SIG_DFL)
    try:
        os.execve(argv[0], argv, environment)
    finally:
        for number in ignored_by_python:
            _signal.signal(number, _signal.SIG_IGN)


def _can_pass_on(arguments: Sequence[str]) -> bool:
    """Return whether the arguments are few enough to check, and are UTF-8. The runtime would alter any other bytes."""
    try:
        "".join(arguments).encode()
    except UnicodeEncodeError:
        return False
    return len(arguments) <= _MOST_ARGUMENTS


def _holds_in_time(record: Record, arguments: Sequence[str]) -> bool:
    """Return whether a record holds. A child process looks, because a dead network mount would hang it."""
    try:
        answers, child_end = os.pipe()
        child = os.fork()
    except OSError:
        return False
    if child == 0:
        try:
            os.closerange(0, child_end)  # a caller's pipe must not wait for a child that hangs
            os.write(child_end, b"y" if _holds(record, arguments) else b"n")
        finally:
            os._exit(0)

    os.close(child_end)
    poller = select.poll()
    poller.register(answers, select.POLLIN)
    has_answered = bool(poller.poll(_CHECK_SECONDS * 1000))
    holds = has_answered and os.read(answers, 1) == b"y"
    os.close(answers)
    try:
        if not has_answered:
            os.kill(child, _signal.SIGKILL)
        os.waitpid(child, 0 if has_answered else os.WNOHANG)
    except (ChildProcessError, ProcessLookupError):  # the caller ignores SIGCHLD, so the child has vanished
        pass
    return holds


def _holds(record: Record, arguments: Sequence[str]) -> bool:
    for use_marker, removal_lease in record.uses:
        # As for any start, the use is marked before the look for a removal. One of the two thus sees the other.
        if use_marker:
            os.utime(use_marker)
        refresh(removal_lease)
        if os.path.lexists(removal_lease):
            return False
    return (
        all(version_of(path) == version for path, version in record.versions.items())
        and all(shape_of(path) == shape for path, shape in record.shapes.items())
        and links_in(".", SCANNED_ENTRIES) == record.links
        and _need_no_bind(arguments, record)
    )


def _need_no_bind(arguments: Sequence[str], record: Record) -> bool:
    """Return whether the planner would add no bind to the record's for the paths in these arguments."""
    walker = PathWalker(
        resolve=_resolve,
        link_target=link_target,
        is_mounted=lambda path: any(is_within(path, destination) for destination in record.mounted),
        is_replaced=lambda path: path in record.replaced,
    )
    return all(
        is_system_path(inside)
        for path in paths_in_arguments(arguments, record.workdir, _resolve)
        for inside, _ in walker.unmounted_places(path, may_be_new=True)
    )


def _resolve(path: str) -> str | None:
    return os.path.realpath(path) if os.path.exists(path) else None
