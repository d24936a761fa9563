"""Packing an image's layers into segments, several at a time: bytes -> inflate -> tar entries -> blocks -> deflate."""

from __future__ import annotations

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Executor
from contextlib import closing, nullcontext

from sifman.base.errors import CorruptBlobError
from sifman.base.log import logger
from sifman.base.oci import Layer, Progress, short_digest
from sifman.base.threads import start_thread
from sifman.sif.layer_stream import ImageTally, LayerStream
from sifman.sif.listing import BLOCK_SIZE, Entry
from sifman.sif.resume import keep_for_resume, resumed_segment
from sifman.sif.segments import PackOptions, Segment, SegmentWriter
from sifman.sif.tar import DamagedTarError, read_tar
from sifman.sif.writer import SegmentSpool, SifWriter

LayerReader = Callable[[Layer], Generator[bytes, None, None]]
"""Yields a layer's bytes as they are stored, and raises an error before their end if they do not match its digest."""

_LAYERS_AT_ONCE = 4
_LARGE_LAYER_BYTES = 16 << 20
_ENTRIES_COUNTED_AT_ONCE = 256
_PROGRESS_SECONDS = 0.1
_STOP_SECONDS = 1


def pack_layers(
    layers: Sequence[Layer],
    read_layer: LayerReader,
    sif: SifWriter,
    pool: Executor,
    progress: Progress,
    packing: PackOptions,
) -> list[Segment]:
    """Write one segment for each layer into `sif`, and return them in order.

    `progress` is called in the caller's thread. Reused segments may still be on their way: see `SifWriter.place`.
    """
    return _LayerPacker(layers, read_layer, sif, pool, packing).pack_all(progress)


class _LayerPacker:
    """The packing of one image. Workers pack the layers, and the caller's thread places the segments in order."""

    def __init__(
        self, layers: Sequence[Layer], read_layer: LayerReader, sif: SifWriter, pool: Executor, packing: PackOptions
    ) -> None:
        self._layers = layers
        self._read_layer = read_layer
        self._sif = sif
        self._pool = pool
        self._packing = packing
        self._folder = sif.file.parent
        self._waiting = deque(number for number, layer in enumerate(layers) if layer.digest not in packing.reused)
        self._download_bytes = sum(layers[number].size for number in self._waiting)
        self._tally = ImageTally(self._download_bytes)
        # One layer keeps two threads busy. More of the large ones at once would only reach the disk later.
        self._large_layer_slots = threading.Semaphore(max(packing.threads // 2, 1))
        self._results: queue.SimpleQueue[tuple[int, Segment] | BaseException] = queue.SimpleQueue()
        self._finished: dict[int, Segment] = {}
        self._workers: list[threading.Thread] = []

    # In the caller's thread.

    def pack_all(self, progress: Progress) -> list[Segment]:
        """Return the segment of each layer, as it lies in the SIF."""
        self._take_reused_segments()
        placed: list[Segment] = []
        try:
            self._start_workers()
            while len(placed) < len(self._layers):
                progress(self._tally.received_bytes, self._download_bytes)
                if len(placed) in self._finished:
                    placed.append(self._place(len(placed)))
                else:
                    self._sif.start_writing()
                    self._wait_for_a_result()
        finally:
            self._stop_workers()
        progress(self._download_bytes, self._download_bytes)
        return placed

    def _take_reused_segments(self) -> None:
        for number, layer in enumerate(self._layers):
            if segment := self._packing.reused.get(layer.digest):
                _log_segment(layer, f"reused from {segment.file}", segment)
                self._tally.add(entries=segment.listing.entries)
                self._sif.set_size(number, segment.listing.size)
                self._finished[number] = segment

    def _start_workers(self) -> None:
        for _ in range(min(len(self._waiting), _LAYERS_AT_ONCE)):
            if worker := start_thread(self._pack_waiting_layers):
                self._workers.append(worker)
        if not self._workers:  # no layer waits, or a limit leaves no room for a thread
            self._pack_waiting_layers()

    def _wait_for_a_result(self) -> None:
        """Take a worker's finished segment, or raise its error. Give up when it is time to report progress."""
        try:
            result = self._results.get(timeout=_PROGRESS_SECONDS)
        except queue.Empty:
            return
        if isinstance(result, BaseException):
            raise result
        number, segment = result
        self._finished[number] = segment

    def _place(self, number: int) -> Segment:
        segment = self._finished[number]
        placed = self._sif.place(segment, number)
        if not segment.is_borrowed and segment.file != self._sif.file:  # the SIF has a copy now, so free its room
            segment.file.unlink()
            keep_for_resume(placed, self._folder, self._layers[number], self._packing.deflate)
        return placed

    def _stop_workers(self) -> None:
        self._tally.is_abandoned = True
        deadline = time.monotonic() + _STOP_SECONDS
        for worker in self._workers:
            if worker.is_alive():
                worker.join(max(deadline - time.monotonic(), 0))

    # In a worker's thread.

    def _pack_waiting_layers(self) -> None:
        while not self._tally.is_abandoned:
            try:
                number = self._waiting.popleft()
            except IndexError:
                return
            is_large = self._layers[number].size > _LARGE_LAYER_BYTES
            try:
                with self._large_layer_slots if is_large else nullcontext():
                    self._results.put((number, self._resume_or_pack(number)))
            except BaseException as error:
                self._results.put(error)
                return

    def _resume_or_pack(self, number: int) -> Segment:
        layer = self._layers[number]
        segment = resumed_segment(self._folder, layer, self._packing.deflate)
        if segment:
            _log_segment(layer, "resumed from an earlier pull", segment)
            self._tally.add(received=layer.size, entries=segment.listing.entries)
        else:
            segment = self._pack(layer, number)
            keep_for_resume(segment, self._folder, layer, self._packing.deflate)
        self._sif.set_size(number, segment.listing.size)
        return segment

    def _pack(self, layer: Layer, number: int) -> Segment:
        logger.debug("layer %s: started, %d bytes to read", short_digest(layer.digest), layer.size)
        began = time.monotonic()
        with closing(SegmentSpool(self._sif, number)) as spool:
            writer = SegmentWriter(spool, self._pool, self._packing.deflate)
            _add_entries(layer, self._read_layer, writer, self._tally)
            listing, sums = writer.finish()
        segment = Segment(layer=layer.digest, listing=listing, sums=sums, file=spool.file, offset=spool.offset)
        _log_segment(layer, f"finished in {time.monotonic() - began:.1f} s", segment)
        return segment


def _add_entries(layer: Layer, read_layer: LayerReader, writer: SegmentWriter, tally: ImageTally) -> None:
    """Stream all of a layer's entries into the writer, and verify the layer."""
    uncounted: list[Entry] = []
    with closing(LayerStream(layer, read_layer(layer), tally)) as stream:
        try:
            for entry, content in read_tar(stream):
                # Counting takes a lock, so small files are counted in batches. A large one counts before it is read.
                uncounted.append(entry)
                if entry.size >= BLOCK_SIZE or len(uncounted) == _ENTRIES_COUNTED_AT_ONCE:
                    tally.add(entries=uncounted)
                    uncounted = []
                writer.add(entry, content)
            tally.add(entries=uncounted)
            stream.verify()
        except DamagedTarError as error:
            raise CorruptBlobError(f"layer {short_digest(layer.digest)} is damaged: {error}", layer.digest) from error


def _log_segment(layer: Layer, event: str, segment: Segment) -> None:
    logger.debug(
        "layer %s: %s; its %d bytes are a segment of %d bytes with %d entries",
        short_digest(layer.digest),
        event,
        layer.size,
        segment.listing.size,
        len(segment.listing.entries),
    )
