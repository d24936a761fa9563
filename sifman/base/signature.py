"""A cosign signature that has been checked. The package `registry` finds it, and `store` keeps it."""

from __future__ import annotations

import base64
from dataclasses import dataclass
from pathlib import Path

from sifman.base.json_object import JsonObject
from sifman.base.public_key import PublicKey

_SHOWN_DIGITS = 16


@dataclass(frozen=True)
class Signature:
    """All that it takes to check a signature again without the registry."""

    key: PublicKey
    subject: str
    """The digest that was signed: that of the image's manifest, or of the index that lists it."""
    message: bytes
    """The very bytes that were signed, which name the subject."""
    value: bytes

    @classmethod
    def read(cls, stored: JsonObject) -> Signature:
        """Return the signature in a file of a store's signatures/."""
        return cls(
            key=PublicKey(file=Path(stored.get("key_file", str)), der=read_base64(stored, "key")),
            subject=stored.get("subject", str),
            message=read_base64(stored, "message"),
            value=read_base64(stored, "signature"),
        )

    def fields(self) -> dict[str, str]:
        """Return the signature as such a file holds it."""
        binary = {"key": self.key.der, "message": self.message, "signature": self.value}
        encoded = {name: base64.b64encode(data).decode() for name, data in binary.items()}
        return {"key_file": str(self.key.file), "subject": self.subject, **encoded}

    @property
    def signer(self) -> str:
        """The key's file and the start of its fingerprint, as `info` shows them."""
        return f"{self.key.file} (sha256:{self.key.fingerprint[:_SHOWN_DIGITS]})"


def read_base64(stored: JsonObject, key: str) -> bytes:
    """Return the bytes that a field holds in base64."""
    try:
        return base64.b64decode(stored.get(key, str))
    except ValueError as error:
        raise stored.invalid(key, "base64") from error
