"""The two parts of a job's log: sifman's header, and what the job has printed."""

import re
from pathlib import Path

_HEADER = re.compile(r"\Asifman: image .*\n(?:sifman: .*\n)*?sifman: GPUs .*\n")


def header(log):
    """Return the fields of the header, with which the log must start."""
    return dict(re.findall(r"(?m)^sifman: (\w+) +(.*)$", _HEADER.match(Path(log).read_text())[0]))


def printed(log):
    """Return what follows the header."""
    text = Path(log).read_text()
    return text[_HEADER.match(text).end() :]
