"""The paths that a command names, and the places that a container needs in order to follow them."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence

    Resolve = Callable[[str], "str | None"]
    """Returns the real path, or None if there is nothing at a path."""

KERNEL_FOLDERS = ("/dev", "/proc", "/sys")
"""Every container has these."""
SCANNED_ENTRIES = 1000
"""How many entries of the working directory are searched for links."""

_SYSTEM_TREES = ("/bin", "/boot", "/etc", "/lib", "/lib32", "/lib64", "/libx32", "/sbin", "/usr", "/.singularity.d")
_SYSTEM_FOLDERS = ("/", "/run", "/var", "/var/lib", "/var/run")
"""These are never mounted themselves. Folders below them may be, because schedulers keep job folders there."""
_EMBEDDED_PATH = r"""(?<![^\s=,:;'"(<>\[])/[^\s=,:;'"()<>|&\]/][^\s,:;'"()<>|&\]]*"""
"""Matches an absolute path that stands between spaces, quotes or punctuation."""
_LONGEST_ARGUMENT = 100_000
_PATH_MAX = 4096
_MOST_STEPS = 4096
"""How many names of one path are followed. Links that form a loop would never end."""


def is_within(path: str, folder: str) -> bool:
    """Return whether `path` is `folder` or lies below it, going by their text alone."""
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def is_system_path(path: str) -> bool:
    """Return whether a path belongs to the operating system, so that the container must have the image's."""
    return path in _SYSTEM_FOLDERS or any(is_within(path, tree) for tree in _SYSTEM_TREES)


def paths_in_arguments(arguments: Sequence[str], workdir: str, resolve: Resolve) -> Iterator[str]:
    """Yield each part of a command's arguments that may be a path, made absolute."""
    for path in dict.fromkeys(path for argument in arguments for path in _paths_in(argument, resolve)):
        yield path if path.startswith("/") else f"{workdir.rstrip('/')}/{path}"


class PathWalker:
    """Follows paths name by name, as a container would with the binds that there are so far.

    `is_mounted` says whether a path inside lies at or below a bind, and `is_replaced` whether the user has bound
    something else exactly there. The other two functions look at the host's files.
    """

    def __init__(
        self,
        *,
        resolve: Resolve,
        link_target: Callable[[str], str | None],
        is_mounted: Callable[[str], bool],
        is_replaced: Callable[[str], bool],
    ) -> None:
        self._resolve = resolve
        self._link_target = link_target
        self._is_mounted = is_mounted
        self._is_replaced = is_replaced

    def unmounted_places(self, path: str, *, may_be_new: bool) -> Iterator[tuple[str, str]]:
        """Yield the places that a path needs and that are not mounted: the path inside, and the real path outside.

        `may_be_new` says that the path may be an output that does not exist yet, so that its folder is needed.
        """
        inside = outside = "/"
        pending = _names_last_first(path)
        for _ in range(_MOST_STEPS):
            if not pending:
                break
            name = pending.pop()
            if name == "..":
                yield from self._if_unmounted(inside, outside)
                inside, outside = os.path.dirname(inside), os.path.dirname(outside)
                continue
            next_inside, next_outside = os.path.join(inside, name), os.path.join(outside, name)
            if self._is_replaced(next_inside):
                return
            link_target = self._link_target(next_outside)
            if link_target and self._is_mounted(inside):  # the container sees the link, and follows it
                if is_within(next_inside, "/proc"):
                    return
                if link_target.startswith("/"):
                    inside = outside = "/"
                pending += _names_last_first(link_target)
            elif real_path := self._resolve(next_outside):
                inside, outside = next_inside, real_path
            elif link_target and may_be_new:
                break  # a link to an output that does not exist yet shows once its folder is mounted
            elif may_be_new and os.path.isdir(outside) and os.access(outside, os.W_OK):
                break  # the program can make an output in this folder
            else:
                return
        yield from self._if_unmounted(inside, outside)

    def _if_unmounted(self, inside: str, outside: str) -> Iterator[tuple[str, str]]:
        if inside != "/" and not self._is_mounted(inside):
            yield inside, outside


def _paths_in(argument: str, resolve: Resolve) -> list[str]:
    """Return the argument, the value in `--data=/x` or `-I/x`, and the absolute paths in a list or a line of code."""
    if "\0" in argument or len(argument) > _LONGEST_ARGUMENT:
        return []
    candidates = [argument, argument.partition("=")[2]]
    if argument.startswith("-"):
        candidates.append(argument[2:])
    if "/" in argument and not _is_plain_path(argument):
        import re  # noqa: PLC0415  (it takes longer to load than the whole launcher)

        for match in re.finditer(_EMBEDDED_PATH, argument):
            # In "/data/my set/in", "/data/my" is no new file, but half the name of a folder that exists.
            longer = match[0] + argument[match.end() :].partition("/")[0]
            if len(longer) >= _PATH_MAX or longer == match[0] or not resolve(longer):
                candidates.append(match[0])
    return [path for path in candidates if 0 < len(path) < _PATH_MAX]


def _is_plain_path(argument: str) -> bool:
    """Return whether an argument has no space, quote or punctuation behind which another path could start."""
    return all(character.isalnum() or character in "/._-" for character in argument)


def _names_last_first(path: str) -> list[str]:
    return [name for name in reversed(path.split("/")) if name not in ("", ".")]
