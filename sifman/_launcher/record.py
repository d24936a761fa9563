"""The record of a start: how to repeat it, and what must be unchanged for that.

Records are private, lie on the node, and serve for a minute. Only the installation that wrote one ever reads it, so
their format is no interface.
"""

from __future__ import annotations

import marshal
import os
import time

from sifman._launcher.files import is_private

LIFETIME_SECONDS = 60
"""How long a record serves. This bounds the delay after a change that it does not watch for."""


class Record:
    """A planned start, without the program's arguments."""

    def __init__(
        self,
        *,
        argv: list[str],
        takes_arguments: bool,
        changes: dict[str, str | None],
        copies: dict[str, str],
        shared_mount: tuple[str, str] | None,
        layer_keeper: str | None,
        uses: list[tuple[str, str]],
        versions: dict[str, tuple[int, ...]],
        shapes: dict[str, str],
        workdir: str,
        links: list[str],
        mounted: list[str],
        replaced: list[str],
        usage: bytes | None,
    ) -> None:
        self.argv = argv
        """The runtime's command line, up to the container's program."""
        self.takes_arguments = takes_arguments
        self.changes = changes
        """The changes to the caller's environment. None removes a variable."""
        self.copies = copies
        """The variables that get the value of one of the caller's, with that one's name. The value may be a secret."""
        self.shared_mount = shared_mount
        """The address of the keeper, and the mount point."""
        self.layer_keeper = layer_keeper
        """The address of the keeper that has the package layer."""
        self.uses = uses
        """Each stored image's use marker, and the folder that exists while somebody is removing that image."""
        self.versions = versions
        """The files that the plan was made from, each with its `version_of`."""
        self.shapes = shapes
        """The paths that were followed to choose the binds, each with its `shape_of`."""
        self.workdir = workdir
        self.links = links
        """The names of the links in the working directory."""
        self.mounted = mounted
        """The destinations of the binds."""
        self.replaced = replaced
        """Those of them whose source is another path."""
        self.usage = usage
        """What the site is told of each such start, if anything."""

    def to_bytes(self) -> bytes:
        """Return the content of the record's file."""
        return marshal.dumps(vars(self))

    def environment(self, caller_environ: dict[str, str]) -> dict[str, str]:
        """Return the environment in which the runtime starts."""
        copied = {name: caller_environ[source] for name, source in self.copies.items()}
        return {
            name: value for name, value in {**caller_environ, **self.changes, **copied}.items() if value is not None
        }


def records_folder() -> str:
    """Return the folder of this user's records. It is not below TMPDIR, which may be on the network."""
    return f"/tmp/sifman-{os.getuid()}/starts"


def read_record(name: str) -> Record | None:
    """Return the record of this name, or None if there is none that can be trusted and is young enough."""
    folder = records_folder()
    try:
        if not is_private(os.path.dirname(folder)):
            return None
        with open(f"{folder}/{name}", "rb") as file:
            status = os.fstat(file.fileno())
            is_usable = status.st_uid == os.getuid() and is_young(status)
            return Record(**marshal.loads(file.read())) if is_usable else None
    except (OSError, EOFError, ValueError, TypeError):  # the last three are how marshal reports damage
        return None


def is_young(status: os.stat_result) -> bool:
    """Return whether a record's file was written within its lifetime."""
    return abs(time.time() - status.st_mtime) < LIFETIME_SECONDS
