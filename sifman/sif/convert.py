"""Converting an image's layers to a SIF, without unpacking a single file."""

from __future__ import annotations

import uuid
from collections.abc import Container, Sequence
from contextlib import closing
from pathlib import Path
from typing import BinaryIO

from sifman.base.errors import SifmanError
from sifman.base.files import private_opener
from sifman.base.oci import Layer, OciImage, Progress, short_digest
from sifman.base.threads import Pool
from sifman.sif import compression
from sifman.sif.assembly import Checksums, SifParts, assemble, segments_start
from sifman.sif.layers import LayerReader, pack_layers
from sifman.sif.segments import PackOptions, Segment, in_blocks, pack_entries
from sifman.sif.sif_format import SifHeader
from sifman.sif.singularity_metadata import SingularityMetadata
from sifman.sif.tree import Tree
from sifman.sif.writer import SifWriter

_DEFAULT_PACKING = PackOptions()

# About how large a segment is, as a multiple of its layer's download.
_GZIP_GROWTH = 1.1
_ZSTD_GROWTH = 1.2
_PLAIN_TAR_GROWTH = 0.4
_OVERHEAD_BYTES = 64 << 10


def space_needed(image: OciImage, reused: Container[str]) -> tuple[int, int]:
    """Return estimates of the SIF's size, and of the most that is on disk at once during the conversion.

    That peak is reached if segments must wait for their places, or be rewritten. `reused` has the digests of the
    layers that are copied from other SIFs.
    """
    sizes = {layer.digest: _estimated_segment_size(layer) for layer in image.layers}
    final = int(sum(sizes.values())) + _OVERHEAD_BYTES
    peak = final + int(sum(size for digest, size in sizes.items() if digest not in reused))
    return final, peak


def _estimated_segment_size(layer: Layer) -> float:
    if layer.media_type.endswith("gzip"):
        return layer.size * _GZIP_GROWTH
    if layer.media_type.endswith("zstd"):
        return layer.size * _ZSTD_GROWTH
    return layer.size * _PLAIN_TAR_GROWTH


def convert(
    image: OciImage, read_layer: LayerReader, file: Path, progress: Progress, packing: PackOptions = _DEFAULT_PACKING
) -> Checksums:
    """Write the image as a SIF to a new `file`, and return its checksums.

    The file must lie in a scratch folder, because segments are written beside it too.
    """
    compression.log_fallback()
    metadata = SingularityMetadata.of(image)
    objects = metadata.objects()
    start, threads = segments_start(objects), packing.threads
    with Pool(threads) as pool, _create(file) as output, closing(SifWriter(output, start, threads)) as sif:
        segments = pack_layers(image.unique_layers, read_layer, sif, pool, progress, packing)
        tree, order = _merge_layers(image, segments)

        metadata_segment = pack_entries(in_blocks(metadata.entries(tree)), file.with_suffix(".metadata"), pool, packing)
        tree.apply(metadata_segment.listing.entries, len(segments))
        parts = SifParts(
            header=_header_of(image),
            objects=objects,
            segments=[*segments, metadata_segment],
            order=[*order, len(segments)],
            tree=tree,
            deflate=packing.deflate,
        )
        if not parts.is_wasteful:
            checksums = assemble(output, parts, pool, drop_hidden_from=None)  # while the reused segments arrive
            sif.finish_copies()
            return checksums

        sif.finish_copies()
        smaller_file = file.with_suffix(".smaller")
        with _create(smaller_file) as smaller_output:
            checksums = assemble(smaller_output, parts, pool, drop_hidden_from=0)
    smaller_file.replace(file)
    return checksums


def _merge_layers(image: OciImage, segments: Sequence[Segment]) -> tuple[Tree, list[int]]:
    """Return the tree of the image's files, and the numbers of the segments in the order in which they apply."""
    numbers = {layer.digest: number for number, layer in enumerate(image.unique_layers)}
    order = [numbers[layer.digest] for layer in image.layers]
    tree = Tree()
    for layer, number in zip(image.layers, order):
        try:
            tree.apply(segments[number].listing.entries, number)
        except SifmanError as error:
            raise SifmanError(f"layer {short_digest(layer.digest)} is invalid: {error}", code=error.code) from error
    return tree, order


def _header_of(image: OciImage) -> SifHeader:
    """Return a header that depends on the image alone, so that each conversion gives the same bytes."""
    return SifHeader(
        architecture=image.platform.architecture,
        uuid=uuid.uuid5(uuid.NAMESPACE_URL, image.origin).bytes,
        created=image.created,
    )


def _create(file: Path) -> BinaryIO:
    return open(file, "x+b", opener=private_opener)
