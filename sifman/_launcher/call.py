"""One call of sifman, and the names under which the record of its start may lie."""

from __future__ import annotations

import os
import sys
from _blake2 import blake2b  # `hashlib` would load OpenSSL

from sifman._launcher.files import version_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

_KERNEL_FILES = ("/proc/sys/kernel/random/boot_id", "/proc/self/environ", "/proc/self/cgroup", "/proc/self/limits")
_MOST_HEAD_WORDS = 64


class Call:
    """The words of a command line and its variables, as they were before the program changed any.

    The *head* of the words ends with the container's program, such as `run --gpu IMAGE samtools`. The rest are that
    program's arguments. A record is named after the head and the caller's surroundings, so it never serves another
    user, job, GPU grant or folder.
    """

    def __init__(self, entry_point: str, words: Sequence[str]) -> None:
        self.words = list(words)
        self.environ = dict(os.environ)
        self._surroundings = blake2b(ascii((entry_point, *_surroundings())).encode(), digest_size=16)

    def record_names(self) -> dict[int, str]:
        """Return the name of the record for each head that the words may have, keyed by the head's length."""
        names, digest = {}, self._surroundings.copy()
        for length, word in enumerate(self.words[:_MOST_HEAD_WORDS], start=1):
            digest.update(os.fsencode(word) + b"\0")
            names[length] = digest.hexdigest()
        return names


def _surroundings() -> Iterator[object]:
    """Yield all that a plan depends on beside the command line and the files."""
    yield __file__, version_of(__file__), sys.executable, sys.version
    yield os.getuid(), os.geteuid(), os.getegid(), os.getgroups()
    yield os.getcwd(), sorted(os.environ.items())
    yield [os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "user")]
    for path in _KERNEL_FILES:
        with open(path, "rb") as file:
            yield file.read()
    with open("/proc/self/mountinfo", "rb") as file:  # the first three fields are only the kernel's numbers
        yield [line.split(b" ", 3)[3] for line in file]
    with open("/proc/self/status", "rb") as file:
        yield [line for line in file if line.startswith((b"CapPrm", b"NoNewPrivs"))]
