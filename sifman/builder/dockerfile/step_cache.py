"""The cache of steps: the key of each, and packing and finding its result.

A step's key covers the step and the very files that it starts from, not merely the steps before it. A step that runs
again may give other files, and what was built on the old ones must then not be used.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path

from sifman.base.log import ignoring
from sifman.base.oci import digest_of
from sifman.base.threads import Pool
from sifman.builder.dockerfile.fingerprints import step_fingerprint
from sifman.builder.dockerfile.steps import Stage, Step
from sifman.images.ingest import packing_for
from sifman.images.local import LocalImage
from sifman.images.session import Session
from sifman.sif.folders import EntriesWithContent
from sifman.sif.segment_file import append_description, read_segment_file
from sifman.sif.segments import PackOptions, Segment, pack_entries
from sifman.store.build_cache import BuildCache
from sifman.store.workspaces import workspace


def state_of_base(base: LocalImage | None, session: Session) -> str:
    """Return the *state* of a stage before its first step. A state is a digest that stands for all of its files."""
    return _digest("base", base and base.identity, str(session.platform), session.settings.compression)


def state_after(state: str, result: Segment) -> str:
    """Return the state of a stage once a step's result is laid over it."""
    return _digest("result", state, result.sums.sha256, digest_of(result.listing.encoded))


def step_key(step: Step, state: str, states: Mapping[Stage, str]) -> str:
    """Return the key of a step that starts from `state`. `states` has the last state of each stage that it needs."""
    return _digest("step", state, step_fingerprint(step, states.__getitem__))


def cache_mount_key(name: str, session: Session) -> str:
    """Return the key under which the content of a cache mount is kept."""
    return _digest("cache mount", name, str(session.platform))


def _digest(*parts: object) -> str:
    return digest_of(json.dumps(parts, sort_keys=True).encode())


class StepCache:
    """One build's use of the build cache. Its segments stay readable until the build ends, whatever is cleaned up."""

    def __init__(self, files: BuildCache, folder: Path, pool: Executor, packing: PackOptions, *, reads: bool) -> None:
        self.pool = pool
        self.used_keys: list[str] = []
        """The keys that this build has found or kept."""
        self._files = files
        self._packing = packing
        self._reads = reads
        self._new_paths = (folder / f"step-{number}" for number in count())

    def find(self, key: str) -> Segment | None:
        """Return the segment of that key, if the cache has a sound one."""
        path = self._files.find(key) if self._reads else None
        segment = read_segment_file(self._second_name(path)) if path else None
        if segment:
            self.used_keys.append(key)
        return segment

    def pack(self, entries: EntriesWithContent) -> Segment:
        """Return the entries as a segment that is not in the cache."""
        return pack_entries(entries, next(self._new_paths), self.pool, self._packing)

    def keep(self, key: str, segment: Segment) -> Segment:
        """Put a segment that `pack` has made into the cache, and return it as it lies then."""
        append_description(segment)
        self.used_keys.append(key)
        name = self._second_name(segment.file)
        cached = self._files.put(key, name)
        return replace(segment, file=cached) if name == segment.file else segment

    def _second_name(self, file: Path) -> Path:
        """Return a hard link to the file in the build's own folder, or the file itself if there can be none."""
        link = next(self._new_paths)
        with ignoring(OSError):
            os.link(file, link)
            return link
        return file


@contextmanager
def open_step_cache(session: Session, *, reads: bool) -> Iterator[StepCache]:
    """Yield the cache for one build, and keep it within its limit afterwards. Unless it `reads`, nothing is found."""
    store, packing = session.stores.writable, packing_for(session)
    with workspace(store.disk, private=True) as folder, Pool(packing.threads) as pool:
        cache = StepCache(store.build_cache, folder, pool, packing, reads=reads)
        try:
            yield cache
        finally:
            limit = session.settings.build_cache
            store.build_cache.mark_used(cache.used_keys)
            store.build_cache.trim(min(limit, store.config.quota - store.size()) if store.config.quota else limit)
