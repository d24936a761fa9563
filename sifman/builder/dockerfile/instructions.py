"""The table of instructions, and the meaning of those that only change a stage's configuration.

A new instruction is a function that takes it and a `Scope`, and a row in `INSTRUCTIONS`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from sifman.base.text import excerpt, is_utf8, nearest
from sifman.builder.dockerfile.copy_instruction import evaluate_add, evaluate_copy
from sifman.builder.dockerfile.faults import InstructionError, UnsupportedError
from sifman.builder.dockerfile.parse import Instruction, json_words_of, parse_trigger
from sifman.builder.dockerfile.run_instruction import evaluate_run
from sifman.builder.dockerfile.scope import Scope
from sifman.builder.dockerfile.steps import FolderStep

_HEALTHCHECK_PERIODS = {
    "interval": "Interval",
    "timeout": "Timeout",
    "start-period": "StartPeriod",
    "start-interval": "StartInterval",
}
"""The field of the configuration that each flag sets, in nanoseconds."""
_NANOSECONDS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9}
_PERIOD_PART = r"([0-9]{1,12}(?:\.[0-9]{1,9})?)(ns|us|ms|s|m|h)"


@dataclass(frozen=True)
class InstructionKind:
    """One row of the table of instructions."""

    evaluate: Callable[[Instruction, Scope], None] | None
    """None for FROM and ARG, which `evaluate` handles itself, because they may stand outside a stage."""
    flags: Sequence[str] = ()


def require_well_formed(instruction: Instruction) -> None:
    """Raise an error for what is wrong with an instruction wherever it stands, even in a stage that is not built."""
    verb = instruction.verb
    if verb not in INSTRUCTIONS:
        similar = nearest(verb, INSTRUCTIONS, 1)
        hint = (
            similar[0] if similar else f"a {instruction.escape} at the end of the line before, if this goes on from it"
        )
        raise InstructionError(f"'{excerpt(verb)}' is not an instruction", hint)
    for flag in instruction.flags:
        if flag not in INSTRUCTIONS[verb].flags:
            raise UnsupportedError(f"sifman cannot build {verb} --{excerpt(flag)}")
    if not instruction.text:
        raise InstructionError(f"{verb} has no arguments")
    json_text = "".join(instruction.json_words or ())
    if "\0" in instruction.source + json_text or not is_utf8(json_text):
        raise InstructionError(f"{verb} has a NUL or a lone surrogate, which no command or file name can hold")


def _env(instruction: Instruction, scope: Scope) -> None:
    scope.configure(env=_assignments(instruction, scope))


def _label(instruction: Instruction, scope: Scope) -> None:
    scope.configure(Labels={**scope.stage.config.labels, **_assignments(instruction, scope)})


def _maintainer(instruction: Instruction, scope: Scope) -> None:
    scope.configure(Labels={**scope.stage.config.labels, "maintainer": instruction.text})


def _workdir(instruction: Instruction, scope: Scope) -> None:
    workdir = scope.absolute(instruction.expand(instruction.text, scope.variables))
    scope.configure(WorkingDir=workdir)
    scope.stage.steps.append(FolderStep(instruction=instruction, path=workdir))


def _volume(instruction: Instruction, scope: Scope) -> None:
    paths = [instruction.expand(word, scope.variables) for word in instruction.json_words or instruction.words]
    _add_to_set(scope, "Volumes", paths)
    scope.stage.steps += [FolderStep(instruction=instruction, path=path) for path in paths]


def _cmd(instruction: Instruction, scope: Scope) -> None:
    scope.configure(Cmd=_command_of(instruction, scope))
    scope.has_cmd = True


def _entrypoint(instruction: Instruction, scope: Scope) -> None:
    scope.configure(Entrypoint=_command_of(instruction, scope))
    if not scope.has_cmd:  # the base's CMD was meant for the base's ENTRYPOINT
        scope.configure(Cmd=[])


def _shell(instruction: Instruction, scope: Scope) -> None:
    if not instruction.json_words:
        raise InstructionError('SHELL takes a JSON list, such as ["/bin/bash", "-c"]')
    scope.configure(Shell=instruction.json_words)


def _user(instruction: Instruction, scope: Scope) -> None:
    scope.configure(User=instruction.expand(instruction.text, scope.variables))


def _expose(instruction: Instruction, scope: Scope) -> None:
    ports = []
    for word in instruction.expand(instruction.text, scope.variables).split():
        numbers, _, protocol = word.partition("/")
        if span := re.fullmatch(r"([0-9]{1,5})-([0-9]{1,5})", numbers):
            ports += [f"{port}/{protocol.lower() or 'tcp'}" for port in range(int(span[1]), int(span[2]) + 1)]
        else:
            ports.append(f"{numbers}/{protocol.lower() or 'tcp'}")
    _add_to_set(scope, "ExposedPorts", ports)


def _stopsignal(instruction: Instruction, scope: Scope) -> None:
    scope.configure(StopSignal=instruction.expand(instruction.text, scope.variables))


def _onbuild(instruction: Instruction, scope: Scope) -> None:
    require_well_formed(parse_trigger(instruction.source, instruction))
    scope.configure(OnBuild=[*(scope.field("OnBuild") or ()), instruction.source])


def _healthcheck(instruction: Instruction, scope: Scope) -> None:
    kind = instruction.text.split()[0]
    command = instruction.text.removeprefix(kind).strip()
    if kind.upper() == "NONE" and not command:
        scope.configure(Healthcheck={"Test": ["NONE"]})
        return
    if kind.upper() != "CMD" or not command:
        raise InstructionError("HEALTHCHECK takes NONE, or CMD and a command")
    words = json_words_of(command)
    check: dict[str, object] = {"Test": ["CMD-SHELL", command] if words is None else ["CMD", *words]}
    for flag, field in _HEALTHCHECK_PERIODS.items():
        if period := instruction.flag(flag, {}):
            check[field] = _nanoseconds(period, flag)
    if retries := instruction.flag("retries", {}):
        if not re.fullmatch("[0-9]{1,9}", retries):
            raise InstructionError(f"--retries={excerpt(retries)} is not a number")
        check["Retries"] = int(retries)
    scope.configure(Healthcheck=check)


_COPY_FLAGS = ("chown", "chmod", "link", "exclude")

INSTRUCTIONS = {
    "FROM": InstructionKind(None, flags=("platform",)),
    "ARG": InstructionKind(None),
    "RUN": InstructionKind(evaluate_run, flags=("mount", "network", "security")),
    "COPY": InstructionKind(evaluate_copy, flags=(*_COPY_FLAGS, "from", "parents")),
    "ADD": InstructionKind(evaluate_add, flags=(*_COPY_FLAGS, "checksum", "keep-git-dir", "unpack")),
    "WORKDIR": InstructionKind(_workdir),
    "VOLUME": InstructionKind(_volume),
    "ENV": InstructionKind(_env),
    "LABEL": InstructionKind(_label),
    "MAINTAINER": InstructionKind(_maintainer),
    "CMD": InstructionKind(_cmd),
    "ENTRYPOINT": InstructionKind(_entrypoint),
    "SHELL": InstructionKind(_shell),
    "USER": InstructionKind(_user),
    "EXPOSE": InstructionKind(_expose),
    "STOPSIGNAL": InstructionKind(_stopsignal),
    "ONBUILD": InstructionKind(_onbuild),
    "HEALTHCHECK": InstructionKind(_healthcheck, flags=(*_HEALTHCHECK_PERIODS, "retries")),
}


def _assignments(instruction: Instruction, scope: Scope) -> dict[str, str]:
    """Return the pairs of KEY=VALUE..., or of the old KEY VALUE. None of the values sees another of them."""
    words = instruction.words
    if "=" not in words[0] and len(words) > 1:
        pairs = [[words[0], instruction.text[len(words[0]) :].strip()]]
    elif all("=" in word[1:] for word in words):
        pairs = [word.split("=", 1) for word in words]
    else:
        raise InstructionError(f"{instruction.verb} takes KEY=VALUE, with quotes around a value that has spaces")
    variables = scope.variables
    return {instruction.expand(key, variables): instruction.expand(value, variables) for key, value in pairs}


def _command_of(instruction: Instruction, scope: Scope) -> list[str]:
    words = instruction.json_words
    return [*scope.shell, instruction.text] if words is None else words


def _add_to_set(scope: Scope, field: str, members: Iterable[str]) -> None:
    """Add to a field of the configuration that holds a set, which JSON spells as an object with empty values."""
    scope.configure(**{field: {**(scope.field(field) or {}), **{member: {} for member in members}}})


def _nanoseconds(period: str, flag: str) -> int:
    if not re.fullmatch(f"0|(?:{_PERIOD_PART})+", period):
        raise InstructionError(f"--{flag}={excerpt(period)} is not a period such as 30s or 1m30s")
    return sum(round(float(number) * _NANOSECONDS[unit]) for number, unit in re.findall(_PERIOD_PART, period))
