"""Getting text into a container unchanged, where the runtime would alter it.

Every runtime replaces bytes that are not UTF-8, and those without --no-eval expand injected values as a
shell would. Such text travels as octal numbers, and the image's /bin/sh restores it before the program starts.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping, Sequence

from sifman.base.text import is_utf8
from sifman.launch.runtime import Runtime

# The dot keeps trailing newlines, which a command substitution would drop.
_DECODE = (
    'sifman_decode() { sifman_text=$(for sifman_byte in $1; do printf "\\\\$sifman_byte"; done; echo .); '
    "sifman_text=${sifman_text%.}; }"
)


def survives(value: str, runtime: Runtime) -> bool:
    """Whether the runtime injects this value as it is."""
    if runtime.has_no_eval:
        return is_utf8(value) and "\r" not in value
    return value.isprintable() and not re.search(r"[$`\\]", value)


def encode(text: str) -> str:
    return " ".join(f"{byte:03o}" for byte in os.fsencode(text))


def restoring(
    command: Sequence[str], encoded: Sequence[str], unset: Sequence[str], prepended: Mapping[str, str]
) -> list[str]:
    """The command behind a shell line that decodes the `encoded` variables and any argument that needs it."""
    steps = [_DECODE, *(f"unset {name}" for name in unset)]
    for name in encoded:
        # The runtime has appended the folder of --nv to this one.
        value, tail = f"${{{name}%%:*}}", ":/.singularity.d/libs" if name == "LD_LIBRARY_PATH" else ""
        steps.append(f'sifman_decode "{value}"; export {name}="$sifman_text{tail}"')
    for name, entries in prepended.items():  # only inside is it known what the image's scripts have made of it
        steps.append(f'export {name}={shlex.quote(entries)}"${{{name}:+:${name}}}"')
    if all(map(is_utf8, command)):
        return ["/bin/sh", "-c", "; ".join([*steps, 'exec "$@"']), "sifman", *command]
    steps.append(
        "for sifman_word do shift; case $sifman_word in =*) sifman_text=${sifman_word#=};; "
        '*) sifman_decode "$sifman_word";; esac; set -- "$@" "$sifman_text"; done'
    )
    words = [f"={word}" if is_utf8(word) else encode(word) for word in command]
    return ["/bin/sh", "-c", "; ".join([*steps, 'exec "$@"']), "sifman", *words]
