"""Apptainer's definition files. The runtime builds them; sifman supplies the bases and packs the result."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping
from glob import glob
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.log import logger
from sifman.base.oci import Config
from sifman.base.text import excerpt
from sifman.build.context import fingerprint_of
from sifman.build.executor import Bases, BuildExecutor, BuildPlan, BuildResult, StepError
from sifman.build.recipes import Recipe
from sifman.images.local import LocalImage, open_pinned
from sifman.images.pull import PullOptions, accept_any_image
from sifman.launch.binds import Bind, bind_flags
from sifman.launch.plan import ExecRequest
from sifman.sif.derive import Changes

_SECTION = re.compile(
    r"(?im)^[ \t]*%(arguments|setup|files|environment|post|pre|runscript|startscript|test|labels|help|app\w+)\b(.*)$"
)
_HEADER = re.compile(r"(?im)^[ \t]*(bootstrap|from|registry|namespace)[ \t]*:[ \t]*(.*?)[ \t]*(?:#.*)?$")
_THROUGH_SIFMAN = ("docker", "oras", "localimage", "docker-archive", "oci-archive")
_UNPACKED = 3
"""About how much larger an image is once unpacked."""


def plan_definition(recipe: Recipe, arguments: Mapping[str, str], bases: Bases, used: set[str]) -> BuildPlan:
    text = _with_arguments(recipe, arguments, used)
    starts = [found.start() for found in re.finditer(r"(?im)^[ \t]*bootstrap[ \t]*:", text)]
    if not starts:
        raise SifmanError(f"{recipe.file} has no 'Bootstrap:' line", code="invalid-recipe")
    stages = [_stage(text[start:end], recipe, bases) for start, end in zip(starts, [*starts[1:], None])]
    last, pins = stages[-1][1], [base for _, base in stages if base]
    text = "".join(stage for stage, _ in stages)

    def run(executor: BuildExecutor) -> BuildResult:
        executor.require_space(_UNPACKED * sum(base.container.path.stat().st_size for base in pins))
        file, root = executor.scratch / "recipe.def", executor.scratch / "root"
        file.write_bytes(os.fsencode(text))
        start = executor.as_root("build", last.container.path if last else None)
        start += _own_temporary_folders(executor)
        try:
            executor.call(f"{recipe.file}", [*start, "--sandbox", str(root), str(file)], executor.root_environment())
        except StepError as error:
            traced = [line for line in error.tail if line.startswith("+ ")]
            step = f"'{excerpt(traced[-1][2:])}' in {recipe.file}" if traced else str(recipe.file)
            raise StepError(step, error.status, error.tail) from error
        finally:
            executor.reclaim(root)
        config = last.container.config or Config() if last else Config()
        names = re.findall(r"\b([A-Za-z_]\w*)=", "".join(_sections(stages[-1][0], "environment")))
        if names and (root / "bin/sh").is_symlink() | (root / "bin/sh").exists():
            built = open_pinned(str(root), executor.session, PullOptions(accept_any_image))
            final = executor.environment_in(built, ExecRequest(env={"PYTHONUSERBASE": os.devnull}))
            config = config.changed(env={name: final[name] for name in names if name in final})
        return BuildResult(Changes(root, definition=recipe.text), config, converted=False)

    lines = [line.rstrip() for line in text.split("\n") if line.strip()]
    return BuildPlan({"kind": "definition", "lines": lines, "files": _copied_files(text)}, pins, run)


def _own_temporary_folders(executor: BuildExecutor) -> list[str]:
    """Return the flags that give %post a /tmp and a /var/tmp of its own.

    The runtime would mount the host's, and many recipes end in `rm -rf /tmp/*`.
    """
    if not executor.runtime.since(singularity=(3, 8)):
        logger.warning("with %s, %%post sees this node's /tmp, and can delete your files there", executor.runtime)
        return []
    flags = []
    for name, inside in (("tmp", "/tmp"), ("var-tmp", "/var/tmp")):
        folder = executor.folder(name)
        folder.chmod(0o1777)  # a package manager downloads as another user
        flags += bind_flags(Bind(str(folder), inside, "the build"), executor.runtime)
    return flags


def _with_arguments(recipe: Recipe, given: Mapping[str, str], used: set[str]) -> str:
    """Done here, because runtimes before Apptainer 1.2 and SingularityCE 4 cannot."""
    lines = (line.strip() for body in _sections(recipe.text, "arguments") for line in body.split("\n"))
    pairs = (line.partition("=") for line in lines if "=" in line and not line.startswith("#"))
    values = {**{name.strip(): value.strip() for name, _, value in pairs}, **given}

    def value(found: re.Match[str]) -> str:
        if recipe.text[recipe.text.rfind("\n", 0, found.start()) + 1 :].lstrip().startswith("#"):
            return found[0]
        if found[1] not in values:
            line = recipe.text.count("\n", 0, found.start()) + 1
            raise SifmanError(
                f"{recipe.file}, line {line}: {found[1]} has no value",
                f"--build-arg {found[1]}=VALUE",
                code="invalid-recipe",
            )
        used.add(found[1])
        return values[found[1]]

    text = re.sub(r"\{\{\s*(\w+)\s*\}\}", value, recipe.text)
    for body in _sections(text, "arguments"):
        text = re.sub(rf"(?im)^[ \t]*%arguments\b.*(?-i:{re.escape(body)})", "", text, count=1)
    return _SECTION.sub(lambda found: f"%{found[1].lower()}{found[2]}", text)


def _sections(text: str, name: str) -> list[str]:
    """The bodies. That of `%files from STAGE` is left out: its sources are not on the host."""
    found = list(_SECTION.finditer(text))
    bodies = (text[one.end() : end] for one, end in zip(found, [*(item.start() for item in found[1:]), None]))
    chosen = (body for one, body in zip(found, bodies) if one[1].lower() == name and "from" not in one[2])
    return [re.split(r"(?im)^[ \t]*bootstrap[ \t]*:", body)[0] for body in chosen]


def _stage(text: str, recipe: Recipe, bases: Bases) -> tuple[str, LocalImage | None]:
    end = found.start() if (found := _SECTION.search(text)) else len(text)
    header = {key.lower(): value for key, value in _HEADER.findall(text[:end])}
    agent = header["bootstrap"].lower()
    if agent not in _THROUGH_SIFMAN:
        return text, None
    if not header.get("from"):
        raise SifmanError(f"{recipe.file}: 'Bootstrap: {agent}' needs a 'From:' line", code="invalid-recipe")
    name = "/".join(filter(None, (header.get("registry"), header.get("namespace"), header["from"])))
    if agent == "localimage" and os.path.exists(name):
        name = os.path.abspath(name)
    base = bases(f"{agent}:{name}" if agent.endswith("-archive") else name)
    rest = _HEADER.sub("", text[:end]).strip()
    return f"Bootstrap: localimage\nFrom: {base.container.path}\n{rest}\n\n{text[end:]}\n", base


def _copied_files(text: str) -> list[tuple[str, str]]:
    """As the runtime does, this looks in the working directory."""
    lines = (
        line.strip() for name in ("files", "appfiles") for body in _sections(text, name) for line in body.split("\n")
    )
    sources = []
    for line in (line for line in lines if line and not line.startswith("#")):
        try:
            sources.append(shlex.split(line)[0])
        except ValueError:
            sources.append(line.split()[0])
    return [
        (path, fingerprint_of(Path(path))) for source in sources for path in sorted(glob(os.path.expandvars(source)))
    ]
