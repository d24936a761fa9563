"""Applying the site's policy and withdrawals to a call that the shim leaves to the runtime."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.log import ignoring
from sifman.base.reference import Reference, WebAddress, parse_archive, reference_in
from sifman.base.textfile import read_text
from sifman.builder.definition_file import source_of_stage, split_sections, split_stages
from sifman.cli.foreign import table
from sifman.cli.foreign.flags import as_typed, declare, read_line
from sifman.images.admission import admit_file, admit_unchecked
from sifman.images.resolve import resolve_reference
from sifman.images.session import Session
from sifman.images.withdrawals import refuse_withdrawn

_STARTING_FLAGS = {**table.APPTAINER_EXEC, **declare(as_typed, "--pid-file FILE")}
_MAKING_FLAGS = {**table.APPTAINER_PULL, **table.APPTAINER_BUILD, **declare(as_typed, "--build-arg NAME=VALUE")}


def admit_call(verb: str, words: Sequence[str]) -> None:
    """Raise an error if the runtime's verb, with these words after it, would start or fetch a forbidden image."""
    images = _images_in(verb, words)
    if images:
        session = Session.open(os.environ)
        for image in images:
            _admit(image, session)


def _images_in(verb: str, words: Sequence[str]) -> list[str]:
    if verb == "instance" and words and words[0] in ("start", "run"):
        verb, words = "run", words[1:]
    if verb in ("exec", "run", "shell", "test"):
        operands = read_line(words, _STARTING_FLAGS, has_command=True).operands
        return [image for image in operands[:1] if not image.startswith("instance://")]
    operands = read_line(words, _MAKING_FLAGS, has_command=False).operands if verb in ("pull", "build") else []
    if not operands:
        return []
    source = operands[-1]
    if verb == "pull":
        return [source if "://" in source or parse_archive(source) else f"library://{source}"]
    return _bases_in(Path(source)) if os.path.isfile(source) else [source]


def _bases_in(file: Path) -> list[str]:
    """Return the bases of a definition file, as the runtime's command line would name them. An image is its own."""
    with ignoring(SifmanError):
        headers = [split_sections(stage)[0] for stage in split_stages(read_text(file))[1:]]
        sources = [source for source in map(source_of_stage, headers) if source.agent != "scratch"]
        return [it.image if it.agent == "localimage" else f"{it.agent}://{it.image}" for it in sources]
    return [str(file)]


def _admit(image: str, session: Session) -> None:
    if os.path.exists(image):
        admit_file(Path(image).absolute(), image, session)
    elif image.startswith(("docker://", "oras://")) and (reference := reference_in(image)):
        _admit_reference(reference, session)
    elif image.startswith(("https://", "http://")):
        admit_unchecked(WebAddress(image), str(WebAddress(image)), session)
    elif ":" in image:  # anything else is a missing file, of which the runtime will tell
        admit_unchecked(parse_archive(image), image, session)


def _admit_reference(reference: Reference, session: Session) -> None:
    """Judge an image that the runtime fetches itself. Only the stores can tell which one its tag means."""
    admit_unchecked(reference, str(reference), session)
    refuse_withdrawn([reference.digest, resolve_reference(reference, session).digest], str(reference), session)
