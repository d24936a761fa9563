"""A conda environment between its installation on the host and its use in a base image."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sifman.builder.executor import BUILD_FOLDER, BuildExecutor, build_bind
from sifman.builder.pip import PIP_ENV
from sifman.gpu.tables import format_version, major_and_minor
from sifman.images.local import LocalImage
from sifman.launch.binds import Bind
from sifman.launch.request import ExecRequest

SCRATCH_PER_PACKAGE_BYTE = 4
"""About how much room a package takes while it is installed, for each byte of its download."""

_OLDEST_GLIBC = "2.17"
_ACTIVATE = """\
export CONDA_PREFIX={prefix} PATH={prefix}/bin:$PATH
for sifman_script in {prefix}/etc/conda/activate.d/*.sh; do
    if [ -f "$sifman_script" ]; then . "$sifman_script" >&2; fi
done
"""


def glibc_of(base: LocalImage, executor: BuildExecutor) -> str:
    """Return the version of an image's C library, or the oldest that conda supports if the image does not tell."""
    ldd_output = executor.output_in(base, ExecRequest(command=["ldd", "--version"]))
    glibc = re.search(r"(?m)^ldd .* ([0-9]+\.[0-9]+)$", ldd_output)
    return glibc[1] if glibc else _OLDEST_GLIBC


@dataclass(frozen=True)
class CondaPrefix:
    """Installed conda packages in a scratch folder, with the steps that finish them inside their base."""

    executor: BuildExecutor = field(repr=False)
    base: LocalImage
    folder: Path
    prefix: str
    """Where the folder lies in the image."""
    build_folder: Path
    """What the steps see as BUILD_FOLDER."""
    versions: Mapping[str, str]
    """The version of each package, keyed by its name."""

    def run(self, step: str, script: str, arguments: Sequence[str] = (), *, binds: Sequence[Bind] = ()) -> None:
        """Run a shell script in the base, with the environment activated."""
        shell = "bash" if self.base.container.which("bash") else "/bin/sh"
        request = ExecRequest(
            command=[shell, "-c", _ACTIVATE.format(prefix=self.prefix) + script, "sifman", *arguments],
            binds=[*self._binds, *binds],
            env={**PIP_ENV, "TMPDIR": BUILD_FOLDER, "PREFIX": self.prefix},
        )
        self.executor.run_in(self.base, step, request)

    def run_post_link_scripts(self) -> None:
        """Run the scripts with which some packages finish their own installation."""
        for name, version in self.versions.items():
            script = f"bin/.{name}-post-link.sh"
            if (self.folder / script).exists():
                variables = shlex.join([f"PKG_NAME={name}", f"PKG_VERSION={version}"])
                self.run(f"the post-link script of {name}", f"export {variables}; . {self.prefix}/{script}")

    def compile_modules(self) -> None:
        """Compile Python's modules, which a read-only image would otherwise compile again at every start."""
        if (self.folder / "bin/python").exists():
            modules = f"{self.prefix}/lib/python[0-9].*[0-9]"
            self.run("compiling", f"python -m compileall -q {modules} >/dev/null 2>&1; true")

    def variables(self) -> dict[str, str]:
        """Return what the activation scripts set, and CUDA_VERSION. The scripts run once, here."""
        request = ExecRequest(binds=self._binds)
        before = self.executor.environment_in(self.base, request, script=":")
        after = self.executor.environment_in(self.base, request, script=_ACTIVATE.format(prefix=self.prefix))
        changed = {name: value for name, value in after.items() if before.get(name) != value and name != "_"}
        user_packages = before.get("PYTHONUSERBASE", os.devnull)
        search_path = [folder for folder in after["PATH"].split(":") if not folder.startswith(user_packages)]
        return {**changed, "PATH": ":".join(search_path), **self._cuda_variables()}

    @property
    def _binds(self) -> list[Bind]:
        return [build_bind(self.folder, self.prefix), build_bind(self.build_folder, BUILD_FOLDER)]

    def _cuda_variables(self) -> dict[str, str]:
        """Return CUDA_VERSION if a toolkit is among the packages, so that the image can be checked like any other."""
        versions = self.versions
        toolkit = versions.get("cudatoolkit") or versions.get("cuda-version") or versions.get("pytorch-cuda")
        cuda = major_and_minor(toolkit or "")
        return {"CUDA_VERSION": format_version(cuda)} if cuda else {}
