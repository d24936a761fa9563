"""How a job's container is to start, and the call of `sifman run` that starts it on the job's node."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from sifman.cluster.interpreter import find_interpreter
from sifman.cluster.what_ran import NamedImage
from sifman.container.prepare import ExecOptions
from sifman.container.user_packages import FROZEN_VARIABLE
from sifman.images.local import LocalImage
from sifman.images.session import Session
from sifman.launch.binds import Bind
from sifman.launch.request import ExecRequest
from sifman.scheduler.job import TASK_ID, Job
from sifman.scheduler.payload import SifmanPayload
from sifman.scheduler.slurm_script import TORCHRUN_VARIABLES
from sifman.scheduler.sweep import Sweep, Template, Word


@dataclass(frozen=True)
class JobLaunch:
    """How a job's container is to start."""

    request: ExecRequest
    options: ExecOptions
    run_flags: Sequence[str]
    """The request and the options, spelt as flags of `sifman run`."""
    passed_variables: Sequence[str]
    """The variables that the user passes on by name. Their values are written nowhere."""

    @classmethod
    def spelt_out(cls, request: ExecRequest, options: ExecOptions) -> JobLaunch:
        """Return the launch for a request that was not typed as flags."""
        flags = _flags_for(request.binds, request.env)
        flags += [f"--runtime-arg={argument}" for argument in request.runtime_args]
        switches = {"entrypoint": request.entrypoint, "clean-env": request.clean_env, "stage": options.stage}
        flags += [f"--{name}" for name, is_on in switches.items() if is_on]
        choices = {"gpu": options.gpu, "cuda-compat": options.compat, "check": options.check}
        flags += [f"--{name}" if is_on else f"--no-{name}" for name, is_on in choices.items() if is_on is not None]
        flags += [f"--with={name}" for name in request.presets]
        return cls(request=request, options=options, run_flags=flags, passed_variables=())

    def with_command(self, command: Sequence[str]) -> JobLaunch:
        """Return the same launch for another command."""
        return replace(self, request=replace(self.request, command=command))


def sifman_payload(
    image: LocalImage,
    launch: JobLaunch,
    job: Job,
    session: Session,
    *,
    named_image: NamedImage,
    sweep: Sweep | None,
    is_frozen: bool,
    has_whole_nodes: bool,
) -> SifmanPayload:
    """Return a call of this copy of sifman that runs the pinned image from the store in which it is now.

    If the job `is_frozen`, it sees no pip packages but those in the image's package layer.
    """
    sifman = find_interpreter(session.environ).command_line()
    env = {"SIFMAN_STORE": str(session.stores.writable.root)}
    if is_frozen:
        env[FROZEN_VARIABLE] = "1"
    site_stores = [str(stored.store.root) for stored in image.stored_files if stored.store in session.stores.sites]
    if site_stores:
        env["SIFMAN_SITE_STORES"] = ":".join(dict.fromkeys(site_stores))
    # With --clean-env, the script's own variables would stay outside.
    passed = [*(TORCHRUN_VARIABLES if job.torchrun else ()), *([TASK_ID] if job.array else ())]
    flags = environment_flags(image, launch) + [f"--env={name}" for name in passed if launch.request.clean_env]
    if named_image.digest:  # the node is told the image only by a digest, which may be that of frozen packages
        flags += _flags_for((), named_image.variables)

    def typed(word: str) -> Word:
        return Template(word) if sweep else word

    run_flags = [typed(flag) if flag.startswith("--env=") else flag for flag in launch.run_flags]
    return SifmanPayload(
        command=[*sifman, "run", *flags, *run_flags, image.pinned_reference, "--", *map(typed, launch.request.command)],
        env=env,
        header=named_image.header(launch.request.command),
        sweep=sweep,
        has_whole_nodes=has_whole_nodes,
    )


def environment_flags(image: LocalImage, launch: JobLaunch) -> list[str]:
    """Return an environment's binds and variables as flags, so that a job does not depend on its project file."""
    env = {name: value for name, value in image.defaults.env.items() if name not in launch.request.env}
    return _flags_for(image.defaults.binds, env)


def _flags_for(binds: Sequence[Bind], env: Mapping[str, str]) -> list[str]:
    """Return binds and variables as flags of `sifman run`."""
    flags = [f"--bind={bind.source}:{bind.destination}:{','.join(bind.options) or 'rw'}" for bind in binds]
    return flags + [f"--env={name}={value}" for name, value in env.items()]
