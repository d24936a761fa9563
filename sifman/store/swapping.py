"""Putting a signed SIF in the place of a stored one, which is the only change that a stored image ever sees."""

from __future__ import annotations

import os
import re
import time
from pathlib import Path

from sifman.base.files import flush_folder, in_subfolders, set_mode
from sifman.base.log import logger
from sifman.store.layout import IMAGES, record_file
from sifman.store.records import FileSums
from sifman.store.store import Store, StoredImage

_OLD_SUFFIX = ".old.sif"


def swap_sif(image: StoredImage, sif: Path, sums: FileSums) -> StoredImage:
    """Replace an image's SIF with a flushed one from a workspace, and return the image with its new record.

    The record comes first and describes both files, so the image is sound at every moment.
    """
    store, digest = image.store, image.record.digest
    with store.removing(digest), store.disk.writing():
        status = image.path.stat()
        record = image.record.with_sums(sums, before_signing=image.record.for_file_of(status.st_size).sums)
        set_mode(sif, store.disk.file_mode & (0o400 if record.private else 0o444))
        _keep_for_running_jobs(image.path)
        store.disk.write(record_file(digest), record.fields(), private=record.private)
        sif.rename(image.path)
        flush_folder(image.path.parent)
    return StoredImage(path=image.path, record=record, store=store)


def replaced_sifs(store: Store, age: int) -> list[Path]:
    """Return the SIFs that signed ones have replaced at least `age` seconds ago."""
    files = in_subfolders(store.root / IMAGES, f"*{_OLD_SUFFIX}")
    times = {file: re.fullmatch(r"[0-9]+", file.name.removesuffix(_OLD_SUFFIX)) for file in files}
    return [file for file, replaced in times.items() if replaced and time.time() - int(replaced[0]) >= age]


def _keep_for_running_jobs(sif: Path) -> None:
    """Give the file a second name, because on NFS the jobs that read it would die when it loses its last."""
    try:
        os.link(sif, sif.with_name(f"{int(time.time())}{_OLD_SUFFIX}"), follow_symlinks=False)
    except OSError as error:
        logger.warning("cannot keep the old file for the jobs that are reading it: %s", error.strerror)
