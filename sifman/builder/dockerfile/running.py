"""Starting the command of a RUN in the working copy.

There are two ways. Root with real other ids, and any user on a node that allows no user namespaces, goes through the
runtime. Every other step runs in `step_container`.
"""

from __future__ import annotations

import json
import os
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from sifman.base.files import private_opener
from sifman.base.log import logger
from sifman.base.programs import own_program, run_command
from sifman.builder.context import BuildContext
from sifman.builder.dockerfile import step_container
from sifman.builder.dockerfile.accounts import Account, account_of
from sifman.builder.dockerfile.scaffold import Scaffold, scaffolding
from sifman.builder.dockerfile.scope import proxies_among
from sifman.builder.dockerfile.step_container import StepOrder
from sifman.builder.dockerfile.steps import RunStep
from sifman.builder.executor import BuildExecutor, build_bind
from sifman.launch.binds import Bind, bind_flags
from sifman.launch.variables import VARIABLE_NAME

_SCRIPTS = "/.sifman-step"
"""Where a step sees the scripts that sifman has written for it."""
_TRIAL_SECONDS = 60
_SYSTEM_FOLDERS = ("/proc", "/sys", "/dev")
_RUNTIME_FOLDERS = ("/root", "/var/tmp", "/tmp", "/.singularity.d/libs", "/.singularity.d/env")
_APT_SETTINGS = 'APT::Sandbox::User "root";\n'
"""apt notices that it has not really become the account under which it downloads."""
_SUDO = """\
#!/bin/sh
# No program can gain rights in a build. So the real sudo is started as the root of one more user namespace.
exec unshare -r /usr/bin/sudo "$@"
"""


@dataclass(frozen=True)
class StepMounts:
    """The binds and the variables that carry out a step's mounts."""

    binds: Sequence[Bind]
    variables: Mapping[str, str] = field(repr=False)
    """The secrets that the step sees as variables."""


class StepRunner:
    """Runs the commands of one build."""

    def __init__(self, executor: BuildExecutor, root: Path) -> None:
        self._executor = executor
        self._root = root
        self._files = BuildContext(root)

    def run(self, step: RunStep, mounts: StepMounts, folder: Path) -> None:
        """Run the step, or raise a StepError. `folder` is private scratch, which the caller removes afterwards."""
        account = account_of(step.user, self._files)
        uses_runtime = (not step.user and self._has_real_ids) or not self._allows_namespaces
        if step.user and uses_runtime:
            logger.warning("%s runs as root, because this node allows no user namespace", step.instruction.location)
        scripts = folder / "scripts"
        scripts.mkdir()
        if step.script:
            _write_script(scripts / "here-document", step.script.text)
            step = replace(step, command=[f"{_SCRIPTS}/here-document"])
        step = replace(step, env=self._variables_of(step, account, mounts))
        binds = [*_network_files(folder), *mounts.binds]
        if uses_runtime or step.script:
            binds.append(build_bind(scripts, _SCRIPTS, is_writable=False))

        with scaffolding(self._files) as scaffold:
            for path in (*_SYSTEM_FOLDERS, step.workdir):
                scaffold.add_folder(path)
            binds = scaffold.add_mount_points(binds)
            if uses_runtime:
                self._run_with_runtime(step, binds, scaffold, scripts)
            else:
                self._run_in_namespaces(step, binds, scaffold, account, folder / "order.json")

    @cached_property
    def _has_real_ids(self) -> bool:
        return os.geteuid() == 0 or self._executor.fakeroot.has_id_range()

    @cached_property
    def _allows_namespaces(self) -> bool:
        trial = run_command(own_program(step_container), _TRIAL_SECONDS, env=self._executor.session.environ)
        logger.debug("a step's own namespaces: %s", "allowed" if trial.status == 0 else trial.last_message)
        return trial.status == 0

    def _variables_of(self, step: RunStep, account: Account, mounts: StepMounts) -> dict[str, str]:
        proxies = proxies_among(self._executor.session.environ)
        defaults = {**proxies, "HOME": account.home, "PIP_ROOT_USER_ACTION": "ignore"}
        return {**defaults, **step.inherited, **step.env, **mounts.variables}

    def _run_in_namespaces(
        self, step: RunStep, binds: Sequence[Bind], scaffold: Scaffold, account: Account, order_file: Path
    ) -> None:
        logger.debug("the way to root, or to user %d, is a user namespace with root's calls faked", account.uid)
        if self._files.find("/etc/apt/apt.conf.d"):
            scaffold.add_file("/etc/apt/apt.conf.d/00sifman-build", _APT_SETTINGS)
        if account.uid and self._files.find("/usr/bin/sudo"):
            scaffold.add_file("/usr/local/bin/sudo", _SUDO, mode=0o755)
        order = StepOrder(
            root=os.path.realpath(self._root),
            binds=[(bind.source, bind.destination, not bind.options) for bind in binds],
            uid=account.uid,
            gid=account.gid,
            has_network=step.has_network,
            command=list(step.command),
            env={name: value for name, value in step.env.items() if name and "=" not in name},
            workdir=step.workdir,
        )
        with open(order_file, "x", encoding="ascii", opener=private_opener) as file:
            json.dump(order, file)
        argv = [*own_program(step_container), str(order_file)]
        self._executor.run_step(str(step.instruction), argv, env=self._executor.session.environ)

    def _run_with_runtime(self, step: RunStep, binds: Sequence[Bind], scaffold: Scaffold, scripts: Path) -> None:
        executor, fakeroot = self._executor, self._executor.fakeroot
        # The runtime cannot make its mount points in a writable folder.
        for path in _RUNTIME_FOLDERS:
            scaffold.add_folder(path)
        for path in ("/etc/passwd", "/etc/group"):
            scaffold.add_file(path)
        # The command goes into a file, because the runtime and its fakeroot script would evaluate arguments again.
        _write_script(scripts / "command", _shell_script_of(step))

        left_unmounted = "tmp,cwd,hostfs"
        if executor.runtime.since(singularity=(3, 11), apptainer=(1, 2)):
            left_unmounted += ",bind-paths"
        try:
            argv = fakeroot.command("exec", trial_image=self._root)
            argv += ["--writable", "--cleanenv", "--no-home", "--pwd", "/", "--no-mount", left_unmounted]
            argv += [] if step.has_network else ["--net", "--network", "none"]
            argv += [flag for bind in binds for flag in bind_flags(bind, executor.runtime)]
            argv += [str(self._root), "/bin/sh", f"{_SCRIPTS}/command"]
            executor.run_step(str(step.instruction), argv, env=fakeroot.environment(), workdir=executor.scratch)
        finally:
            fakeroot.take_back(self._root, binds)


def _network_files(folder: Path) -> Iterator[Bind]:
    """Yield the binds of copies of the node's files for looking up hosts. As in Docker, a step may write to them."""
    for name in ("hosts", "resolv.conf"):
        with suppress(FileNotFoundError):
            shutil.copyfile(f"/etc/{name}", folder / name)
            (folder / name).chmod(0o644)
            yield build_bind(folder / name, f"/etc/{name}")


def _write_script(file: Path, text: str) -> None:
    file.write_bytes(os.fsencode(text))
    file.chmod(0o755)


def _shell_script_of(step: RunStep) -> str:
    """Return the shell script that runs a step's command, with its variables and in its workdir."""
    env = {name: value for name, value in step.env.items() if VARIABLE_NAME.fullmatch(name)}
    if "LD_LIBRARY_PATH" in env:  # the fakeroot library is there
        env["LD_LIBRARY_PATH"] += ":/.singularity.d/libs"
    exports = "".join(f"export {name}={shlex.quote(value)}; " for name, value in env.items())
    return f"umask 022; {exports}cd {shlex.quote(step.workdir)} && exec {shlex.join(step.command)}\n"
