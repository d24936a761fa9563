"""Publishing an image as a SIF in a registry."""

from __future__ import annotations

import json
from contextlib import ExitStack, closing

from sifman.base import log
from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.files import sha256_of
from sifman.base.oci import Progress
from sifman.base.reference import Reference, parse_reference
from sifman.base.text import format_size
from sifman.gpu.requirements import requirement_variables
from sifman.images.pinning import pin
from sifman.images.resolve import Session
from sifman.registry.access import require_online
from sifman.registry.manifests import FACTS
from sifman.registry.transport import Transport
from sifman.registry.upload import Upload
from sifman.sif.assembly import export
from sifman.store.workspaces import workspace


def push(image: str, destination: str, *, platform: str | None, progress: Progress) -> Reference:
    """Returns where it is, pinned by digest."""
    session, reference = Session.load(platform), parse_reference(destination)
    if not destination.strip().lower().startswith("oras://") or reference.digest:
        raise SifmanError("a SIF is pushed to oras://REGISTRY/NAME:TAG", f"oras://{reference.repository}:TAG")
    require_online(session.settings, f"{reference.host} must be reached")
    pinned = pin(image, session, progress, vet=lambda facts, session: None)
    path, facts = pinned.target.path, pinned.facts
    if not facts.architecture:
        raise SifmanError(f"{image} is not a SIF, which is all that a registry takes this way", "sifman build")
    with ExitStack() as stack:
        if pinned.has_hidden_files:
            store = session.stores.private
            copy = stack.enter_context(workspace(store.disk, private=True)) / "copy.sif"
            store.require_space(f"pushing {image}", peak=path.stat().st_size, final=0)
            with open(copy, "x+b") as output:
                export(path, output)
            path = copy
        with wrap_os_error(f"read {path}"), open(path, "rb") as file:
            digest = f"sha256:{sha256_of(file, 0, path.stat().st_size)}"
        # So that `check` can judge it without the download.
        noted = {"architecture": facts.architecture, "Env": requirement_variables(facts.config)}
        log.info("pushing %s to %s: %s", pinned.name, reference, format_size(path.stat().st_size))
        transport = stack.enter_context(closing(Transport(session.settings)))
        return reference.at(Upload(reference, transport).sif(path, digest, {FACTS: json.dumps(noted)}, progress))
