"""Checking a signature against its key. This is the only module that needs the optional package `cryptography`."""

from __future__ import annotations

import sys
from collections.abc import Callable

from sifman.base.errors import RefusedError
from sifman.base.public_key import PublicKey

Verifier = Callable[[bytes, bytes], bool]
"""Takes a signature and a message, and returns whether the key has made that signature of that message."""


def verifier_for(key: PublicKey) -> Verifier:
    """Return the check for one key, or raise an error if sifman cannot use that key."""
    try:
        from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm  # noqa: PLC0415
        from cryptography.hazmat.primitives import hashes, serialization  # noqa: PLC0415
        from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa  # noqa: PLC0415
    except ImportError as error:
        raise RefusedError(
            f"checking signatures with {key.file} needs the package cryptography, which is not installed",
            f"{sys.executable} -m pip install cryptography",
            code="missing-package",
        ) from error

    try:
        loaded = serialization.load_der_public_key(key.der)
    except (ValueError, UnsupportedAlgorithm) as error:
        raise RefusedError(f"the public key in {key.file} is damaged", code="invalid-key") from error
    if not isinstance(loaded, (ec.EllipticCurvePublicKey, rsa.RSAPublicKey)):
        raise RefusedError(f"the key in {key.file} is neither an ECDSA nor an RSA key", code="invalid-key")
    hash_of_curve = {"secp384r1": hashes.SHA384(), "secp521r1": hashes.SHA512()}

    def verify(signature: bytes, message: bytes) -> bool:
        try:
            if isinstance(loaded, ec.EllipticCurvePublicKey):
                loaded.verify(signature, message, ec.ECDSA(hash_of_curve.get(loaded.curve.name, hashes.SHA256())))
            else:
                loaded.verify(signature, message, padding.PKCS1v15(), hashes.SHA256())
        except InvalidSignature:
            return False
        return True

    return verify
