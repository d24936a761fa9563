"""The lines at the start of a job's log that say what ran, and the shell code that prints them on the node.

They go to standard error, as all of sifman's notes do, so that a job's standard output stays the program's own.
"""

from __future__ import annotations

import shlex
from dataclasses import dataclass

from sifman.base.text import excerpt

_LONGEST_TEXT = 4000
_QUERY = "nvidia-smi --query-gpu=uuid,pci.bus_id,driver_version,memory.total,name --format=csv,noheader"
# A process that is stuck in the driver survives even SIGKILL. So the job waits for its output, and never for its end.
_DRIVER_AND_GPUS = (
    f'cards=$( (timeout -s KILL 5 {_QUERY} &) | timeout 5 cat | sed -n "s/^GPU-[^,]*, [^,]*, //p")',
    'models=$(echo "$cards" | cut -d, -f3- | sort -u | paste -s -d, -)',
    "driver=${cards%%,*}",
    "driver=${driver:-$(cat /sys/module/nvidia/version /sys/module/amdgpu/version | head -n 1)}",
    'say driver "${driver:-none found}"',
    "grant=${CUDA_VISIBLE_DEVICES:-${ROCR_VISIBLE_DEVICES:-}}",
    'case $grant in *,*) grant="devices $grant" ;; ?*) grant="device $grant" ;; esac',
    'say GPUs "${grant:-none} granted${models:+; the node has$models}"',
)


@dataclass(frozen=True)
class LogHeader:
    """What is known of a job before it starts. A text that does not apply is empty."""

    image: str
    digest: str
    lock: str
    """The digest of the lock file of the project's environment."""
    command: str

    def shell_commands(self, *, node: str, task: str = "", line: str = "") -> list[str]:
        """Return the commands that print the header. Each is one line, and they must run in a shell of their own.

        The keywords are the shell's expressions for the node's name, the task's number and the task's line.
        """
        texts = {"image": self.image, "digest": self.digest, "lock": self.lock, "command": self.command}
        expressions = {"task": task, "line": line, "node": node}
        return [
            "exec >&2 2>/dev/null",
            'say() { printf "sifman: %-8s %s\\n" "$1" "$2"; }',
            *(f"say {label} {shlex.quote(excerpt(text, _LONGEST_TEXT))}" for label, text in texts.items() if text),
            *(f'say {label} "{expression}"' for label, expression in expressions.items() if expression),
            *_DRIVER_AND_GPUS,
        ]
