"""The meaning of RUN: its command, its user, its network and its mounts."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping

from sifman.base.log import logger
from sifman.base.text import excerpt, format_list
from sifman.builder.dockerfile.faults import InstructionError, UnsupportedError
from sifman.builder.dockerfile.parse import Instruction, is_true
from sifman.builder.dockerfile.scope import Scope
from sifman.builder.dockerfile.sources import hashed_sources
from sifman.builder.dockerfile.steps import BindMount, CacheMount, Mount, RunStep, SecretMount, TemporaryMount
from sifman.builder.dockerfile.words import split_words
from sifman.builder.planning import NETWORKS
from sifman.launch.variables import VARIABLE_NAME

_MountOptions = Mapping[str, str]

_OTHER_SPELLINGS = {"dst": "target", "destination": "target", "src": "source", "readonly": "ro", "readwrite": "rw"}
_OPTIONS = ("type", "target", "source", "from", "id", "ro", "rw", "env", "required", "mode")
_OPTIONS_WITHOUT_EFFECT = ("uid", "gid", "sharing", "size")
"""Every file belongs to the step's user, each build has its own copy of a cache, and a tmpfs lies on disk."""
_ROOT = re.compile(r"(0|root|)(:(0|root|))?")


def evaluate_run(instruction: Instruction, scope: Scope) -> None:
    """Add the step of a RUN to the stage."""
    if instruction.flag("security", {}) not in ("", "sandbox"):
        raise UnsupportedError("RUN --security=insecure needs a real root", "leave the flag out")
    network = instruction.flag("network", scope.variables) or "default"
    if network not in NETWORKS:
        raise InstructionError(f"--network is default, host or none, not '{excerpt(network)}'")

    command, script = instruction.json_words, None
    documents = instruction.here_documents
    if command == []:
        raise InstructionError("RUN has no command")
    if len(documents) == 1 and re.fullmatch(r"<<-?\s*[^\s>;|&]+", instruction.text):
        script = documents[0] if documents[0].text.startswith("#!") else None
        command = [*scope.shell, documents[0].text]
    elif command is None:  # the shell reads any here-documents itself
        _, newline, following_lines = instruction.source.partition("\n")
        command = [*scope.shell, instruction.text + newline + following_lines + newline]

    user = scope.field("User") or ""
    mounts = (_mount_of(text, instruction, scope) for text in instruction.flags.get("mount", ()))
    step = RunStep(
        instruction=instruction,
        command=command,
        env=scope.own_variables,
        inherited={name: value for name, value in scope.stage.inherited.items() if name not in scope.own_variables},
        workdir=scope.stage.config.working_dir or "/",
        user="" if _ROOT.fullmatch(user) else user,
        mounts=[mount for mount in mounts if mount],
        has_network=scope.surroundings.has_network if network == "default" else network == "host",
        script=script,
    )
    scope.stage.steps.append(step)


def _mount_of(text: str, instruction: Instruction, scope: Scope) -> Mount | None:
    """Return what one --mount asks for, or None for an optional mount that the build cannot offer."""
    options = {}
    for word in split_words(text, instruction.escape, separators=","):
        key, equals, value = instruction.expand(word, scope.variables).partition("=")
        key = _OTHER_SPELLINGS.get(key.lower(), key.lower())
        if key not in (*_OPTIONS, *_OPTIONS_WITHOUT_EFFECT):
            raise InstructionError(f"--mount has no option '{excerpt(key)}'")
        options[key] = value if equals else "true"
    kind = options.get("type", "bind").lower()
    if kind == "ssh":
        if is_true(options.get("required", ""), "required"):
            raise UnsupportedError("a step cannot have your SSH agent", "ADD git@HOST:PATH, which uses your own git")
        logger.warning("%s: the step gets no SSH agent, as in Docker without --ssh", instruction.location)
        return None
    if kind not in _MOUNT_TYPES:
        raise InstructionError(f"--mount has no type '{excerpt(kind)}'; it has {format_list(list(_MOUNT_TYPES))}")
    return _MOUNT_TYPES[kind](options, scope)


def _bind_mount(options: _MountOptions, scope: Scope) -> Mount:
    source, context = options.get("source", "/"), scope.surroundings.context
    return BindMount(
        target=_target(options.get("target", ""), scope),
        origin=scope.stage_called(options["from"]) if options.get("from") else hashed_sources(context, [source]),
        source=source,
        is_writable=_is_writable(options, by_default=False),
    )


def _cache_mount(options: _MountOptions, scope: Scope) -> Mount:
    target = _target(options.get("target", ""), scope)
    return CacheMount(
        target=target,
        id=options.get("id") or target,
        is_writable=_is_writable(options, by_default=True),
        seed=scope.stage_called(options["from"]) if options.get("from") else None,
        source=options.get("source", "/"),
    )


def _temporary_mount(options: _MountOptions, scope: Scope) -> Mount:
    return TemporaryMount(target=_target(options.get("target", ""), scope))


def _secret_mount(options: _MountOptions, scope: Scope) -> Mount | None:
    target, variable, mode = options.get("target", ""), options.get("env", ""), options.get("mode", "400")
    secret = options.get("id") or options.get("source") or os.path.basename(target)
    if not secret:
        raise InstructionError("a secret's mount needs an id or a target")
    if not re.fullmatch("0?[0-7]{3}", mode):
        raise InstructionError(f"mode={excerpt(mode)} is not an octal mode")
    if variable and not VARIABLE_NAME.fullmatch(variable):
        raise InstructionError(f"env={excerpt(variable)} is not the name of a variable")
    if secret not in scope.surroundings.secrets:
        if is_true(options.get("required", ""), "required"):
            raise InstructionError(f"the secret {excerpt(secret)} is required", f"--secret id={secret},src=FILE")
        return None
    if not target and not variable:
        target = f"/run/secrets/{os.path.basename(secret)}"
    return SecretMount(id=secret, target=target and _target(target, scope), variable=variable, mode=int(mode, 8))


_MOUNT_TYPES: dict[str, Callable[[_MountOptions, Scope], Mount | None]] = {
    "bind": _bind_mount,
    "cache": _cache_mount,
    "tmpfs": _temporary_mount,
    "secret": _secret_mount,
}


def _target(path: str, scope: Scope) -> str:
    if not path or scope.absolute(path) == "/":
        raise InstructionError("--mount needs a target other than /")
    return scope.absolute(path)


def _is_writable(options: _MountOptions, *, by_default: bool) -> bool:
    if "rw" in options:
        return is_true(options["rw"], "rw")
    return not is_true(options["ro"], "ro") if "ro" in options else by_default
