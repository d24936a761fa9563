"""The layout of a definition file: its stages, and the header and the sections of each."""

from __future__ import annotations

import re
from dataclasses import dataclass

_SECTION = re.compile(
    r"(?im)^[ \t]*%(arguments|setup|files|environment|post|pre|runscript|startscript|test|labels|help|app\w+)\b(.*)$"
)
SOURCE_FIELD = re.compile(r"(?im)^[ \t]*(bootstrap|from|registry|namespace)[ \t]*:([^#\n]*).*$")
"""A line of a header that is about where the stage's base comes from."""
_STAGE_START = re.compile(r"(?im)^([ \t]*)bootstrap[ \t]*:")
_STAGE_NAME = re.compile(r"(?im)^[ \t]*stage[ \t]*:")


@dataclass(frozen=True)
class Section:
    """A line such as `%files from build`, with all that follows it up to the next section."""

    name: str
    """The section's name in lower case, without the percent sign."""
    options: str
    """The rest of the first line."""
    body: str
    """The text after the first line, beginning with that line's end."""

    def __str__(self) -> str:
        return f"%{self.name}{self.options}{self.body}"

    @property
    def lines(self) -> list[str]:
        """The lines of the body, without empty ones and comments."""
        lines = (line.strip() for line in self.body.split("\n"))
        return [line for line in lines if line and not line.startswith("#")]


@dataclass(frozen=True)
class StageSource:
    """Where a stage's base comes from."""

    agent: str
    """The value of `Bootstrap:`, in lower case."""
    image: str
    """The value of `From:`, after any registry and namespace. It is empty if there is none."""


def source_of_stage(header: str) -> StageSource:
    """Return what the header of a stage says about its base."""
    fields = {key.lower(): value.strip(" \t") for key, value in SOURCE_FIELD.findall(header)}
    parts = (fields.get("registry"), fields.get("namespace"), fields["from"]) if fields.get("from") else ()
    return StageSource(agent=fields.get("bootstrap", "").lower(), image="/".join(filter(None, parts)))


def split_stages(text: str) -> list[str]:
    """Return the text before the first `Bootstrap:` line, and then the text of each stage.

    To Apptainer, an indented `Bootstrap:` is part of a script. Here it starts a stage if it is the first one, or if the
    stage before it has a name, without which no later stage could use it.
    """
    starts: list[int] = []
    for match in _STAGE_START.finditer(text):
        if not starts or not match[1] or _STAGE_NAME.search(split_sections(text[starts[-1] : match.start()])[0]):
            starts.append(match.start())
    return [text[start:end] for start, end in zip([0, *starts], [*starts, len(text)])]


def split_sections(stage: str) -> tuple[str, list[Section]]:
    """Return the header of a stage, and its sections."""
    header, *parts = _SECTION.split(stage)
    return header, [
        Section(name=name.lower(), options=options, body=body)
        for name, options, body in zip(parts[::3], parts[1::3], parts[2::3])
    ]
