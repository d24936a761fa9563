"""Letting programs believe that they can change owners and become other users, where there is only one user id.

Package managers, useradd and tar call chown and setuid, and stop if those fail. A seccomp filter makes the kernel
answer these calls with success, and do nothing. Nothing is lost, because a SIF has no owners. Unlike the library of
fakeroot, this works with any C library, and in static programs.
"""

from __future__ import annotations

import ctypes
import os
import struct
from typing import NamedTuple

from sifman._launcher.attach import call_libc

_PR_SET_SECCOMP = 22
_SECCOMP_MODE_FILTER = 2
_LOAD_WORD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_OFFSET_OF_NUMBER, _OFFSET_OF_ARCHITECTURE = 0, 4
_ALLOW, _SUCCEED_WITHOUT_EFFECT = 0x7FFF0000, 0x00050000  # the second is SECCOMP_RET_ERRNO with an errno of 0
_STATEMENT = struct.Struct("HBBI")
_PROGRAM = struct.Struct("HP")

FAKED_CALLS = (
    *("fchown", "fchownat", "setuid", "setgid", "setreuid", "setregid", "setresuid", "setresgid"),
    *("setfsuid", "setfsgid", "setgroups", "capset", "chown", "lchown"),
)


class Processor(NamedTuple):
    """How the kernel numbers a processor and its system calls."""

    audit_number: int
    faked_calls: tuple[int, ...]
    """The numbers of FAKED_CALLS, in their order. Newer processors lack the last two."""


PROCESSORS = {
    "x86_64": Processor(0xC000003E, (93, 260, 105, 106, 113, 114, 117, 119, 122, 123, 116, 126, 92, 94)),
    "aarch64": Processor(0xC00000B7, (55, 54, 146, 144, 145, 143, 147, 149, 151, 152, 159, 91)),
    "ppc64le": Processor(0xC0000015, (95, 289, 23, 46, 70, 71, 164, 169, 138, 139, 81, 184, 181, 16)),
}


def emulate_root() -> None:
    """Install the filter for this process and all that it starts. That needs the rights of a new user namespace."""
    processor = PROCESSORS.get(os.uname().machine)
    if not processor:
        raise OSError(f"the system calls of {os.uname().machine} are not known")
    calls = processor.faked_calls
    # Each statement is an operation, the statements to skip if it is true and if it is false, and a value.
    statements = [
        (_LOAD_WORD, 0, 0, _OFFSET_OF_ARCHITECTURE),
        (_JUMP_IF_EQUAL, 0, len(calls) + 1, processor.audit_number),
        (_LOAD_WORD, 0, 0, _OFFSET_OF_NUMBER),
        *((_JUMP_IF_EQUAL, len(calls) - index, 0, number) for index, number in enumerate(calls)),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _SUCCEED_WITHOUT_EFFECT),
    ]
    code = ctypes.create_string_buffer(b"".join(_STATEMENT.pack(*statement) for statement in statements))
    call_libc("prctl", _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, _PROGRAM.pack(len(statements), ctypes.addressof(code)))
