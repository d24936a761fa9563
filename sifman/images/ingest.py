"""Putting an image into a store: converted from its layers, built, or as the file that it already is."""

from __future__ import annotations

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from sifman.base.cpus import usable_cpus
from sifman.base.errors import NotFoundError, wrap_os_error
from sifman.base.files import flush, size_of_files
from sifman.base.log import ignoring, logger
from sifman.base.oci import ImageConfig, OciImage, Progress, SifArtifact, digest_of
from sifman.base.platform import Platform
from sifman.base.text import format_count, format_size
from sifman.images.contents import record_new_image
from sifman.images.reuse import stored_segments
from sifman.images.session import Session
from sifman.sif.assembly import Checksums
from sifman.sif.borrowing import DamagedSegmentError
from sifman.sif.compression import DEFLATE, SMALL
from sifman.sif.convert import convert, space_needed
from sifman.sif.derive import Changes, derive
from sifman.sif.layers import LayerReader
from sifman.sif.package_layer import LayerFiles, write_package_layer
from sifman.sif.reader import open_image
from sifman.sif.resume import resume_file_names
from sifman.sif.segments import PackOptions, Segment
from sifman.store.damage import sample_of
from sifman.store.records import BUILT_PREFIX, BuildRecord, ImageRecord
from sifman.store.store import Store, StoredImage
from sifman.store.workspaces import RESUMABLE_SUFFIX, workspace

_CHUNK_BYTES = 1 << 20


def add_converted(
    store: Store,
    image: OciImage,
    read_layer: LayerReader,
    session: Session,
    progress: Progress,
    *,
    name: str,
    origin: str,
    private: bool,
) -> StoredImage:
    """Convert an image's layers to a SIF, and commit it. Layers that a stored image has are not read again."""
    began = time.monotonic()
    packing = packing_for(session)
    damaged_files: set[Path] = set()
    with workspace(store.disk, resume_file_names(image.unique_layers), private=private) as folder:
        while True:
            digests = [layer.digest for layer in image.layers]
            reused = stored_segments(digests, session.stores, packing.deflate, private=private, skip=damaged_files)
            resumed = list(folder.glob(f"*{RESUMABLE_SUFFIX}"))
            final, peak = space_needed(image, reused)
            store.require_space(f"pulling {name}", peak=max(peak - size_of_files(resumed), final), final=final)
            logger.info("pulling %s for %s: %s", name, image.platform, _describe_layers(image, reused, len(resumed)))
            draft = folder / f"draft-{len(damaged_files)}.sif"  # an earlier try's threads may still write to theirs
            try:
                checksums = convert(image, read_layer, draft, progress, replace(packing, reused=reused))
                break
            except DamagedSegmentError as error:
                logger.warning("%s, so nothing is taken from it", error)
                damaged_files.add(error.file)
                draft.unlink()
        with open(draft, "r+b") as sif:
            flush(sif)
            sample = sample_of(sif)
        record = ImageRecord(
            digest=image.digest,
            platform=str(image.platform),
            origin=origin,
            created=image.created,
            checksums=checksums,
            sample=sample,
            converted=True,
            cuda=image.config.cuda,
            private=private,
            layers=[layer.digest for layer in image.unique_layers],
        )
        stored = record_new_image(store.add(draft, record), session)
    logger.info("stored a SIF of %s in %.1f s", format_size(record.size), time.monotonic() - began)
    return stored


def add_built(
    session: Session, image: OciImage, changes: Changes, build: BuildRecord, *, converted: bool, private: bool
) -> StoredImage:
    """Write and commit a built image."""

    def write(sif: BinaryIO, scratch: Path) -> Checksums:
        return derive(sif, image, changes, scratch, packing_for(session), write_metadata=converted)

    return _add_written(session, image, write, converted=converted, private=private, build=build)


def add_package_layer(
    session: Session, image: OciImage, files: LayerFiles, borrowed: Mapping[str, Segment], *, base: str, private: bool
) -> StoredImage:
    """Write and commit the package layer that has these files and segments. `base` is the IMAGE that it goes over."""

    def write(sif: BinaryIO, scratch: Path) -> Checksums:
        return write_package_layer(sif, image, files, scratch, replace(packing_for(session), reused=borrowed))

    layers = [*borrowed, *files.packages]
    return _add_written(session, image, write, converted=False, private=private, layers=layers, base=base)


def _add_written(
    session: Session,
    image: OciImage,
    write: Callable[[BinaryIO, Path], Checksums],
    *,
    converted: bool,
    private: bool,
    layers: Sequence[str] = (),
    base: str = "",
    build: BuildRecord | None = None,
) -> StoredImage:
    """Commit the SIF that `write` makes. The hash of its checksums identifies it, which spares reading it again."""
    store = session.stores.privacy.destination_for(private=private)
    with workspace(store.disk, private=private) as folder:
        draft = folder / "draft.sif"
        with open(draft, "x+b") as sif:
            checksums = write(sif, folder)
            store.require_space("the new image", peak=0, final=sum(size for size, _ in checksums))
            flush(sif)
            sample = sample_of(sif)
        record = ImageRecord(
            digest=digest_of(json.dumps(checksums).encode()),
            platform=str(image.platform),
            origin=BUILT_PREFIX + image.origin.removeprefix(BUILT_PREFIX),
            created=image.created,
            checksums=checksums,
            sample=sample,
            converted=converted,
            cuda=image.config.cuda,
            private=private,
            layers=layers,
            base=base,
            build=build,
        )
        return record_new_image(store.add(draft, record), session)


def add_artifact(
    store: Store,
    artifact: SifArtifact,
    chunks: Iterable[bytes],
    session: Session,
    progress: Progress,
    *,
    name: str,
    origin: str,
    private: bool,
) -> StoredImage:
    """Commit a finished SIF from a registry, under its manifest's digest. One for another platform is refused."""
    logger.info("pulling %s: a SIF of %s", name, format_size(artifact.size))
    with workspace(store.disk, private=private) as folder:
        draft = folder / "draft.sif"
        record = _copy_to_draft(store, draft, chunks, artifact.size, origin, session.platform, progress)
        require_platform(record, session.platform)
        return record_new_image(store.add(draft, replace(record, digest=artifact.digest, private=private)), session)


def link_pushed(
    artifact: OciImage | SifArtifact, session: Session, origin: str, *, private: bool
) -> StoredImage | None:
    """Commit a SIF that was pushed from the writable store as a hard link to its original, if that is possible."""
    if not isinstance(artifact, SifArtifact):
        return None
    store = session.stores.writable
    original = store.image(store.indexed_digest(artifact.blob, str(session.platform)) or artifact.blob)
    # Both names of a file have one mode. An original that others may read is no secret, whatever the registry asks.
    if not original or (original.record.private and not private):
        return None
    record = replace(
        original.record, digest=artifact.digest, origin=origin, stored=int(time.time()), build=original.record.how_built
    )
    with workspace(store.disk, private=record.private) as folder, ignoring(OSError):
        os.link(original.path, folder / "draft.sif")
        logger.info("the store has the SIF of %s already, so it is linked", origin.partition("@")[0])
        return record_new_image(store.add(folder / "draft.sif", record), session)
    return None


def add_file(store: Store, file: Path, session: Session, progress: Progress) -> StoredImage:
    """Commit a copy of an image file, under its own hash. The session's platform counts if the file names none."""
    with wrap_os_error(f"read {file}"):
        size = os.path.getsize(file)
    with workspace(store.disk) as folder:
        draft = folder / "draft.sif"
        record = _copy_to_draft(store, draft, _read_chunks(file), size, str(file), session.platform, progress)
        return record_new_image(store.add(draft, record), session)


def _copy_to_draft(
    store: Store, draft: Path, chunks: Iterable[bytes], size: int, origin: str, platform: Platform, progress: Progress
) -> ImageRecord:
    """Write an image file to `draft`, and return a record in which the file's own hash identifies it."""
    store.require_space(f"storing {origin}", peak=size, final=size)
    sha256 = hashlib.sha256()
    with open(draft, "x+b") as sif:
        for chunk in chunks:
            sif.write(chunk)
            sha256.update(chunk)
            progress(sif.tell(), size)
        flush(sif)
    return record_of_file(draft, sha256.hexdigest(), origin, platform)


def record_of_file(draft: Path, sha256: str, origin: str, platform: Platform, *, private: bool = False) -> ImageRecord:
    """Return the record of an image file that its own hash identifies. `platform` counts if the file names none."""
    with open(draft, "rb") as sif:
        size, sample = os.fstat(sif.fileno()).st_size, sample_of(sif)
    opened = open_image(draft, name=origin)
    return ImageRecord(
        digest=f"sha256:{sha256}",
        platform=str(Platform(opened.architecture) if opened.architecture else platform),
        origin=origin,
        created=0,
        checksums=[(size, sha256)],
        sample=sample,
        converted=False,
        cuda=(opened.config or ImageConfig()).cuda,
        private=private,
    )


def require_platform(record: ImageRecord, platform: Platform) -> None:
    """Raise an error if a finished SIF that has been downloaded is for another platform."""
    if not Platform.read(record.platform).rank_for(platform):
        raise NotFoundError(
            f"{record.origin} is a SIF for {record.platform}, not for {platform}",
            f"--platform {record.platform}",
            code="wrong-platform",
        )


def _read_chunks(file: Path) -> Iterator[bytes]:
    with wrap_os_error(f"read {file}"), open(file, "rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            yield chunk


def packing_for(session: Session) -> PackOptions:
    """Return how to pack layers, by the settings and the CPUs that this process may use."""
    threads = usable_cpus(session.settings.jobs, session.environ)
    logger.debug("packing with %s, for %s", format_count(threads, "thread"), session.settings.compression)
    return PackOptions(threads, SMALL if session.settings.compression == "small" else DEFLATE)


def _describe_layers(image: OciImage, reused: Mapping[str, Segment], resumed: int) -> str:
    """Return, in words, how much there is to download, and how much is spared."""
    new_layers = [layer for layer in image.unique_layers if layer.digest not in reused]
    text = f"{format_size(sum(layer.size for layer in new_layers))} in {format_count(len(new_layers), 'layer')}"
    if resumed:
        text += f", {resumed} of them kept from an earlier pull"
    if reused:
        text += f"; {len(reused)} more from stored images"
    return text
