"""Having the runtime sign a stored SIF, for a site whose execution control list lets only signed ones run."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from sifman.base.errors import NotFoundError, SifmanError, wrap_os_error
from sifman.base.files import append_range, flush, private_opener, sha256_of
from sifman.base.leases import LONG_WORK_SECONDS
from sifman.base.oci import short_digest
from sifman.images.environments import refuse_package_layer
from sifman.images.session import Session
from sifman.images.site_store import administered_sessions, find_in_stores
from sifman.launch.discovery import find_runtime
from sifman.launch.runtime import Runtime
from sifman.sif.sif_format import is_sif
from sifman.store.damage import sample_of
from sifman.store.layout import folder_of
from sifman.store.records import FileSums
from sifman.store.store import Store, StoredImage
from sifman.store.swapping import swap_sif
from sifman.store.workspaces import workspace

_STANDARD_ERROR = 2


def sign_image(image: str, flags: Sequence[str], session: Session, *, all_platforms: bool) -> Iterator[StoredImage]:
    """Sign the SIF of IMAGE for each platform, and yield the signed images. `flags` choose the runtime's key."""
    runtime = find_runtime(session.settings, session.environ)
    session, digests = find_in_stores(image, administered_sessions(session), all_platforms=all_platforms)
    store = session.stores.writable
    if not digests:
        raise NotFoundError(f"{image} is not in the store {store.root}", "sifman ls", code="not-stored")
    for digest in digests:
        # Each signature is added to those before it, so two signers must take turns.
        activity = f"signing {short_digest(digest)}"
        with store.disk.lease(f"signing-{folder_of(digest)}", activity, seconds=LONG_WORK_SECONDS):
            signed = _sign(_sound_image(store, digest, image), image, flags, runtime, session)
        yield signed


def _sound_image(store: Store, digest: str, name: str) -> StoredImage:
    """Return an image after checking every byte of it, because new checksums would hide any damage for good."""
    image = store.recorded_image(digest)
    if not image:
        raise NotFoundError(f"{name} is not in the store {store.root}", f"sifman pull {name}", code="not-stored")
    refuse_package_layer(image, name)
    image.require_sound()
    return image


def _sign(image: StoredImage, name: str, flags: Sequence[str], runtime: Runtime, session: Session) -> StoredImage:
    store = image.store
    with workspace(store.disk, private=True) as folder:
        store.require_space(f"signing {name}", peak=image.record.size, final=0)
        draft = folder / "draft.sif"
        with open(image.path, "rb") as original, open(draft, "xb", opener=private_opener) as copy:
            if not is_sif(original):
                raise SifmanError(f"{name} is not a SIF, so it cannot be signed", code="not-a-sif")
            append_range(copy, original, 0, os.fstat(original.fileno()).st_size)
        _run_signer(runtime, flags, draft, name, session)
        return swap_sif(image, draft, _flushed_sums(draft))


def _run_signer(runtime: Runtime, flags: Sequence[str], file: Path, name: str, session: Session) -> None:
    """Run the runtime's `sign`. It gets the caller's input, because it asks for the key's passphrase."""
    with wrap_os_error(f"start {runtime.program}"):
        status = subprocess.call(
            [runtime.program, "sign", *flags, file],
            env={**session.environ, **runtime.environment},
            stdout=_STANDARD_ERROR,
        )
    if status:
        raise SifmanError(
            f"{runtime} has failed to sign {name}, with the status {status}; the image stays as it was",
            f"{runtime.product} key list --secret, which shows your keys",
            code="runtime-failed",
        )


def _flushed_sums(file: Path) -> FileSums:
    with open(file, "r+b") as sif:
        flush(sif)
        size = os.fstat(sif.fileno()).st_size
        return FileSums(checksums=[(size, sha256_of(sif, 0, size))], sample=sample_of(sif))
