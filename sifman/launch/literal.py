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

GPU_LIBRARY_FOLDER = "/.singularity.d/libs"
"""Where --nv puts the driver's libraries inside the container."""
# The dot keeps trailing newlines, which a command substitution would drop.
_DEFINE_DECODER = (
    'sifman_decode() { sifman_text=$(for sifman_byte in $1; do printf "\\\\$sifman_byte"; done; echo .); '
    "sifman_text=${sifman_text%.}; }"
)
# An argument that starts with "=" is plain text after that sign, and any other is encoded.
_DECODE_ARGUMENTS = (
    "for sifman_word do shift; case $sifman_word in =*) sifman_text=${sifman_word#=};; "
    '*) sifman_decode "$sifman_word";; esac; set -- "$@" "$sifman_text"; done'
)


def survives(value: str, runtime: Runtime) -> bool:
    """Return whether the runtime sets a variable to this value without altering it."""
    if runtime.has_no_eval:
        return is_utf8(value) and "\r" not in value
    return value.isprintable() and not re.search(r"[$`\\]", value)


def encode(text: str) -> str:
    """Return the bytes of a text as octal numbers, which no runtime alters."""
    return " ".join(f"{byte:03o}" for byte in os.fsencode(text))


def behind_restoring_shell(
    command: Sequence[str],
    *,
    encoded: Sequence[str],
    unset: Sequence[str],
    prepended: Mapping[str, str],
) -> list[str]:
    """Return a call of the image's /bin/sh that puts the variables and the arguments right, and then runs `command`.

    The shell decodes the variables named in `encoded`, removes those in `unset`, and puts the entries in `prepended`
    at the start of their search paths. Arguments that are not UTF-8 are encoded here, and the shell decodes them too.
    """
    steps = [_DEFINE_DECODER, *(f"unset {name}" for name in unset)]
    for name in encoded:
        # The runtime appends the folder of --nv to LD_LIBRARY_PATH. It is cut off for decoding, and then put back.
        suffix = f":{GPU_LIBRARY_FOLDER}" if name == "LD_LIBRARY_PATH" else ""
        steps.append(f'sifman_decode "${{{name}%%:*}}"; export {name}="$sifman_text{suffix}"')
    for name, entries in prepended.items():  # only inside is it known what the image's scripts have made of it
        steps.append(f'export {name}={shlex.quote(entries)}"${{{name}:+:${name}}}"')
    if not all(map(is_utf8, command)):
        steps.append(_DECODE_ARGUMENTS)
        command = [f"={word}" if is_utf8(word) else encode(word) for word in command]
    return ["/bin/sh", "-c", "; ".join([*steps, 'exec "$@"']), "sifman", *command]
