"""Following a path as the kernel would, in any kind of tree. No link leads out of the root."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

Entry = TypeVar("Entry")

MOST_LINKS = 40
"""How many symbolic links one path may pass before it counts as a loop. Linux has the same limit."""


def follow_path(
    root: Entry,
    path: str,
    child: Callable[[Entry, str], Entry | None],
    link: Callable[[Entry], str | None],
) -> Entry | None:
    """Return the entry that `path` leads to, or None if a step is missing or the links form a loop.

    `child` returns a folder's entry of some name. `link` returns the target of an entry that is a symbolic link.
    """
    trail = [root]
    pending = path.split("/")[::-1]  # a stack, with the next name on top
    links_followed = 0
    while pending:
        name = pending.pop()
        if name == "..":
            if len(trail) > 1:
                trail.pop()
        elif name not in ("", "."):
            entry = child(trail[-1], name)
            if entry is None:
                return None
            target = link(entry)
            if target is None:
                trail.append(entry)
                continue
            links_followed += 1
            if links_followed > MOST_LINKS:
                return None
            if target.startswith("/"):
                trail = [root]
            pending.extend(reversed(target.split("/")))
    return trail[-1]
