"""Making the files and folders that a RUN mounts. Each is a copy in scratch, so a step cannot change the original."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.files import private_opener
from sifman.base.log import ignoring
from sifman.base.text import excerpt
from sifman.builder.context import BuildContext
from sifman.builder.dockerfile.copying import StageTree, copied_entries
from sifman.builder.dockerfile.faults import InstructionError
from sifman.builder.dockerfile.running import StepMounts
from sifman.builder.dockerfile.step_cache import StepCache, cache_mount_key
from sifman.builder.dockerfile.steps import BindMount, CacheMount, CopyStep, RunStep, SecretMount, Stage
from sifman.builder.executor import BuildExecutor, build_bind
from sifman.sif.folders import read_folder
from sifman.sif.stack import SegmentStack
from sifman.sif.working_copy import WorkingCopy


class MountMaker:
    """Makes the mounts of one build's steps. A cache mount is unpacked at its first use, and packed at the end."""

    def __init__(
        self,
        executor: BuildExecutor,
        cache: StepCache,
        *,
        context: BuildContext,
        stacks: Mapping[Stage, SegmentStack],
        secrets: Mapping[str, bytes],
    ) -> None:
        self._executor = executor
        self._cache = cache
        self._context = context
        self._stacks = stacks
        self._secrets = secrets
        self._cache_folders: dict[str, Path] = {}

    def make(self, step: RunStep, folder: Path) -> StepMounts:
        """Return a step's mounts. All but the caches lie in `folder`, which is private scratch."""
        binds = []
        variables: dict[str, str] = {}
        for number, mount in enumerate(step.mounts):
            path = folder / f"mount-{number}"
            if isinstance(mount, BindMount):
                binds.append(build_bind(self._copy_of(mount, step, path), mount.target, is_writable=mount.is_writable))
            elif isinstance(mount, CacheMount):
                binds.append(build_bind(self._cache_folder(mount), mount.target, is_writable=mount.is_writable))
            elif isinstance(mount, SecretMount):
                variables |= self._variable_of(mount)
                if mount.target:
                    binds.append(build_bind(self._secret_file(mount, path), mount.target, is_writable=False))
            else:
                path.mkdir()
                path.chmod(0o1777)
                binds.append(build_bind(path, mount.target))
        return StepMounts(binds=binds, variables=variables)

    def keep_caches(self) -> None:
        """Put the content of each cache mount that was used into the build cache, as far as there is room."""
        for name, folder in self._cache_folders.items():
            with ignoring(OSError, SifmanError):
                segment = self._cache.pack(read_folder(folder, "/"))
                self._cache.keep(cache_mount_key(name, self._executor.session), segment)

    def _copy_of(self, mount: BindMount, step: RunStep, folder: Path) -> Path:
        if isinstance(mount.origin, Stage):
            return self._unpack(self._stacks[mount.origin], mount.source, folder)
        copy = CopyStep(
            instruction=step.instruction, origin=mount.origin, sources=[mount.source], destination="/source"
        )
        empty = SegmentStack()
        with empty.reading() as reader:
            segment = self._cache.pack(copied_entries(copy, self._context, StageTree(empty, reader)))
        try:
            return self._unpack(SegmentStack([segment]), copy.destination, folder)
        finally:
            segment.file.unlink()

    def _cache_folder(self, mount: CacheMount) -> Path:
        if mount.id not in self._cache_folders:
            folder = self._executor.scratch / f"cache-{len(self._cache_folders)}"
            kept = self._cache.find(cache_mount_key(mount.id, self._executor.session))
            if mount.seed and not kept:
                self._cache_folders[mount.id] = self._unpack(self._stacks[mount.seed], mount.source, folder)
            else:
                self._cache_folders[mount.id] = self._unpack(SegmentStack([kept] if kept else []), "/", folder)
        return self._cache_folders[mount.id]

    def _unpack(self, stack: SegmentStack, path: str, folder: Path) -> Path:
        """Write one file or folder of a stack below a new `folder`, and return where it lies."""
        with stack.reading() as reader:
            tree = StageTree(stack, reader)
            file = tree.find(path)
        if not file:
            raise InstructionError(f"{excerpt(path)} is not in {tree.description}")
        wanted = file.entry.path
        nodes = {name: node for name, node in stack.nodes().items() if _is_on_way_or_below(name, wanted)}
        folder.mkdir()
        copy = WorkingCopy(folder, self._cache.pool)
        self._executor.require_space(copy.missing_bytes(nodes))
        copy.show(stack, nodes)
        return folder / os.fsdecode(wanted)

    def _secret_file(self, mount: SecretMount, path: Path) -> Path:
        with open(path, "xb", opener=private_opener) as file:
            file.write(self._secrets[mount.id])
        path.chmod(mount.mode)
        return path

    def _variable_of(self, mount: SecretMount) -> dict[str, str]:
        if not mount.variable:
            return {}
        if b"\0" in self._secrets[mount.id]:
            raise InstructionError(f"the secret {excerpt(mount.id)} has a NUL byte, which no variable can hold")
        return {mount.variable: os.fsdecode(self._secrets[mount.id])}


def _is_on_way_or_below(path: bytes, wanted: bytes) -> bool:
    return not wanted or (wanted + b"/").startswith(path + b"/") or path.startswith(wanted + b"/")
