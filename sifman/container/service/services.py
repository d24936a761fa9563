"""Starting, stopping, listing and entering services.

A service is an instance of the runtime, and a command that runs in that instance with its output in a log.
"""

from __future__ import annotations

import os
import shlex
import signal
import subprocess
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, Literal

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.files import private_opener
from sifman.base.log import ignoring, logger
from sifman.base.process_id import is_alive, owner_token, processes
from sifman.base.text import format_duration
from sifman.container.prepare import ExecOptions, Launch, prepare
from sifman.container.service import instances, ports, readiness
from sifman.container.service.profiles import Profile
from sifman.container.service.records import Service, ServiceRecords, read_log, require_service_name
from sifman.container.usage import record_child_start
from sifman.images.holds import release_all
from sifman.images.local import LocalImage, open_pinned
from sifman.images.pull import PullOptions
from sifman.images.session import Session
from sifman.launch.binds import parse_bind
from sifman.launch.discovery import find_runtime
from sifman.launch.host import Host
from sifman.launch.mount_plan import working_directory
from sifman.launch.plan import Plan, runtime_verb_and_command
from sifman.launch.request import ExecRequest, Instance
from sifman.launch.runtime import Runtime
from sifman.launch.starting import start_child
from sifman.launch.trial import run_in_container

ServiceState = Literal["running", "ended", "gone"]
"""A service has `ended` if its instance runs but its command does not, and is `gone` if its instance has stopped."""

_START_SECONDS = 300
_GRACE_SECONDS = 10
_POLL_SECONDS = 0.05
_SHOWN_LOG_LINES = 20


class StartError(SifmanError):
    """A service has not become ready. `log_lines` are the last lines of its log, which usually say why."""

    code = "service-failed"

    def __init__(self, name: str, cause: str, log: Path) -> None:
        super().__init__(f"{name} failed: {cause}", f"sifman service logs {name}")
        self.log_lines = read_log(log).splitlines()[-_SHOWN_LOG_LINES:]


# Starting.


def start(
    name: str,
    profile: Profile,
    session: Session,
    pull_options: PullOptions,
    *,
    exec_options: ExecOptions,
    runtime_args: Sequence[str] = (),
) -> Service:
    """Start a service, and return it when it is ready. One that does not become ready is stopped again."""
    runtime = find_runtime(session.settings, session.environ)
    require_service_name(name)
    if not profile.image:
        raise SifmanError(
            "a service needs an image",
            "IMAGE after its name, or image = ... in the profile",
            code="missing-option",
        )
    _require_not_running(name, runtime)
    binds = [bind for text in profile.binds for bind in parse_bind(text)]
    profile = _with_port(profile)

    image = open_pinned(profile.image, session, pull_options)
    profile = replace(profile, env={**image.defaults.env, **profile.env})
    request = ExecRequest(
        # The instance does not run this. The command and the script are named so that their paths get mounted.
        command=[*profile.command, profile.activate or "true"],
        binds=[*image.defaults.binds, *binds],
        env=profile.env,
        runtime_args=runtime_args,
        presets=profile.presets,
        instance=Instance(name, joins=False),
    )
    launch = prepare(image.pinned_reference, request, replace(exec_options, gpu=profile.gpu), session)
    service = Service(
        name=name,
        image=image.name,
        pinned=image.pinned_reference,
        folder=working_directory(session.environ),
        env=profile.env,
        activate=profile.activate,
        gpu=launch.gpus.wanted,
        host=profile.host,
        port=profile.port,
        presets=tuple(profile.presets),
    )
    logger.debug("starting the service %s from %s; port: %s, GPUs: %s", name, service.pinned, service.port, service.gpu)

    records = ServiceRecords(session.environ)
    log = records.log_file(name)
    with records.changing(name):
        _require_not_running(name, runtime)
        try:
            _record_and_hold(service, image, session, pull_options)
            process = _start_processes(service, profile.command, launch, log)
            if process:
                service = replace(service, process=owner_token(pid=process.pid))
                records.save(service)
        except BaseException:
            with ignoring(SifmanError):
                _stop(service, session)
            raise
    try:
        record_child_start(image, session.settings, session.environ)
        _require_ready(service, profile, process, launch, log)
    except BaseException:
        with ignoring(SifmanError), records.changing(name):
            if records.read(name) == service:  # else the name has gone to another start
                _stop(service, session)
        raise
    logger.debug("the service %s is ready", name)
    return service


def _require_not_running(name: str, runtime: Runtime) -> None:
    if name in instances.running(runtime):
        raise SifmanError(f"{name} is running already", f"sifman service stop {name}", code="service-running")


def _with_port(profile: Profile) -> Profile:
    """Return the profile with a free port, if it asks for one, and with {host} and {port} filled in."""
    port = None
    if profile.port is not None or any("{port}" in text for text in (*profile.command, *profile.env.values())):
        port = ports.free_port(profile.host, profile.port or 0)

    def filled(text: str) -> str:
        return text.replace("{host}", profile.host).replace("{port}", str(port))

    return replace(
        profile,
        port=port,
        command=[filled(word) for word in profile.command],
        env={name: filled(value) for name, value in profile.env.items()},
        ready=filled(profile.ready),
    )


def _record_and_hold(service: Service, image: LocalImage, session: Session, pull_options: PullOptions) -> None:
    records = ServiceRecords(session.environ)
    with wrap_os_error(f"write {records.log_file(service.name)}"):
        records.save(service)
    reason = f"service {service.name} on {os.uname().nodename}"
    image.hold(session, pull_options, records.holder(service.name), reason)


def _start_processes(
    service: Service, command: Sequence[str], launch: Launch, log: Path
) -> subprocess.Popen[bytes] | None:
    """Start the instance, and return the process of the command in it, if there is a command."""
    with open(log, "wb", opener=private_opener) as output:
        starter = _spawn(launch.plan, output)
        try:
            status = starter.wait(_START_SECONDS)
        except subprocess.TimeoutExpired:
            starter.kill()
            cause = f"its container did not start in {format_duration(_START_SECONDS)}"
            raise StartError(service.name, cause, log) from None
        logger.debug("starting the instance %s ended with status %d; its log is %s", service.name, status, log)
        if status:
            raise StartError(service.name, "its container did not start", log)
        if not command:
            return None
        process = _spawn(launch.plan_for(_request_in(service, _words_to_run(command, launch))), output)
        logger.debug("the command of %s is process %d", service.name, process.pid)
        return process


def _spawn(plan: Plan, output: BinaryIO) -> subprocess.Popen[bytes]:
    """Start a process that outlives sifman and its terminal."""
    return start_child(
        plan,
        start_new_session=True,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
    )


def _require_ready(
    service: Service, profile: Profile, process: subprocess.Popen[bytes] | None, launch: Launch, log: Path
) -> None:
    def status_of(*command: str) -> int | None:
        return run_in_container(launch.plan_for(_request_in(service, command)), profile.timeout).status

    # Without a command, nothing has sourced the script yet.
    if service.activate and not process and status_of("true"):
        message = f"{service.name} failed: cannot source {service.activate} in {service.image}"
        raise SifmanError(message, code="service-failed")
    check = readiness.choose_check(service, profile.ready, lambda line: status_of("/bin/sh", "-c", line) == 0)
    if cause := readiness.await_ready(process, check, profile.timeout):
        raise StartError(service.name, cause, log)


# Stopping.


def stop(name: str, session: Session) -> None:
    """Stop a service. Its command gets SIGTERM, and some seconds to end by itself. Its log stays."""
    records = ServiceRecords(session.environ)
    with records.changing(name):
        _stop(records.read(name), session)


def _stop(service: Service, session: Session) -> None:
    """Undo as much of a start as has happened. The caller has the service's lease."""
    logger.debug("stopping the service %s", service.name)
    if service.process and is_alive(service.process):
        _end_command(service.process)
    runtime = find_runtime(session.settings, session.environ)
    if service.name in instances.running(runtime):
        instances.stop(runtime, service.name)
    records = ServiceRecords(session.environ)
    release_all(session, records.holder(service.name))
    records.remove(service.name)


def _end_command(token: str) -> None:
    """Send SIGTERM to the command behind an owner token, and wait for it during the grace period."""
    runtime_pid = int(token.split("-")[1])  # a token is MACHINE-PID-START-RANDOM
    # The runtime's own process would die of the signal at once, and take the command with it.
    children = [pid for pid, status in processes().items() if status["PPid"] == str(runtime_pid)]
    for pid in children or [runtime_pid]:
        logger.debug("sending SIGTERM to process %d", pid)
        with ignoring(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    deadline = time.monotonic() + _GRACE_SECONDS
    while is_alive(token):
        if time.monotonic() >= deadline:
            logger.debug("the command still runs after %d s, and ends with its instance", _GRACE_SECONDS)
            return
        time.sleep(_POLL_SECONDS)


# Listing and entering.


def list_services(session: Session) -> list[tuple[Service, ServiceState]]:
    """Return this user's services on this node, each with its state."""
    services = ServiceRecords(session.environ).all()
    if not services:  # which needs no runtime
        return []
    running = instances.running(find_runtime(session.settings, session.environ))
    return [(service, _state_of(service, running)) for service in services]


def _state_of(service: Service, running_instances: set[str]) -> ServiceState:
    if service.name not in running_instances:
        return "gone"
    return "ended" if service.process and not is_alive(service.process) else "running"


def exec_plan(name: str, command: Sequence[str], session: Session) -> Plan:
    """Return the plan that runs a command in a service, or a shell if there is no command."""
    service = ServiceRecords(session.environ).read(name)
    if name not in instances.running(find_runtime(session.settings, session.environ)):
        raise SifmanError(f"{name} is not running any more", f"sifman service logs {name}", code="service-not-running")
    placeholder = ExecRequest(command=["true"], presets=service.presets, instance=Instance(name, joins=True))
    launch = prepare(service.pinned, placeholder, ExecOptions(gpu=service.gpu, check=False), session)
    words = _words_to_run(command, launch) if command else [launch.image.which("bash") or "sh"]
    return launch.plan_for(_request_in(service, words, workdir=working_directory(session.environ)))


def _words_to_run(command: Sequence[str], launch: Launch) -> list[str]:
    """Return a command as `sifman run` would start it, with an interpreter before a script that needs one."""
    _, words = runtime_verb_and_command(ExecRequest(command=command), launch.image, Host())
    return words


def _request_in(service: Service, command: Sequence[str], *, workdir: str | None = None) -> ExecRequest:
    """Return the request that runs a command in a service's instance, after its activation script.

    `workdir` may not be among the instance's mounts. The command then runs where the service was started.
    """
    folder_changes = [f"cd {shlex.quote(folder)} 2>/dev/null" for folder in (workdir, service.folder) if folder]
    script = " || ".join([*folder_changes, "true"]) + "; "
    if service.activate:
        # It gets no arguments: conda's script would take the command for an environment's name.
        script += f". {shlex.quote(os.path.join('.', service.activate))} && "
    script += f"exec {shlex.join(command)}"
    prefer_bash = 'if [ -x /bin/bash ]; then exec /bin/bash -c "$0"; fi; eval "$0"'
    return ExecRequest(
        command=["/bin/sh", "-c", prefer_bash, script],
        env=service.env,
        instance=Instance(service.name, joins=True),
    )
