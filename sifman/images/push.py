"""Publishing an image as a SIF in a registry."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from sifman.base.errors import SifmanError, StoreError, wrap_os_error
from sifman.base.files import sha256_of
from sifman.base.log import ignoring, logger
from sifman.base.oci import Progress
from sifman.base.reference import Reference, parse_reference
from sifman.base.text import format_size
from sifman.gpu.requirements import requirement_variables
from sifman.images.export import must_be_rewritten
from sifman.images.local import LocalImage, open_file, open_local
from sifman.images.paths import local_path
from sifman.images.pull import PullOptions, accept_any_image
from sifman.images.session import Session
from sifman.registry.access import require_online
from sifman.registry.manifests import FACTS_ANNOTATION
from sifman.registry.transport import Transport
from sifman.registry.upload import Upload
from sifman.sif.assembly import export
from sifman.store.workspaces import workspace


def push_image(image: str, destination: str, session: Session, progress: Progress) -> Reference:
    """Upload an image to an oras:// destination, and return its reference there, pinned by digest."""
    reference = require_destination(destination, session)
    if path := local_path(image):  # the policy is about what comes in and what runs, and not about what leaves
        local = open_file(path, image)
    else:
        local = open_local(image, session, PullOptions(on_manifest=accept_any_image, progress=progress))
    local.require_one_file(image)
    return _upload(local, image, reference, session, progress)


def require_destination(destination: str, session: Session) -> Reference:
    """Return the reference of an oras:// destination, or raise an error if nothing can be pushed there."""
    reference = parse_reference(destination)
    if not destination.strip().lower().startswith("oras://") or reference.digest:
        raise SifmanError(
            "a SIF is pushed to oras://REGISTRY/NAME:TAG",
            f"oras://{reference.repository}:TAG",
            code="invalid-destination",
        )
    require_online(session.settings, f"{reference.host} must be reached")
    return reference


def _upload(local: LocalImage, image: str, reference: Reference, session: Session, progress: Progress) -> Reference:
    if not local.facts.architecture:
        raise SifmanError(
            f"{image} is not a SIF, which is all that a registry takes this way", "sifman build", code="not-a-sif"
        )
    # With this annotation, `check` can judge the image without downloading it.
    facts = {"architecture": local.facts.architecture, "Env": requirement_variables(local.facts.config)}
    with _without_hidden_files(local, image, session) as path:
        with wrap_os_error(f"read {path}"), open(path, "rb") as file:
            size = path.stat().st_size
            digest = f"sha256:{sha256_of(file, 0, size)}"
        logger.info("pushing %s to %s: %s", local.name, reference, format_size(size))
        with closing(Transport(session.settings, session.environ)) as transport:
            manifest = Upload(reference, transport).sif(path, digest, {FACTS_ANNOTATION: json.dumps(facts)}, progress)
    if local.stored and local.stored.store is session.stores.writable:
        with ignoring(StoreError):  # it only spares a later pull the download
            local.stored.store.record_index(digest, str(session.platform), local.stored.record.digest)
    return reference.at(manifest)


@contextmanager
def _without_hidden_files(image: LocalImage, name: str, session: Session) -> Iterator[Path]:
    """Yield the image's own file, or a temporary copy without the files that its upper layers deleted."""
    path = image.container.path
    if not must_be_rewritten(image):
        yield path
        return
    store = session.stores.privacy.destination_for(private=True)
    with workspace(store.disk, private=True) as folder:
        store.require_space(f"pushing {name}", peak=path.stat().st_size, final=0)
        with open(folder / "copy.sif", "x+b") as copy:
            export(path, copy)
        yield folder / "copy.sif"
