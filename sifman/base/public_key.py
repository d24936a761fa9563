"""Reading a public key from a PEM file. That takes no cryptography, so a start can afford it."""

from __future__ import annotations

import base64
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.files import sha256_hex
from sifman.base.limits import SHORT_FILE_BYTES
from sifman.base.textfile import read_text

_PEM_BLOCK = re.compile(r"-----BEGIN PUBLIC KEY-----([^-]+)-----END PUBLIC KEY-----")


@dataclass(frozen=True)
class PublicKey:
    """A key with which signatures are checked, and the file that it was read from."""

    file: Path
    der: bytes = field(repr=False)

    @property
    def fingerprint(self) -> str:
        """The SHA-256 of the key in hex digits. It is the same wherever the file lies, and however it was saved."""
        return sha256_hex(self.der)


def read_public_keys(file: Path) -> list[PublicKey]:
    """Return the keys in a PEM file, such as the cosign.pub that `cosign generate-key-pair` writes."""
    text = " ".join(read_text(file, most_bytes=SHORT_FILE_BYTES).split())
    blocks = _PEM_BLOCK.findall(text)
    if blocks and len(blocks) < max(text.count("BEGIN PUBLIC KEY"), text.count("END PUBLIC KEY")):
        raise SifmanError(f"{file} has a public key that is cut off", "copy the key again", code="invalid-key")
    with suppress(ValueError):
        ders = [base64.b64decode("".join(block.split()), validate=True) for block in blocks]
        if ders and all(ders):
            return [PublicKey(file=file, der=der) for der in ders]
    problem = "is a private key, and not a public one" if "PRIVATE KEY-----" in text else "holds no whole public key"
    raise SifmanError(f"{file} {problem}", "a file that starts with -----BEGIN PUBLIC KEY-----", code="invalid-key")
