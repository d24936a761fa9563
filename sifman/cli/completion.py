"""Shell completion: the names of stored images, and a script for bash that copes with their colons."""

from __future__ import annotations

import os
import re
from typing import Any

import click
from click.shell_completion import CompletionItem, add_completion_class, get_completion_class

from sifman.base.errors import SifmanError
from sifman.cli.session import open_session

_BASH = """\
%(complete_func)s() {
    local kind word
    while IFS=, read -r kind word; do
        case $kind in
            plain) COMPREPLY+=("$word") ;;
            file | dir) compopt -o default ;;
        esac
    done < <(_SIFMAN_LINE=${COMP_LINE:0:COMP_POINT} _SIFMAN_WORD=$2 %(complete_var)s=bash_complete "$1")
}
complete -F %(complete_func)s %(prog_name)s
"""


def offer_images(command: click.Command) -> None:
    """Make every IMAGE of a command and its subcommands complete to the names of stored images."""
    for parameter in command.params:
        if parameter.name in ("image", "images", "base"):
            parameter.shell_complete = _stored_names  # type: ignore[method-assign]
    for inner in getattr(command, "commands", {}).values():
        offer_images(inner)


def _stored_names(ctx: click.Context, incomplete: str) -> list[CompletionItem]:
    if incomplete.startswith(("/", ".", "~")):
        return [CompletionItem(incomplete, type="file")]
    try:
        stores = open_session().stores
        names = {lookup.record.name for lookup in (*stores.names(incomplete), *stores.aliases(incomplete))}
    except SifmanError:  # a message would spoil the line that the user is typing
        return []
    return list(map(CompletionItem, sorted(names)))


_Standard: Any = get_completion_class("bash")


class _Bash(_Standard):  # type: ignore[misc]
    """Completion for bash, which splits words at a colon and replaces only the last piece.

    Scripts that click itself wrote work as before.
    """

    source_template = _BASH

    def source(self) -> str:
        script: str = self.source_template % self.source_vars()  # any bash will do
        return script

    def get_completion_args(self) -> tuple[list[str], str]:
        if "_SIFMAN_LINE" not in os.environ:
            return super().get_completion_args()  # type: ignore[no-any-return]
        *words, last = (word.strip("'\"") for word in re.split(r"\s+", os.environ["_SIFMAN_LINE"].lstrip()))
        return words[1:], last

    def format_completion(self, item: CompletionItem) -> str:
        typed = self.get_completion_args()[1]
        typed = typed.partition("=")[2] if typed.startswith("-") and "=" in typed else typed
        before = typed.removesuffix(os.environ.get("_SIFMAN_WORD", typed))
        return f"{item.type},{item.value.removeprefix(before)}"


def register() -> None:
    """Replace click's completion for bash with ours."""
    add_completion_class(_Bash)
