"""Finding cosign's signatures of an image in its repository, in both of cosign's formats.

The old format has a manifest under the tag sha256-HEX.sig, with one layer for each signature. The new one has a
manifest for each Sigstore bundle, which the registry lists as a referrer of the image or under the tag sha256-HEX.
No transparency log is asked, as with `cosign verify --insecure-ignore-tlog --key`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from sifman.base import limits
from sifman.base.errors import NotFoundError, SifmanError
from sifman.base.json_object import JsonObject
from sifman.base.log import logger
from sifman.base.public_key import PublicKey
from sifman.base.reference import TAG
from sifman.base.signature import Signature, read_base64
from sifman.registry.client import Repository
from sifman.registry.key_check import verifier_for
from sifman.registry.manifests import digest_in_descriptor
from sifman.registry.tags import is_image_tag, newest_first

T = TypeVar("T")

_MOST_SIGNATURES = 100
"""How many signatures of one image are looked at, in each place where cosign puts them."""
_MOST_INDEXES = 200
"""How many indexes are read in search of a signed one, for an image that is known only by its own digest."""
_PAYLOAD_TYPE = "application/vnd.dev.cosign.simplesigning.v1+json"
_SIGNATURE_ANNOTATION = "dev.cosignproject.cosign/signature"
_PAYLOAD_KIND = "cosign container image signature"
_DIGEST_KEY = "docker-manifest-digest"
_BUNDLE_TYPE = "application/vnd.dev.sigstore.bundle"
_EMPTY_TYPE = "application/vnd.oci.empty.v1+json"
_STATEMENT_TYPE = b"application/vnd.in-toto+json"
_SIGNING_PREDICATE = "https://sigstore.dev/cosign/sign/v1"
"""Every other predicate is that of an attestation, which does not vouch for the image."""
_ENVELOPE = re.compile(rb"DSSEv1 [0-9]+ %b [0-9]+ (.*)" % re.escape(_STATEMENT_TYPE), re.DOTALL)
_SIGNATURE_TAG = re.compile(r"sha256-([0-9a-f]{64})(?:\.sig)?")
_MALFORMED = ("invalid-json", "invalid-field", "web-page")


@dataclass(frozen=True)
class _Claim:
    """A signature as the registry has it, which has not been checked."""

    message: bytes
    value: bytes


class SignatureSearch:
    """Looks in one repository for a signature by one of some keys, and notes what it finds instead."""

    def __init__(self, repository: Repository, keys: Sequence[PublicKey]) -> None:
        self._repository = repository
        self._verifiers = {key: verifier_for(key) for key in keys}
        self._has_other_key = False
        self._has_other_subject = False

    def find(self, subject: str) -> Signature | None:
        """Return a valid signature of the manifest or index with this digest, if the repository has one."""
        for claim in self._claims(subject):
            key = next((key for key, verify in self._verifiers.items() if verify(claim.value, claim.message)), None)
            subjects = _signed_digests(claim.message)
            if key and subject in subjects:
                logger.debug("%s is signed with the key in %s", subject, key.file)
                return Signature(key=key, subject=subject, message=claim.message, value=claim.value)
            self._has_other_subject |= bool(key and subjects)
            self._has_other_key |= bool(not key and subjects)
        return None

    @property
    def finding(self) -> str:
        """Why no signature has counted so far, as a clause about the image."""
        if self._has_other_subject:
            return "its signature is that of another image"
        return "its signature was not made with that key" if self._has_other_key else "it has no signature"

    def _claims(self, subject: str) -> Iterator[_Claim]:
        tag = subject.replace(":", "-")
        for layer in self._listed(f"{tag}.sig", "layers"):
            if layer.fields.get("mediaType") == _PAYLOAD_TYPE:
                yield from _unless_malformed(partial(self._claims_in_payload, layer))
        for list_members in (partial(self._listed, tag, "manifests"), partial(self._repository.referrers, subject)):
            for member in list_members()[:_MOST_SIGNATURES]:
                yield from _unless_malformed(partial(self._claims_in_member, member))

    def _claims_in_payload(self, layer: JsonObject) -> list[_Claim]:
        value = read_base64(layer.child("annotations"), _SIGNATURE_ANNOTATION)
        return [_Claim(message=self._content(layer), value=value)]

    def _claims_in_member(self, member: JsonObject) -> list[_Claim]:
        # Under the tag, cosign lists a bundle with the type of its empty configuration.
        kind = member.get("artifactType", str, "") or _EMPTY_TYPE
        if not kind.startswith((_BUNDLE_TYPE, _EMPTY_TYPE)):
            return []
        claims = []
        for layer in self._listed(digest_in_descriptor(member), "layers"):
            # A larger bundle is an attestation, such as a bill of materials.
            if layer.get("mediaType", str, "").startswith(_BUNDLE_TYPE) and _is_small(layer):
                claims += _claims_in_bundle(JsonObject.parse(self._content(layer), "a signature's bundle"))
        return claims

    def _listed(self, version: str, field: str) -> list[JsonObject]:
        return _listed(self._repository, version, field)[:_MOST_SIGNATURES]

    def _content(self, layer: JsonObject) -> bytes:
        if not _is_small(layer):
            raise layer.invalid("size", "that of a signature")
        return b"".join(self._repository.blob(digest_in_descriptor(layer), layer.get("size", int)))


def indexes_that_list(repository: Repository, digest: str) -> Iterator[str]:
    """Yield the indexes of a repository that list a manifest, for an image that is known only by its own digest.

    A registry cannot be asked for them. So the signed ones are read, or if no tag tells those, the newest tags.
    """
    try:
        tags = repository.listed_tags(TAG.fullmatch)
    except NotFoundError:
        return
    signed = sorted({f"sha256:{match[1]}" for match in map(_SIGNATURE_TAG.fullmatch, tags) if match} - {digest})
    for version in (signed or newest_first(filter(is_image_tag, tags)))[:_MOST_INDEXES]:
        if any(member.fields.get("digest") == digest for member in _listed(repository, version, "manifests")):
            yield version if signed else repository.digest(version)


def is_valid(signature: Signature) -> bool:
    """Return whether a kept signature is its key's, and is about its subject."""
    is_by_key = verifier_for(signature.key)(signature.value, signature.message)
    return is_by_key and signature.subject in _signed_digests(signature.message)


def _listed(repository: Repository, version: str, field: str) -> list[JsonObject]:
    """Return the descriptors in one field of a manifest or an index. One that is missing has none."""
    content = repository.manifest_if_any(version)
    return JsonObject.parse(content, f"the manifest {version} of {repository.name}").children(field) if content else []


def _claims_in_bundle(bundle: JsonObject) -> list[_Claim]:
    """Return the signatures of a bundle's envelope. What they cover is its body and the body's type, as DSSE says."""
    envelope = bundle.child("dsseEnvelope")
    kind, body = envelope.get("payloadType", str).encode(errors="replace"), read_base64(envelope, "payload")
    message = b"DSSEv1 %d %b %d %b" % (len(kind), kind, len(body), body)
    signatures = envelope.children("signatures")[:_MOST_SIGNATURES]
    return [_Claim(message=message, value=read_base64(signature, "sig")) for signature in signatures]


def _is_small(layer: JsonObject) -> bool:
    """Return whether a layer is small enough to be a signature."""
    return 0 <= layer.get("size", int) <= limits.REPLY_BYTES


def _unless_malformed(read: Callable[[], list[T]]) -> list[T]:
    """Return what `read` does. A malformed signature counts as none, so that it cannot hide a good one."""
    try:
        return read()
    except SifmanError as error:
        if error.code not in _MALFORMED:
            raise
        logger.debug("skipped a malformed signature: %s", error)
        return []


def _signed_digests(message: bytes) -> list[str]:
    """Return the digests of the images that a message vouches for. An attestation vouches for none."""
    envelope = _ENVELOPE.fullmatch(message)
    return _unless_malformed(lambda: _digests_in_statement(envelope[1]) if envelope else _digests_in_payload(message))


def _digests_in_statement(body: bytes) -> list[str]:
    statement = JsonObject.parse(body, "a signed statement")
    if statement.fields.get("predicateType") != _SIGNING_PREDICATE:
        return []
    return [f"sha256:{subject.child('digest').get('sha256', str, '')}" for subject in statement.children("subject")]


def _digests_in_payload(payload: bytes) -> list[str]:
    critical = JsonObject.parse(payload, "a signed payload").child("critical")
    if critical.fields.get("type") != _PAYLOAD_KIND:
        return []
    # The specification spells the key with a capital, and cosign without.
    return [str(value) for key, value in critical.child("image").fields.items() if key.lower() == _DIGEST_KEY]
