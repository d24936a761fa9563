"""Layers to runs, several at a time: bytes -> inflate -> tar entries -> blocks -> deflate."""

from __future__ import annotations

import hashlib
import io
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any, BinaryIO, cast

from sifman.base import limits
from sifman.base.errors import SifmanError
from sifman.base.files import private_opener
from sifman.base.oci import Layer, Progress, short_digest
from sifman.base.text import in_units
from sifman.base.threads import read_ahead
from sifman.image.compression import decompressed
from sifman.image.listing import Entry
from sifman.image.placing import Placer
from sifman.image.runs import Packing, Run, RunWriter
from sifman.image.sealed import run_name, seal, unseal
from sifman.image.tar import DamagedError, read_tar

LayerReader = Callable[[Layer], Generator[bytes, None, None]]
"""Gives a layer's bytes as stored, and raises before their end if they do not match its digest."""

_LAYERS_AT_ONCE = 4
_LARGE = 16 << 20
_BUFFER = 1 << 20
_AHEAD = 8


class _AbandonedError(Exception):
    """Another layer failed, or the user gave up."""


class _Tally:
    """What all the layers of an image have added up to."""

    def __init__(self, download: int) -> None:
        self.abandoned = False
        self.received = self.inflated = self.entries = self.content = self.names = 0
        self._most_inflated = min(limits.INFLATED_BYTES + limits.INFLATED_RATIO * download, limits.UNPACKED_BYTES)
        self._lock = threading.Lock()

    def add(self, *, received: int = 0, inflated: int = 0, entries: Sequence[Entry] = ()) -> None:
        with self._lock:
            self.received += received
            self.inflated += inflated
            for entry in entries:
                self.entries += 1
                self.content += entry.size
                self.names += len(entry.path) + len(entry.target)
        if self.abandoned:
            raise _AbandonedError
        if self.entries > limits.ENTRIES:
            raise SifmanError(f"the image is over the limit of {limits.ENTRIES:,} files")
        if self.names > limits.NAME_BYTES:
            raise SifmanError(f"the names of the image's files are over the limit of {in_units(limits.NAME_BYTES)}")
        if self.inflated > self._most_inflated:
            raise SifmanError(f"the image inflates to over the limit of {in_units(self._most_inflated)} for its size")
        if self.content > limits.UNPACKED_BYTES:  # sparse files make this the larger figure
            raise SifmanError(f"the image unpacks to over the limit of {in_units(limits.UNPACKED_BYTES)}")


class _Download(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes], tally: _Tally) -> None:
        self._chunks = chunks
        self._tally = tally
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        filled = 0
        # At least four bytes, because one read must show the format's magic number.
        while filled < min(4, len(buffer)):
            if not self._rest:
                chunk = next(self._chunks, None)
                if chunk is None:
                    break
                self._tally.add(received=len(chunk))
                self._rest = memoryview(chunk)
            size = min(len(buffer) - filled, len(self._rest))
            buffer[filled : filled + size] = self._rest[:size]
            self._rest = self._rest[size:]
            filled += size
        return filled


def _inflated(chunks: Generator[bytes, None, None], tally: _Tally) -> Iterator[bytes]:
    with closing(chunks):
        download = _Download(chunks, tally)
        stream, damage = decompressed(io.BufferedReader(download))
        try:
            while chunk := stream.read(_BUFFER):
                tally.add(inflated=len(chunk))
                yield chunk
        except damage as error:
            raise DamagedError(f"it does not decompress ({error})") from error
        while download.read(_BUFFER):  # its digest is checked at its end
            pass


class _Archive:
    """A layer's tar stream, hashed as it passes."""

    def __init__(self, chunks: Iterator[bytes], algorithm: str) -> None:
        self._chunks = chunks
        self._chunk, self._at = b"", 0
        self.hash = hashlib.new(algorithm)

    def read(self, size: int) -> bytes:
        data = self._chunk[self._at : self._at + size]
        self._at += len(data)
        while len(data) < size and (chunk := next(self._chunks, b"")):
            self.hash.update(chunk)
            self._chunk, self._at = chunk, min(size - len(data), len(chunk))
            data += memoryview(chunk)[: self._at]
        return data


def pack_layers(
    layers: Sequence[Layer],
    read: LayerReader,
    folder: Path,
    pool: Executor,
    progress: Progress,
    packing: Packing,
    placer: Placer,
) -> list[Run]:
    """One run in `folder` for each layer, unless it is known already. `progress` is called in the caller's thread."""
    runs = {
        number: packing.reused[layer.digest] for number, layer in enumerate(layers) if layer.digest in packing.reused
    }
    new = [(number, layer) for number, layer in enumerate(layers) if number not in runs]
    total = sum(layer.size for _, layer in new)
    tally = _Tally(total)
    for run in runs.values():
        tally.add(entries=run.listing.entries)
    waiting = deque(new)
    # One layer keeps two threads busy. More of the large ones at once would only reach the disk later.
    large = threading.Semaphore(max(packing.threads // 2, 1))
    results: queue.SimpleQueue[tuple[int, Run] | BaseException] = queue.SimpleQueue()

    def work() -> None:
        while not tally.abandoned:
            try:
                number, layer = waiting.popleft()
            except IndexError:
                return
            try:
                with large if layer.size > _LARGE else nullcontext():
                    run = _pack_layer(layer, read, folder / run_name(layer), pool, tally, packing.deflate)
                results.put((number, run))
            except BaseException as error:
                results.put(error)
                return

    # Daemons, so that one which waits on a silent server cannot hold up Ctrl-C.
    workers = [threading.Thread(target=work, daemon=True) for _ in new[:_LAYERS_AT_ONCE]]
    try:
        for worker in workers:
            worker.start()
        while placer.count < len(layers):
            progress(tally.received, total)
            if placer.count in runs:
                placer.place(runs[placer.count])
                continue
            placer.follow(_draft_of(folder / run_name(layers[placer.count])))
            try:
                result = results.get(timeout=0.1)
            except queue.Empty:
                continue
            if isinstance(result, BaseException):
                raise result
            runs[result[0]] = result[1]
    finally:
        tally.abandoned = True
        deadline = time.monotonic() + 1
        for worker in workers:
            if worker.is_alive():
                worker.join(max(deadline - time.monotonic(), 0))
    progress(total, total)
    return [runs[number] for number in range(len(layers))]


def _draft_of(file: Path) -> Path:
    return file.with_suffix(".part")


def _pack_layer(layer: Layer, read: LayerReader, file: Path, pool: Executor, tally: _Tally, deflate: str) -> Run:
    if kept := unseal(file, layer, deflate):
        tally.add(received=layer.size, entries=kept.listing.entries)
        return kept
    algorithm, _, expected = layer.diff_id.partition(":")
    draft = _draft_of(file)
    draft.unlink(missing_ok=True)  # an abandoned try may still have it open
    # Three threads: the download with its hash; inflating; and this one, for the tar's hash and its entries.
    inflated = read_ahead(_inflated(read_ahead(read(layer), _AHEAD), tally), _AHEAD)
    with closing(inflated), open(draft, "wb", opener=private_opener) as output:
        archive = _Archive(inflated, algorithm)
        writer = RunWriter(output, pool, deflate)
        try:
            for entry, content in read_tar(cast(BinaryIO, archive)):
                tally.add(entries=(entry,))
                writer.add(entry, content)
            while archive.read(_BUFFER):
                pass
            if archive.hash.hexdigest() != expected:
                raise DamagedError("once unpacked, it does not match the digest in the image's configuration")
        except DamagedError as error:
            raise SifmanError(f"layer {short_digest(layer.digest)} is damaged: {error}") from error
        run = Run(layer.digest, *writer.finish(), file)
        seal(output, run, layer, deflate)
    draft.rename(file)
    return run
