"""The meaning of COPY and ADD: which files they take, from where, and where those go."""

from __future__ import annotations

import hashlib
import os
import re
from dataclasses import replace
from urllib.parse import unquote

from sifman.base.log import logger
from sifman.base.text import excerpt
from sifman.builder.dockerfile.archives import is_archive
from sifman.builder.dockerfile.faults import InstructionError
from sifman.builder.dockerfile.modes import changed_mode
from sifman.builder.dockerfile.parse import Instruction
from sifman.builder.dockerfile.scope import Scope
from sifman.builder.dockerfile.sources import hashed_sources_of, source_paths
from sifman.builder.dockerfile.steps import Context, CopyStep, Download, GitCheckout, InlineFile
from sifman.builder.dockerfile.words import expand

_REPOSITORY = re.compile(r"(?:(?:git|ssh)://.+|git@[\w.-]+:.+|https?://[^#]+\.git(?:#.*)?)")
_WEB_ADDRESS = re.compile(r"https?://[^/?#]+(?P<path>[^?#]*).*", re.DOTALL)
_CHECKSUM = re.compile(r"(?P<algorithm>sha256|sha384|sha512):(?P<digits>[0-9a-f]+)")
_UNNAMED_DOWNLOAD = "__unnamed__"
"""What Docker calls a file whose address has no path."""


def evaluate_copy(instruction: Instruction, scope: Scope) -> None:
    """Add the steps of a COPY to the stage."""
    step, inline_steps = _steps_as_written(instruction, scope)
    step = replace(step, keeps_parents=instruction.is_on("parents"))
    if step.sources and "from" in instruction.flags:
        scope.stage.steps.append(replace(step, origin=scope.stage_called(instruction.flags["from"][-1])))
    elif step.sources:
        if address := next(filter(_WEB_ADDRESS.fullmatch, step.sources), None):
            raise InstructionError(f"COPY cannot fetch {excerpt(address.rpartition('@')[2])}", "ADD")
        scope.stage.steps.append(_from_context(step, scope))
    scope.stage.steps += inline_steps


def evaluate_add(instruction: Instruction, scope: Scope) -> None:
    """Add the steps of an ADD to the stage: one for the sources in the context, and one for each address."""
    step, inline_steps = _steps_as_written(instruction, scope)
    addresses = [source for source in step.sources if _REPOSITORY.fullmatch(source) or _WEB_ADDRESS.fullmatch(source)]
    if "checksum" in instruction.flags and (len(addresses), len(step.sources)) != (1, 1):
        raise InstructionError("--checksum goes with one source, which is an address")

    if local_sources := [source for source in step.sources if source not in addresses]:
        context = scope.surroundings.context
        files = (context.file_at(path) for path in source_paths(local_sources, context))
        unpacks = instruction.is_on("unpack", by_default=True) and any(map(is_archive, files))
        scope.stage.steps.append(_from_context(replace(step, sources=local_sources, unpacks=unpacks), scope))
    for address in addresses:
        if _REPOSITORY.fullmatch(address):
            scope.stage.steps.append(_from_repository(address, step, scope))
        else:
            scope.stage.steps.append(_from_web(address, replace(step, unpacks=instruction.is_on("unpack")), scope))
    scope.stage.steps += inline_steps


def _steps_as_written(instruction: Instruction, scope: Scope) -> tuple[CopyStep, list[CopyStep]]:
    """Return a step for the named sources, whose origin is still open, and a step for each here-document."""
    variables = scope.variables
    words = instruction.json_words or [word for word in instruction.words if not word.startswith("<<")]
    paths = [instruction.expand(word, variables) for word in words]
    if len(paths) + len(instruction.here_documents) < 2 or instruction.words[-1].startswith("<<") or not paths:
        raise InstructionError(f"{instruction.verb} needs a source and a destination")
    mode = instruction.flag("chmod", variables)
    changed_mode(0, mode, is_folder=False)  # only to have a wrong one reported now
    if "chown" in instruction.flags:
        logger.warning("%s: --chown has no effect, because all of a SIF belongs to root", instruction.location)

    destination = scope.absolute(paths[-1])
    if paths[-1].endswith(("/", "/.")) or paths[-1] == ".":
        destination = destination.rstrip("/") + "/"
    step = CopyStep(
        instruction=instruction,
        origin=Context(contents=()),
        sources=paths[:-1],
        destination=destination,
        mode=mode,
        excludes=[instruction.expand(pattern, variables) for pattern in instruction.flags.get("exclude", ())],
    )
    inline_steps = []
    for document in instruction.here_documents:
        text = document.text if document.is_literal else expand(document.text, variables, "\\", keeps_quotes=True)
        inline_steps.append(replace(step, origin=InlineFile(text), sources=[_file_name(document.name)]))
    return step, inline_steps


def _from_context(step: CopyStep, scope: Scope) -> CopyStep:
    return replace(step, origin=hashed_sources_of(step, scope.surroundings.context))


def _from_web(address: str, step: CopyStep, scope: Scope) -> CopyStep:
    checksum = step.instruction.flag("checksum", scope.variables).lower()
    parts = _CHECKSUM.fullmatch(checksum)
    if checksum and not (parts and len(parts["digits"]) == 2 * hashlib.new(parts["algorithm"]).digest_size):
        raise InstructionError(f"--checksum={excerpt(checksum)} is not a digest such as sha256: and 64 hex digits")
    version = checksum or scope.surroundings.remote_versions.version_of_file(address)
    name = _file_name(unquote(_WEB_ADDRESS.sub(r"\g<path>", address)))
    return replace(step, origin=Download(url=address, checksum=checksum, version=version), sources=[name])


def _from_repository(address: str, step: CopyStep, scope: Scope) -> CopyStep:
    """Return the step for an address of the form URL[#[REFERENCE][:FOLDER]]."""
    url, _, fragment = address.partition("#")
    reference, _, folder = fragment.partition(":")
    reference = reference or "HEAD"
    commit = scope.surroundings.remote_versions.commit_of(url, reference)
    expected = step.instruction.flag("checksum", scope.variables).lower()
    if not commit.startswith(expected):
        raise InstructionError(f"{excerpt(reference)} is the commit {commit}, and --checksum says {excerpt(expected)}")
    checkout = GitCheckout(url=url, commit=commit, keeps_git_folder=step.instruction.is_on("keep-git-dir"))
    return replace(step, origin=checkout, sources=[folder or "."])


def _file_name(path: str) -> str:
    return os.path.basename(os.path.normpath(f"/{path}")).replace("\0", "") or _UNNAMED_DOWNLOAD
