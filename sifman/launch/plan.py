"""The launch plan: one container start as plain data. Whatever starts a container takes it from here."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sifman.base.contents import PathKind
from sifman.base.errors import SifmanError
from sifman.base.json_object import JsonObject
from sifman.base.settings import Settings
from sifman.base.text import is_utf8
from sifman.launch import literal
from sifman.launch.adapting import adapt_to_image, relative_search_paths
from sifman.launch.binds import BIND_VARIABLES, Bind, binds_from_variables
from sifman.launch.container_image import ContainerImage
from sifman.launch.host import Host
from sifman.launch.mount_plan import MountInputs, MountPlan, plan_mounts
from sifman.launch.runtime import Runtime
from sifman.launch.runtime_options import read_runtime_options
from sifman.launch.scripts import with_interpreter
from sifman.launch.variables import Variables, VariableValue, choose_variables

_SHELL = ("/bin/sh", "-c", "if [ -x /bin/bash ]; then exec /bin/bash --norc; fi; exec /bin/sh")


@dataclass(frozen=True)
class Instance:
    name: str
    joins: bool
    """Whether it runs already. If not, it is started, and the command only says which paths to mount."""


@dataclass(frozen=True)
class ExecRequest:
    """What the user asked for."""

    command: Sequence[str] = ()
    shell: bool = False
    entrypoint: bool = False
    binds: Sequence[Bind] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    clean_env: bool = False
    runtime_args: Sequence[str] = ()
    instance: Instance | None = None


@dataclass(frozen=True)
class WrapperDefaults:
    """What a wrapper adds to every request."""

    binds: Sequence[Bind] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    entrypoint: bool = False

    @classmethod
    def read(cls, document: JsonObject) -> WrapperDefaults:
        binds = [
            Bind(item.get("source", str), item.get("destination", str), item.get("reason", str), item.texts("options"))
            for item in document.children("binds")
        ]
        env = document.child("env")
        return cls(binds, {name: env.get(name, str) for name in env.fields}, document.get("entrypoint", bool, False))


@dataclass(frozen=True)
class HostSetup:
    """What has been found out about, and prepared on, this node."""

    runtime: Runtime
    flags: Sequence[str]
    environ: Mapping[str, str]
    """The caller's."""
    runtime_environ: Mapping[str, str]
    """Changes that the runtime itself needs."""
    host: Host
    gpus: bool
    user_packages: Path
    libraries: str | None = None
    """Folders of the image that must lead its LD_LIBRARY_PATH."""


@dataclass(frozen=True)
class Plan:
    runtime: Runtime
    argv: Sequence[str]
    caller_environ: Mapping[str, str] = field(repr=False)
    changes: Mapping[str, str | None]
    """To the caller's environment. None removes a variable."""
    view: MountPlan
    variables: Variables
    notes: Sequence[str]

    @property
    def environment(self) -> dict[str, str]:
        """The environment in which the runtime starts."""
        return {name: value for name, value in {**self.caller_environ, **self.changes}.items() if value is not None}


def plan_launch(request: ExecRequest, target: ContainerImage, node: HostSetup, settings: Settings) -> Plan:
    runtime = node.runtime
    environ = {**node.environ, **node.runtime_environ}
    told = read_runtime_options(runtime, request.runtime_args, environ)
    clean = request.clean_env or told.cleans_environment
    asked = dict(request.env)
    home = {"HOME": asked.pop("HOME")} if "HOME" in asked else {}

    defaults = {
        "PYTHONUSERBASE": VariableValue(str(node.user_packages), "keeps pip install --user apart for each image")
    }
    if "PYTHONUSERBASE" not in {**target.env, **asked}:
        defaults["APPEND_PATH"] = VariableValue(str(node.user_packages / "bin"), "the programs of those packages")
    if node.gpus:
        defaults["TRITON_LIBCUDA_PATH"] = VariableValue("/.singularity.d/libs", "Triton looks for libcuda.so there")

    needs = MountInputs(
        arguments=[
            *request.command,
            *(value for value in request.env.values() if value.startswith("/")),
            *(entry for entries in relative_search_paths(environ, settings).values() for entry in entries if not clean),
        ],
        asked=[*binds_from_variables(environ), *request.binds],
        site_mounts=settings.site_mounts,
        user_packages=node.user_packages,
        runtime_options=told,
    )
    view = plan_mounts(needs, node.host, target, runtime, {**environ, **home})
    variables = choose_variables(environ, asked, defaults, view.certificates, target, settings, clean=clean)
    if not clean:
        adapt_to_image(variables, environ, target, view.mounts, settings)
    if node.libraries:
        variables.prepended["LD_LIBRARY_PATH"] = VariableValue(node.libraries, "forward compatibility")
    variables.dropped |= {name: "merged into the mounts" for name in BIND_VARIABLES if name in environ}

    changes: dict[str, str | None] = {**node.runtime_environ, **dict.fromkeys(variables.dropped)}
    changes |= {name: item.value for name, item in variables.replaced.items()}
    encoded = [name for name, item in variables.injected.items() if not literal.survives(item.value, runtime)]
    if "APPEND_PATH" in encoded:  # the runtime itself reads this one
        encoded.remove("APPEND_PATH")
        del variables.injected["APPEND_PATH"]
    for name, item in variables.injected.items():
        changes[f"{runtime.prefix}ENV_{name}"] = literal.encode(item.value) if name in encoded else item.value

    verb, command = command_of(request, target, node.host)
    notes = [*view.notes, *_missing_program(request, command, target, node)]
    if encoded or variables.unset or variables.prepended or not all(map(is_utf8, command)):
        if target.find("/bin/sh") is not PathKind.NOTHING:
            start = {"exec": (), "run": ("/.singularity.d/runscript",), "shell": _SHELL}[verb]
            prepended = {name: item.value for name, item in variables.prepended.items()}
            verb, command = "exec", literal.restoring([*start, *command], encoded, variables.unset, prepended)
        elif node.libraries:
            raise SifmanError(
                f"the image has no /bin/sh to switch on {node.libraries}", "--no-cuda-compat", code="missing-in-image"
            )
        elif encoded or not all(map(is_utf8, command)):
            what = f"the value of {encoded[0]}" if encoded else "an argument that is not UTF-8"
            raise SifmanError(
                f"{runtime} would alter {what}, and the image has no /bin/sh to restore it", code="text-would-change"
            )

    flags = [
        *node.flags,
        *["--nv"] * node.gpus,
        *["--cleanenv"] * request.clean_env,
        *["--no-eval"] * runtime.has_no_eval,
    ]
    words = [verb, *flags, *view.flags, "--pwd", told.folder or view.folder, *told.words, str(target.path), *command]
    if request.instance and request.instance.joins:
        words = [
            verb,
            *(flag for flag in flags if flag != "--nv"),
            "--pwd",
            "/",
            f"instance://{request.instance.name}",
            *command,
        ]
    elif request.instance:
        words = ["instance", "start", *flags, *view.flags, *told.words, str(target.path), request.instance.name]
    argv = [runtime.program, "--quiet", *words]
    changes = {name: value for name, value in changes.items() if value != node.environ.get(name)}
    return Plan(runtime, argv, node.environ, changes, view, variables, notes)


def command_of(request: ExecRequest, target: ContainerImage, host: Host) -> tuple[str, list[str]]:
    """The runtime's verb, and the words after the image."""
    if request.shell:
        return "shell", []
    command = list(request.command)
    if command:
        command = with_interpreter(command, target, host.resolve(os.path.join(os.getcwd(), command[0])))
        if not request.entrypoint:
            return "exec", command
    config = target.config
    if not config or not target.converted:
        return "run", command
    words = [*config.entrypoint, *(command or config.cmd)]
    if not words:
        raise SifmanError(
            "the image has no ENTRYPOINT or CMD to run", "give a command, or use sifman shell", code="no-command"
        )
    if config.entrypoint or not command:
        # Docker starts in the image's WORKDIR, and we start in the user's folder.
        in_workdir = os.path.normpath(os.path.join("/", config.working_dir, words[0]))
        words[0] = in_workdir if "/" in words[0] and target.find(in_workdir) is PathKind.FILE else words[0]
    return "exec", words


def _missing_program(
    request: ExecRequest, command: Sequence[str], target: ContainerImage, node: HostSetup
) -> list[str]:
    """Only a note: the image's own start-up scripts may still put the program on PATH."""
    if not request.command or request.entrypoint or "PATH" in request.env or "/" in command[0]:
        return []
    if not target.contents or not target.config or not target.config.entrypoint or target.which(command[0]):
        return []
    if os.path.exists(node.user_packages / "bin" / command[0]):
        return []
    return [f"{command[0]} is not on the image's PATH; if its entrypoint sets that up, add --entrypoint"]
