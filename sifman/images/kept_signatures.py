"""The signatures that the stores keep. Looking one up needs neither the network nor cryptography."""

from __future__ import annotations

from sifman.base.errors import NotSignedError, StoreError
from sifman.base.log import ignoring
from sifman.base.policy import SignatureRule
from sifman.base.signature import Signature
from sifman.base.text import format_list
from sifman.images.session import Session
from sifman.store.store import Store


def has_signature(digest: str, rule: SignatureRule, home: Store, session: Session) -> bool:
    """Return whether any store keeps a signature of the image by one of the rule's keys.

    `home` is the store of the image that needs it. That one gets a copy, so that its other readers have it too.
    """
    for store in dict.fromkeys([home, *session.stores.all]):
        for key in rule.keys:
            if signature := store.signatures.get(digest, key):
                if store is not home and home not in session.stores.sites:
                    keep_signature(digest, signature, home, session)
                return True
    return False


def keep_signature(digest: str, signature: Signature, home: Store, session: Session) -> None:
    """Keep a signature in the image's store, or in the user's if that is a site's."""
    store = session.stores.writable if home in session.stores.sites else home
    with ignoring(StoreError):  # it has been checked all the same
        store.signatures.add(digest, signature)


def signer_of(digest: str, session: Session) -> str | None:
    """Return, in words, the keys with which an image is known to be signed."""
    signatures = [signature for store in session.stores.all for signature in store.signatures.of(digest)]
    return ", ".join({it.key.fingerprint: it.signer for it in reversed(signatures)}.values()) or None


def not_signed(name: str, rule: SignatureRule, finding: str, hint: str | None = None) -> NotSignedError:
    """Return the error for an image that does not satisfy a rule. `finding` says what was found instead."""
    keys = format_list(list(dict.fromkeys(str(key.file) for key in rule.keys)))
    return NotSignedError(f"{name} is refused: {rule.origin} asks for a signature by {keys}, but {finding}", hint)
