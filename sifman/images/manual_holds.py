"""The holds that a person makes and lifts with `sifman hold`."""

from __future__ import annotations

from sifman.base.errors import SifmanError
from sifman.base.log import logger
from sifman.base.process_id import user_name
from sifman.base.reference import DIGEST
from sifman.images.holds import pull_and_hold
from sifman.images.job_holds import release_ended_jobs
from sifman.images.pull import PullOptions
from sifman.images.resolve import resolve
from sifman.images.resolved import require_digest
from sifman.images.session import Session
from sifman.store.holds import is_alias_hold
from sifman.store.layout import folder_of


def hold_by_hand(image: str, reason: str, session: Session, options: PullOptions) -> None:
    """Hold an image in the user's own name, as `sifman hold` does."""
    stored = pull_and_hold(resolve(image, session), session, options, f"{user_name()} {reason}", reason)
    if stored.store in session.stores.sites:
        raise SifmanError(
            f"{image} is in the site's store {stored.store.root}, where only its administrator can hold it",
            code="read-only-store",
        )


def release_by_hand(image: str, session: Session, *, everybody: bool) -> list[str]:
    """Lift the user's holds on an image, or everybody's, and return them in words.

    An alias keeps its hold. So does a job that has not ended, unless `everybody`'s are lifted.
    """
    release_ended_jobs(session)
    digest = require_digest(resolve(image, session), session)
    lifted = []
    for store in session.stores.own:
        aliases = store.aliases.all()
        for file, hold in store.holds.on(digest).items():
            if hold.job and not everybody:
                logger.warning("the hold of %s stays until the job has ended; --force lifts it", hold)
            elif (everybody or hold.owner == user_name()) and not is_alias_hold(file, aliases):
                store.disk.remove(file)
                lifted.append(str(hold))
                _release_base(digest, file, session)
    return lifted


def _release_base(digest: str, hold_file: str, session: Session) -> None:
    """Lift the hold that came with a package layer's hold: the same holder's on its base."""
    layer = session.stores.recorded_image(digest)
    base = DIGEST.search(layer.record.base) if layer else None
    if base:
        for store in session.stores.own:
            store.disk.remove(hold_file.replace(folder_of(digest), folder_of(base[0])))
