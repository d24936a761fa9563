"""Keeping images from the clean-up."""

from __future__ import annotations

from sifman.base.errors import SifmanError
from sifman.base.oci import Progress
from sifman.base.process_id import user_name
from sifman.images.pull import ensure_pulled, expand_tag_pattern
from sifman.images.resolve import Meaning, Session, meaning_of, not_stored
from sifman.store.holds import is_alias_hold
from sifman.store.store import StoredImage


def pull_and_hold(
    meaning: Meaning, session: Session, progress: Progress, holder: str, reason: str, *, share: bool = False
) -> StoredImage:
    """The hold is in the image's own store, if we can write there. A site's store goes by names instead."""
    image = ensure_pulled(meaning, session, progress, share=share)
    if image.store not in session.stores.sites:
        image.store.holds.add(image.record.digest, holder, reason)
    pinned = Meaning(meaning.name, meaning.source, image.record.digest, meaning.named)
    return ensure_pulled(pinned, session, progress, share=share)  # a clean-up may have come before the hold


def release_all(session: Session, holder: str, *, but: frozenset[str] = frozenset()) -> int:
    held = [
        (store, store.holds.held_by(holder) - but) for store in session.stores.all if store not in session.stores.sites
    ]
    for store, digests in held:
        for digest in digests:
            store.holds.release(digest, holder)
    return sum(len(digests) for _, digests in held)


def hold(image: str, reason: str, *, platform: str | None, progress: Progress) -> None:
    session = Session.load(platform)
    found = pull_and_hold(
        expand_tag_pattern(meaning_of(image, session), session), session, progress, f"{user_name()} {reason}", reason
    )
    if found.store in session.stores.sites:
        raise SifmanError(
            f"{image} is in the site's store {found.store.root}, where only its administrator can hold it"
        )


def release(image: str, *, platform: str | None, everybody: bool) -> list[str]:
    """Lift the caller's holds on an image, or everybody's. Those of aliases go only with their alias."""
    session = Session.load(platform)
    meaning = meaning_of(image, session)
    if not meaning.digest:
        raise not_stored(meaning, session)
    lifted = []
    for store in (store for store in session.stores.all if store not in session.stores.sites):
        aliases = store.aliases.all()
        for file, item in store.holds.on(meaning.digest).items():
            if (everybody or item.owner == user_name()) and not is_alias_hold(file, aliases):
                store.disk.remove(file)
                lifted.append(str(item))
    return lifted
