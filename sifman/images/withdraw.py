"""Withdrawing an image from everybody who uses a store, and undoing that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from sifman.base.errors import NotFoundError, OfflineError, RefusedError, SifmanError
from sifman.base.log import ignoring, logger
from sifman.base.pasted import strip_pasted
from sifman.base.reference import DIGEST, Reference
from sifman.images.listing import utc_time
from sifman.images.resolve import resolve
from sifman.images.resolved import not_stored, source_of
from sifman.images.session import Session
from sifman.images.site_store import administered_sessions, digests_in_store, find_in_stores
from sifman.registry.access import with_repository
from sifman.registry.client import Repository
from sifman.registry.faults import UnreachableError
from sifman.registry.manifests import platforms, resolve_platform
from sifman.sif.identity import read_identity
from sifman.store.records import Withdrawal
from sifman.store.store import Store

_LONGEST_REASON = 1000
_SHORTEST_ID = 12


@dataclass(frozen=True)
class WithdrawnImage:
    """One withdrawal as `site withdraw` shows it. The field names are those of its JSON."""

    digest: str
    names: Sequence[str]
    reason: str
    user: str
    time: datetime
    store: Path


def withdraw_image(image: str, reason: str, session: Session, *, all_platforms: bool) -> list[WithdrawnImage]:
    """Make every new start of IMAGE fail with a reason, and return the withdrawals: one for each platform."""
    reason = " ".join(reason.split())
    if not 0 < len(reason) <= _LONGEST_REASON:
        raise SifmanError(f"a reason has 1 to {_LONGEST_REASON} characters, not {len(reason)}", code="invalid-argument")
    session, digests = find_in_stores(image, administered_sessions(session), all_platforms=all_platforms)
    store = session.stores.writable
    lookups = store.names_and_aliases()
    unstored = {} if digests else _digests_outside(image, session, all_platforms=all_platforms)

    withdrawn = []
    for digest in digests or unstored:
        names = sorted({lookup.record.name for lookup in lookups if lookup.digest == digest})
        withdrawal = Withdrawal(digest=digest, reason=reason, names=names or unstored.get(digest, []))
        store.withdrawals.add(withdrawal, read_identity(store.path(digest)).uuid)
        withdrawn.append(_describe(withdrawal, store))
    return withdrawn


def restore_image(image: str, session: Session, *, all_platforms: bool) -> list[WithdrawnImage]:
    """Undo the withdrawals of IMAGE, and return them. The image may be gone, and its name may have moved on."""
    restored = []
    for store_session in administered_sessions(session):
        store = store_session.stores.writable
        for withdrawal in _withdrawals_of(image, store_session, all_platforms=all_platforms):
            store.withdrawals.remove(withdrawal.digest)
            restored.append(_describe(withdrawal, store))
    if not restored:
        raise NotFoundError(f"{image} is not withdrawn", "sifman site withdraw --list", code="not-withdrawn")
    return restored


def list_withdrawals(session: Session) -> list[WithdrawnImage]:
    """Return the withdrawals in all of the user's stores."""
    return [_describe(withdrawal, store) for store in session.stores.all for withdrawal in store.withdrawals.all()]


def _digests_outside(image: str, session: Session, *, all_platforms: bool) -> dict[str, list[str]]:
    """Return the digests of an image that the store lacks, but that its users may have, each with its names."""
    if DIGEST.fullmatch(strip_pasted(image)):
        return {strip_pasted(image): []}
    resolved = resolve(image, session)
    reference = source_of(resolved)
    if not isinstance(reference, Reference):
        raise not_stored(resolved, session)

    def ask(repository: Repository) -> list[str]:
        root_digest = repository.digest(reference.version)
        if all_platforms:
            return list(platforms(repository, str(reference), root_digest).values())
        return [resolve_platform(repository, str(reference), root_digest, session.platform).digest]

    try:
        digests = with_repository(reference, session.settings, session.environ, ask)
    except (OfflineError, UnreachableError, NotFoundError, RefusedError) as error:
        if not reference.digest:
            raise
        logger.warning("%s; the digest is taken for that of one platform's image", error)
        digests = [reference.digest]
    if not reference.digest:
        logger.info("the store has no %s, so that is the image which its registry has now", reference)
    return {digest: [str(reference)] for digest in digests}


def _withdrawals_of(image: str, session: Session, *, all_platforms: bool) -> list[Withdrawal]:
    """Return the store's withdrawals of the images that IMAGE means now, or else of those that it once meant."""
    withdrawals = session.stores.writable.withdrawals.all()
    digests = digests_in_store(image, session, all_platforms=all_platforms)
    if present := [withdrawal for withdrawal in withdrawals if withdrawal.digest in digests]:
        return present
    names = {strip_pasted(image)}
    with ignoring(NotFoundError):
        names.add(resolve(image, session).name or "")
    digits = strip_pasted(image).rpartition("@")[2].removeprefix("sha256:")
    return [
        withdrawal
        for withdrawal in withdrawals
        if (len(digits) >= _SHORTEST_ID and withdrawal.digest.startswith(f"sha256:{digits}"))
        or (all_platforms and names.intersection(withdrawal.names))
    ]


def _describe(withdrawal: Withdrawal, store: Store) -> WithdrawnImage:
    return WithdrawnImage(
        digest=withdrawal.digest,
        names=withdrawal.names,
        reason=withdrawal.reason,
        user=withdrawal.user,
        time=utc_time(withdrawal.time),
        store=store.root,
    )
