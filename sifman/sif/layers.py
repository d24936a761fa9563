"""Layers to runs, several at a time: bytes -> inflate -> tar entries -> blocks -> deflate."""

from __future__ import annotations

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Executor
from contextlib import closing, nullcontext

from sifman.base.errors import CorruptBlobError
from sifman.base.oci import Layer, Progress, short_digest
from sifman.base.threads import start_thread
from sifman.sif.layer_stream import Tally, TarStream
from sifman.sif.listing import BLOCK_SIZE, Entry
from sifman.sif.resume import seal, unseal
from sifman.sif.segments import Packing, Segment, SegmentWriter
from sifman.sif.tar import DamagedTarError, read_tar
from sifman.sif.writer import SifWriter, Spool

LayerReader = Callable[[Layer], Generator[bytes, None, None]]
"""Gives a layer's bytes as stored, and raises before their end if they do not match its digest."""

_LAYERS_AT_ONCE = 4
_LARGE = 16 << 20
_UNCOUNTED = 256


def pack_layers(
    layers: Sequence[Layer], read: LayerReader, draft: SifWriter, pool: Executor, progress: Progress, packing: Packing
) -> list[Segment]:
    """One run in `draft` for each layer. `progress` is called in the caller's thread."""
    folder, reused = draft.file.parent, packing.reused
    finished = {number: reused[layer.digest] for number, layer in enumerate(layers) if layer.digest in reused}
    waiting = deque((number, layer) for number, layer in enumerate(layers) if number not in finished)
    total = sum(layer.size for _, layer in waiting)
    tally = Tally(total)
    for number, run in finished.items():
        tally.add(entries=run.listing.entries)
        draft.sizes[number] = run.listing.size
    # One layer keeps two threads busy. More of the large ones at once would only reach the disk later.
    large = threading.Semaphore(max(packing.threads // 2, 1))
    results: queue.SimpleQueue[tuple[int, Segment] | BaseException] = queue.SimpleQueue()

    def pack(number: int, layer: Layer) -> Segment:
        if run := unseal(folder, layer, packing.deflate):
            tally.add(received=layer.size, entries=run.listing.entries)
        else:
            with closing(Spool(draft, number)) as spool:
                writer = SegmentWriter(spool, pool, packing.deflate)
                _unpack(layer, read, writer, tally)
                listing, sha256 = writer.finish()
            run = Segment(layer.digest, listing, sha256, spool.file, spool.offset)
            seal(run, folder, layer, packing.deflate)
        draft.sizes[number] = run.listing.size
        return run

    def work() -> None:
        while not tally.abandoned:
            try:
                number, layer = waiting.popleft()
            except IndexError:
                return
            try:
                with large if layer.size > _LARGE else nullcontext():
                    results.put((number, pack(number, layer)))
            except BaseException as error:
                results.put(error)
                return

    workers: list[threading.Thread] = []
    placed: list[Segment] = []
    try:
        for _ in range(min(len(waiting), _LAYERS_AT_ONCE)):
            workers += filter(None, [start_thread(work)])
        if not workers:
            work()
        while (number := len(placed)) < len(layers):
            progress(tally.received, total)
            if number in finished:
                run = finished[number]
                placed.append(draft.place(run, number, pool))
                if not run.is_borrowed and run.file != draft.file:  # the draft has it now, so free its room
                    run.file.unlink()
                    seal(placed[-1], folder, layers[number], packing.deflate)
                continue
            draft.start_writing()
            try:
                result = results.get(timeout=0.1)
            except queue.Empty:
                continue
            if isinstance(result, BaseException):
                raise result
            finished[result[0]] = result[1]
    finally:
        tally.abandoned = True
        deadline = time.monotonic() + 1
        for worker in workers:
            if worker.is_alive():
                worker.join(max(deadline - time.monotonic(), 0))
    progress(total, total)
    return placed


def _unpack(layer: Layer, read: LayerReader, writer: SegmentWriter, tally: Tally) -> None:
    uncounted: list[Entry] = []
    with closing(TarStream(read(layer), layer.diff_id, tally)) as stream:
        try:
            for entry, content in read_tar(stream):
                uncounted.append(entry)
                if entry.size >= BLOCK_SIZE or len(uncounted) == _UNCOUNTED:
                    tally.add(entries=uncounted)
                    uncounted = []
                writer.add(entry, content)
            tally.add(entries=uncounted)
            stream.check()
        except DamagedTarError as error:
            raise CorruptBlobError(f"layer {short_digest(layer.digest)} is damaged: {error}", layer.digest) from error
