"""From a registry into the store. Imported only on a miss: the network libraries are slow to load."""

from __future__ import annotations

import time
from contextlib import closing

from sifman.base.files import flush
from sifman.base.oci import Source
from sifman.base.platform import Platform
from sifman.base.reference import Reference
from sifman.base.text import in_units, notes
from sifman.image.convert import convert, space_needed
from sifman.image.layers import LayerReader, Progress
from sifman.registry.client import Repository
from sifman.registry.manifests import resolve
from sifman.registry.transport import Transport
from sifman.store.records import ImageRecord, Pointer
from sifman.store.store import Store, StoredImage


def fetch(
    store: Store, reference: Reference, platform: Platform, pinned: str | None, progress: Progress
) -> StoredImage:
    """Pull and name an image. `pinned` is what the name means already, so that a repair follows no moved tag."""
    with closing(Transport()) as transport:
        repository = Repository(reference, transport)
        source, resolved = resolve(repository, reference.at(pinned) if pinned else reference, platform)
        image = store.image(source.digest) or _convert(
            store, source, str(reference), lambda layer: repository.blob(layer.digest, layer.size), progress
        )
    store.point(str(reference), str(platform), Pointer.now(source.digest, resolved))
    return image


def _convert(store: Store, source: Source, name: str, read: LayerReader, progress: Progress) -> StoredImage:
    began = time.monotonic()
    layers = source.unique_layers
    with store.workspace() as work:
        store.require_space(space_needed(source), f"pulling {name}")
        count = f"{len(layers)} layer{'' if len(layers) == 1 else 's'}"
        download = in_units(sum(layer.size for layer in layers))
        notes.info("pulling %s for %s: %s in %s", name, source.platform, download, count)
        draft = work / "draft.sif"
        with open(draft, "x+b") as output:
            checksums = convert(source, read, output, work, progress)
            flush(output)
        size = sum(size for size, _ in checksums)
        record = ImageRecord(
            source.digest, str(source.platform), source.origin, size, source.created, int(time.time()), checksums
        )
        image = store.add(draft, record)
    notes.info("stored a SIF of %s in %.1f s", in_units(size), time.monotonic() - began)
    return image
