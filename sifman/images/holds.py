"""Holding images, which keeps them from the clean-up, and releasing them."""

from __future__ import annotations

from sifman.images.paths import local_path
from sifman.images.pull import PullOptions, ensure_pulled, settle_with_server
from sifman.images.resolve import resolve
from sifman.images.resolved import ResolvedImage
from sifman.images.session import Session
from sifman.store.store import StoredImage


def pull_and_hold(
    image: ResolvedImage, session: Session, options: PullOptions, holder: str, reason: str
) -> StoredImage:
    """Return the image, pulled if need be, with a hold on it in its own store. A package layer's base is held too.

    An image in a site's store gets no hold: nobody else can write there, so that store goes by names instead.
    """
    image = settle_with_server(image, session)
    stored = ensure_pulled(image, session, options)
    if stored.store not in session.stores.sites:
        stored.store.holds.add(stored.record.digest, holder, reason)
    if stored.record.base and not local_path(stored.record.base):
        pull_and_hold(resolve(stored.record.base, session), session, options, holder, reason)
    # Once more, because a clean-up may have come before the hold.
    return ensure_pulled(image, session, options, digest=stored.record.digest)


def release_all(session: Session, holder: str, *, keep: frozenset[str] = frozenset()) -> int:
    """Lift a holder's holds, except those on the digests in `keep`, and return how many there were."""
    return sum(store.holds.release_all(holder, keep=keep) for store in session.stores.own)
