"""Looking up the user of a step in the stage's own /etc/passwd and /etc/group."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from sifman.base.text import excerpt
from sifman.builder.context import BuildContext
from sifman.builder.dockerfile.faults import InstructionError

_NUMBER = re.compile("[0-9]{1,9}")


@dataclass(frozen=True)
class Account:
    """Whom a step runs as."""

    uid: int
    gid: int
    home: str


def account_of(user: str, files: BuildContext) -> Account:
    """Return the account for USER[:GROUP], or root's for "". As in Docker, a number needs no entry."""
    name, _, group = (user or "0").partition(":")
    entry = _entry_of(name, "/etc/passwd", files, field_count=6)
    if entry and _NUMBER.fullmatch(entry[3]):
        uid, gid, home = int(entry[2]), int(entry[3]), entry[5]
    else:
        uid, gid = _number(name, "user", "/etc/passwd"), 0
        home = "/" if uid else "/root"
    if group:
        group_entry = _entry_of(group, "/etc/group", files, field_count=3)
        gid = int(group_entry[2]) if group_entry else _number(group, "group", "/etc/group")
    return Account(uid=uid, gid=gid, home=home)


def _entry_of(name_or_number: str, table: str, files: BuildContext, *, field_count: int) -> list[str] | None:
    file = files.file_at(table)
    for line in os.fsdecode(file.read_bytes()).splitlines() if file.is_file() else ():
        fields = line.split(":")
        if len(fields) >= field_count and _NUMBER.fullmatch(fields[2]) and name_or_number in (fields[0], fields[2]):
            return fields
    return None


def _number(text: str, kind: str, table: str) -> int:
    if text == "root":
        return 0
    if not _NUMBER.fullmatch(text):
        raise InstructionError(f"the {kind} {excerpt(text)} is not in the image's {table}", "a RUN that adds it first")
    return int(text)
