"""Publishing an image as a SIF in a registry."""

from __future__ import annotations

import json
from contextlib import ExitStack, closing

from sifman.base import log
from sifman.base.errors import SifmanError, explained
from sifman.base.files import sha256_of
from sifman.base.oci import Progress
from sifman.base.reference import Reference, parse_reference
from sifman.base.text import in_units
from sifman.gpu.requirements import telling_variables
from sifman.images.pinning import pin
from sifman.images.resolve import Scene
from sifman.registry.access import require_online
from sifman.registry.manifests import FACTS
from sifman.registry.transport import Transport
from sifman.registry.upload import Upload
from sifman.sif.assembly import export
from sifman.store.workspaces import workspace


def push(image: str, destination: str, *, platform: str | None, progress: Progress) -> Reference:
    """Returns where it is, pinned by digest."""
    scene, reference = Scene.load(platform), parse_reference(destination)
    if not destination.strip().lower().startswith("oras://") or reference.digest:
        raise SifmanError("a SIF is pushed to oras://REGISTRY/NAME:TAG", f"oras://{reference.repository}:TAG")
    require_online(scene.settings, f"{reference.host} must be reached")
    pinned = pin(image, scene, progress, vet=lambda subject, scene: None)
    path, subject = pinned.target.path, pinned.subject
    if not subject.architecture:
        raise SifmanError(f"{image} is not a SIF, which is all that a registry takes this way", "sifman build")
    with ExitStack() as stack:
        if pinned.has_hidden_files:
            store = scene.stores.private
            copy = stack.enter_context(workspace(store.disk, private=True)) / "copy.sif"
            store.require_space(f"pushing {image}", peak=path.stat().st_size, final=0)
            with open(copy, "x+b") as output:
                export(path, output)
            path = copy
        with explained(f"read {path}"), open(path, "rb") as file:
            digest = f"sha256:{sha256_of(file, 0, path.stat().st_size)}"
        # So that `check` can judge it without the download.
        facts = {"architecture": subject.architecture, "Env": telling_variables(subject.config)}
        log.info("pushing %s to %s: %s", pinned.name, reference, in_units(path.stat().st_size))
        transport = stack.enter_context(closing(Transport(scene.settings)))
        return reference.at(Upload(reference, transport).sif(path, digest, {FACTS: json.dumps(facts)}, progress))
