"""From a reference, through any index, to one platform's manifest and configuration."""

from __future__ import annotations

import re
from collections.abc import Generator, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Protocol

from sifman.base import limits
from sifman.base.errors import NotFoundError, PlatformError, SifmanError
from sifman.base.json_object import JsonObject
from sifman.base.log import logger
from sifman.base.oci import ImageConfig, Layer, OciImage, SifArtifact
from sifman.base.platform import Platform
from sifman.base.reference import DIGEST
from sifman.base.text import excerpt, format_list, format_size

SIF_CONFIG_TYPE = "application/vnd.sylabs.sif.config.v1+json"
SIF_LAYER_TYPE = "application/vnd.sylabs.sif.layer.v1.sif"
FACTS_ANNOTATION = "sifman.facts"
"""The annotation in which `sifman push` notes a SIF's architecture and what it requires."""
_IMAGE_CONFIG_TYPES = ("application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json")
_SIF_LAYER_TYPES = (SIF_LAYER_TYPE, "appliciation/vnd.sylabs.sif.layer.tar")  # the old type is misspelt so
_COMMON_ARCHITECTURES = ("amd64", "arm64", "ppc64le")
_MANIFESTS_FOR_EACH_LEVEL = 4
"""Times the limit on the depth of indexes, this is how many manifests one search may ask for."""
_LATEST_SQUASHFS_TIME = 0xFFFFFFFF


class ImageSource(Protocol):
    """Something that has manifests and blobs: a registry's repository, or an archive."""

    name: str

    def manifest(self, version: str) -> tuple[bytes, str]:
        """Return the manifest or index with this tag or digest, and its digest."""

    def blob(self, digest: str, size: int) -> Generator[bytes, None, None]:
        """Yield a blob's bytes. If they are not the right ones, raise in place of ending."""


def platforms(source: ImageSource, name: str, root_digest: str) -> dict[str, str]:
    """Return the manifest digest for each Linux platform on offer. A SIF, whose manifest names none, has "any".

    `name` is what errors call the image.
    """
    content, _ = source.manifest(root_digest)
    root = JsonObject.parse(content, f"the manifest of {name}")
    if not _is_index(root):
        image = _read_image(source, name, root, root_digest)
        return {str(image.platform) if isinstance(image, OciImage) else "any": root_digest}

    entries = root.children("manifests")
    digests: dict[str, str] = {}
    for entry in entries:
        platform = _platform_of_entry(entry)
        if platform and platform.system == "linux":
            digests.setdefault(str(platform), digest_in_descriptor(entry))
    if any(map(_may_be_any_image, entries)):
        for platform in map(Platform, _COMMON_ARCHITECTURES):
            with suppress(NotFoundError):
                digests.setdefault(str(platform), resolve_platform(source, name, root_digest, platform).digest)
    return digests


def resolve_platform(source: ImageSource, name: str, version: str, platform: Platform) -> OciImage | SifArtifact:
    """Return a platform's image in the manifest or index with this tag or digest. `name` is what errors call it."""
    description = f"the manifest of {name}"
    content, root_digest = source.manifest(version)
    pending = [(JsonObject.parse(content, description), root_digest, 1)]
    offered: list[Platform] = []
    requests_left = _MANIFESTS_FOR_EACH_LEVEL * limits.INDEX_DEPTH
    while pending:
        manifest, digest, depth = pending.pop()
        if not _is_index(manifest):
            image = _read_image(source, name, manifest, digest)
            if isinstance(image, SifArtifact) or image.platform.rank_for(platform) is not None:
                logger.debug("the manifest of %s for %s is %s", name, platform, digest)
                return image
            offered.append(image.platform)
            continue

        entries = manifest.children("manifests")
        offered += filter(None, map(_platform_of_entry, entries))
        for entry in reversed(_candidates(entries, platform)):
            requests_left -= 1
            if depth > limits.INDEX_DEPTH or requests_left < 0:
                raise SifmanError(f"{name} is over the limit of {limits.INDEX_DEPTH} nested indexes", code="over-limit")
            content, digest = source.manifest(digest_in_descriptor(entry))
            pending.append((JsonObject.parse(content, description), digest, depth + 1))
    raise _platform_error(name, platform, offered)


def obsolete_schema_error(name: str) -> SifmanError:
    """Return the refusal of a schema 1 manifest."""
    return SifmanError(
        f"{name} is in Docker's obsolete schema 1 format",
        f"a newer tag; or skopeo copy docker://{name} oci-archive:old.tar && sifman pull oci-archive:old.tar",
        code="unsupported-image",
    )


# Indexes.


def _is_index(manifest: JsonObject) -> bool:
    return "manifests" in manifest.fields


def _candidates(entries: Sequence[JsonObject], wanted: Platform) -> list[JsonObject]:
    """Return the best entry that names the platform. Failing that, return those that name none and may hold it."""
    ranked = []
    for position, entry in enumerate(entries):
        platform = _platform_of_entry(entry)
        rank = platform.rank_for(wanted) if platform else None
        if rank is not None:
            ranked.append((rank, position))
    if not ranked:
        return list(filter(_may_be_any_image, entries))
    _, best_position = min(ranked)
    return [entries[best_position]]


def _may_be_any_image(entry: JsonObject) -> bool:
    """Return whether an entry names no platform, and is not a signature or the like.

    go-containerregistry gives every manifest the media type of its configuration as `artifactType`.
    """
    if _platform_of_entry(entry):
        return False
    return entry.get("artifactType", str, "") in ("", *_IMAGE_CONFIG_TYPES, SIF_CONFIG_TYPE)


def _platform_of_entry(entry: JsonObject) -> Platform | None:
    return _read_platform(entry.child("platform")) if entry.fields.get("platform") else None


def _read_platform(fields: JsonObject) -> Platform:
    architecture = fields.get("architecture", str, "") or "amd64"
    variant = fields.get("variant", str, "")
    system = fields.get("os", str, "") or "linux"
    return Platform.of(architecture, variant, system)


def _platform_error(name: str, wanted: Platform, offered: Iterable[Platform]) -> PlatformError:
    # An attestation has the platform unknown/unknown.
    others = sorted({excerpt(str(platform), 40) for platform in offered if platform.system != "unknown"})
    usable = [other for other in others if other.startswith("linux/")]
    only_for = f", only for {format_list(others)}" if others else ""
    hint = f"another tag, or --platform {usable[0]} to pull it for another machine" if usable else None
    return PlatformError(f"{name} has no image for {wanted}{only_for}", hint)


# Manifests.


def _read_image(source: ImageSource, name: str, manifest: JsonObject, digest: str) -> OciImage | SifArtifact:
    """Return the image that a manifest describes. Its configuration is downloaded, but no layer."""
    if manifest.fields.get("schemaVersion") == 1:
        raise obsolete_schema_error(name)
    origin = f"{source.name}@{digest}"
    layers = manifest.children("layers")
    if len(layers) == 1 and layers[0].get("mediaType", str, "") in _SIF_LAYER_TYPES:
        return _read_sif_artifact(manifest, layers[0], origin=origin, digest=digest)
    if any("squashfs" in layer.get("mediaType", str, "") for layer in layers):
        raise SifmanError(
            f"{name} is an OCI-SIF, which only SingularityCE 4 reads",
            "singularity pull --oci",
            code="unsupported-image",
        )

    descriptor = _config_descriptor(name, manifest)
    if len(layers) > limits.LAYERS:
        raise SifmanError(f"{name} is over the limit of {limits.LAYERS} layers", code="over-limit")
    content = b"".join(source.blob(digest_in_descriptor(descriptor), _size_in(descriptor)))
    config = JsonObject.parse(content, f"the configuration of {name}")
    diff_ids = config.child("rootfs").texts("diff_ids")
    if len(diff_ids) != len(layers) or not all(DIGEST.fullmatch(diff_id) for diff_id in diff_ids):
        raise config.invalid("diff_ids", "one digest for each layer")
    return OciImage(
        origin=origin,
        digest=digest,
        platform=_read_platform(config),
        created=_parse_time(config.get("created", str, "")),
        config=ImageConfig.read(config.child("config")),
        layers=tuple(_read_layer(layer, diff_id) for layer, diff_id in zip(layers, diff_ids)),
    )


def _read_sif_artifact(manifest: JsonObject, layer: JsonObject, *, origin: str, digest: str) -> SifArtifact:
    annotation = manifest.child("annotations").get(FACTS_ANNOTATION, str, "{}")
    facts = JsonObject.parse(annotation.encode(errors="replace"), manifest.label)
    return SifArtifact(
        origin=origin,
        digest=digest,
        blob=digest_in_descriptor(layer),
        size=_size_in(layer),
        config=ImageConfig.read(facts),
        architecture=facts.get("architecture", str, "") or None,
    )


def _config_descriptor(name: str, manifest: JsonObject) -> JsonObject:
    """Return the descriptor of a manifest's configuration, if that is a container image's and small enough."""
    descriptor = JsonObject(manifest.get("config", dict), manifest.label)
    media_type = descriptor.get("mediaType", str, "")
    if media_type not in (*_IMAGE_CONFIG_TYPES, "application/octet-stream"):
        raise SifmanError(f"{name} is not a container image: its type is '{excerpt(media_type)}'", code="not-an-image")
    if _size_in(descriptor) > limits.CONFIG_BYTES:
        raise SifmanError(
            f"the configuration of {name} is over the limit of {format_size(limits.CONFIG_BYTES)}", code="over-limit"
        )
    return descriptor


def _read_layer(descriptor: JsonObject, diff_id: str) -> Layer:
    media_type = descriptor.get("mediaType", str, "")
    if media_type.endswith("+encrypted"):
        raise SifmanError(
            f"{descriptor.label} has an encrypted layer, which sifman cannot read", code="unsupported-image"
        )
    return Layer(
        digest=digest_in_descriptor(descriptor), size=_size_in(descriptor), media_type=media_type, diff_id=diff_id
    )


def digest_in_descriptor(descriptor: JsonObject) -> str:
    """Return the digest that a descriptor names, after checking its form."""
    digest = descriptor.get("digest", str)
    if not DIGEST.fullmatch(digest):
        raise descriptor.invalid("digest", "a sha256 or sha512 digest")
    return digest


def _size_in(descriptor: JsonObject) -> int:
    size = descriptor.get("size", int)
    if not 0 <= size <= limits.UNPACKED_BYTES:
        raise descriptor.invalid("size", f"between 0 and {format_size(limits.UNPACKED_BYTES)}")
    return size


def _parse_time(timestamp: str) -> int:
    """Return an RFC 3339 time in seconds, as far as squashfs can hold it. It is 0 if it is missing or malformed."""
    try:
        moment = datetime.strptime(re.sub(r"\.\d+", "", timestamp), "%Y-%m-%dT%H:%M:%S%z")
    except ValueError:
        logger.debug("the image's time of creation, '%s', is taken as 0", excerpt(timestamp))
        return 0
    return min(max(int(moment.timestamp()), 0), _LATEST_SQUASHFS_TIME)
