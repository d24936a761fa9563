"""The layer that a COPY, an ADD or a WORKDIR makes. It is worked out from the stage's tree, which is not unpacked."""

from __future__ import annotations

import os
import time
from collections.abc import Hashable, Iterable, Iterator
from functools import partial

from sifman.base.text import excerpt
from sifman.builder.context import BuildContext
from sifman.builder.dockerfile.archives import is_archive, read_archive
from sifman.builder.dockerfile.faults import InstructionError
from sifman.builder.dockerfile.modes import changed_mode
from sifman.builder.dockerfile.sources import exclude_rules, source_paths
from sifman.builder.dockerfile.steps import CopyStep
from sifman.builder.source_tree import SourceFile, SourceTree
from sifman.sif.folders import EntriesWithContent
from sifman.sif.listing import Entry, EntryType
from sifman.sif.stack import SegmentStack, StackReader
from sifman.sif.tree import TreeNode


class StageTree(SourceTree):
    """The files of a stage, as its segments have them."""

    description = "that stage"

    def __init__(self, stack: SegmentStack, reader: StackReader) -> None:
        self._tree = stack.tree
        self._reader = reader

    def look_at(self, real_path: str) -> SourceFile | None:
        """Return what is at a path, if anything. A link at its end is not followed."""
        node = self._node_at(os.fsencode(real_path))
        if not node:
            return None
        return SourceFile(node.entry._replace(path=os.fsencode(real_path)), node, partial(self._reader.blocks_of, node))

    def names_in(self, folder: SourceFile) -> Iterable[str]:
        """Return the names of all that a folder holds."""
        node = self._node_at(folder.entry.path)
        return map(os.fsdecode, node.children or ()) if node else ()

    def has_folder(self, path: str) -> bool:
        """Return whether the path leads to a folder."""
        file = self.find(path)
        return file is not None and file.is_folder

    def _node_at(self, path: bytes) -> TreeNode | None:
        return self._tree.find(path) if path else self._tree.root


def folder_entries(path: str, stage: StageTree) -> EntriesWithContent:
    """Yield the entry that makes a folder and its parents, unless the stage has that folder."""
    if not stage.has_folder(path):
        real_path = stage.resolve(path)
        _require_room_for_folder(real_path, stage)
        yield Entry(path=os.fsencode(real_path), kind=EntryType.FOLDER, mode=0o755, mtime=int(time.time())), ()


def copied_entries(step: CopyStep, origin: SourceTree, stage: StageTree) -> EntriesWithContent:
    """Yield what a step puts into a stage: a folder's content without the folder, and a file into a folder."""
    excludes = exclude_rules(step.excludes)
    matches = [
        (path, _kept_part(path, source) if step.keeps_parents else "")
        for source in step.sources
        for path in source_paths([source], origin, deep=step.keeps_parents)
    ]
    is_into_folder = step.destination.endswith("/") or stage.has_folder(step.destination)
    first_names: dict[Hashable, bytes] = {}
    for path, kept_part in matches:
        if step.unpacks and isinstance(origin, BuildContext) and is_archive(origin.file_at(path)):
            yield from folder_entries(step.destination, stage)
            yield from _unpacked(read_archive(origin.file_at(path)), stage.resolve(step.destination), stage)
            continue

        top = origin.find(path)
        name = kept_part
        if top and not top.is_folder and not step.keeps_parents:
            if not is_into_folder and len(matches) > 1:
                raise InstructionError("with several sources, the destination must be a folder or end in /")
            name = os.path.basename(path) if is_into_folder else ""
        start = _start_of_copy(step.destination, name, stage)
        for relative, file in origin.files(path, excludes, known_as=kept_part):
            is_there = not relative and file.is_folder and stage.has_folder(start)
            if not is_there and file.entry.kind is not EntryType.DEVICE:
                new_path = os.fsencode(os.path.join(start, relative).rstrip("/"))
                yield from _placed(*_copy_of(file, new_path, step.mode, first_names), stage)


def _kept_part(path: str, source: str) -> str:
    """Return the part of a path that --parents keeps: all of it, or what follows the /./ in its source."""
    before_pivot, pivot, _ = source.partition("/./")
    dropped = len(list(filter(None, os.path.normpath(f"/{before_pivot}").split("/")))) if pivot else 0
    return "/".join(path.split("/")[dropped:])


def _start_of_copy(destination: str, name: str, stage: StageTree) -> str:
    """Return the path that a source gets. A link that has its name in the destination is replaced, not followed."""
    folder, name = os.path.split(os.path.join(destination, name)) if name else os.path.split(stage.resolve(destination))
    real_folder = stage.resolve(folder)
    _require_room_for_folder(real_folder, stage)
    return os.path.join(real_folder, name)


def _copy_of(
    file: SourceFile, path: bytes, mode_change: str, first_names: dict[Hashable, bytes]
) -> tuple[Entry, Iterable[bytes]]:
    entry = file.entry._replace(path=path, place=0, offset=0)
    if entry.kind is not EntryType.SYMLINK:
        entry = entry._replace(mode=changed_mode(entry.mode, mode_change, is_folder=file.is_folder))
    if entry.kind is not EntryType.FILE:
        return entry, ()
    if (first_name := first_names.setdefault(file.identity, path)) != path:
        return entry._replace(kind=EntryType.HARD_LINK, target=first_name, size=0), ()
    return entry, file.read()


def _unpacked(entries: EntriesWithContent, folder: str, stage: StageTree) -> EntriesWithContent:
    prefix = os.fsencode(folder)
    for entry, content in entries:
        target = os.path.join(prefix, entry.target) if entry.kind is EntryType.HARD_LINK else entry.target
        yield from _placed(entry._replace(path=os.path.join(prefix, entry.path), target=target), content, stage)


def _placed(entry: Entry, content: Iterable[bytes], stage: StageTree) -> Iterator[tuple[Entry, Iterable[bytes]]]:
    """Yield the entry, unless it is a folder where the stage has a link to one, such as /lib. That link must stay."""
    path, is_folder = os.fsdecode(entry.path), entry.kind is EntryType.FOLDER
    existing = stage.look_at(path)
    if existing and existing.entry.kind is EntryType.SYMLINK:
        if is_folder and stage.has_folder(path):
            return
    elif existing and existing.is_folder != is_folder:
        kinds = "a folder over the file" if is_folder else "a file over the folder"
        raise InstructionError(f"cannot copy {kinds} /{excerpt(path)}")
    yield entry, content


def _require_room_for_folder(real_path: str, stage: StageTree) -> None:
    while real_path:
        existing = stage.look_at(real_path)
        if existing and not existing.is_folder:
            raise InstructionError(f"/{excerpt(real_path)} is a file, so it cannot be a folder")
        real_path = os.path.dirname(real_path)
