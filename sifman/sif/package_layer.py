"""Writing a package layer: a SIF with one segment for each package, so that the next one can borrow most of them."""

from __future__ import annotations

import os
import uuid
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from sifman.base.oci import OciImage
from sifman.base.threads import Pool
from sifman.sif.assembly import Checksums, SifParts, assemble, merged_tree
from sifman.sif.derive import definition_and_config
from sifman.sif.folders import EntriesWithContent, read_file, read_folder
from sifman.sif.segments import PackOptions, Segment, pack_entries
from sifman.sif.sif_format import SifHeader


@dataclass(frozen=True)
class LayerFiles:
    """An installed environment in a scratch folder. It lacks the packages whose segments are borrowed."""

    folder: Path
    prefix: str
    """Where that folder lies in the image."""
    packages: Mapping[str, Collection[str]]
    """The files of each package, relative to the folder, keyed by the name of its segment."""


def write_package_layer(
    output: BinaryIO, image: OciImage, files: LayerFiles, scratch: Path, packing: PackOptions
) -> Checksums:
    """Write the files and the segments in `packing.reused` to `output` as a SIF, and return its checksums."""
    segments = list(packing.reused.values())
    with Pool(packing.threads) as pool:

        def pack(entries: EntriesWithContent) -> Segment:
            return pack_entries(entries, scratch / f"package-{len(segments)}.run", pool, packing)

        for name, paths in files.packages.items():
            entries = (read_file(files.folder / path, f"{files.prefix}/{path}") for path in sorted(paths))
            segments.append(replace(pack(entries), layer=name))
        packed = {os.fsencode(files.folder / path) for paths in files.packages.values() for path in paths}
        segments.append(pack(read_folder(files.folder, files.prefix, without=packed)))

        order = list(range(len(segments)))
        parts = SifParts(
            header=SifHeader(architecture=image.platform.architecture, uuid=uuid.uuid4().bytes, created=image.created),
            objects=definition_and_config(image),
            segments=segments,
            order=order,
            tree=merged_tree(segments, order),
            deflate=packing.deflate,
        )
        return assemble(output, parts, pool, drop_hidden_from=None)
