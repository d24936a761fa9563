"""Finding the project's environment that an IMAGE names, and what was last built for it. Nothing is built here.

The package `environments` builds, and leaves a sync record in the store. While the files that the record lists are
unchanged, a start needs nothing else: no package list is parsed, and no index is asked.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from sifman.base.environment_spec import EnvironmentSpec
from sifman.base.errors import NotFoundError, SifmanError
from sifman.base.expansion import expand_variables
from sifman.base.files import hash_of_file
from sifman.base.json_object import JsonObject
from sifman.base.log import warn_once
from sifman.base.pasted import strip_pasted
from sifman.base.platform import host_platform
from sifman.base.process_id import user_name
from sifman.base.project import IMAGE_NAME, find_project, read_project, require_project, split_qualified_name
from sifman.base.reference import parse_reference
from sifman.images.session import Session
from sifman.launch.binds import Bind, parse_bind
from sifman.launch.envfile import require_variable_name
from sifman.launch.request import WrapperDefaults
from sifman.registry import catalogue
from sifman.store.layout import index_file
from sifman.store.records import read_index
from sifman.store.store import StoredImage

_WELL_KNOWN_IMAGES = "almalinux alpine amazonlinux bash busybox centos debian fedora gcc julia node perl python r-base "
_WELL_KNOWN_IMAGES += "rockylinux rust ubuntu"
"""Docker Hub's official images that people run by their bare names."""


@dataclass(frozen=True)
class SyncRecord:
    """What one user's last sync of an environment has made, and from which files."""

    digest: str
    """The stored package layer."""
    inputs: Mapping[str, str]
    """The SHA-256 of each file that was read, keyed by its path. A file that did not exist has ""."""
    binds: Sequence[Bind]
    """The mounts of the editable packages: their installation, and their source folders."""

    @classmethod
    def read(cls, stored: JsonObject) -> SyncRecord:
        """Return the record in a file of indexes/."""
        inputs = stored.child("inputs")
        return cls(
            digest=read_index(stored),
            inputs={path: inputs.get(path, str) for path in inputs.fields},
            binds=WrapperDefaults.read(stored).binds,
        )


def find_environment(image: str | os.PathLike[str], session: Session) -> EnvironmentSpec | None:
    """Return the environment that IMAGE names: as ".", by its name in the nearest project, or by its project file."""
    if not isinstance(image, str):
        return None
    text = strip_pasted(image)
    if text == ".":
        return require_project().environment()
    if qualified := split_qualified_name(text):
        project_file, name = qualified
        return read_project(project_file).environment(name)
    project = find_project() if IMAGE_NAME.fullmatch(text) else None
    if not project or text not in project.environments:
        return None
    if _is_name_of_an_image(text, session) and not _read_record(f"{project.file}:{text}", session):
        # An environment runs its project's code and mounts what it likes, so a stranger's must not take a known name.
        warn_once(f"{text} means the image, and not the environment in {project.file}, until you run sifman sync")
        return None
    return project.environment(text)


def why_out_of_date(spec: EnvironmentSpec, session: Session) -> str | None:
    """Return why the environment must be synced before it can start, or None if it is ready."""
    return _why_sync_is_stale(_read_record(spec.qualified_name, session), spec, session)


def _why_sync_is_stale(record: SyncRecord | None, spec: EnvironmentSpec, session: Session) -> str | None:
    if not record:
        return "it is not built yet"
    for path, sha256 in record.inputs.items():
        if hash_of_file(Path(path)) != sha256:
            return f"{os.path.relpath(path, spec.root)} has changed"
    layer = session.stores.image(record.digest)
    if not layer or not all(os.path.isdir(bind.source) for bind in record.binds):
        return "some of its files are gone"
    is_base_built = layer.record.base.startswith("sha256:")  # any other can be pulled again
    return "its base is gone" if is_base_built and not session.stores.image(layer.record.base) else None


def require_synced(spec: EnvironmentSpec, session: Session) -> SyncRecord:
    """Return the record of the environment's last sync, or raise an error unless that sync still holds."""
    record = _read_record(spec.qualified_name, session)
    reason = _why_sync_is_stale(record, spec, session)
    if reason or not record:
        is_other_platform = session.platform != host_platform()
        raise NotFoundError(
            f"the environment {spec.name} is not ready for {session.platform}: {reason}",
            f"sifman sync, on a {session.platform.architecture} node" if is_other_platform else "sifman sync",
            code="not-synced",
        )
    return record


def refuse_package_layer(image: StoredImage, name: str) -> None:
    """Raise an error if the image is a package layer, for a use that needs a SIF which runs by itself."""
    if image.record.base:
        raise SifmanError(
            f"{name} is a project's environment, which is two files and not one SIF",
            "sifman pull -o project.sif . in the project's folder, and use that file",
            code="not-a-sif",
        )


def save_sync_record(spec: EnvironmentSpec, record: SyncRecord, session: Session) -> None:
    """Record a finished sync, unless the store has that very record."""
    if _read_record(spec.qualified_name, session) != record:
        session.stores.writable.disk.write(_record_file(spec.qualified_name, session), asdict(record))


def defaults_of(spec: EnvironmentSpec, record: SyncRecord, environ: Mapping[str, str]) -> WrapperDefaults:
    """Return the binds and variables that every start of the environment gets. Relative paths start at the project."""
    place = f"{spec.project_file}: "
    for name in spec.env:
        require_variable_name(name, place)
    binds = list(record.binds)
    for text in spec.binds:
        source, colon, rest = os.path.expanduser(expand_variables(text, environ)).partition(":")
        binds += parse_bind(os.path.join(spec.root, source) + colon + rest, f"{spec.project_file.name}'s bind")
    return WrapperDefaults(binds=binds, env=spec.env)


def _is_name_of_an_image(name: str, session: Session) -> bool:
    """Return whether a bare name is that of a well-known, catalogued or stored image, or of an alias."""
    name, platform = name.lower(), str(session.platform)
    if name in _WELL_KNOWN_IMAGES.split() or name in catalogue.load(session.settings.catalogues):
        return True
    is_repository = name.replace("-", "").isalnum() and name.strip("-") == name
    is_pulled = is_repository and session.stores.name(str(parse_reference(name)), platform)
    return bool(is_pulled or session.stores.alias(name, platform))


def _read_record(qualified_name: str, session: Session) -> SyncRecord | None:
    return session.stores.writable.disk.record(_record_file(qualified_name, session), SyncRecord.read)


def _record_file(qualified_name: str, session: Session) -> str:
    return index_file(f"environment {user_name()} {qualified_name}", str(session.platform))
