"""What `check` knows of an environment that is not built yet: its base, and the PyTorch in its lock file."""

from __future__ import annotations

import re
from dataclasses import replace

from sifman.base.project import read_project
from sifman.container.check import facts_of, facts_of_resolved
from sifman.environments.lock import PlatformLock, read_locks
from sifman.gpu.frameworks import toolkit_in_name
from sifman.gpu.software import AMD, NVIDIA, GpuSoftware, LockedFramework
from sifman.gpu.tables import format_version, parse_version, tables
from sifman.images.environments import find_environment, why_out_of_date
from sifman.images.facts import ImageFacts
from sifman.images.resolve import resolve, resolve_base
from sifman.images.session import Session


def facts_of_image_or_environment(image: str, session: Session) -> ImageFacts:
    """Return the facts of IMAGE. No layer is downloaded and nothing is built, even for an environment."""
    spec = find_environment(image, session)
    if not spec or not why_out_of_date(spec, session):
        return facts_of(image, session)
    project = read_project(spec.project_file)
    base, lock = project.base_of(spec), read_locks(project).get(spec.name)
    if not lock or lock.base.image != base:
        return facts_of_resolved(resolve_base(base, session), session)

    facts = facts_of_resolved(resolve(lock.base.pinned(spec.name, session.platform), session), session)
    if lock.base.entry:  # the catalogue's limits go by the tag
        facts = replace(facts, reference=lock.base.entry.reference)
    own = lock.platforms.get(str(session.platform))
    torch = locked_torch(own) if own else None
    if not torch:
        return facts
    return replace(facts, software=(facts.software or GpuSoftware()).with_layer(GpuSoftware(frameworks=[torch])))


def locked_torch(lock: PlatformLock) -> LockedFramework | None:
    """Return the PyTorch that a lock adds to its base, if it adds one."""
    if wheel := next((package for package in lock.packages if package.name == "torch"), None):
        torch = _by_flavour(wheel.version, wheel.version.partition("+")[2])
        if torch.vendor != NVIDIA:
            return torch
        # A wheel from PyPI has no +cu130 in its version, but it pins the runtime that it was built for.
        versions = {**lock.kept, **lock.versions}
        runtimes = [version for name, version in versions.items() if name.startswith("nvidia-cuda-runtime")]
        cuda = parse_version(torch.toolkit) or max(map(parse_version, runtimes), default=())[:2]
        oldest = tables().oldest_gpu_of_torch(parse_version(wheel.version), cuda)
        return replace(torch, toolkit=format_version(cuda), min_capability=oldest)
    conda = next((package for package in lock.conda if package.name == "pytorch"), None)
    return _by_flavour(conda.version, conda.build) if conda else None


def _by_flavour(version: str, flavour: str) -> LockedFramework:
    """Return the PyTorch of a local version such as cu128, or of a conda build such as cuda126_mkl_py311."""
    torch = LockedFramework("PyTorch", version, location="")
    if "cpu" in flavour:
        return torch
    match = re.search(r"(cu|cuda|rocm)([0-9.]+)", flavour)
    toolkit, number = match.groups() if match else ("cuda", "")
    return replace(torch, vendor=AMD if toolkit == "rocm" else NVIDIA, toolkit=toolkit_in_name(number))
