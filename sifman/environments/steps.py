"""Running an environment's build steps inside its base, with the folders that they need."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from pathlib import Path

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.files import replacing, sha256_hex
from sifman.base.folders import private_folder
from sifman.base.json_object import JsonObject
from sifman.base.programs import find_program
from sifman.base.text import excerpt, format_list
from sifman.base.version import VERSION
from sifman.builder.executor import BuildExecutor, StepError, build_bind
from sifman.environments import inside
from sifman.environments.addresses import without_secrets
from sifman.environments.indexes import MERGED_VARIABLES, IndexSettings
from sifman.environments.interpreter import Python
from sifman.images.local import LocalImage
from sifman.launch.binds import Bind
from sifman.launch.request import ExecRequest

UV = "/.sifman/uv"
"""Where a step sees the host's uv."""
HOST_PIP = "/.sifman/pip/pip"
"""Where a step sees the folder of the pip that is installed beside sifman."""

_NODE = "/.sifman/node"
_USERS_CACHE = "/.sifman/cache"
_CERTIFICATE = "/.sifman/index.pem"
_MISLEADING_VARIABLES = (
    "PIP_TARGET PIP_PREFIX PIP_ROOT *_REQUIRE_HASHES UV_CONFIG_FILE UV_NO_CONFIG PYTHONPYCACHEPREFIX"
)
_CAUSE = re.compile(r"(?i)^(?!note:|hint:)(?!.*subprocess-exited).*(error|fail|mismatch)")
_FULL_DISK = re.compile("No space left on device|Disk quota exceeded|Quota exceeded")
_PROBE = Path(inside.__file__).with_name("probe.py")
_folder_numbers = count()


@dataclass(frozen=True)
class Steps:
    """Runs commands in an image, with a scratch folder as the environment if one is given."""

    executor: BuildExecutor = field(repr=False)
    image: LocalImage
    prefix: str
    """Where the environment lies in the container."""
    indexes: IndexSettings
    project_paths: Sequence[Path]
    """The project's files and folders, which steps see under their own names."""
    environment: Path | None = None
    """The scratch folder that is mounted at `prefix`. An image that has its package layer needs none."""

    @property
    def python(self) -> str:
        """The path of the environment's interpreter, as a step sees it inside the container."""
        return f"{self.prefix}/bin/python"

    @cached_property
    def uv(self) -> str | None:
        """The host's uv: that of the extra `uv`, or else one on PATH."""
        beside_sifman = shutil.which("uv", path=sysconfig.get_path("scripts"))
        return beside_sifman or find_program("uv", self.executor.session.environ)

    @cached_property
    def host_pip(self) -> Path | None:
        """The folder of the pip that is installed beside sifman, if there is one."""
        spec = importlib.util.find_spec("pip")
        return Path(spec.origin).parent if spec and spec.origin else None

    @cached_property
    def cache_root(self) -> Path:
        """Where downloads are kept unpacked. That is on the node, unless the user's settings name a folder."""
        place = self.executor.scratch.parent
        if self.indexes.cache:
            folder = Path(self.indexes.cache, "sifman")
        elif place == self.executor.session.stores.writable.disk.tmp:  # the node has no disk to keep anything on
            folder = self.executor.scratch / "cache"
        else:
            folder = private_folder(place) / "cache"
        with wrap_os_error(f"write {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
        return folder

    def cache_inside(self, tool: str) -> str:
        """Return a tool's cache as a step sees it. Each base has its own: what was compiled for one fits no other."""
        root = _USERS_CACHE if self.indexes.cache else self.inside(self.cache_root)
        return f"{root}/{tool}/{self.image.container.key}"

    def inside(self, path: Path) -> str:
        """Return the name that a step has for a path in the scratch folder or in the node's cache.

        Both lie under one mount, so that an installer can link files from the one into the other.
        """
        return f"{_NODE}/{path.relative_to(self.executor.scratch.parent)}"

    def new_folder(self, purpose: str) -> Path:
        """Make a folder in the scratch folder, and return it."""
        return self.executor.new_folder(f"{purpose}-{next(_folder_numbers)}")

    def run(self, step: str, command: Sequence[str], env: Mapping[str, str], *, shows_output: bool) -> list[str]:
        """Run a command, and return the lines that it has printed. If it fails, raise a StepError.

        A full disk raises another error, because callers take a StepError for the tool's answer to their question.
        """
        lines: list[str] = []

        def take(line: str) -> None:
            lines.append(without_secrets(line))
            if shows_output:
                self.executor.echo(lines[-1])

        session = self.executor.session
        dropped = (*session.settings.drop_env, *MERGED_VARIABLES, *_MISLEADING_VARIABLES.split())
        session = replace(session, settings=replace(session.settings, drop_env=dropped))
        variables = {"PYTHONNOUSERSITE": "1", "TMPDIR": self.inside(self.new_folder("tmp")), **env}
        # NGC's images forbid any other version of their packages, which `replace` must be able to override.
        variables |= {
            name: os.devnull for name in ("PIP_CONSTRAINT", "UV_CONSTRAINT") if name in self.image.container.env
        }
        if self.indexes.certificate:
            variables |= dict.fromkeys(("PIP_CERT", "SSL_CERT_FILE"), _CERTIFICATE)
        request = ExecRequest(command=command, binds=self._binds(), env=variables)
        try:
            replace(self.executor, session=session, echo=take).run_in(self.image, step, request, shares_mount=True)
        except StepError as error:
            output = [line.strip() for line in lines if line.strip()]
            if cause := _FULL_DISK.search("\n".join(output)):
                raise self._no_space(step, cause[0]) from None
            if shows_output:  # the error quotes only the last line, and the tools end with general advice
                output = [line for line in output if _CAUSE.search(line)][-1:] or output
            raise StepError(step, error.status, output) from None
        return lines

    def probe_base(self) -> Python:
        """Return the base's own Python. The node remembers the answer, which never changes for one image."""
        uv_stamp = Path(self.uv).stat().st_mtime_ns if self.uv else 0
        key = sha256_hex(f"{VERSION} {_PROBE.stat().st_mtime_ns} {self.image.container.key} {self.uv} {uv_stamp}")
        file = self.cache_root / f"python-{key[:32]}.json"
        if not file.is_file():
            description = self._describe(self.image.container.which("python3", "python") or "python3")
            with wrap_os_error(f"write {file}"), replacing(file) as output:
                output.write(description)
        return Python.read(JsonObject.parse(file.read_bytes(), str(file)))

    def probe_environment(self) -> Python:
        """Return the Python that the environment has brought."""
        return Python.read(JsonObject.parse(self._describe(self.python), "the description of the environment's Python"))

    def _describe(self, python: str) -> bytes:
        folder = self.new_folder("probe")
        shutil.copy(_PROBE, folder)
        command = [python, self.inside(folder / _PROBE.name), self.inside(folder / "python.json")]
        try:
            self.run("describing Python", [*command, UV] if self.uv else command, {}, shows_output=False)
        except StepError as error:
            cause = excerpt(error.output[-1], 200) if error.output else f"status {error.status}"
            raise SifmanError(
                f"the base has no Python 3.8 or later to add packages to ({cause})",
                'another base; apt = ["python3"]; or an environment.yml, which brings its own',
                code="missing-in-image",
            ) from error
        return (folder / "python.json").read_bytes()

    def _no_space(self, step: str, cause: str) -> SifmanError:
        places = [self.executor.scratch.parent, self.indexes.cache, *self.project_paths]
        return SifmanError(
            f"{step} failed: {cause}; it writes to {format_list([str(place) for place in places if place])}",
            "make room there, or set TMPDIR or stage_dir to a local disk with room",
            code="no-space",
        )

    def _binds(self) -> list[Bind]:
        binds = [build_bind(path, str(path)) for path in (*self.project_paths, *self.indexes.local_paths)]
        places = {
            _NODE: self.executor.scratch.parent,
            self.prefix: self.environment,
            UV: self.uv,
            HOST_PIP: self.host_pip,
            _USERS_CACHE: self.cache_root if self.indexes.cache else None,
            _CERTIFICATE: self.indexes.certificate,
        }
        return binds + [build_bind(Path(source), destination) for destination, source in places.items() if source]
