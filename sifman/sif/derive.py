"""A built image: a folder on disk, as one new layer over a base or over nothing."""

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
from sifman.sif import sif_format
from sifman.sif.assembly import Checksums, Parts, assemble
from sifman.sif.folders import read_folder
from sifman.sif.listing import Entry, EntryType
from sifman.sif.segments import Packing, pack_entries
from sifman.sif.singularity_metadata import SingularityMetadata, in_blocks
from sifman.sif.tree import Tree


@dataclass(frozen=True)
class Changes:
    folder: Path
    place: str = "/"
    under: Parts | Path | None = None
    """The base: its runs, or an unpacked copy."""
    removed: Sequence[str] = ()
    scripts: Mapping[str, str] = field(default_factory=dict)
    definition: str = ""


def derive(
    output: BinaryIO, source: OciImage, changes: Changes, work: Path, packing: Packing, *, scaffold: bool
) -> Checksums:
    """With `scaffold`, /.singularity.d is written anew from the configuration. Else the image has its own."""
    under = changes.under if isinstance(changes.under, Parts) else None
    runs, order = (list(under.runs), list(under.order)) if under else ([], [])
    if under and scaffold:  # its last run is the old one
        del runs[-1], order[-1]
    tree = Tree()
    for number in order:
        tree.apply(runs[number].listing.entries, number)

    with Pool(packing.threads) as pool:

        def add(entries: Iterator[tuple[Entry, Iterator[bytes]]]) -> None:
            order.append(len(runs))
            runs.append(pack_entries(entries, work / f"built-{len(runs)}.run", pool, packing))
            tree.apply(runs[-1].listing.entries, order[-1])

        if isinstance(changes.under, Path):
            add(read_folder(changes.under, "/"))
        if changes.removed:
            marks = (os.path.join(os.path.dirname(path), f".wh.{os.path.basename(path)}") for path in changes.removed)
            add((Entry(os.fsencode(mark), EntryType.FILE, 0, 0), iter(())) for mark in marks)
        # A folder that is there already may be a link, such as a virtual environment's lib64.
        entries = read_folder(changes.folder, changes.place)
        add(item for item in entries if item[0].kind is not EntryType.FOLDER or not tree.find(item[0].path))
        texts = ((os.fsencode(path), os.fsencode(text)) for path, text in changes.scripts.items())
        add(
            in_blocks(
                (Entry(path, EntryType.FILE, 0o755, source.created, size=len(data)), data) for path, data in texts
            )
        )
        objects = [
            (sif_format.DEFINITION, "", os.fsencode(changes.definition or "bootstrap: scratch\n")),
            (sif_format.JSON, sif_format.OCI_CONFIG, json.dumps(source.config.fields).encode()),
        ]
        if scaffold:
            made = SingularityMetadata.of(source)
            add(in_blocks(made.entries(tree)))
            objects = made.objects()
        header = sif_format.Sif(source.platform.architecture, uuid.uuid4().bytes, source.created, ())

        parts = Parts(header, objects, runs, order, tree, packing.deflate)
        return assemble(output, parts, pool, drop=parts.is_wasteful)
