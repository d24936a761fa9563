"""Layers to runs, several at a time: bytes -> inflate -> tar entries -> blocks -> deflate."""

from __future__ import annotations

import hashlib
import io
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing
from pathlib import Path
from typing import Any

from sifman.base import limits
from sifman.base.errors import SifmanError
from sifman.base.files import private_opener
from sifman.base.oci import Layer, Progress, short_digest
from sifman.base.text import in_units
from sifman.image.compression import decompressed
from sifman.image.listing import Entry
from sifman.image.runs import Run, RunWriter
from sifman.image.sealed import run_name, seal, unseal
from sifman.image.tar import DamagedError, read_tar

LayerReader = Callable[[Layer], Generator[bytes, None, None]]
"""Gives a layer's bytes as stored, and raises before their end if they do not match its digest."""

_LAYERS_AT_ONCE = 4
_BUFFER = 1 << 20


class _AbandonedError(Exception):
    """Another layer failed, or the user gave up."""


class _Tally:
    """What all the layers of an image have added up to."""

    def __init__(self, download: int) -> None:
        self.abandoned = False
        self.received = self.inflated = self.entries = self.content = self.names = 0
        self._most_inflated = min(limits.INFLATED_BYTES + limits.INFLATED_RATIO * download, limits.UNPACKED_BYTES)
        self._lock = threading.Lock()

    def add(self, *, received: int = 0, inflated: int = 0, entry: Entry | None = None) -> None:
        with self._lock:
            self.received += received
            self.inflated += inflated
            if entry:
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


class _Archive(io.RawIOBase):
    """A layer's tar stream, hashed as it passes."""

    def __init__(self, download: _Download, algorithm: str, tally: _Tally) -> None:
        self._stream, self._damage = decompressed(io.BufferedReader(download))
        self._tally = tally
        self.hash = hashlib.new(algorithm)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            size: int = self._stream.readinto(buffer)  # type: ignore[attr-defined]
        except self._damage as error:
            raise DamagedError(f"it does not decompress ({error})") from error
        self.hash.update(buffer[:size])
        self._tally.add(inflated=size)
        return size


def pack_layers(
    layers: Sequence[Layer], read: LayerReader, folder: Path, pool: Executor, progress: Progress
) -> list[Run]:
    """One run in `folder` for each layer, unless it is there already. `progress` is called in the caller's thread."""
    total = sum(layer.size for layer in layers)
    tally = _Tally(total)
    waiting = sorted(enumerate(layers), key=lambda item: item[1].size)  # the largest is popped first
    results: queue.SimpleQueue[tuple[int, Run] | BaseException] = queue.SimpleQueue()

    def work() -> None:
        while not tally.abandoned:
            try:
                number, layer = waiting.pop()
            except IndexError:
                return
            try:
                results.put((number, _pack_layer(layer, read, folder / run_name(layer), pool, tally)))
            except BaseException as error:
                results.put(error)
                return

    # Daemons, so that one which waits on a silent server cannot hold up Ctrl-C.
    workers = [threading.Thread(target=work, daemon=True) for _ in layers[:_LAYERS_AT_ONCE]]
    runs: dict[int, Run] = {}
    try:
        for worker in workers:
            worker.start()
        while len(runs) < len(layers):
            progress(tally.received, total)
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


def _pack_layer(layer: Layer, read: LayerReader, file: Path, pool: Executor, tally: _Tally) -> Run:
    if kept := unseal(file, layer):
        tally.add(received=layer.size)
        for entry in kept.listing.entries:
            tally.add(entry=entry)
        return kept
    algorithm, _, expected = layer.diff_id.partition(":")
    draft = file.with_suffix(".part")
    with closing(read(layer)) as chunks, open(draft, "wb", opener=private_opener) as output:
        archive = _Archive(_Download(chunks, tally), algorithm, tally)
        stream = io.BufferedReader(archive, _BUFFER)
        writer = RunWriter(output, pool)
        try:
            for entry, content in read_tar(stream):
                tally.add(entry=entry)
                writer.add(entry, content)
            while stream.read(_BUFFER):
                pass
            for _ in chunks:
                pass
            if archive.hash.hexdigest() != expected:
                raise DamagedError("once unpacked, it does not match the digest in the image's configuration")
        except DamagedError as error:
            raise SifmanError(f"layer {short_digest(layer.digest)} is damaged: {error}") from error
        run = Run(layer.digest, *writer.finish(), file)
        seal(output, run, layer)
    draft.rename(file)
    return run
