"""Writing a built image: a folder on disk becomes a new layer, over a base image or over nothing."""

from __future__ import annotations

import json
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from sifman.base.oci import OciImage
from sifman.base.threads import Pool
from sifman.sif import compression, sif_format
from sifman.sif.assembly import Checksums, SifParts, assemble, merged_tree
from sifman.sif.folders import EntriesWithContent, read_folder, whiteouts
from sifman.sif.listing import Entry, EntryType
from sifman.sif.segments import PackOptions, Segment, in_blocks, pack_entries
from sifman.sif.sif_format import SifHeader, SifObject
from sifman.sif.singularity_metadata import SingularityMetadata
from sifman.sif.tree import Tree


@dataclass(frozen=True)
class Changes:
    """What a build has made, and the base that it goes on top of."""

    folder: Path | None = None
    """The folder that holds the new files, unless they are all in `borrowed`."""
    path_in_image: str = "/"
    """Where that folder lies in the image."""
    base: SifParts | Segment | Path | None = None
    """The base, if there is one: the parts of its SIF, one segment with all of its files, or a sandbox."""
    borrowed: Sequence[Segment] = ()
    """Finished segments of another SIF or of the build cache, which go between the base and the folder."""
    removed: Sequence[str] = ()
    """The paths in the base that the build has deleted."""
    scripts: Mapping[str, str] = field(default_factory=dict)
    """The texts of executable files to add, keyed by their paths in the image."""
    definition: str = ""
    """The text of the definition file, if the image was built from one."""


def derive(
    output: BinaryIO,
    image: OciImage,
    changes: Changes,
    scratch: Path,
    packing: PackOptions,
    *,
    write_metadata: bool,
    leaves_store: bool = False,
) -> Checksums:
    """Write the base and the changes to `output` as a SIF, and return its checksums.

    With `write_metadata`, the Singularity metadata in /.singularity.d is written anew from the image's configuration.
    Without it, the image keeps its own. New segments are written to the folder `scratch` first. A SIF that
    `leaves_store` keeps nothing of the files that its upper layers hide.
    """
    compression.log_fallback()
    segments: list[Segment] = []
    order: list[int] = []
    if isinstance(changes.base, SifParts):
        segments += changes.base.segments
        order += changes.base.order
        if write_metadata:  # the base's last segment is its old metadata
            del segments[-1], order[-1]
    elif isinstance(changes.base, Segment):
        segments, order = [changes.base], [0]
    tree = merged_tree(segments, order)
    base_count = len(segments)

    with Pool(packing.threads) as pool:

        def add_finished(segment: Segment) -> None:
            tree.apply(segment.listing.entries, len(segments))
            order.append(len(segments))
            segments.append(segment)

        def add_segment(entries: EntriesWithContent) -> None:
            add_finished(pack_entries(entries, scratch / f"built-{len(segments)}.run", pool, packing))

        if isinstance(changes.base, Path):
            add_segment(read_folder(changes.base, "/"))
        for segment in changes.borrowed:
            add_finished(segment)
        if changes.removed:
            add_segment(whiteouts(map(os.fsencode, changes.removed)))
        if changes.folder:
            add_segment(_new_files(changes.folder, changes.path_in_image, tree))
        add_segment(in_blocks(_script_files(changes.scripts, image.created)))
        if write_metadata:
            metadata = SingularityMetadata.of(image)
            add_segment(in_blocks(metadata.entries(tree)))
            objects = metadata.objects()
        else:
            objects = definition_and_config(image, changes.definition)

        parts = SifParts(
            header=SifHeader(architecture=image.platform.architecture, uuid=uuid.uuid4().bytes, created=image.created),
            objects=objects,
            segments=segments,
            order=order,
            tree=tree,
            deflate=packing.deflate,
        )
        # What one step has written and a later one has deleted may be a key, so it never stays in the image.
        first_to_drop = 0 if leaves_store or parts.is_wasteful else base_count
        return assemble(output, parts, pool, drop_hidden_from=first_to_drop)


def _new_files(folder: Path, path_in_image: str, base: Tree) -> EntriesWithContent:
    for entry, content in read_folder(folder, path_in_image):
        # A folder that is there already may be a link, such as a virtual environment's lib64, and must stay one.
        if entry.kind is not EntryType.FOLDER or not base.find(entry.path):
            yield entry, content


def _script_files(scripts: Mapping[str, str], mtime: int) -> Iterator[tuple[Entry, bytes]]:
    for path, text in scripts.items():
        data = os.fsencode(text)
        yield Entry(path=os.fsencode(path), kind=EntryType.FILE, mode=0o755, mtime=mtime, size=len(data)), data


def definition_and_config(image: OciImage, definition: str = "") -> list[SifObject]:
    """Return the SIF objects of an image that has Singularity metadata of its own, or needs none."""
    definition = definition or "bootstrap: scratch\n"
    return [
        SifObject(type=sif_format.DEFINITION, name="", content=os.fsencode(definition)),
        SifObject(type=sif_format.JSON, name=sif_format.OCI_CONFIG, content=json.dumps(image.config.fields).encode()),
    ]
