"""An image as a module, a kernel or a job names it: so that it means the same tomorrow, and to another user."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path

from sifman.base.frozen import frozen
from sifman.base.oci import Progress, short_digest
from sifman.base.reference import Reference
from sifman.fitting import Subject, Vet, warn_if_unfit
from sifman.holding import obtain_held
from sifman.image.reading import open_image
from sifman.launch.target import Target
from sifman.launching import key_of
from sifman.naming import Scene, local_path, meaning_of, parse_source
from sifman.pulling import obtain, settled
from sifman.store.store import StoredImage


@frozen
class Pin:
    image: str
    """What to give `sifman run`: a reference with a digest, an ID or a path."""
    subject: Subject
    target: Target
    stored: StoredImage | None

    @property
    def name(self) -> str:
        return self.subject.name

    @property
    def digests(self) -> frozenset[str]:
        return frozenset([self.stored.record.digest] if self.stored else [])


def pin(
    image: str,
    scene: Scene,
    progress: Progress,
    hold: tuple[str, str] | None = None,
    *,
    share: bool = False,
    vet: Vet = warn_if_unfit,
) -> Pin:
    """`hold` is a holder and its reason."""
    if path := local_path(image):
        path = Path(os.path.abspath(path))
        key, opened = key_of(path), open_image(path)
        return Pin(
            str(path), Subject.of_file(opened, str(path)), Target(path, key, opened.contents, opened.config), None
        )
    meaning = settled(meaning_of(image, scene), scene)
    stored = obtain(meaning, scene, progress, share=share, vet=vet)
    if hold:
        stored = obtain_held(replace(meaning, digest=stored.record.digest), scene, progress, *hold, share=share)
    record, opened = stored.record, open_image(stored.path)
    source = parse_source(record.origin)
    target = Target(stored.path, short_digest(record.digest), opened.contents, opened.config, record.converted)
    subject = Subject.of_file(opened, meaning.name or record.digest, record.origin)
    return Pin(
        str(source.at(record.digest)) if isinstance(source, Reference) else record.digest, subject, target, stored
    )


def short_name(pinned: Pin) -> tuple[str, str]:
    """A name and a version, fit for a file name."""
    if not pinned.stored:
        name, _, version = re.sub(r"\.(sif|simg)$", "", pinned.target.path.name).partition(":")
    elif "-archive:" in pinned.name:
        name, version = Path(pinned.name).name.partition(".")[0], ""
    else:
        reference = pinned.subject.reference if pinned.name.startswith("sha256:") else None
        last = (reference.path if reference else pinned.name).partition("@")[0].rpartition("/")[2]
        name, _, version = last.partition(":")
        version = "" if name == "sha256" else version
    name, version = (re.sub(r"[^A-Za-z0-9_.-]+", "-", part).strip("-.")[:100] for part in (name, version))
    return name or "image", version or pinned.target.key
