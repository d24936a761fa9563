"""The launch plan: one start of a container, as plain data. Whatever starts a container takes its plan from here."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from sifman._launcher.attach import layer_mount_point
from sifman._launcher.paths import is_within
from sifman.base.contents import PathKind
from sifman.base.errors import SifmanError
from sifman.base.gpu_setup import GpuSetup
from sifman.base.log import logger
from sifman.base.settings import Settings
from sifman.base.text import is_utf8
from sifman.launch import literal
from sifman.launch.adapting import adapt_to_image, relative_search_paths
from sifman.launch.bind_requests import BindRequest
from sifman.launch.binds import BIND_VARIABLES, Bind, bind_flags, binds_from_variables
from sifman.launch.container_image import ContainerImage
from sifman.launch.host import Host
from sifman.launch.image_command import with_paths_in_workdir
from sifman.launch.mount_plan import MountInputs, MountPlan, plan_mounts
from sifman.launch.node_libraries import LibraryMounts
from sifman.launch.package_layer import PackageLayer
from sifman.launch.python_setup import activate_layer, add_startup_folder, pip_defaults
from sifman.launch.ranks import is_rank, requests_of_launcher, shared_memory_defaults
from sifman.launch.request import ExecRequest
from sifman.launch.runtime import Runtime
from sifman.launch.runtime_options import RuntimeOptions
from sifman.launch.scripts import with_interpreter
from sifman.launch.shared_mount import SharedMount
from sifman.launch.variables import Variables, VariableValue, choose_variables

_STARTED_BY_VERB = {
    "exec": (),
    "run": ("/.singularity.d/runscript",),
    "shell": ("/bin/sh", "-c", "if [ -x /bin/bash ]; then exec /bin/bash --norc; fi; exec /bin/sh"),
}
"""What each of the runtime's verbs puts before the command. With these words, `exec` can stand in for the verb."""


@dataclass(frozen=True)
class HostSetup:
    """What has been found out about this node, and prepared on it, for starting one image."""

    runtime: Runtime
    host: Host
    flags: Sequence[str]
    """The flags that the runtime needs on this node, whatever the request."""
    caller_environ: Mapping[str, str] = field(repr=False)
    runtime_variables: Mapping[str, str] = field(repr=False)
    """The variables that the runtime itself needs, over the caller's."""
    gpus: GpuSetup
    user_packages: Path
    """The folder in which `pip install --user` puts this image's packages."""
    compat_libraries: str | None = None
    """The image's folders of CUDA forward-compatibility libraries, if they must lead its LD_LIBRARY_PATH."""
    shared_mount: SharedMount | None = None
    libraries: LibraryMounts = field(default_factory=LibraryMounts)
    has_user_namespace: bool = False
    """Whether the container gets a user namespace of its own, which keeps it from reaching into other processes."""
    identity: Mapping[str, str] = field(default_factory=dict)
    """The variables that tell the program which image it runs in."""

    @property
    def environ(self) -> dict[str, str]:
        """The caller's environment together with the runtime's variables."""
        return {**self.caller_environ, **self.runtime_variables}


@dataclass(frozen=True)
class Plan:
    """The runtime's command line and environment for one start, with the decisions behind them.

    As it stands, the runtime mounts the image itself. `launch/starting.py` carries it out on its shared mount.
    """

    runtime: Runtime
    options: Sequence[str]
    """The runtime's arguments before the image."""
    image: str
    command: Sequence[str]
    """The runtime's arguments after the image."""
    caller_environ: Mapping[str, str] = field(repr=False)
    changes: Mapping[str, str | None]
    """The changes to the caller's environment. None removes a variable."""
    mount_plan: MountPlan
    variables: Variables
    notes: Sequence[str]
    """What the user should be told before the start."""
    shared_mount: SharedMount | None
    layer: PackageLayer | None = None
    """The package layer to mount, which `options` and `mount_plan` leave out."""
    layer_mounted_at: str | None = None
    library_binds: Sequence[Bind] = ()
    """The node's libraries to mount after all else, which `options` and `mount_plan` leave out too."""

    @property
    def last_binds(self) -> list[Bind]:
        """The binds that follow those of the mount plan."""
        return [*([self.layer.bind(self.layer_mounted_at)] if self.layer else []), *self.library_binds]

    @property
    def argv(self) -> list[str]:
        """The runtime's whole command line."""
        last_flags = [flag for bind in self.last_binds for flag in bind_flags(bind, self.runtime)]
        return [self.runtime.program, *self.options, *last_flags, self.image, *self.command]

    @property
    def environment(self) -> dict[str, str]:
        """The environment in which the runtime starts."""
        return {name: value for name, value in {**self.caller_environ, **self.changes}.items() if value is not None}

    def on_shared_mount(self) -> Plan:
        """Return the plan for a process that has attached the shared mount. The variables still name the file."""
        assert self.shared_mount
        changes = {**_variables_that_name(self.image, self.runtime), **self.changes}
        mount_point = self.shared_mount.order.mount_point
        return replace(self, image=mount_point, layer_mounted_at=layer_mount_point(mount_point), changes=changes)


def plan_launch(
    request: ExecRequest,
    runtime_options: RuntimeOptions,
    image: ContainerImage,
    setup: HostSetup,
    settings: Settings,
) -> Plan:
    """Return the plan for one start. `runtime_options` must have been read from this request's `runtime_args`."""
    clean = request.clean_env or runtime_options.cleans_environment
    mount_plan = plan_mounts(_mount_inputs(request, runtime_options, image, setup, settings, clean=clean))
    _require_workdir(request, mount_plan, image, setup.host)
    variables = _plan_variables(request, mount_plan, image, setup, settings, clean=clean)
    encoded = [
        name for name, variable in variables.injected.items() if not literal.survives(variable.value, setup.runtime)
    ]

    verb, command = runtime_verb_and_command(request, image, setup.host)
    notes = [*mount_plan.notes, *_notes_on_missing_program(request, command, image, setup)]
    verb, command = _restore_inside(verb, command, variables, encoded, image, setup)
    instance = request.instance
    joins_instance = instance is not None and instance.joins
    changes = _environment_changes(variables, encoded, setup)
    if joins_instance and setup.shared_mount:
        changes = {**_variables_that_name(str(image.path), setup.runtime), **changes}
    return Plan(
        runtime=setup.runtime,
        options=_options_before_image(verb, request, runtime_options, mount_plan, image, setup),
        image=f"instance://{instance.name}" if instance and joins_instance else str(image.path),
        command=[instance.name] if instance and not joins_instance else command,
        caller_environ=setup.caller_environ,
        changes=changes,
        mount_plan=mount_plan,
        variables=variables,
        notes=notes,
        shared_mount=None if joins_instance else setup.shared_mount,
        layer=None if joins_instance else image.layer,
        library_binds=() if joins_instance else setup.libraries.binds,
    )


def runtime_verb_and_command(request: ExecRequest, image: ContainerImage, host: Host) -> tuple[str, list[str]]:
    """Return the runtime's verb for a request, and the words that go after the image."""
    if request.shell:
        return "shell", []
    command = list(request.command)
    if command:
        command = with_interpreter(command, image, host.resolve(os.path.join(_workdir_on_host(request), command[0])))
        if not request.entrypoint:
            return "exec", command
    config = image.config
    if not config or not image.converted:
        return "run", command
    own_words = [*config.entrypoint, *(() if command else config.cmd)]
    if not own_words and not command:
        raise SifmanError(
            "the image has no ENTRYPOINT or CMD to run",
            "give a command, or use sifman shell",
            code="no-command",
        )
    if not request.workdir:  # as in Docker, a folder that the user has chosen takes the place of the image's WORKDIR
        own_words = with_paths_in_workdir(own_words, image, config.working_dir)
    return "exec", [*own_words, *command]


def _require_workdir(request: ExecRequest, mount_plan: MountPlan, image: ContainerImage, host: Host) -> None:
    """Raise an error if the folder that the user has chosen is surely nowhere. A runtime's flag may bring any."""
    workdir = request.workdir
    if not workdir or request.runtime_args or image.find(workdir) is not PathKind.NOTHING:
        return
    leads_to_bind = any(is_within(bind.destination, workdir) for bind in mount_plan.binds)
    is_in_bind = any(
        is_within(workdir, bind.destination) for bind in mount_plan.binds if bind.source != bind.destination
    )
    if not (leads_to_bind or is_in_bind or host.exists(workdir)):
        raise SifmanError(
            f"the program cannot start in {workdir}: neither the image nor this node has that folder",
            f"--bind FOLDER:{workdir}, since an image is read-only",
            code="unusable-path",
        )


def _workdir_on_host(request: ExecRequest) -> str:
    """Return the host's folder in which the program will start. One of the user's binds may give it another name."""
    workdir = request.workdir
    if not workdir:
        return os.getcwd()
    above = [bind for bind in reversed(request.binds) if is_within(workdir, bind.destination)]
    nearest = max(above, key=lambda bind: len(bind.destination), default=None)
    return os.path.join(nearest.source, os.path.relpath(workdir, nearest.destination)) if nearest else workdir


def _mount_inputs(
    request: ExecRequest,
    runtime_options: RuntimeOptions,
    image: ContainerImage,
    setup: HostSetup,
    settings: Settings,
    *,
    clean: bool,
) -> MountInputs:
    environ = setup.environ
    arguments = [*request.command, *(value for value in request.env.values() if value.startswith("/"))]
    if not clean:
        for entries in relative_search_paths(environ, settings).values():
            arguments += entries
    if "HOME" in request.env:  # it says which home to mount, and the runtime sets the variable from that
        environ["HOME"] = request.env["HOME"]
    return MountInputs(
        image=image,
        host=setup.host,
        runtime=setup.runtime,
        runtime_options=runtime_options,
        environ=environ,
        arguments=arguments,
        requests=[
            *requests_of_launcher(environ),
            *(BindRequest(folder, "a preset's libraries come from it") for folder in setup.libraries.folders),
        ],
        workdir=request.workdir,
        explicit_binds=[*binds_from_variables(environ), *request.binds],
        site_mounts=settings.site_mounts,
        user_packages=setup.user_packages,
    )


def _plan_variables(
    request: ExecRequest,
    mount_plan: MountPlan,
    image: ContainerImage,
    setup: HostSetup,
    settings: Settings,
    *,
    clean: bool,
) -> Variables:
    environ = setup.environ
    variables = choose_variables(
        environ,
        image,
        settings,
        requested={name: value for name, value in request.env.items() if name != "HOME"},
        imposed=_imposed_variables(image, setup),
        defaults=_default_variables(request, image, setup),
        certificates=mount_plan.certificates,
        clean=clean,
    )
    if image.layer:
        activate_layer(variables, image.layer, environ)
    if not clean:
        adapt_to_image(variables, environ, image, mount_plan.binds, settings)
    add_startup_folder(variables, image, setup.user_packages, environ, settings)
    _lead_library_path(variables, image, setup)
    variables.dropped |= {name: "merged into the mounts" for name in BIND_VARIABLES if name in environ}

    appended = variables.injected.get("APPEND_PATH")
    if appended and not literal.survives(appended.value, setup.runtime):
        del variables.injected["APPEND_PATH"]  # the runtime itself reads this one, so it cannot travel encoded
    return variables


def _lead_library_path(variables: Variables, image: ContainerImage, setup: HostSetup) -> None:
    """Put the forward-compatibility libraries and the mounted ones before the image's own LD_LIBRARY_PATH."""
    name, mounted = "LD_LIBRARY_PATH", ":".join(setup.libraries.search_path)
    leading = {"forward compatibility": setup.compat_libraries, "the libraries mounted there": mounted}
    leading = {reason: folders for reason, folders in leading.items() if folders}
    if not leading:
        return
    folders, reason = ":".join(filter(None, leading.values())), ", and ".join(leading)
    if setup.compat_libraries or image.find("/bin/sh") is not PathKind.NOTHING:
        variables.prepended[name] = VariableValue(folders, reason)
    else:  # without a shell, no script can have changed the image's value
        own = variables.injected[name].value if name in variables.injected else image.env.get(name, "")
        variables.injected[name] = VariableValue(f"{folders}:{own}".rstrip(":"), reason)


def _imposed_variables(image: ContainerImage, setup: HostSetup) -> dict[str, VariableValue]:
    """Return the variables that sifman sets whatever the caller's and the image's values are."""
    imposed = {name: VariableValue(value, "the job's GPUs") for name, value in setup.gpus.variables.items()}
    for name, value in setup.identity.items():
        if literal.survives(value, setup.runtime) or image.find("/bin/sh") is not PathKind.NOTHING:
            imposed[name] = VariableValue(value, "it names the image")
    return imposed


def _default_variables(request: ExecRequest, image: ContainerImage, setup: HostSetup) -> dict[str, VariableValue]:
    """Return the variables that sifman sets unless the user or the image does."""
    defaults = pip_defaults(image, setup.user_packages, request.env)
    if "nv" in setup.gpus.switched_on:
        defaults["TRITON_LIBCUDA_PATH"] = VariableValue(literal.GPU_LIBRARY_FOLDER, "Triton looks for libcuda.so there")
    if setup.has_user_namespace and is_rank(setup.environ):
        defaults |= shared_memory_defaults()
    return defaults


def _environment_changes(variables: Variables, encoded: Sequence[str], setup: HostSetup) -> dict[str, str | None]:
    """Return how the runtime's environment must differ from the caller's. None removes a variable."""
    changes: dict[str, str | None] = {**setup.runtime_variables, **dict.fromkeys(variables.dropped)}
    changes |= {name: variable.value for name, variable in variables.replaced.items()}
    for name, variable in variables.injected.items():
        value = literal.encode(variable.value) if name in encoded else variable.value
        changes[f"{setup.runtime.prefix}ENV_{name}"] = value
    return {name: value for name, value in changes.items() if value != setup.caller_environ.get(name)}


def _variables_that_name(file: str, runtime: Runtime) -> dict[str, str]:
    """Return the variables that tell a container its image's file, where the runtime knows only a mount point."""
    return {
        f"{runtime.prefix}ENV_{prefix}_{name}": value
        for prefix in sorted({runtime.prefix, "SINGULARITY"})
        for name, value in {"CONTAINER": file, "NAME": os.path.basename(file)}.items()
    }


def _notes_on_missing_program(
    request: ExecRequest,
    command: Sequence[str],
    image: ContainerImage,
    setup: HostSetup,
) -> list[str]:
    """Return a note if the program seems to need the image's entrypoint.

    This is no error, because the image's own start-up scripts may still put the program on PATH.
    """
    if not request.command or request.entrypoint or "PATH" in request.env or "/" in command[0]:
        return []
    if not image.contents or not image.config or not image.config.entrypoint or image.which(command[0]):
        return []
    if os.path.exists(setup.user_packages / "bin" / command[0]) or command[0] in image.bound_programs(request.binds):
        return []
    return [f"{command[0]} is not on the image's PATH; if its entrypoint sets that up, add --entrypoint"]


def _restore_inside(
    verb: str,
    command: list[str],
    variables: Variables,
    encoded: Sequence[str],
    image: ContainerImage,
    setup: HostSetup,
) -> tuple[str, list[str]]:
    """Return the verb and the command, behind the image's shell if that must do what the runtime cannot."""
    would_be_altered = bool(encoded) or not all(map(is_utf8, command))
    if not (would_be_altered or variables.unset or variables.prepended):
        return verb, command
    if image.find("/bin/sh") is not PathKind.NOTHING:
        logger.debug("the image's /bin/sh starts first, to put variables or arguments right")
        return "exec", literal.behind_restoring_shell(
            [*_STARTED_BY_VERB[verb], *command],
            encoded=encoded,
            unset=variables.unset,
            prepended={name: variable.value for name, variable in variables.prepended.items()},
        )
    if setup.compat_libraries:
        raise SifmanError(
            f"the image has no /bin/sh to switch on {setup.compat_libraries}",
            "--no-cuda-compat",
            code="missing-in-image",
        )
    if would_be_altered:
        subject = f"the value of {encoded[0]}" if encoded else "an argument that is not UTF-8"
        raise SifmanError(
            f"{setup.runtime} would alter {subject}, and the image has no /bin/sh to restore it",
            code="text-would-change",
        )
    return verb, command


def _options_before_image(
    verb: str,
    request: ExecRequest,
    runtime_options: RuntimeOptions,
    mount_plan: MountPlan,
    image: ContainerImage,
    setup: HostSetup,
) -> list[str]:
    """Return the runtime's verb and flags. Only sifman's own part of them goes to the log."""
    instance, flags = request.instance, _general_flags(request, setup)
    users_words = runtime_options.words
    if instance and instance.joins:
        own_words, users_words = [verb, *flags, "--pwd", "/"], []
    elif instance:
        own_words = ["instance", "start", *flags, *mount_plan.flags]
    else:
        workdir = request.workdir or runtime_options.workdir or mount_plan.workdir
        own_words = [verb, *flags, *mount_plan.flags, "--pwd", workdir]
    logger.debug("the runtime's flags for %s: %s", image.path, shlex.join(own_words))
    return ["--quiet", *own_words, *users_words]


def _general_flags(request: ExecRequest, setup: HostSetup) -> list[str]:
    """Return the runtime's flags that have nothing to do with binds."""
    joins_instance = request.instance is not None and request.instance.joins
    flags = [*setup.flags, *setup.gpus.flags(joins_instance=joins_instance)]
    if request.clean_env:
        flags.append("--cleanenv")
    if setup.runtime.has_no_eval:
        flags.append("--no-eval")
    return flags
