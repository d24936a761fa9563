"""Reading sbatch's options as users write them: in the #SBATCH lines of a script, and in `--set`."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Sequence

from sifman.base.errors import SifmanError
from sifman.base.limits import COMMAND_BYTES
from sifman.base.log import logger
from sifman.base.text import excerpt, format_size
from sifman.base.textfile import with_plain_spaces
from sifman.scheduler.job import Directive

SBATCH_LINE = re.compile(r"#SBATCH(?=[\s-]|$)")
"""Matches the start of a line with options for sbatch."""
_IN_ANY_CASE = re.compile(r"#SBATCH\s+-", re.IGNORECASE)

_VALUED_LETTERS: dict[str, str] = dict(
    re.findall(
        r"(\w):(\S+)",
        "a:array A:account b:begin B:extra-node-info c:cpus-per-task C:constraint d:dependency D:chdir e:error "
        "F:nodefile G:gpus i:input J:job-name L:licenses m:distribution M:clusters n:ntasks N:nodes o:output "
        "p:partition q:qos S:core-spec t:time w:nodelist x:exclude",
    )
)
"""The long name of each short option that takes a value."""
_SWITCH_LETTERS: dict[str, str] = dict(
    re.findall(r"(\w):(\S+)", "h:help H:hold k:no-kill O:overcommit Q:quiet s:oversubscribe v:verbose V:version W:wait")
)
_VALUED_NAMES = (
    *_VALUED_LETTERS.values(),
    *("gres", "gpus-per-node", "gpus-per-task", "gpus-per-socket", "cpus-per-gpu", "ntasks-per-node", "tmp"),
    *("mem", "mem-per-cpu", "mem-per-gpu", "comment", "extra"),
)
"""The long options that are known to take a value. sbatch has more, which are passed on as they are written."""
_ABOUT_SBATCH_ITSELF = ("wait", "quiet", "wrap", "test-only", "help", "usage", "version")


def parse_set(text: str) -> Directive:
    """Return the option for a value of `--set`, which may be spelt `qos=high`, `--qos high` or `#SBATCH -q high`."""
    match = re.fullmatch(r"(?:#SBATCH\s+)?(-{0,2})([A-Za-z][\w-]*)(?:(?:\s*=\s*|\s+)(.*))?", text.strip(), re.S)
    if not match:
        raise SifmanError(
            f"--set: '{excerpt(text)}' is not an option of sbatch", "--set qos=high", code="invalid-argument"
        )
    dashes, name, value = match.groups()
    if dashes == "-" and name[0] in _VALUED_LETTERS and len(name) > 1 and value is None:  # as in -N2
        name, value = name[0], name[1:]
    return Directive(_full_name(name), value)


def read_sbatch_lines(script_name: str, script_text: str) -> list[Directive]:
    """Return the options in a script's #SBATCH lines. As for sbatch, those after the first command do not count."""
    directives: list[Directive] = []
    is_past_comments, size = False, 0
    for number, line in enumerate(with_plain_spaces(script_text).split("\n"), 1):
        place = f"{script_name}, line {number}"
        if not SBATCH_LINE.match(line.lstrip()):
            is_past_comments = is_past_comments or line.strip()[:1] not in ("", "#")
            if not is_past_comments and _IN_ANY_CASE.match(line):
                logger.warning("%s: the line is ignored, as sbatch ignores it, unless #SBATCH is in capitals", place)
        elif is_past_comments:
            logger.warning("%s: #SBATCH lines after the first command are ignored, as sbatch ignores them", place)
            break
        elif not SBATCH_LINE.match(line):
            logger.warning("%s: an indented #SBATCH line is ignored, as sbatch ignores it", place)
        else:
            size += len(line)
            if size > COMMAND_BYTES:
                limit = format_size(COMMAND_BYTES)
                raise SifmanError(f"{place}: the #SBATCH lines are over the limit of {limit}", code="over-limit")
            for directive in _options_in(_words_of(line, place), place):
                if directive.name in _ABOUT_SBATCH_ITSELF:
                    logger.warning("%s: --%s is ignored, because it is about sbatch itself", place, directive.name)
                else:
                    directives.append(directive)
    return directives


def _words_of(line: str, place: str) -> list[str]:
    try:
        return shlex.split(line.removeprefix("#SBATCH"), comments=True)
    except ValueError as error:
        raise SifmanError(
            f"{place}: the #SBATCH line has a quote that is not closed, or ends in a backslash", code="invalid-argument"
        ) from error


def _options_in(words: Sequence[str], place: str) -> Iterator[Directive]:
    """Yield the options in the words of one line."""
    remaining = list(words)
    while remaining:
        word = remaining.pop(0)
        if long_option := re.fullmatch(r"--([A-Za-z][\w-]+)(?:=(.*))?", word, re.S):
            name, value = _full_name(long_option[1]), long_option[2]
        elif word.startswith("-") and word[1:2] in _VALUED_LETTERS:
            name, value = _VALUED_LETTERS[word[1]], word[2:] or None
        elif word.startswith("-") and word[1:2] in _SWITCH_LETTERS:
            yield Directive(_SWITCH_LETTERS[word[1]])
            if word[2:]:
                remaining.insert(0, f"-{word[2:]}")
            continue
        else:
            hint = "sbatch, with sifman run in the script" if word in ("hetjob", "packjob") else None
            raise SifmanError(f"{place}: '{excerpt(word)}' is not an option of sbatch", hint, code="invalid-argument")
        if value is None and remaining and (name in _VALUED_NAMES or not remaining[0].startswith("-")):
            value = remaining.pop(0)
        if not value and name in _VALUED_NAMES and name != "comment":
            raise SifmanError(f"{place}: {excerpt(word)} has no value", code="invalid-argument")
        yield Directive(name, value)


def _full_name(name: str) -> str:
    """Return the long name of an option, which sbatch also knows by a letter, or by the start of that name."""
    if len(name) == 1:
        return _VALUED_LETTERS.get(name) or _SWITCH_LETTERS.get(name, name)
    if name == "tasks-per-node":
        return "ntasks-per-node"
    candidates = [known for known in _VALUED_NAMES if known.startswith(name)]
    return candidates[0] if len(candidates) == 1 else name
