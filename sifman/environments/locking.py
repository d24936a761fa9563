"""Deciding whether an environment's lock still fits its project, and making a new one."""

from __future__ import annotations

import json
import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from sifman.base.errors import SifmanError
from sifman.base.log import ignoring, logger
from sifman.base.oci import digest_of
from sifman.base.platform import Platform
from sifman.base.text import excerpt
from sifman.environments.conda_solving import cuda_to_solve_for, solve_conda
from sifman.environments.installers.choice import choose_installer
from sifman.environments.interpreter import Python
from sifman.environments.local_projects import dependencies_hash
from sifman.environments.lock import EnvironmentLock, LockedBase, LockedFolder, PlatformLock
from sifman.environments.resolving import Resolver
from sifman.environments.workspace import Workspace
from sifman.images.lock import lock_image
from sifman.images.paths import local_path
from sifman.images.resolve import resolve_base
from sifman.images.resolved import ByAlias, ResolvedImage
from sifman.images.session import Session

_MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
"""The architectures that can be locked from another, with their names in `uname -m`."""


def require_usable_base(image: str, session: Session) -> ResolvedImage:
    """Return what a base's name stands for, or raise an error if it is neither a reference nor an alias."""
    if local_path(image):
        raise SifmanError(
            f"an environment's base must be in a registry or a store, and {image} is a file",
            f"sifman import {image} --name NAME, and then that name",
            code="image-is-a-file",
        )
    return resolve_base(image, session)


def lock_base(image: str, session: Session, *, renew: bool) -> LockedBase:
    """Return a new lock for a base. Unless `renew`, it pins the stored image, as for a project's [images]."""
    resolved = require_usable_base(image, session)
    if isinstance(resolved, ByAlias) and not resolved.reference:
        logger.warning("%s is in no registry, so only those who share your store can use this lock file", image)
        return LockedBase(image=image, digests={str(session.platform): resolved.digest})
    return LockedBase.of(lock_image(image, session, renew=renew))


def is_current(lock: PlatformLock, base: LockedBase, platform: Platform, workspace: Workspace) -> bool:
    """Return whether a lock was made for what the project asks for now. It needs neither the base nor a network."""
    root = workspace.spec.root
    return lock.inputs == _inputs(base, platform, workspace) and all(
        folder.metadata == dependencies_hash(root / folder.path, workspace.files) for folder in lock.editable
    )


def fits_base(lock: PlatformLock, workspace: Workspace) -> bool:
    """Return whether the base has what the lock leaves to it. A lock that another platform made has assumed that."""
    if lock.conda or not (lock.kept or lock.packages):
        return True
    python = workspace.base_python
    versions = {name: package.version for name, package in python.packages.items()}
    return lock.python == python.version and lock.kept.items() <= versions.items()


def lock_environment(
    workspace: Workspace, base: LockedBase, old: EnvironmentLock | None, updated: Collection[str]
) -> EnvironmentLock:
    """Return a new lock for this platform, and for the base's others as far as they can be resolved from here.

    The versions in `old` stay wherever they can, except those of the packages in `updated`.
    """
    own_platform = workspace.session.platform
    platforms = dict(old.platforms) if old else {}
    earlier = platforms.get(str(own_platform)) or next(iter(platforms.values()), PlatformLock(""))
    own = platforms[str(own_platform)] = _lock_platform(workspace, base, own_platform, earlier, updated)

    for platform in map(Platform.read, base.digests):
        other = platforms.get(str(platform))
        is_wanted = platform != own_platform and platform.architecture in _MACHINES and not platform.variant
        if is_wanted and (updated or not other or not is_current(other, base, platform, workspace)):
            # The packages may not exist there. The first sync on such a node then tries again, and says why.
            with ignoring(SifmanError):
                platforms[str(platform)] = _lock_platform(workspace, base, platform, _preferring(own, other), ())
    return EnvironmentLock(base=base, platforms=platforms)


def _preferring(own: PlatformLock, other: PlatformLock | None) -> PlatformLock:
    """Return the versions for another platform to start from: this platform's, and then its own earlier ones."""
    if not other:
        return own
    names = own.versions
    return replace(
        own,
        packages=[*own.packages, *(package for package in other.packages if package.name not in names)],
        conda=[*own.conda, *(package for package in other.conda if package.name not in names)],
    )


def _lock_platform(
    workspace: Workspace, base: LockedBase, platform: Platform, earlier: PlatformLock, updated: Collection[str]
) -> PlatformLock:
    spec, declaration = workspace.spec, workspace.declaration
    is_own = platform == workspace.session.platform
    if not is_own and declaration.conda and declaration.dependencies:
        raise _not_from_here(platform)
    lock = PlatformLock(inputs=_inputs(base, platform, workspace))
    if declaration.conda:
        cuda = cuda_to_solve_for(workspace.session, earlier.cuda)
        if is_own and (cuda != earlier.cuda or not earlier.conda):
            logger.info("solving for %s", f"CUDA {cuda}" if cuda else "no GPU; sifman survey finds the cluster's")
        machine = _MACHINES.get(platform.architecture, os.uname().machine)
        conda = solve_conda(workspace, machine=machine, cuda=cuda, earlier=earlier.conda, updated=updated)
        lock = replace(lock, conda=tuple(conda), cuda=cuda)
    if not declaration.dependencies:
        return lock

    if declaration.conda:
        steps = replace(workspace.steps, environment=workspace.conda_prefix(lock.conda).folder)
        python = steps.probe_environment()
    else:
        steps, python = workspace.new_venv(), workspace.base_python
    if is_own:
        _warn_of_other_python(declaration.requires_python, python)
    installer = choose_installer(steps, python)
    if not is_own and not installer.resolves_for_other_platforms:
        raise _not_from_here(platform)
    resolution = Resolver(
        installer=installer,
        python=python if is_own else python.on_machine(_MACHINES[platform.architecture]),
        declaration=declaration,
        root=spec.root,
        environ=workspace.session.environ,
        replaceable=set(map(canonicalize_name, spec.replace)),
        earlier=earlier.packages,
        updated=set(map(canonicalize_name, updated)),
    ).resolve()
    for note in resolution.notes if is_own else ():
        logger.warning("%s", note)
    folders = [_locked_folder(name, path, workspace) for name, path in sorted(resolution.folders.items())]
    return replace(
        lock, python=python.version, kept=resolution.kept, packages=resolution.packages, editable=tuple(folders)
    )


def _warn_of_other_python(required: str, python: Python) -> None:
    version = python.markers["python_full_version"]
    with ignoring(InvalidSpecifier):  # the project's build will report that
        if not SpecifierSet(required).contains(version, prereleases=True):
            logger.warning("the project requires Python %s, and the base has %s", excerpt(required), version)


def _locked_folder(name: str, path: Path, workspace: Workspace) -> LockedFolder:
    relative_path = os.path.relpath(path, workspace.spec.root)
    return LockedFolder(name=name, path=relative_path, metadata=dependencies_hash(path, workspace.files))


def _not_from_here(platform: Platform) -> SifmanError:
    return SifmanError(f"these packages can be resolved for {platform} only on such a node", code="wrong-platform")


def _inputs(base: LockedBase, platform: Platform, workspace: Workspace) -> str:
    spec = workspace.spec
    fields = {
        "base": base.pinned(spec.name, platform).rpartition("@")[2],
        "apt": sorted(spec.apt),
        "replace": sorted(map(canonicalize_name, spec.replace)),
        **workspace.declaration.fingerprint(spec.root),
    }
    return digest_of(json.dumps(fields, sort_keys=True).encode())
