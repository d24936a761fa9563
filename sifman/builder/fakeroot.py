"""Running the steps of a build as root in their container, whatever the user may do on the node."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sifman.base.log import ignoring, logger
from sifman.base.process_id import user_name
from sifman.base.programs import find_program, run_command
from sifman.builder import root_namespace
from sifman.launch.binds import BIND_VARIABLES, Bind, bind_flags
from sifman.launch.mount_method import find_mount_method
from sifman.launch.runtime import Runtime
from sifman.launch.variables import INJECTORS, is_registry_login

_COMMAND_SECONDS = 300
_LEFT_OUT_PREFIXES = (*INJECTORS, *BIND_VARIABLES, "APPTAINER_MOUNT", "SINGULARITY_MOUNT", "LD_PRELOAD")


@dataclass(frozen=True)
class _WayToRoot:
    """One way to count as root: flags for the runtime, or a command that goes before it."""

    flags: tuple[str, ...] = ()
    wrapper: tuple[str, ...] = ()

    def __str__(self) -> str:
        return " ".join([*self.wrapper, *self.flags]) or "no flag"


class Fakeroot:
    """Makes the runtime's commands and environment for steps that run as root."""

    def __init__(self, runtime: Runtime, environ: Mapping[str, str], scratch: Path) -> None:
        self._runtime = runtime
        self._environ = environ
        self._scratch = scratch
        self._ways: dict[tuple[str, Path | None], _WayToRoot] = {}

    def command(self, verb: str, *, trial_image: Path | None) -> list[str]:
        """Return the start of a command line in which the user counts as root.

        `verb` is the runtime's `exec` or `build`. Where there are several ways, they are tried on `trial_image`.
        """
        if (verb, trial_image) not in self._ways:
            self._ways[verb, trial_image] = self._choose_way(verb, trial_image)
        way = self._ways[verb, trial_image]
        return [*way.wrapper, self._runtime.program, "--quiet", verb, *way.flags, *self._native_mode(verb)]

    def environment(self) -> dict[str, str]:
        """Return the runtime's environment. The user's binds, injected variables and logins are no part of a recipe."""
        environ = {**self._environ, **self._runtime.environment}
        kept = {
            name: value
            for name, value in environ.items()
            if not name.startswith(_LEFT_OUT_PREFIXES) and not is_registry_login(name)
        }
        return {**kept, f"{self._runtime.prefix}_TMPDIR": str(self._scratch), "USER_PATH": environ.get("PATH", "")}

    def take_back(self, sandbox: Path, binds: Sequence[Bind] = ()) -> None:
        """Give all the files of a sandbox, and of the folders that were mounted in it, back to the user.

        With a range of ids, a step can leave files that the user can neither read nor remove.
        """
        if os.geteuid() == 0 or not self.has_id_range() or not sandbox.exists():
            return
        script = "find / -xdev ! -user 0 -exec chown -h 0:0 {} +"
        argv = self.command("exec", trial_image=sandbox)
        argv += [flag for bind in binds if not bind.options for flag in bind_flags(bind, self._runtime)]
        argv += ["--writable", "--contain", str(sandbox), "/bin/sh", "-c", script]
        result = run_command(argv, _COMMAND_SECONDS, env=self.environment())
        logger.debug("taking back the files of other ids in %s ended with status %s", sandbox, result.status)

    def has_id_range(self) -> bool:
        """Return whether the site has given the user a range of subordinate ids, and the runtime can map them."""
        owners = []
        with ignoring(OSError), suppress(FileNotFoundError):
            owners = re.findall(r"(?m)^([^:\n]+):", Path("/etc/subuid").read_text("utf-8", errors="replace"))
        if user_name() not in owners and str(os.getuid()) not in owners:
            return False
        return self._runtime.is_setuid or find_program("newuidmap", self._environ) is not None

    def _choose_way(self, verb: str, trial_image: Path | None) -> _WayToRoot:
        """Return the first way that works. If none does, the first is taken, and the step will show its fault."""
        ways = [self._way_for_root(verb)] if os.geteuid() == 0 else self._ways_for_user()
        chosen = ways[0]
        if trial_image and len(ways) > 1:
            chosen = next((way for way in ways if self._works(way, trial_image)), chosen)
        logger.debug("the way to root for user %d with %s: %s", os.geteuid(), self._runtime, chosen)
        return chosen

    def _way_for_root(self, verb: str) -> _WayToRoot:
        """Return the way for the real root, who lacks some capabilities inside another container.

        The runtime then gives up, unless flags tell it which to do without. `build` has no such flags, and without
        CAP_SYS_ADMIN the runtime's own namespace would have only one id.
        """
        method = find_mount_method(self._runtime)
        if method.needs_namespace or (method.flags and verb == "build"):
            return _WayToRoot(wrapper=(sys.executable, "-I", root_namespace.__file__))
        return _WayToRoot(flags=method.flags)

    def _ways_for_user(self) -> list[_WayToRoot]:
        has_id_range = self.has_id_range()
        if self._runtime.product != "apptainer":
            if has_id_range:
                return [_WayToRoot(flags=("--fakeroot",))]
            return [_WayToRoot(wrapper=("unshare", "--map-root-user", "--mount"))]
        flags = ("--fakeroot",) if has_id_range else ("--fakeroot", "--ignore-subuid")
        # The host's fakeroot library, which package managers need, loads only in an image with a similar libc.
        return [_WayToRoot(flags=flags), _WayToRoot(flags=(*flags, "--ignore-fakeroot-command"))]

    def _works(self, way: _WayToRoot, image: Path) -> bool:
        argv = [*way.wrapper, self._runtime.program, "exec", *way.flags]
        if image.is_file() and find_mount_method(self._runtime).why_not_mountable:
            argv.append("--unsquash")
        argv += [*self._native_mode("exec"), "--contain", str(image), "/bin/sh", "-c", "true"]
        result = run_command(argv, _COMMAND_SECONDS, env=self.environment())
        if result.status != 0:
            logger.debug("%s does not lead to root in %s: %s", way, image, result.last_message)
        return result.status == 0

    def _native_mode(self, verb: str) -> list[str]:
        """Return the flag that turns off SingularityCE's OCI mode: 4.0 has one for starts, and 4.1 for builds too."""
        has_mode = self._runtime.has_oci_mode and (verb != "build" or self._runtime.version >= (4, 1))
        return ["--no-oci"] if has_mode else []
