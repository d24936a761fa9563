"""From an environment.yml to exact conda packages. rattler solves on the host, for the base and the cluster's GPUs."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from sifman.base import rattler
from sifman.base.conda_solver import SolverTarget
from sifman.builder.conda_prefix import glibc_of
from sifman.container.node_selector import NodeSelector, newest_common_cuda, selected_nodes
from sifman.environments.resolving import keeping_pins
from sifman.environments.workspace import Workspace
from sifman.gpu.tables import format_version, parse_version
from sifman.images.session import Session


def cuda_to_solve_for(session: Session, earlier: str) -> str:
    """Return the CUDA version for a new lock, or "" for no GPU. Conda's own variable outranks all else.

    The version of the `earlier` lock comes next, so that adding a package on a laptop does not swap the GPU builds
    for others. Without one, it is the newest that this node's driver, or every surveyed one, can run.
    """
    if "CONDA_OVERRIDE_CUDA" in session.environ:
        version = parse_version(session.environ["CONDA_OVERRIDE_CUDA"])
        return format_version((*version, 0)[:2]) if version else ""
    if earlier:
        return earlier
    return newest_common_cuda(selected_nodes(NodeSelector(), session).values())


def solve_conda(
    workspace: Workspace, *, machine: str, cuda: str, earlier: Sequence[rattler.PinnedPackage], updated: Collection[str]
) -> list[rattler.PinnedPackage]:
    """Return the packages for a processor. The `earlier` versions stay where they can, but for those in `updated`."""
    conda, mirror = workspace.declaration.conda, workspace.session.settings.conda_channel
    assert conda
    workspace.require_own_platform()
    glibc = glibc_of(workspace.base, workspace.executor)
    target = SolverTarget(prefix=workspace.prefix, glibc=glibc, cuda=cuda or None, machine=machine)
    specs = conda.specs_with(mirror, workspace.session.environ)

    def solve(constraints: Sequence[str]) -> list[rattler.PinnedPackage]:
        channels, cache = workspace.conda_channels, workspace.conda_cache
        return rattler.pin(specs, channels=channels, cache=cache, constraints=constraints, target=target)

    is_updating = any(package.name in updated for package in earlier)
    newest = [_pin(package) for package in solve([]) if package.name in updated] if is_updating else []
    pins = {package.name: _pin(package) for package in earlier if package.name not in updated}
    return keeping_pins(pins, lambda constraints: solve([*newest, *constraints]))


def _pin(package: rattler.PinnedPackage) -> str:
    return f"{package.name} =={package.version}"
