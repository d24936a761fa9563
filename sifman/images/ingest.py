"""Putting an image into a store: converted from its layers, or as the file that it already is."""

from __future__ import annotations

import hashlib
import json
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from sifman.base import log
from sifman.base.cpus import usable_cpus
from sifman.base.errors import NotFoundError, SifmanError, wrap_os_error
from sifman.base.files import append_range, flush, size_of_files
from sifman.base.frozen import replace
from sifman.base.oci import Config, OciImage, Progress, digest_of
from sifman.base.platform import Platform
from sifman.base.settings import Settings
from sifman.base.text import format_count, format_size
from sifman.images.resolve import Session
from sifman.images.reuse import stored_segments
from sifman.sif.compression import DEFLATE, SMALL
from sifman.sif.convert import convert, space_needed
from sifman.sif.derive import Changes, derive
from sifman.sif.layers import LayerReader
from sifman.sif.reader import open_image
from sifman.sif.resume import resume_file_names
from sifman.sif.segments import Packing
from sifman.sif.writer import DamagedSegmentError
from sifman.store.records import BUILT, ImageRecord
from sifman.store.store import Store, StoredImage, sample_of
from sifman.store.workspaces import workspace


def add_converted(
    store: Store,
    source: OciImage,
    name: str,
    origin: str,
    read: LayerReader,
    session: Session,
    progress: Progress,
    *,
    private: bool,
) -> StoredImage:
    began = time.monotonic()
    layers, packing = source.unique_layers, packing_for(session.settings)
    unusable: set[Path] = set()
    with workspace(store.disk, resume_file_names(layers), private=private) as work:
        while True:
            reused = stored_segments(source, session.stores, packing.deflate, private=private, but=unusable)
            kept = list(work.glob("*.run"))
            final, peak = space_needed(source, reused)
            store.require_space(f"pulling {name}", peak=max(peak - size_of_files(kept), final), final=final)
            new = [layer for layer in layers if layer.digest not in reused]
            download = f"{format_size(sum(layer.size for layer in new))} in {format_count(len(new), 'layer')}"
            resumed = f", {len(kept)} of them kept from an earlier pull" if kept else ""
            stored = f"; {len(reused)} more from stored images" if reused else ""
            log.info("pulling %s for %s: %s%s%s", name, source.platform, download, resumed, stored)
            draft = work / f"draft-{len(unusable)}.sif"  # the threads of an earlier try may still write to theirs
            try:
                checksums = convert(source, read, draft, progress, replace(packing, reused=reused))
                break
            except DamagedSegmentError as error:
                log.warning("%s, so nothing is taken from it", error)
                unusable.add(error.file)
                draft.unlink()
        with open(draft, "r+b") as output:
            flush(output)
            sample = sample_of(output)
        facts = (source.digest, str(source.platform), origin, source.created, checksums, sample)
        digests = [layer.digest for layer in layers]
        record = ImageRecord(*facts, converted=True, cuda=source.config.cuda, private=private, layers=digests)
        image = store.add(draft, record)
    log.info("stored a SIF of %s in %.1f s", format_size(record.size), time.monotonic() - began)
    return image


def packing_for(settings: Settings) -> Packing:
    return Packing(usable_cpus(settings.jobs), SMALL if settings.compression == "small" else DEFLATE)


def add_built(session: Session, source: OciImage, changes: Changes, *, converted: bool, private: bool) -> StoredImage:
    """The hash of its checksums identifies it, which spares reading the file again."""
    store = session.stores.writable
    with workspace(store.disk, private=private) as work:
        with open(work / "draft.sif", "x+b") as output:
            checksums = derive(output, source, changes, work, packing_for(session.settings), scaffold=converted)
            store.require_space("the new image", peak=0, final=sum(size for size, _ in checksums))
            flush(output)
            sample = sample_of(output)
        digest, origin = digest_of(json.dumps(checksums).encode()), BUILT + source.origin.removeprefix(BUILT)
        facts = (digest, str(source.platform), origin, source.created, checksums, sample)
        record = ImageRecord(*facts, converted=converted, cuda=source.config.cuda, private=private)
        return store.add(work / "draft.sif", record)


def add_file(
    store: Store,
    chunks: Iterable[bytes],
    size: int,
    origin: str,
    platform: Platform,
    progress: Progress,
    *,
    digest: str | None = None,
    private: bool = False,
) -> StoredImage:
    """Without a `digest`, the file's own hash identifies it, and it may be for any platform."""
    with workspace(store.disk, private=private) as work:
        store.require_space(f"storing {origin}", peak=size, final=size)
        draft, whole = work / "draft.sif", hashlib.sha256()
        with open(draft, "x+b") as output:
            for chunk in chunks:
                output.write(chunk)
                whole.update(chunk)
                progress(output.tell(), size)
            flush(output)
            checksums, sample = [(output.tell(), whole.hexdigest())], sample_of(output)
        try:
            opened = open_image(draft)
        except SifmanError as error:
            raise SifmanError(str(error).replace(str(draft), origin)) from error
        found = Platform(opened.architecture) if opened.architecture else platform
        if digest and not found.rank_for(platform):
            raise NotFoundError(f"{origin} is a SIF for {found}, not for {platform}", f"--platform {found}")
        facts = (digest or f"sha256:{whole.hexdigest()}", str(found), origin, 0, checksums, sample)
        cuda = (opened.config or Config()).cuda
        return store.add(draft, ImageRecord(*facts, converted=False, cuda=cuda, private=private))


def file_chunks(path: Path) -> Iterator[bytes]:
    with wrap_os_error(f"read {path}"), open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            yield chunk


def share(image: StoredImage, store: Store) -> StoredImage:
    """Make an image of the personal store one that all readers of `store` can use."""
    if image.store is store:
        return store.open_up(image) if image.record.private else image
    record = replace(image.record, private=False, stored=int(time.time()))
    log.info("copying %s from %s to %s", record.origin, image.store.root, store.root)
    if damage := image.store.damage(image, thorough=True):
        raise SifmanError(f"{image.path} {damage}", "sifman verify --repair")
    with workspace(store.disk) as work:
        store.require_space(f"storing {record.origin}", peak=record.size, final=record.size)
        with open(image.path, "rb") as source, open(work / "draft.sif", "xb") as output:
            append_range(output, source, 0, os.fstat(source.fileno()).st_size)
            flush(output)
        return store.add(work / "draft.sif", record)
