"""The meaning of a Dockerfile: the stages that its target needs, with their steps and their configurations.

A stage is evaluated when the target, or a stage that the target needs, names it. No other stage's base is looked for.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

from sifman.base.errors import SifmanError
from sifman.base.oci import ImageConfig
from sifman.base.platform import Platform, host_platform
from sifman.base.text import excerpt, format_list
from sifman.builder.dockerfile.faults import Faults, InstructionError, UnsupportedError
from sifman.builder.dockerfile.instructions import INSTRUCTIONS, require_well_formed
from sifman.builder.dockerfile.parse import Instruction, parse_trigger
from sifman.builder.dockerfile.scope import Scope, Surroundings, proxies_among
from sifman.builder.dockerfile.steps import Stage
from sifman.builder.planning import AbsentBase
from sifman.images.local import LocalImage

_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_MOST_STAGES_DEEP = 100


class OpenStageBase(Protocol):
    """Returns an image that a Dockerfile names, with its configuration."""

    def __call__(self, image: str, /, *, downloads: bool) -> tuple[LocalImage | AbsentBase, ImageConfig]:
        """Unless it `downloads`, an image that is not at hand is only described."""


@dataclass(frozen=True)
class _WrittenStage:
    """The instructions from one FROM to the next."""

    start: Instruction
    name: str | None
    """In lower case, because Docker's names of stages ignore it."""
    body: list[Instruction] = field(default_factory=list)


class Evaluator:
    """Turns the instructions of one Dockerfile into stages. What is wrong with them goes to `faults`."""

    def __init__(
        self, *, surroundings: Surroundings, arguments: Mapping[str, str], open_base: OpenStageBase, faults: Faults
    ) -> None:
        self._surroundings = surroundings
        self._given_arguments = arguments
        self._open_base = open_base
        self._faults = faults
        self._global_arguments: dict[str, str] = {}
        self._written: list[_WrittenStage] = []
        self._evaluated: dict[int, Stage] = {}
        self._begun: set[int] = set()
        self._finished: list[Stage] = []
        self.declared_arguments = set(proxies_among(arguments))
        """The names of the ARGs in all stages. As in Docker, the proxy variables need none."""

    def evaluate(self, instructions: Sequence[Instruction], file: str, target: str | None) -> list[Stage]:
        """Return the stages to build, each after those that it needs. The last is the `target`, or else the file's."""
        preamble = self._group(instructions)
        if not self._written:
            self._faults.raise_any()
            raise SifmanError(f"{file} has no FROM", code="invalid-recipe")
        number = self._number_of_target(target, file) if target else len(self._written) - 1
        self._global_arguments = {**_platform_arguments(), "TARGETSTAGE": self._written[number].name or "default"}
        for instruction in preamble:
            with self._faults.noting(instruction.line):
                if instruction.verb != "ARG":
                    raise InstructionError(f"{instruction.verb} comes before the first FROM")
                self._declare(instruction, self._global_arguments, lambda: self._global_arguments)
        try:
            self._stage(number)
        except SifmanError:
            self._faults.raise_any()  # they are the user's to mend, whether or not a server can be reached
            raise
        self._faults.raise_any()
        return self._finished

    def _group(self, instructions: Sequence[Instruction]) -> list[Instruction]:
        """Sort the well-formed instructions into their stages, and return those before the first FROM."""
        preamble: list[Instruction] = []
        for instruction in instructions:
            words = instruction.words
            if instruction.verb == "FROM":
                name = words[2].lower() if len(words) == 3 and words[1].lower() == "as" else None
                self._written.append(_WrittenStage(start=instruction, name=name))
            elif instruction.verb == "ARG":
                self.declared_arguments.update(word.partition("=")[0] for word in words)
            with self._faults.noting(instruction.line):
                require_well_formed(instruction)
                if instruction.verb != "FROM":
                    (self._written[-1].body if self._written else preamble).append(instruction)
        return preamble

    def _number_of_target(self, target: str, file: str) -> int:
        number = self._number_called(target, before=len(self._written))
        if number is None:
            names = [stage.name for stage in self._written if stage.name]
            known = f"its stages are {format_list(names, 20)}" if names else "none of its stages has a name"
            raise SifmanError(f"{file} has no stage '{excerpt(target)}'; {known}", code="no-such-stage")
        return number

    def _number_called(self, name: str, *, before: int) -> int | None:
        return next((number for number in range(before) if self._written[number].name == name.lower()), None)

    # Stages.

    def _stage(self, number: int) -> Stage:
        """Return a stage, after evaluating it unless that has been done."""
        if number in self._evaluated:
            return self._evaluated[number]
        written = self._written[number]
        if number in self._begun:
            raise InstructionError(f"the stage {written.name or number} needs itself")
        if len(self._begun) - len(self._evaluated) > _MOST_STAGES_DEEP:
            raise InstructionError(f"more than {_MOST_STAGES_DEEP} stages build on each other", code="over-limit")
        self._begun.add(number)

        stage = Stage(instruction=written.start, base=None, config=ImageConfig())
        with self._faults.noting(written.start.line):
            stage = self._start_of(written, number)
        stage.name = written.name
        stage.arguments |= proxies_among(self._given_arguments)
        scope = Scope(stage, self._surroundings, stage_called=partial(self._stage_called, cause=written.start))
        for instruction in [*self._triggers_of(scope), *written.body]:
            scope.stage_called = partial(self._stage_called, cause=instruction)
            with self._faults.noting(instruction.line):
                if evaluate := INSTRUCTIONS[instruction.verb].evaluate:
                    evaluate(instruction, scope)
                else:
                    self._declare(instruction, stage.arguments, lambda: scope.variables)
        self._evaluated[number] = stage
        self._finished.append(stage)
        return stage

    def _start_of(self, written: _WrittenStage, number: int) -> Stage:
        """Return a stage without steps. It starts from an earlier stage, from an image or from nothing."""
        instruction = written.start
        words = [instruction.expand(word, self._global_arguments) for word in instruction.words]
        if not words or not words[0] or (len(words) > 1 and not written.name):
            problem = f"'{excerpt(' '.join(words))}' is not IMAGE [AS NAME]"
            raise InstructionError(problem, "--build-arg, if a variable is empty")
        platform = instruction.flag("platform", self._global_arguments)
        if platform and not _runs_here(platform):
            raise UnsupportedError(f"this machine cannot build for {excerpt(platform)}")

        earlier = self._number_called(words[0], before=number)
        if earlier is None:
            return self._stage_on(words[0], instruction)
        parent = self._stage(earlier)
        inherited = {**parent.inherited, **parent.arguments}
        return replace(parent, instruction=instruction, parent=parent, steps=[], arguments={}, inherited=inherited)

    def _stage_on(self, image: str, instruction: Instruction) -> Stage:
        # Once the build is known to fail, nobody should have to wait for a download.
        base, config = (
            (None, ImageConfig()) if image == "scratch" else self._open_base(image, downloads=not self._faults)
        )
        if "PATH" not in config.env:
            config = config.changed(env={"PATH": _DEFAULT_PATH})
        return Stage(instruction=instruction, base=base, config=config)

    def _triggers_of(self, scope: Scope) -> list[Instruction]:
        """Return the instructions that ONBUILD has left for a new stage, and keep them from being handed on."""
        start, triggers = scope.stage.instruction, []
        if self._surroundings.runs_triggers and (texts := scope.field("OnBuild")):
            scope.configure(OnBuild=None)
            for text in texts:
                with self._faults.noting(start.line):
                    trigger = parse_trigger(str(text), start)
                    require_well_formed(trigger)
                    triggers.append(trigger)
        return triggers

    def _stage_called(self, written_name: str, *, cause: Instruction) -> Stage:
        name = cause.expand(written_name, self._global_arguments)
        if re.fullmatch("[0-9]{1,9}", name):
            if int(name) >= len(self._written):
                raise InstructionError(f"there is no stage {name}")
            return self._stage(int(name))
        if not name:
            raise InstructionError(f"--from={excerpt(written_name)} is empty", "an ARG before the first FROM")
        number = self._number_called(name, before=len(self._written))
        if number is not None:
            return self._stage(number)
        image = self._stage_on(name, cause)
        image.name = ""
        self._finished.append(image)
        return image

    # Arguments.

    def _declare(
        self, instruction: Instruction, arguments: dict[str, str], visible: Callable[[], Mapping[str, str]]
    ) -> None:
        """Add the values of an ARG to `arguments`. One that has no default takes that of the global ARG.

        `visible` returns the variables that a default may use at that moment.
        """
        for word in instruction.words:
            name, equals, text = word.partition("=")
            self.declared_arguments.add(name)
            value = self._given_arguments.get(name)
            if value is None:
                value = instruction.expand(text, visible()) if equals else self._global_arguments.get(name)
            if value is not None:
                arguments[name] = value


def _platform_arguments() -> dict[str, str]:
    """Return the arguments that Docker defines by itself, such as TARGETARCH."""
    host = host_platform()
    values = {"PLATFORM": str(host), "OS": "linux", "ARCH": host.architecture, "VARIANT": ""}
    return {prefix + name: value for prefix in ("TARGET", "BUILD") for name, value in values.items()}


def _runs_here(platform: str) -> bool:
    """Return whether this machine runs programs for OS/ARCHITECTURE[/VARIANT], or for a bare ARCHITECTURE."""
    architecture_and_variant = platform.split("/")[1:3] or [platform]
    return bool(Platform.of(*architecture_and_variant).rank_for(host_platform()))
