"""More Python packages for an image, as one new layer."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.textfile import read_text
from sifman.build import pip_driver
from sifman.build.context import fingerprint_of
from sifman.build.executor import BuildExecutor, BuildPlan, BuildResult, StepError
from sifman.images.local import LocalImage
from sifman.launch.binds import Bind
from sifman.launch.plan import ExecRequest
from sifman.sif.derive import Changes

WORK = "/.sifman/build"
PIP_ENV = {
    "PYTHONNOUSERSITE": "1",
    "PIP_BREAK_SYSTEM_PACKAGES": "1",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PIP_NO_WARN_SCRIPT_LOCATION": "0",
    "PIP_REQUIRE_VIRTUALENV": "0",
    "PIP_USER": "0",
}


def plan_pip(base: LocalImage, file: Path | None, packages: Sequence[str]) -> BuildPlan:
    python = base.container.which("python", "python3") if base.container.contents else "python3"
    if not python:
        raise SifmanError(f"{base.name} has no Python on its PATH to install packages for", code="missing-in-image")
    lines = [*packages, *(requirement_lines(file) if file else ())]
    if any(re.match(r"(-e|--editable)\b", line) for line in lines):
        raise SifmanError(
            "an editable install (-e) would point outside the image", "leave out the -e", code="unsupported-recipe"
        )
    arguments = [*(["-r", str(file)] if file else []), *packages]

    def run(executor: BuildExecutor) -> BuildResult:
        work = executor.folder("pip")
        shutil.copy(pip_driver.__file__, work / "driver.py")
        for name in ("root", "tmp"):
            (work / name).mkdir()
        command = [python, f"{WORK}/driver.py", f"{WORK}/root", f"{WORK}/removed.json", *arguments]
        request = ExecRequest(
            command, binds=[Bind(str(work), WORK, "the build")], env={**PIP_ENV, "TMPDIR": f"{WORK}/tmp"}
        )
        try:
            executor.run_in(base, "pip install", request)
        except StepError as error:
            if "No module named" in str(error) and "pip" in error.tail[-1]:
                raise SifmanError(
                    f"the {python} of {base.name} has no pip", "a Dockerfile that installs it", code="missing-in-image"
                ) from error
            raise
        removed = json.loads((work / "removed.json").read_bytes())
        return executor.over(base, Changes(work / "root", removed=removed), {})

    return BuildPlan({"kind": "pip", "requirements": list(with_local_files(lines, Path.cwd()))}, [base], run)


def requirement_lines(file: Path, seen: tuple[Path, ...] = ()) -> Iterator[str]:
    """Without comments and spacing, and with the files that it includes."""
    for raw in read_text(file).replace("\\\n", "").split("\n"):
        line = " ".join(re.sub(r"(^|\s)#.*", "", raw).split())
        nested = re.fullmatch(r"(-r|-c|--requirement|--constraint)[ =]*(.+)", line)
        inner = Path(os.path.realpath(file.parent / nested[2])) if nested else None
        yield from filter(None, [line])
        if inner and inner.is_file() and inner not in seen:
            yield from requirement_lines(inner, (*seen, inner))


def with_local_files(lines: Sequence[str], folder: Path) -> Iterator[dict[str, str]]:
    """Yield each line, with the hash of the wheel or project on disk that it names: that may change under its name."""
    for line in lines:
        path = re.sub(r"^(\S+ @ )?(file://)?|\[.*\]$", "", line)
        is_local = re.search(r"^\.|/|\.(whl|zip|tar\.gz)$", path) and os.path.exists(folder / path)
        yield {"line": line, "content": fingerprint_of(folder / path)} if is_local else {"line": line}
