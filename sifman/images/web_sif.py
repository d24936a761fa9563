"""A SIF on a web server, which nf-core's pipelines name by an address that looks just like a registry's reference."""

from __future__ import annotations

import os
import time
from contextlib import closing
from pathlib import Path

from sifman.base.errors import NotFoundError, SifmanError
from sifman.base.files import flush, sha256_of
from sifman.base.log import logger
from sifman.base.oci import Progress, digest_of
from sifman.base.reference import Reference, WebAddress
from sifman.base.text import format_size
from sifman.images.contents import record_new_image
from sifman.images.ingest import record_of_file, require_platform
from sifman.images.session import Session
from sifman.registry.access import require_online, with_repository
from sifman.registry.faults import UnreachableError
from sifman.registry.transport import Transport
from sifman.registry.web_file import WebFile
from sifman.store.store import Store, StoredImage
from sifman.store.workspaces import RESUMABLE_SUFFIX, workspace


def is_web_file(address: WebAddress, reference: Reference, session: Session) -> bool:
    """Return whether an address that could also be a reference is a file's. A manifest of that name outranks a file."""
    session.policy.require_allowed(address, str(address))
    require_online(session.settings, f"{address} is not in the store")
    try:
        with_repository(reference, session.settings, session.environ, lambda it: it.require_manifest(reference.version))
    except SifmanError as no_manifest:
        # A registry is asked with TLS, which the server of an http:// address need not have.
        if isinstance(no_manifest, UnreachableError) and address.url.startswith("https:"):
            raise
        logger.debug("%s is in no registry (%s), so it may be a file", address, no_manifest.code)
        with closing(Transport(session.settings, session.environ)) as transport:
            try:
                WebFile(address, transport)
            except SifmanError as no_file:
                if no_file.code == "not-tls" and no_manifest.code == "unreachable":
                    raise UnreachableError(f"{no_file}; and with TLS: {no_manifest}", no_file.hint) from no_manifest
                if no_manifest.code == no_file.code or not isinstance(no_file, NotFoundError):
                    raise
                message = f"{no_file}; and as a registry's reference: {no_manifest}"
                raise NotFoundError(message, no_manifest.hint, code=no_manifest.code) from no_manifest
        return True
    return False


class OnWebServer:
    """What a web server has at an address. Its digest is known only after the download, so a stamp stands for it."""

    def __init__(self, address: WebAddress, transport: Transport) -> None:
        self._address = address
        self._file = WebFile(address, transport)
        self._can_resume = bool(self._file.version and self._file.size)
        self.root_digest = digest_of(f"{address} {self._file.size} {self._file.version}".encode())
        self.needs_login = "?" in address.url  # a query may be a signature, which opens a file that is not public

    def signed_digest(self, store: Store) -> None:
        """Return None, because `with_remote` has refused an address if a rule asks for a signature."""

    def download(self, store: Store, session: Session, progress: Progress, *, private: bool) -> StoredImage:
        """Download the file, and commit it under its own hash. What a stopped download has fetched is taken up."""
        began, name = time.monotonic(), str(self._address)
        part_name = self.root_digest.partition(":")[2] + RESUMABLE_SUFFIX
        with workspace(store.disk, [part_name] if self._can_resume else [], private=private) as folder:
            part = folder / part_name
            self._fill(part, store, progress)
            # A file that turns out to be no image must not be kept for the next try.
            draft = part.rename(folder / "draft.sif")
            with open(draft, "rb") as sif:
                sha256 = sha256_of(sif, 0, draft.stat().st_size)
            record = record_of_file(draft, sha256, name, session.platform, private=private)
            require_platform(record, session.platform)
            stored = record_new_image(store.add(draft, record), session)
        logger.info("stored a SIF of %s in %.1f s", format_size(record.size), time.monotonic() - began)
        return stored

    def _fill(self, part: Path, store: Store, progress: Progress) -> None:
        """Download what the file `part` still lacks, and flush it."""
        file, name = self._file, str(self._address)
        with open(part, "r+b", opener=lambda path, flags: os.open(path, flags | os.O_CREAT, 0o600)) as sif:
            end = start = sif.seek(0, os.SEEK_END)
            size = file.size or 0
            store.require_space(f"pulling {name}", peak=size - start, final=size)
            kept = f", {format_size(start)} of it kept from an earlier pull" if start else ""
            logger.info("pulling %s: a SIF%s%s", name, f" of {format_size(size)}" if size else "", kept)
            for piece in file.pieces(start):
                sif.seek(piece.offset)
                end = piece.offset + sif.write(piece.data)
                progress(end, file.size or end)
            sif.truncate(end)
            flush(sif)
