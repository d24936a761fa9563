"""An image's layers to a SIF, without unpacking a file."""

from __future__ import annotations

import uuid
from collections.abc import Container
from pathlib import Path
from typing import BinaryIO

from sifman.base.errors import SifmanError
from sifman.base.files import private_opener
from sifman.base.oci import OciImage, Progress, short_digest
from sifman.base.threads import Pool
from sifman.sif.assembly import Checksums, Parts, assemble, segments_start
from sifman.sif.layers import LayerReader, pack_layers
from sifman.sif.segments import Packing, pack_entries
from sifman.sif.sif_format import Sif
from sifman.sif.singularity_metadata import SingularityMetadata, in_blocks
from sifman.sif.tree import Tree
from sifman.sif.writer import SifWriter

_DEFAULT = Packing()


def space_needed(source: OciImage, reused: Container[str]) -> tuple[int, int]:
    """The SIF's size, and the most that is on disk at once. That is reached if runs must wait, or be rewritten."""

    def run_size(size: int, media_type: str) -> float:
        return size * (1.1 if media_type.endswith("gzip") else 1.2 if media_type.endswith("zstd") else 0.4)

    sizes = {layer.digest: run_size(layer.size, layer.media_type) for layer in source.layers}
    final = int(sum(sizes.values())) + (64 << 10)
    return final, final + int(sum(size for digest, size in sizes.items() if digest not in reused))


def convert(
    source: OciImage, read: LayerReader, file: Path, progress: Progress, packing: Packing = _DEFAULT
) -> Checksums:
    """Write `source` to a new `file`. That lies in a scratch folder, which also takes the runs."""
    scaffold = SingularityMetadata.of(source)
    layers = source.unique_layers
    with Pool(packing.threads) as pool, _new(file) as output:
        runs = pack_layers(layers, read, SifWriter(output, segments_start(scaffold.objects())), pool, progress, packing)
        numbers = {layer.digest: number for number, layer in enumerate(layers)}
        order = [numbers[layer.digest] for layer in source.layers]
        tree = Tree()
        for layer, number in zip(source.layers, order):
            try:
                tree.apply(runs[number].listing.entries, number)
            except SifmanError as error:
                raise SifmanError(f"layer {short_digest(layer.digest)} is invalid: {error}", code=error.code) from error

        order.append(len(runs))
        runs.append(pack_entries(in_blocks(scaffold.entries(tree)), file.with_suffix(".scaffold"), pool, packing))
        tree.apply(runs[-1].listing.entries, order[-1])
        identity = uuid.uuid5(uuid.NAMESPACE_URL, source.origin).bytes
        header = Sif(source.platform.architecture, identity, source.created, ())
        parts = Parts(header, scaffold.objects(), runs, order, tree, packing.deflate)
        if not parts.is_wasteful:
            return assemble(output, parts, pool, drop=False)
        with _new(smaller := file.with_suffix(".smaller")) as copy:
            checksums = assemble(copy, parts, pool, drop=True)
    smaller.replace(file)
    return checksums


def _new(file: Path) -> BinaryIO:
    return open(file, "x+b", opener=private_opener)
