"""Whether an image that is on disk may be used: it is not withdrawn, and it satisfies the site's policy.

This is on the path of every start. Only an image that lacks a required signature costs more than a few small files.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

from sifman.base.errors import NotSignedError, RefusedError, SifmanError
from sifman.base.policy import Provenance
from sifman.base.reference import Reference
from sifman.images.kept_signatures import has_signature, keep_signature, not_signed
from sifman.images.provenance import declared_origin, provenance_in, provenance_of, stored_as, vouched_digest
from sifman.images.resolved import ByDigest, ByTag, FromArchive, FromWeb, ResolvedImage, lookup_of, source_of
from sifman.images.session import Session
from sifman.images.withdrawals import marks_of_file, marks_of_stored, refuse_withdrawn
from sifman.sif.identity import read_identity
from sifman.store.store import StoredImage

_UNCHECKABLE = "only an image that sifman itself pulls from a registry can be checked"


def admit_stored(stored: StoredImage, asked: ResolvedImage | None, session: Session) -> None:
    """Raise an error unless a stored image may be used. `asked` is the name under which it was found, if any.

    A tag, an address or an archive is judged as it is named. Any other name says nothing about where the image is
    from, so one of the places that the stores know for it must be allowed.
    """
    name = (asked.name if asked else None) or f"the image {stored.record.digest}"
    lookup = lookup_of(asked) if asked else None
    refuse_withdrawn(chain([lookup.record.current.resolved] if lookup else [], marks_of_stored(stored)), name, session)
    if not session.policy.limits_images or stored.record.base:  # a package layer is judged by its base
        return
    require_from = partial(_require_allowed_and_signed, stored, name=name, session=session)
    if isinstance(asked, (ByTag, FromWeb, FromArchive)):
        require_from(source_of(asked))
        return
    _require_any(_provenances(stored, session), require_from)
    if isinstance(asked, ByDigest):
        _require_signatures(stored, asked.reference, name, session)


def admit_file(path: Path, name: str, session: Session) -> None:
    """Raise an error unless an image file or folder may be used. A copy of an allowed registry's image may."""
    refuse_withdrawn(marks_of_file(path), name, session)
    if stored := stored_as(path, session):
        admit_stored(stored, None, session)
    elif session.policy.limits_images:
        places: list[Provenance | None] = [path, declared_origin(read_identity(path))]
        _require_any(filter(None, places), lambda place: admit_unchecked(place, name, session))


def admit_unchecked(provenance: Provenance | None, name: str, session: Session) -> None:
    """Raise an error unless images may come from a place, in a way in which sifman can check no signature.

    None stands for a place that no rule can name, such as library://.
    """
    session.policy.require_allowed(provenance, name)
    if rules := session.policy.signature_rules(provenance):
        raise not_signed(name, rules[0], _UNCHECKABLE)


def _require_any(provenances: Iterable[Provenance | None], require: Callable[[Provenance | None], None]) -> None:
    """Raise an error unless `require` passes for one provenance. A missing signature says more than a wrong place."""
    errors: list[SifmanError] = []
    for provenance in provenances:
        try:
            require(provenance)
        except (RefusedError, NotSignedError) as error:
            errors.append(error)
        else:
            return
    raise next((error for error in errors if error.code != RefusedError.code), errors[0])


def _provenances(stored: StoredImage, session: Session) -> Iterator[Provenance | None]:
    """Yield the places that the stores know for an image, the cheapest to find first."""
    record = stored.record
    origin = provenance_of(record)
    digests = {record.digest, record.build.base_digest if record.build else None}
    # An imported file may have been given a registry's name, whose rules then hold for it under any name.
    if not isinstance(origin, Path):
        yield origin
    # A name with a digest tells nothing, because it is recorded without asking its registry.
    names = [it.record.name for it in session.stores.names() if it.digest in digests and "@" not in it.record.name]
    yield from map(provenance_in, names)
    if isinstance(origin, Path) and not names:
        yield from filter(None, (origin, declared_origin(read_identity(stored.path))))


def _require_allowed_and_signed(
    stored: StoredImage, provenance: Provenance | None, *, name: str, session: Session
) -> None:
    """Raise an error unless images may come from a place, and this one has the signatures that its rules demand."""
    if provenance:  # an image that was built from nothing is the user's own work
        is_as_named = str(provenance) == name
        session.policy.require_allowed(provenance, name if is_as_named else f"{name}, from {provenance},")
    _require_signatures(stored, provenance, name, session)


def _require_signatures(stored: StoredImage, provenance: Provenance | None, name: str, session: Session) -> None:
    """Raise an error unless the image, or the one that it was built on, is signed as the rules for a place demand."""
    digest = vouched_digest(stored.record)
    for rule in session.policy.signature_rules(provenance):
        if has_signature(digest, rule, stored.store, session):
            continue
        if not isinstance(provenance, Reference) or isinstance(provenance_of(stored.record), Path):
            raise not_signed(name, rule, _UNCHECKABLE)
        from sifman.images.signatures import fetch_signature  # noqa: PLC0415  (it brings the HTTP libraries)

        keep_signature(digest, fetch_signature(provenance, digest, rule, name, session), stored.store, session)
