"""The meaning of a Dockerfile: the steps and the configuration of each of its stages.

Whatever sifman cannot build as Docker would is refused here, before any step runs.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Union

from sifman.base.log import logger
from sifman.base.oci import ImageConfig
from sifman.base.platform import Platform, host_platform
from sifman.base.text import excerpt
from sifman.builder.context import BuildContext
from sifman.builder.dockerfile import Instruction, split_words
from sifman.images.local import LocalImage

_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_DEFAULT_SHELL = ("/bin/sh", "-c")
_KNOWN_FLAGS = {"FROM": ("platform",), "COPY": ("from", "chown", "chmod", "link"), "ADD": ("chown", "chmod", "link")}
_PROXY_VARIABLE = re.compile(r"(?i)(https?|ftp|no|all)_proxy")
_ADDRESS_OR_ARCHIVE = re.compile(r"://|^git@|\.(tar(\.\w+)?|t[gbx]z2?)$")
_HERE_DOCUMENT = re.compile(r"""[0-9]*<<-?["']?[A-Za-z_]""")
_IMAGE_AS_STAGE = ""
"""The name of a stage that only stands for the image of a `COPY --from`. The Dockerfile's numbers skip it."""


@dataclass(frozen=True)
class RunStep:
    """A command that runs as root in the stage's sandbox."""

    instruction: Instruction
    command: Sequence[str]
    env: Mapping[str, str]
    workdir: str


@dataclass(frozen=True)
class CopyStep:
    """Files that are copied into the stage's sandbox. Without sources, it only makes the destination folder."""

    instruction: Instruction
    sources: Sequence[str]
    destination: str
    """An absolute path. It ends in / if the sources go into it."""
    mode: int | None = None
    stage: int | None = None
    """The index of the stage to copy from, or None for the build context."""
    fingerprints: Sequence[str] = ()
    """The path and the hash of each source that comes from the build context."""


Step = Union[RunStep, CopyStep]


@dataclass
class Stage:
    """The part of a Dockerfile from one FROM to the next."""

    base: LocalImage | None
    """None for `FROM scratch`."""
    config: ImageConfig
    steps: list[Step] = field(default_factory=list)
    parent: int | None = None
    """The index of the earlier stage that this one goes on from, if it does."""
    name: str | None = None
    shell: Sequence[str] = _DEFAULT_SHELL
    user: str = ""


class StageReader:
    """Turns the instructions of one Dockerfile into stages. It adds the name of each ARG to `used_arguments`."""

    def __init__(
        self,
        *,
        context: BuildContext,
        given_arguments: Mapping[str, str],
        used_arguments: set[str],
        open_base: Callable[[str], tuple[LocalImage, ImageConfig]],
    ) -> None:
        self._context = context
        self._given_arguments = given_arguments
        self._used_arguments = used_arguments
        self._open_base = open_base
        self._global_arguments = _platform_arguments()
        self._earlier_stages: list[Stage] = []
        self._stage: Stage | None = None
        self._stage_arguments: dict[str, str] = {}
        self._stage_has_cmd = False
        # FROM and ARG are not in this table, because they may stand outside a stage.
        self._handlers: dict[str, Callable[[Instruction, Stage], None]] = {
            "RUN": self._run,
            "COPY": self._copy,
            "ADD": self._copy,
            "ENV": self._env,
            "LABEL": self._label,
            "MAINTAINER": self._maintainer,
            "WORKDIR": self._workdir,
            "CMD": self._cmd,
            "ENTRYPOINT": self._entrypoint,
            "SHELL": self._shell,
            "USER": self._user,
            "EXPOSE": self._expose,
            "VOLUME": self._volume,
            "STOPSIGNAL": self._stopsignal,
        }

    def read(self, instructions: Iterable[Instruction]) -> list[Stage]:
        """Return the stages. The last one is the image."""
        instructions = list(instructions)
        for instruction in instructions:  # before any base is downloaded
            self._require_supported(instruction)
        for instruction in instructions:
            if instruction.verb == "FROM":
                self._from(instruction)
            elif instruction.verb == "ARG":
                self._arg(instruction)
            elif self._stage:
                self._handlers[instruction.verb](instruction, self._stage)
            else:
                raise instruction.invalid(f"{instruction.verb} comes before the first FROM")
        return [*self._earlier_stages, self._stage] if self._stage else []

    def _require_supported(self, instruction: Instruction) -> None:
        verb = instruction.verb
        if verb == "HEALTHCHECK":
            raise instruction.unsupported(
                "no Singularity runs a HEALTHCHECK",
                "remove it; a service profile has a readiness check",
            )
        if verb == "ONBUILD":
            raise instruction.unsupported("sifman cannot build ONBUILD")
        if verb not in ("FROM", "ARG", *self._handlers):
            raise instruction.invalid(f"'{excerpt(verb)}' is not an instruction")
        for flag in instruction.flags:
            if flag not in _KNOWN_FLAGS.get(verb, ()):
                raise instruction.unsupported(f"sifman cannot build {verb} --{flag}")
        if verb in ("RUN", "COPY", "ADD") and any(map(_HERE_DOCUMENT.match, split_words(instruction.text))):
            raise instruction.unsupported(
                "sifman cannot build a here-document",
                "put the text into a file, and COPY that",
            )
        if not instruction.text:
            raise instruction.invalid(f"{verb} has no arguments")

    @property
    def _variables(self) -> dict[str, str]:
        """What an instruction sees at this point. In a stage, an ENV outranks an ARG of the same name."""
        if self._stage:
            return {**self._stage_arguments, **self._stage.config.env}
        return self._global_arguments

    # Arguments and stages.

    def _arg(self, instruction: Instruction) -> None:
        scope = self._stage_arguments if self._stage else self._global_arguments
        for word in split_words(instruction.text):
            name, equals, text = word.partition("=")
            self._used_arguments.add(name)
            default = instruction.expand(text, self._variables) if equals else self._global_arguments.get(name)
            value = self._given_arguments.get(name, default)
            if value is not None:
                scope[name] = value

    def _from(self, instruction: Instruction) -> None:
        words = instruction.expanded_words(self._global_arguments)
        has_name = len(words) == 3 and words[1].lower() == "as"
        if not words[0] or (len(words) > 1 and not has_name):
            raise instruction.invalid(
                f"'{excerpt(' '.join(words))}' is not IMAGE [AS NAME]",
                "--build-arg, if a variable is empty",
            )
        platform = instruction.expand(instruction.flags.get("platform", ""), self._global_arguments)
        if platform and not _runs_here(platform):
            raise instruction.unsupported(f"this machine cannot build for {excerpt(platform)}")

        if self._stage:
            self._earlier_stages.append(self._stage)
        self._stage = self._new_stage(words[0], instruction, name=words[2].lower() if has_name else None)
        self._stage_has_cmd = False
        # As in Docker, the proxy variables need no ARG.
        given = self._given_arguments
        self._stage_arguments = {name: value for name, value in given.items() if _PROXY_VARIABLE.fullmatch(name)}
        self._used_arguments.update(self._stage_arguments)

    def _new_stage(self, image: str, instruction: Instruction, *, name: str | None) -> Stage:
        """Return a stage without steps. It starts from an earlier stage, from an image or from nothing."""
        for index, earlier in enumerate(self._earlier_stages):
            if earlier.name == image.lower():
                return replace(earlier, steps=[], parent=index, name=name)
        base, config = (None, ImageConfig()) if image == "scratch" else self._open_base(image)
        if config.fields.get("OnBuild"):
            raise instruction.unsupported(f"{image} has ONBUILD triggers, which sifman cannot build")
        if "PATH" not in config.env:
            config = config.changed(env={"PATH": _DEFAULT_PATH})
        return Stage(
            base=base,
            config=config,
            name=name,
            shell=config.fields.get("Shell") or _DEFAULT_SHELL,
            user=config.fields.get("User") or "",
        )

    def _source_stage(self, source: str, instruction: Instruction) -> int:
        """Return the index of the stage that `COPY --from` means by a number, a name or an image."""
        stages = self._earlier_stages
        written = [index for index, stage in enumerate(stages) if stage.name != _IMAGE_AS_STAGE]
        if source.isdecimal():
            if int(source) >= len(written):
                raise instruction.invalid(f"there is no earlier stage {source}")
            return written[int(source)]
        for index in written:
            if stages[index].name == source.lower():
                return index
        stages.append(self._new_stage(source, instruction, name=_IMAGE_AS_STAGE))
        return len(stages) - 1

    # Instructions that change files.

    def _run(self, instruction: Instruction, stage: Stage) -> None:
        if stage.user.partition(":")[0] not in ("", "0", "root"):
            raise instruction.unsupported(
                f"this would run as the user {excerpt(stage.user)}, and a build without root has only one",
                "USER root before it; a SIF always runs as whoever starts it",
            )
        step = RunStep(
            instruction=instruction,
            command=_command_of(instruction, stage),
            env=self._variables,
            workdir=stage.config.working_dir or "/",
        )
        stage.steps.append(step)

    def _copy(self, instruction: Instruction, stage: Stage) -> None:
        paths = self._paths(instruction)
        if len(paths) < 2:
            raise instruction.invalid(f"{instruction.verb} needs a source and a destination")
        step = CopyStep(
            instruction=instruction,
            sources=paths[:-1],
            destination=_copy_destination(paths[-1], stage),
            mode=self._mode(instruction),
        )
        if "chown" in instruction.flags:
            logger.warning("%s: --chown has no effect, because all of a SIF belongs to root", instruction.location)
        for source in step.sources:
            if instruction.verb == "ADD" and _ADDRESS_OR_ARCHIVE.search(source):
                raise instruction.unsupported(
                    f"sifman cannot fetch or unpack {excerpt(source)} for ADD",
                    "COPY it, and unpack it in a RUN",
                )

        if "from" in instruction.flags:
            source = instruction.expand(instruction.flags["from"], self._global_arguments)
            step = replace(step, stage=self._source_stage(source, instruction))
        else:
            matches = source_paths(step, self._context)
            step = replace(step, fingerprints=[f"{path} {self._context.fingerprint(path)}" for path in matches])
        stage.steps.append(step)

    def _workdir(self, instruction: Instruction, stage: Stage) -> None:
        workdir = _absolute(instruction.expand(instruction.text, self._variables), stage)
        stage.config = stage.config.changed(WorkingDir=workdir)
        stage.steps.append(CopyStep(instruction=instruction, sources=(), destination=stage.config.working_dir))

    def _volume(self, instruction: Instruction, stage: Stage) -> None:
        paths = self._paths(instruction)
        _add_to_set(stage, "Volumes", paths)
        stage.steps += [CopyStep(instruction=instruction, sources=(), destination=path) for path in paths]

    # Instructions that change only the configuration.

    def _env(self, instruction: Instruction, stage: Stage) -> None:
        stage.config = stage.config.changed(env=self._assignments(instruction))

    def _label(self, instruction: Instruction, stage: Stage) -> None:
        stage.config = stage.config.changed(Labels={**stage.config.labels, **self._assignments(instruction)})

    def _maintainer(self, instruction: Instruction, stage: Stage) -> None:
        stage.config = stage.config.changed(Labels={**stage.config.labels, "maintainer": instruction.text})

    def _cmd(self, instruction: Instruction, stage: Stage) -> None:
        stage.config = stage.config.changed(Cmd=_command_of(instruction, stage))
        self._stage_has_cmd = True

    def _entrypoint(self, instruction: Instruction, stage: Stage) -> None:
        command = _command_of(instruction, stage)
        if self._stage_has_cmd:
            stage.config = stage.config.changed(Entrypoint=command)
        else:  # the base's CMD was meant for the base's ENTRYPOINT
            stage.config = stage.config.changed(Entrypoint=command, Cmd=[])

    def _shell(self, instruction: Instruction, stage: Stage) -> None:
        if not instruction.json_words:
            raise instruction.invalid('SHELL takes a JSON list, such as ["/bin/bash", "-c"]')
        stage.shell = instruction.json_words
        stage.config = stage.config.changed(Shell=instruction.json_words)

    def _user(self, instruction: Instruction, stage: Stage) -> None:
        stage.user = instruction.expand(instruction.text, self._variables)
        stage.config = stage.config.changed(User=stage.user)

    def _expose(self, instruction: Instruction, stage: Stage) -> None:
        ports = [port if "/" in port else f"{port}/tcp" for port in instruction.expanded_words(self._variables)]
        _add_to_set(stage, "ExposedPorts", ports)

    def _stopsignal(self, instruction: Instruction, stage: Stage) -> None:
        stage.config = stage.config.changed(StopSignal=instruction.expand(instruction.text, self._variables))

    # The parts of an instruction.

    def _paths(self, instruction: Instruction) -> list[str]:
        words = instruction.json_words or split_words(instruction.text)
        return [instruction.expand(word, self._variables) for word in words]

    def _mode(self, instruction: Instruction) -> int | None:
        mode = instruction.expand(instruction.flags.get("chmod", ""), self._variables)
        if not mode:
            return None
        if not re.fullmatch("[0-7]{3,4}", mode):
            raise instruction.invalid(f"--chmod={excerpt(mode)} is not an octal mode")
        return int(mode, 8)

    def _assignments(self, instruction: Instruction) -> dict[str, str]:
        """Return the pairs of KEY=VALUE..., or of the old KEY VALUE. None of the values sees another of them."""
        words = split_words(instruction.text)
        if "=" not in words[0] and len(words) > 1:
            pairs = [[words[0], instruction.text[len(words[0]) :].strip()]]
        elif all("=" in word[1:] for word in words):
            pairs = [word.split("=", 1) for word in words]
        else:
            raise instruction.invalid(f"{instruction.verb} takes KEY=VALUE, with quotes around a value that has spaces")
        variables = self._variables
        return {instruction.expand(key, variables): instruction.expand(value, variables) for key, value in pairs}


def source_paths(step: CopyStep, context: BuildContext) -> list[str]:
    """Return the paths in a context that a step's sources match. Only a source with a wildcard may match nothing."""
    paths = []
    for source in step.sources:
        matches = context.matches(source)
        if not matches and not re.search(r"[*?\[]", source):
            place = "that stage" if step.stage is not None else f"{context.root}, or .dockerignore leaves it out"
            raise step.instruction.invalid(f"{excerpt(source)} is not in {place}")
        paths += matches
    if len(paths) > 1 and not step.destination.endswith("/"):
        raise step.instruction.invalid("with several sources, the destination must end in /")
    return paths


def _platform_arguments() -> dict[str, str]:
    """Return the arguments that Docker defines by itself, such as TARGETARCH."""
    host = host_platform()
    values = {"PLATFORM": str(host), "OS": "linux", "ARCH": host.architecture, "VARIANT": ""}
    return {prefix + name: value for prefix in ("TARGET", "BUILD") for name, value in values.items()}


def _runs_here(platform: str) -> bool:
    """Return whether this machine runs programs for OS/ARCHITECTURE[/VARIANT], or for a bare ARCHITECTURE."""
    architecture_and_variant = platform.split("/")[1:3] or [platform]
    return bool(Platform.of(*architecture_and_variant).rank_for(host_platform()))


def _command_of(instruction: Instruction, stage: Stage) -> list[str]:
    words = instruction.json_words
    return [*stage.shell, instruction.text] if words is None else words


def _absolute(path: str, stage: Stage) -> str:
    return "/" + os.path.normpath(os.path.join("/", stage.config.working_dir, path)).lstrip("/")


def _copy_destination(path: str, stage: Stage) -> str:
    destination = _absolute(path, stage)
    is_folder = path.endswith(("/", "/.")) or path == "."
    return destination.rstrip("/") + "/" if is_folder else destination


def _add_to_set(stage: Stage, key: str, members: Iterable[str]) -> None:
    """Add to a field of the configuration that holds a set, which JSON spells as an object with empty values."""
    extended = {**(stage.config.fields.get(key) or {}), **{member: {} for member in members}}
    stage.config = stage.config.changed(**{key: extended})
