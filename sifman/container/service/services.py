"""A service is an instance of the runtime, and a command that runs in it with its output in a log."""

from __future__ import annotations

import os
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from urllib.parse import urlsplit

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.files import private_opener
from sifman.base.log import ignoring
from sifman.base.oci import Progress
from sifman.base.process_id import is_alive, owner_token, processes
from sifman.base.text import format_duration
from sifman.container.compatibility import warn_if_incompatible
from sifman.container.prepare import ExecOptions, Launch, prepare
from sifman.container.service import instances, ports, records
from sifman.container.service.profiles import Profile
from sifman.container.service.records import Service
from sifman.images.holds import release_all
from sifman.images.local import open_pinned
from sifman.images.pull import PullOptions
from sifman.images.session import Session
from sifman.launch.binds import parse_bind
from sifman.launch.discovery import find_runtime
from sifman.launch.host import Host
from sifman.launch.mount_plan import working_directory
from sifman.launch.plan import ExecRequest, Instance, Plan, command_of
from sifman.launch.runtime import Runtime
from sifman.launch.trial import run_in_container

_GRACE_SECONDS = 10
_START_SECONDS = 300


class StartError(SifmanError):
    code = "service-failed"

    def __init__(self, message: str, log: Sequence[str]) -> None:
        super().__init__(message)
        self.log = log


def start(
    name: str, profile: Profile, options: ExecOptions, runtime_args: Sequence[str], progress: Progress
) -> Service:
    """Returns when it answers. One that does not is stopped again."""
    session = Session.open(os.environ)
    runtime = find_runtime(session.settings, os.environ)
    records.require_name(name)
    if not profile.image:
        raise SifmanError(
            "a service needs an image", "IMAGE after its name, or image = ... in the profile", code="missing-option"
        )
    _require_not_running(name, runtime)
    binds = [mount for bind in profile.binds for mount in parse_bind(bind)]
    wants_port = profile.port is not None or "{port}" in " ".join([*profile.command, *profile.env.values()])
    port = ports.free_port(profile.host, profile.port or 0) if wants_port else None

    def filled(text: str) -> str:
        return text.replace("{host}", profile.host).replace("{port}", str(port))

    pinned = open_pinned(profile.image, session, PullOptions(warn_if_incompatible, progress))
    env = {key: filled(value) for key, value in profile.env.items()}
    words = list(map(filled, profile.command))
    # The command and the script are named here so that their paths get mounted.
    request = ExecRequest([*words, profile.activate or "true"], binds=binds, env=env, runtime_args=runtime_args)
    launch = prepare(
        pinned.pinned_reference,
        replace(request, instance=Instance(name, joins=False)),
        replace(options, gpu=profile.gpu),
        session,
    )
    folder = working_directory(os.environ)
    service = Service(
        name,
        pinned.name,
        pinned.pinned_reference,
        folder,
        env,
        profile.activate,
        launch.gpus.wanted,
        profile.host,
        port,
    )
    with records.changing(name):
        _require_not_running(name, runtime)
        try:
            with wrap_os_error(f"write {service.log}"):
                records.save(service)
            pinned.hold(
                session,
                PullOptions(warn_if_incompatible, progress),
                _holder(name),
                f"service {name} on {os.uname().nodename}",
            )
            if process := _start_processes(service, launch, words):
                records.save(service := replace(service, process=owner_token(pid=process.pid)))
        except BaseException:
            with ignoring(SifmanError):
                _stop(service)
            raise
    try:
        only_sources = service.activate and not process
        if only_sources and run_in_container(launch.plan_for(_joining(service, ["true"])), profile.timeout).status:
            raise SifmanError(
                f"{name} failed: cannot source {service.activate} in {service.image}", code="service-failed"
            )
        ready = _check(service, filled(profile.ready), launch.plan_for, profile.timeout)
        _await(service, process, ready, profile.timeout)
    except BaseException:
        with ignoring(SifmanError), records.changing(name):
            if records.read(name) == service:  # else the name has gone to another start
                _stop(service)
        raise
    return service


def _require_not_running(name: str, runtime: Runtime) -> None:
    if name in instances.running(runtime):
        raise SifmanError(f"{name} is running already", f"sifman service stop {name}", code="service-running")


def _start_processes(service: Service, launch: Launch, words: Sequence[str]) -> subprocess.Popen[bytes] | None:
    """Start the instance, and return the process of the command in it, if there is a command."""
    with open(service.log, "wb", opener=private_opener) as log:

        def spawn(plan: Plan) -> subprocess.Popen[bytes]:
            env = plan.environment
            return subprocess.Popen(
                plan.argv, env=env, start_new_session=True, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

        starter = spawn(launch.plan)
        try:
            if starter.wait(_START_SECONDS):
                raise _failed(service, "its container did not start")
        except subprocess.TimeoutExpired:
            starter.kill()
            raise _failed(service, f"its container did not start in {format_duration(_START_SECONDS)}") from None
        if not words:
            return None
        return spawn(launch.plan_for(_joining(service, command_of(ExecRequest(words), launch.target, Host())[1])))


def stop(name: str) -> None:
    """The command gets SIGTERM, and some seconds to end by itself. The log stays."""
    with records.changing(name):
        _stop(records.read(name))


def _stop(service: Service) -> None:
    session, name = Session.open(os.environ), service.name
    if service.process and is_alive(service.process):
        # The runtime's own process would die of the signal, and take the command with it.
        parent = int(service.process.split("-")[1])
        for child in [number for number, status in processes().items() if status["PPid"] == str(parent)] or [parent]:
            with suppress(ProcessLookupError):
                os.kill(child, signal.SIGTERM)
        deadline = time.monotonic() + _GRACE_SECONDS
        while is_alive(service.process) and time.monotonic() < deadline:
            time.sleep(0.05)
    runtime = find_runtime(session.settings, os.environ)
    if name in instances.running(runtime):
        instances.stop(runtime, name)
    release_all(session, _holder(name))
    records.file_of(name, ".json").unlink(missing_ok=True)


def services() -> list[tuple[Service, str]]:
    """Those of this user on this node, each with its state."""
    found = records.recorded()
    running = instances.running(find_runtime(Session.open(os.environ).settings, os.environ)) if found else set()

    def state(service: Service) -> str:
        if service.name not in running:
            return "gone"
        return "ended" if service.process and not is_alive(service.process) else "running"

    return [(service, state(service)) for service in found]


def exec_plan(name: str, command: Sequence[str]) -> Plan:
    service, session = records.read(name), Session.open(os.environ)
    if name not in instances.running(find_runtime(session.settings, os.environ)):
        raise SifmanError(f"{name} is not running any more", f"sifman service logs {name}", code="service-not-running")
    shell = ExecRequest(["true"], instance=Instance(name, joins=True))
    launch = prepare(service.pinned, shell, ExecOptions(gpu=service.gpu, check=False), session)
    words = (
        command_of(ExecRequest(command), launch.target, Host())[1] if command else [launch.target.which("bash") or "sh"]
    )
    return launch.plan_for(_joining(service, words, working_directory(os.environ)))


def _joining(service: Service, command: Sequence[str], here: str | None = None) -> ExecRequest:
    """The caller's folder may not be among the instance's mounts."""
    steps = [f"cd {shlex.quote(folder)} 2>/dev/null" for folder in filter(None, (here, service.folder))]
    activate = f". {shlex.quote(os.path.join('.', service.activate))} && " if service.activate else ""
    # The script gets no arguments: conda's would take the command for an environment's name.
    script = f"{' || '.join([*steps, 'true'])}; {activate}exec {shlex.join(command)}"
    either = 'if [ -x /bin/bash ]; then exec /bin/bash -c "$0"; fi; eval "$0"'
    return ExecRequest(["/bin/sh", "-c", either, script], env=service.env, instance=Instance(service.name, joins=True))


def _check(
    service: Service, ready: str, plan_for: Callable[[ExecRequest], Plan], seconds: int
) -> Callable[[], bool] | None:
    host = ports.reachable(service.host)
    if ready.startswith("http://") or (ready.startswith("/") and service.port and " " not in ready):
        address = urlsplit(ready if ready.startswith("http") else f"http://{host}:{service.port}{ready}")
        return lambda: ports.answers(address.netloc, address._replace(scheme="", netloc="").geturl() or "/")
    if ready:
        return lambda: run_in_container(plan_for(_joining(service, ["/bin/sh", "-c", ready])), seconds).status == 0
    return (lambda: ports.listens(host, service.port or 0)) if service.port else None


def _await(
    service: Service, process: subprocess.Popen[bytes] | None, ready: Callable[[], bool] | None, seconds: int
) -> None:
    """With nothing to check, a command only has to survive its first second."""
    began = time.monotonic()
    while True:
        is_ready = ready() if ready else not process or time.monotonic() - began > 1
        # Status 0 may be a server that has put itself into the background.
        if process and process.poll() is not None and (process.returncode or not ready):
            raise _failed(service, f"its command ended with status {process.returncode}")
        if is_ready:
            return
        if time.monotonic() - began > max(seconds, 1):
            raise _failed(service, f"it was not ready after {format_duration(seconds)}")
        time.sleep(0.1)


def _failed(service: Service, cause: str) -> StartError:
    return StartError(f"{service.name} failed: {cause}", service.log.read_text(errors="replace").splitlines()[-20:])


def _holder(name: str) -> str:
    return f"service {records.file_of(name, '')}"
