"""An image as a module, a kernel or a job names it: so that it means the same tomorrow, and to another user."""

from __future__ import annotations

import os
import re
from pathlib import Path

from sifman.base.frozen import frozen
from sifman.base.oci import Progress
from sifman.base.reference import Reference
from sifman.container.compatibility import Vet, warn_if_incompatible
from sifman.images.holds import pull_and_hold
from sifman.images.local import LocalImage, open_local
from sifman.images.resolve import Session, local_path, meaning_of, parse_source
from sifman.sif.assembly import has_hidden_files
from sifman.store.store import StoredImage


@frozen
class Pin(LocalImage):
    @property
    def name(self) -> str:
        return self.facts.name

    @property
    def image(self) -> str:
        """What to give `sifman run`: a reference with a digest, an ID or a path."""
        if not self.stored:
            return str(self.target.path)
        digest, source = self.stored.record.digest, parse_source(self.stored.record.origin)
        return str(source.at(digest)) if isinstance(source, Reference) else digest

    @property
    def digests(self) -> frozenset[str]:
        return frozenset([self.stored.record.digest] if self.stored else [])

    @property
    def has_hidden_files(self) -> bool:
        """What an upper layer deleted may be a secret, so such an image leaves the store only as a rewritten copy."""
        return bool(self.stored and self.stored.record.is_written_by_sifman and has_hidden_files(self.target.path))

    def hold(self, session: Session, progress: Progress, holder: str, reason: str) -> StoredImage | None:
        return self.stored and pull_and_hold(meaning_of(self.image, session), session, progress, holder, reason)


def pin(
    image: str, session: Session, progress: Progress, *, share: bool = False, vet: Vet = warn_if_incompatible
) -> Pin:
    path = local_path(image)
    return Pin(
        **vars(open_local(Path(os.path.abspath(path)) if path else image, session, progress, share=share, vet=vet))
    )


def short_name(pinned: Pin) -> tuple[str, str]:
    """A name and a version, fit for a file name."""
    if not pinned.stored:
        name, _, version = re.sub(r"\.(sif|simg)$", "", pinned.target.path.name).partition(":")
    elif "-archive:" in pinned.name:
        name, version = Path(pinned.name).name.partition(".")[0], ""
    else:
        reference = pinned.facts.reference if pinned.name.startswith("sha256:") else None
        last = (reference.path if reference else pinned.name).partition("@")[0].rpartition("/")[2]
        name, _, version = last.partition(":")
        version = "" if name == "sha256" else version
    name, version = (re.sub(r"[^A-Za-z0-9_.-]+", "-", part).strip("-.")[:100] for part in (name, version))
    return name or "image", version or pinned.target.key
