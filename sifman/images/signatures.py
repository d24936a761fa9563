"""Asking a registry for the signature that a rule demands. A start imports this only if no store keeps one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from sifman.base.errors import NotFoundError, OfflineError
from sifman.base.log import logger
from sifman.base.policy import SignatureRule
from sifman.base.reference import Reference
from sifman.base.signature import Signature
from sifman.images.kept_signatures import not_signed
from sifman.images.session import Session
from sifman.registry.access import with_repository
from sifman.registry.client import Repository
from sifman.registry.faults import UnreachableError
from sifman.registry.manifests import platforms
from sifman.registry.signatures import SignatureSearch, indexes_that_list


def find_signature(
    repository: Repository, digest: str, roots: Sequence[str], rule: SignatureRule, name: str
) -> Signature:
    """Return a signature of an image, or of an index that lists it, by one of the rule's keys. None is an error.

    `roots` are the digests to which the image's tags have led. If there are none, its indexes are searched for.
    """
    search = SignatureSearch(repository, rule.keys)
    for subject in _subjects(repository, digest, roots):
        if signature := search.find(subject):
            logger.info("%s is signed with the key in %s", name, signature.key.file)
            return signature
    raise not_signed(name, rule, search.finding, "another tag, since old ones are often unsigned; or ask its publisher")


def fetch_signature(reference: Reference, digest: str, rule: SignatureRule, name: str, session: Session) -> Signature:
    """Return the signature of an image that was stored before any rule asked for one. No layer is downloaded."""
    tags = (lookup.record for lookup in session.stores.names(f"{reference.repository}:"))
    roots = [entry.resolved for tag in tags for entry in tag.history if entry.digest == digest]
    if reference.digest and reference.digest != digest:
        roots.append(reference.digest)

    def ask(repository: Repository) -> Signature:
        return find_signature(repository, digest, _leading_to(digest, roots, repository), rule, name)

    try:
        return with_repository(reference.at(digest), session.settings, session.environ, ask)
    except (OfflineError, UnreachableError) as error:
        hint = f"sifman pull {reference}, where the registry can be reached; that keeps the signature in the store"
        raise not_signed(name, rule, f"the store keeps none, and {error}", hint) from error


def _subjects(repository: Repository, digest: str, roots: Sequence[str]) -> Iterator[str]:
    """Yield what may have been signed. Most publishers sign only the index."""
    yield from dict.fromkeys([*roots, digest])
    if not roots:
        yield from indexes_that_list(repository, digest)


def _leading_to(digest: str, roots: Iterable[str], repository: Repository) -> list[str]:
    """Return those of a record's digests that the registry confirms to stand for the image."""
    confirmed = []
    for root in dict.fromkeys(roots):
        with suppress(NotFoundError):  # the registry may have dropped an old index
            if root == digest or digest in platforms(repository, repository.name, root).values():
                confirmed.append(root)
    return confirmed
