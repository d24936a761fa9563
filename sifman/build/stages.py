"""What a Dockerfile means: for each stage its steps and its configuration. All that sifman refuses, it refuses here."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Union

from sifman.base.log import logger
from sifman.base.oci import Config
from sifman.base.platform import Platform, host_platform
from sifman.base.text import excerpt
from sifman.build.context import Context
from sifman.build.dockerfile import Instruction, split
from sifman.images.local import LocalImage

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_FLAGS = {"FROM": ("platform",), "COPY": ("from", "chown", "chmod", "link"), "ADD": ("chown", "chmod", "link")}
_PROXIES = re.compile(r"(?i)(https?|ftp|no|all)_proxy")
_ARCHIVE = re.compile(r"\.(tar(\.\w+)?|t[gbx]z2?)$")


@dataclass(frozen=True)
class RunStep:
    instruction: Instruction = field(repr=False)
    command: Sequence[str]
    env: Mapping[str, str]
    folder: str


@dataclass(frozen=True)
class CopyStep:
    instruction: Instruction = field(repr=False)
    sources: Sequence[str]
    destination: str
    mode: int | None = None
    stage: int | None = None
    """None for the context."""
    fingerprints: Sequence[str] = ()


Step = Union[RunStep, CopyStep]


@dataclass
class Stage:
    base: LocalImage | None = field(repr=False)
    config: Config
    steps: list[Step] = field(default_factory=list)
    parent: int | None = None
    name: str | None = None
    shell: Sequence[str] = ("/bin/sh", "-c")
    user: str = ""


class Reader:
    def __init__(
        self,
        context: Context,
        given: Mapping[str, str],
        used: set[str],
        base: Callable[[str], tuple[LocalImage, Config]],
    ) -> None:
        self._context, self._given, self._used, self._base = context, given, used, base
        here = host_platform()
        automatic = {"PLATFORM": str(here), "OS": "linux", "ARCH": here.architecture, "VARIANT": ""}
        self._globals = {side + key: value for side in ("TARGET", "BUILD") for key, value in automatic.items()}
        self._arguments: dict[str, str] = {}
        self._has_cmd = False
        self._at: Stage | None = None
        self.stages: list[Stage] = []

    def read(self, instructions: Iterable[Instruction]) -> list[Stage]:
        """The last one is the image."""
        every = list(instructions)
        for one in every:  # before any base is downloaded
            self._require_known(one)
        for one in every:
            if one.verb == "FROM":
                self._from(one)
            elif one.verb == "ARG":
                self._arg(one)
            elif not self._at:
                raise one.refusal(f"{one.verb} comes before the first FROM")
            else:
                getattr(self, f"_{'copy' if one.verb == 'ADD' else one.verb.lower()}")(one, self._at)
        return [*self.stages, *filter(None, [self._at])]

    def _require_known(self, one: Instruction) -> None:
        verbs = "FROM ARG RUN COPY ADD ENV LABEL MAINTAINER WORKDIR CMD ENTRYPOINT SHELL USER EXPOSE VOLUME STOPSIGNAL"
        if one.verb == "HEALTHCHECK":
            raise one.refusal("no Singularity runs a HEALTHCHECK", "remove it; a service profile has a readiness check")
        if one.verb not in verbs.split():
            raise one.refusal(
                f"sifman cannot build {excerpt(one.verb)}"
                if one.verb == "ONBUILD"
                else f"'{excerpt(one.verb)}' is not an instruction"
            )
        if unknown := [flag for flag in one.flags if flag not in _FLAGS.get(one.verb, ())]:
            raise one.refusal(f"sifman cannot build {one.verb} --{unknown[0]}")
        if one.verb in ("RUN", "COPY", "ADD") and any(
            re.match(r"""[0-9]*<<-?["']?[A-Za-z_]""", word) for word in split(one.text)
        ):
            raise one.refusal("sifman cannot build a here-document", "put the text into a file, and COPY that")
        if not one.text:
            raise one.refusal(f"{one.verb} has no arguments")

    @property
    def _variables(self) -> dict[str, str]:
        return {**self._arguments, **self._at.config.env} if self._at else self._globals

    def _arg(self, one: Instruction) -> None:
        for word in split(one.text):
            name, equals, default = word.partition("=")
            self._used.add(name)
            value = self._given.get(name, one.word(default, self._variables) if equals else self._globals.get(name))
            if value is not None:
                (self._arguments if self._at else self._globals)[name] = value

    def _from(self, one: Instruction) -> None:
        words = one.words(one.text, self._globals)
        if not words[0] or (len(words) != 1 and (len(words) != 3 or words[1].lower() != "as")):
            raise one.refusal(
                f"'{excerpt(' '.join(words))}' is not IMAGE [AS NAME]", "--build-arg, if a variable is empty"
            )
        platform = one.word(one.flags.get("platform", ""), self._globals)
        if platform and not Platform.of(*platform.split("/")[1:3] or [platform]).rank_for(host_platform()):
            raise one.refusal(f"this machine cannot build for {excerpt(platform)}")
        self.stages += filter(None, [self._at])
        self._at = replace(self._start(words[0], one), name=words[2].lower() if words[1:] else None)
        self._arguments = {name: value for name, value in self._given.items() if _PROXIES.fullmatch(name)}
        self._used.update(self._arguments)
        self._has_cmd = False

    def _start(self, image: str, one: Instruction) -> Stage:
        for number, stage in enumerate(self.stages):
            if stage.name == image.lower():
                return replace(stage, steps=[], parent=number)
        base, config = (None, Config()) if image == "scratch" else self._base(image)
        if config.fields.get("OnBuild"):
            raise one.refusal(f"{image} has ONBUILD triggers, which sifman cannot build")
        config = config if "PATH" in config.env else config.changed(env={"PATH": _PATH})
        return Stage(
            base, config, shell=config.fields.get("Shell") or Stage.shell, user=config.fields.get("User") or ""
        )

    def _run(self, one: Instruction, stage: Stage) -> None:
        if stage.user.partition(":")[0] not in ("", "0", "root"):
            raise one.refusal(
                f"this would run as the user {excerpt(stage.user)}, and a build without root has only one",
                "USER root before it; a SIF always runs as whoever starts it",
            )
        stage.steps.append(RunStep(one, self._command(one, stage), self._variables, stage.config.working_dir or "/"))

    def _copy(self, one: Instruction, stage: Stage) -> None:
        words = [one.word(word, self._variables) for word in one.json_words or split(one.text)]
        if len(words) < 2:
            raise one.refusal(f"{one.verb} needs a source and a destination")
        *sources, destination = words
        into = destination.endswith(("/", "/.")) or destination == "."
        destination = self._absolute(destination, stage).rstrip("/") + "/" * into or "/"
        mode = one.word(one.flags.get("chmod", ""), self._variables)
        if mode and not re.fullmatch("[0-7]{3,4}", mode):
            raise one.refusal(f"--chmod={excerpt(mode)} is not an octal mode")
        if "chown" in one.flags:
            logger.warning("%s: --chown has no effect, because all of a SIF belongs to root", one.where)
        if one.verb == "ADD" and (
            odd := [item for item in sources if re.search("://|^git@", item) or _ARCHIVE.search(item)]
        ):
            raise one.refusal(
                f"sifman cannot fetch or unpack {excerpt(odd[0])} for ADD", "COPY it, and unpack it in a RUN"
            )
        step = CopyStep(one, sources, destination, int(mode, 8) if mode else None)
        if "from" in one.flags:
            stage.steps.append(replace(step, stage=self._source_stage(one.word(one.flags["from"], self._globals), one)))
        else:
            paths = matched(step, self._context)
            stage.steps.append(
                replace(step, fingerprints=[f"{path} {self._context.fingerprint(path)}" for path in paths])
            )

    def _source_stage(self, name: str, one: Instruction) -> int:
        own = [number for number, stage in enumerate(self.stages) if stage.name != ""]
        if name.isdecimal() and int(name) >= len(own):
            raise one.refusal(f"there is no earlier stage {name}")
        named = (number for number in own if self.stages[number].name == name.lower())
        number = own[int(name)] if name.isdecimal() else next(named, None)
        if number is None:  # an image, as a stage that has neither a name nor a number
            self.stages.append(replace(self._start(name, one), name=""))
        return len(self.stages) - 1 if number is None else number

    def _env(self, one: Instruction, stage: Stage) -> None:
        stage.config = stage.config.changed(env=self._pairs(one))

    def _label(self, one: Instruction, stage: Stage) -> None:
        stage.config = stage.config.changed(Labels={**stage.config.labels, **self._pairs(one)})

    def _maintainer(self, one: Instruction, stage: Stage) -> None:
        stage.config = stage.config.changed(Labels={**stage.config.labels, "maintainer": one.text})

    def _workdir(self, one: Instruction, stage: Stage) -> None:
        stage.config = stage.config.changed(WorkingDir=self._absolute(one.word(one.text, self._variables), stage))
        stage.steps.append(CopyStep(one, (), stage.config.working_dir))

    def _cmd(self, one: Instruction, stage: Stage) -> None:
        stage.config, self._has_cmd = stage.config.changed(Cmd=self._command(one, stage)), True

    def _entrypoint(self, one: Instruction, stage: Stage) -> None:
        inherited: dict[str, Any] = {} if self._has_cmd else {"Cmd": []}
        stage.config = stage.config.changed(Entrypoint=self._command(one, stage), **inherited)

    def _shell(self, one: Instruction, stage: Stage) -> None:
        if not one.json_words:
            raise one.refusal('SHELL takes a JSON list, such as ["/bin/bash", "-c"]')
        stage.shell, stage.config = one.json_words, stage.config.changed(Shell=one.json_words)

    def _user(self, one: Instruction, stage: Stage) -> None:
        stage.user = one.word(one.text, self._variables)
        stage.config = stage.config.changed(User=stage.user)

    def _expose(self, one: Instruction, stage: Stage) -> None:
        ports = (port if "/" in port else f"{port}/tcp" for port in one.words(one.text, self._variables))
        self._extend(stage, "ExposedPorts", ports)

    def _volume(self, one: Instruction, stage: Stage) -> None:
        paths = [one.word(word, self._variables) for word in one.json_words or split(one.text)]
        self._extend(stage, "Volumes", paths)
        stage.steps += [CopyStep(one, (), path) for path in paths]

    def _stopsignal(self, one: Instruction, stage: Stage) -> None:
        stage.config = stage.config.changed(StopSignal=one.word(one.text, self._variables))

    def _extend(self, stage: Stage, key: str, items: Iterable[str]) -> None:
        stage.config = stage.config.changed(
            **{key: {**(stage.config.fields.get(key) or {}), **{item: {} for item in items}}}
        )

    def _command(self, one: Instruction, stage: Stage) -> list[str]:
        return [*stage.shell, one.text] if one.json_words is None else one.json_words

    def _absolute(self, path: str, stage: Stage) -> str:
        return "/" + os.path.normpath(os.path.join("/", stage.config.working_dir, path)).lstrip("/")

    def _pairs(self, one: Instruction) -> dict[str, str]:
        """KEY=VALUE..., or the old KEY VALUE. All values see the variables as they were before the instruction."""
        words = split(one.text)
        if "=" not in words[0] and len(words) > 1:
            pairs = [(words[0], one.text[len(words[0]) :].strip())]
        elif all("=" in word[1:] for word in words):
            pairs = [(word.partition("=")[0], word.partition("=")[2]) for word in words]
        else:
            raise one.refusal(f"{one.verb} takes KEY=VALUE, with quotes around a value that has spaces")
        return {one.word(key, self._variables): one.word(value, self._variables) for key, value in pairs}


def matched(step: CopyStep, context: Context) -> list[str]:
    paths = []
    for source in step.sources:
        found = context.matches(source)
        if not found and not re.search(r"[*?\[]", source):
            where = "that stage" if step.stage is not None else f"{context.root}, or .dockerignore leaves it out"
            raise step.instruction.refusal(f"{excerpt(source)} is not in {where}")
        paths += found
    if len(paths) > 1 and not step.destination.endswith("/"):
        raise step.instruction.refusal("with several sources, the destination must end in /")
    return paths
