"""An environment as one ordinary SIF, for where no sifman mounts its packages: a registry, a file, or HTCondor.

The SIF has the base, the packages, the project file's variables, and a copy of each package that was editable.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from sifman.base.environment_spec import EnvironmentSpec
from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.files import hash_of_file, replacing
from sifman.base.log import logger
from sifman.base.oci import OciImage, Progress, digest_of
from sifman.base.reference import Reference
from sifman.base.text import format_list
from sifman.builder.executor import BuildResult
from sifman.environments import venv
from sifman.environments.editables import install_folders, local_folders
from sifman.environments.sync import SyncOptions, open_locked, sync_if_out_of_date
from sifman.environments.workspace import Workspace
from sifman.images.environments import require_synced
from sifman.images.export import writable_path
from sifman.images.ingest import add_built, packing_for
from sifman.images.local import LocalImage, open_local
from sifman.images.push import push_image, require_destination
from sifman.images.session import Session
from sifman.sif.assembly import read_parts
from sifman.sif.derive import Changes, derive
from sifman.store.records import BuildRecord
from sifman.store.store import StoredImage
from sifman.store.workspaces import workspace as store_workspace


def export_environment(
    spec: EnvironmentSpec, output: str | os.PathLike[str], session: Session, options: SyncOptions
) -> Path:
    """Write an environment to a file, and return the file's path. The store gets no copy."""
    target = writable_path(output, session)
    with _gathered(spec, session, options) as whole:
        mode = 0o700 if whole.is_private else 0o777
        with wrap_os_error(f"write {target}"), replacing(target, mode=mode) as file:
            whole.write(file)
    return target


def push_environment(
    spec: EnvironmentSpec, destination: str, session: Session, options: SyncOptions, progress: Progress
) -> Reference:
    """Upload an environment, and return its reference in the registry."""
    require_destination(destination, session)
    store = session.stores.privacy.destination_for(private=True)
    with store_workspace(store.disk, private=True) as folder:
        file = folder / f"{spec.name}.sif"
        with _gathered(spec, session, options) as whole, open(file, "x+b") as output:
            store.require_space(f"pushing {spec.name}", peak=whole.least_size, final=0)
            whole.write(output)
        return push_image(str(file), destination, session, progress)


def store_environment(spec: EnvironmentSpec, session: Session, options: SyncOptions) -> StoredImage:
    """Return an environment as a stored image. It is written anew only if a package or the project's code differs."""
    with _gathered(spec, session, options) as whole:
        store, platform = session.stores.privacy.destination_for(private=whole.is_private), str(session.platform)
        key = whole.key()
        if stored := session.stores.built_image(store, key, platform):
            return stored
        logger.info("writing the environment %s and its base into one SIF", spec.name)
        store.require_space(f"storing {spec.name}", peak=whole.least_size, final=whole.least_size)
        result = whole.result()
        base = whole.image.stored
        build = BuildRecord(
            name=spec.name,
            base=base.record.origin if base else str(whole.image.container.path),
            recipe=str(spec.project_file),
        )
        stored = add_built(
            session,
            whole.description(result),
            result.changes,
            build,
            converted=result.converted,
            private=whole.is_private,
        )
        store.record_index(key, platform, stored.record.digest)
        return stored


@dataclass(frozen=True)
class _Whole:
    """The parts of the one SIF."""

    workspace: Workspace
    image: LocalImage
    project: Path
    """The scratch folder with the copies of the editable packages."""

    @property
    def is_private(self) -> bool:
        return any(stored.record.private for stored in self.image.stored_files)

    @property
    def least_size(self) -> int:
        return sum(stored.record.size for stored in self.image.stored_files)

    def key(self) -> str:
        """Return the SIF's build key. Bytecode is left out of it, because it holds the time of its installation."""
        files = (path for path in self.project.rglob("*") if path.is_file())
        code = {str(path.relative_to(self.project)): hash_of_file(path) for path in files if _is_payload(path)}
        fields = {"kind": "whole", "layer": self.image.pinned_reference, "env": self.workspace.spec.env, "code": code}
        return digest_of(json.dumps(fields, sort_keys=True).encode())

    def result(self) -> BuildResult:
        layer, base = self.image.container.layer, self.workspace.base
        assert layer
        parts = read_parts(layer.path)
        if not parts:
            raise SifmanError(f"{layer.path} is damaged", "sifman verify --repair", code="damaged-image")
        executor = self.workspace.executor
        if base.container.converted:
            base_path = base.container.search_path
        else:
            base_path = executor.own_variables_of(base)["PATH"].split(":")
        env = {**layer.variables, "PATH": ":".join([*layer.search_path, *base_path]), **self.workspace.spec.env}
        changes = Changes(self.project, venv.project_prefix(layer.prefix), borrowed=parts.segments)
        return executor.layer_on(base, changes, env=env)

    def description(self, result: BuildResult) -> OciImage:
        base = self.workspace.base.stored
        assert base
        return OciImage.built_now(
            origin=base.record.origin,
            digest=base.record.digest,
            platform=self.workspace.session.platform,
            config=result.config,
        )

    def write(self, output: BinaryIO) -> None:
        result, scratch = self.result(), self.workspace.steps.new_folder("segments")
        packing = packing_for(self.workspace.session)
        description = self.description(result)
        derive(
            output, description, result.changes, scratch, packing, write_metadata=result.converted, leaves_store=True
        )


@contextmanager
def _gathered(spec: EnvironmentSpec, session: Session, options: SyncOptions) -> Iterator[_Whole]:
    sync_if_out_of_date(spec, session, options)
    image = open_local(require_synced(spec, session).digest, session, options.pull)
    if spec.binds:
        logger.warning("one SIF cannot hold the environment's binds: %s", format_list(spec.binds))
    with open_locked(spec, session, options) as locked:
        workspace = locked.workspace
        if folders := local_folders(workspace, locked.changes.after):
            project = install_folders(workspace, image, folders, editable=False)
        else:
            project = workspace.steps.new_folder("project")
        yield _Whole(workspace=workspace, image=image, project=project)


def _is_payload(file: Path) -> bool:
    """Return whether a file is the package's own, and not an installer's note of when it was installed."""
    return file.suffix != ".pyc" and file.name not in ("RECORD", "uv_cache.json")
