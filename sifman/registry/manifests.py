"""From a reference, through any index, to one platform's manifest and configuration."""

from __future__ import annotations

import re
from collections.abc import Generator, Sequence
from datetime import datetime
from typing import Protocol

from sifman.base import limits
from sifman.base.errors import NotFoundError, PlatformError, SifmanError
from sifman.base.json_object import JsonObject
from sifman.base.log import ignoring
from sifman.base.oci import Config, Layer, OciImage, SifArtifact
from sifman.base.platform import Platform
from sifman.base.reference import DIGEST
from sifman.base.text import excerpt, format_list, format_size

_IMAGE_CONFIGS = ("application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json")
SIF_CONFIG, SIF_LAYER = "application/vnd.sylabs.sif.config.v1+json", "application/vnd.sylabs.sif.layer.v1.sif"
FACTS = "sifman.facts"
_SIF_LAYERS = (SIF_LAYER, "appliciation/vnd.sylabs.sif.layer.tar")  # sic


class ImageSource(Protocol):
    """A registry's repository, or an archive."""

    name: str

    def manifest(self, version: str) -> tuple[bytes, str]: ...

    def blob(self, digest: str, size: int) -> Generator[bytes, None, None]: ...


def platforms(images: ImageSource, reference: str, top: str) -> dict[str, str]:
    """The manifest digest for each Linux platform on offer. A SIF, whose manifest names none, has "any"."""
    manifest = JsonObject.parse(images.manifest(top)[0], f"the manifest of {reference}")
    if "manifests" not in manifest.fields:
        source = _source(images, reference, manifest, top)
        return {str(source.platform) if isinstance(source, OciImage) else "any": top}
    entries = manifest.children("manifests")
    found: dict[str, str] = {}
    for entry in entries:
        if (platform := _platform_of(entry)) and platform.system == "linux":
            found.setdefault(str(platform), _digest(entry))
    if any(map(_may_be_any_image, entries)):
        for platform in map(Platform, ("amd64", "arm64", "ppc64le")):
            with ignoring(NotFoundError):
                found.setdefault(str(platform), resolve_platform(images, reference, top, platform).digest)
    return found


def resolve_platform(repository: ImageSource, reference: str, top: str, platform: Platform) -> OciImage | SifArtifact:
    """The platform's image in the manifest or index `top`. `reference` names it in errors."""
    what = f"the manifest of {reference}"
    data, top = repository.manifest(top)
    pending = [(JsonObject.parse(data, what), top, 1)]
    offered: list[Platform] = []
    budget = 4 * limits.INDEX_DEPTH
    while pending:
        manifest, digest, depth = pending.pop()
        if "manifests" not in manifest.fields:
            source = _source(repository, reference, manifest, digest)
            if isinstance(source, SifArtifact) or source.platform.rank_for(platform) is not None:
                return source
            offered.append(source.platform)
            continue
        entries = manifest.children("manifests")
        offered += filter(None, map(_platform_of, entries))
        for entry in reversed(_candidates(entries, platform)):
            budget -= 1
            if depth > limits.INDEX_DEPTH or budget < 0:
                raise SifmanError(
                    f"{reference} is over the limit of {limits.INDEX_DEPTH} nested indexes", code="over-limit"
                )
            data, digest = repository.manifest(_digest(entry))
            pending.append((JsonObject.parse(data, what), digest, depth + 1))

    names = sorted({excerpt(str(item), 40) for item in offered if item.system != "unknown"})
    usable = [name for name in names if name.startswith("linux/")]
    raise PlatformError(
        f"{reference} has no image for {platform}" + (f", only for {format_list(names)}" if names else ""),
        f"another tag, or --platform {usable[0]} to pull it for another machine" if usable else None,
    )


def _candidates(entries: Sequence[JsonObject], wanted: Platform) -> list[JsonObject]:
    """The best entry that names the platform. Failing that, those that name none and may hold it."""
    ranked = []
    for number, entry in enumerate(entries):
        platform = _platform_of(entry)
        if platform and (rank := platform.rank_for(wanted)) is not None:
            ranked.append((rank, number))
    if ranked:
        return [entries[min(ranked)[1]]]
    return list(filter(_may_be_any_image, entries))


def _may_be_any_image(entry: JsonObject) -> bool:
    """Return whether an entry names no platform, and is not a signature or the like.

    go-containerregistry gives every manifest the media type of its configuration as `artifactType`.
    """
    return not _platform_of(entry) and entry.get("artifactType", str, "") in ("", *_IMAGE_CONFIGS, SIF_CONFIG)


def _platform_of(entry: JsonObject) -> Platform | None:
    return _platform(entry.child("platform")) if entry.fields.get("platform") else None


def _platform(document: JsonObject) -> Platform:
    return Platform.of(
        document.get("architecture", str, "") or "amd64",
        document.get("variant", str, ""),
        document.get("os", str, "") or "linux",
    )


def obsolete_schema(reference: str) -> SifmanError:
    """Return the refusal of a schema 1 manifest."""
    return SifmanError(
        f"{reference} is in Docker's obsolete schema 1 format",
        f"a newer tag; or skopeo copy docker://{reference} oci-archive:old.tar && sifman pull oci-archive:old.tar",
        code="unsupported-image",
    )


def _source(repository: ImageSource, reference: str, manifest: JsonObject, digest: str) -> OciImage | SifArtifact:
    if manifest.fields.get("schemaVersion") == 1:
        raise obsolete_schema(reference)
    origin = f"{repository.name}@{digest}"
    layers = manifest.children("layers")
    if len(layers) == 1 and layers[0].get("mediaType", str, "") in _SIF_LAYERS:
        facts = JsonObject.parse(
            manifest.child("annotations").get(FACTS, str, "{}").encode(errors="replace"), manifest.what
        )
        noted = Config.read(facts), facts.get("architecture", str, "") or None
        return SifArtifact(origin, digest, _digest(layers[0]), _size(layers[0]), *noted)
    if any("squashfs" in layer.get("mediaType", str, "") for layer in layers):
        raise SifmanError(
            f"{reference} is an OCI-SIF, which only SingularityCE 4 reads",
            "singularity pull --oci",
            code="unsupported-image",
        )
    descriptor = JsonObject(manifest.get("config", dict), manifest.what)
    kind = descriptor.get("mediaType", str, "")
    if kind not in (*_IMAGE_CONFIGS, "application/octet-stream"):
        raise SifmanError(f"{reference} is not a container image: its type is '{excerpt(kind)}'", code="not-an-image")
    what = f"the configuration of {reference}"
    if _size(descriptor) > limits.CONFIG_BYTES:
        raise SifmanError(f"{what} is over the limit of {format_size(limits.CONFIG_BYTES)}", code="over-limit")
    if len(layers) > limits.LAYERS:
        raise SifmanError(f"{reference} is over the limit of {limits.LAYERS} layers", code="over-limit")

    config = JsonObject.parse(b"".join(repository.blob(_digest(descriptor), _size(descriptor))), what)
    diff_ids = config.child("rootfs").texts("diff_ids")
    if len(diff_ids) != len(layers) or not all(DIGEST.fullmatch(item) for item in diff_ids):
        raise config.invalid("diff_ids", "one digest for each layer")
    return OciImage(
        origin=origin,
        digest=digest,
        platform=_platform(config),
        created=_seconds(config.get("created", str, "")),
        config=Config.read(config.child("config")),
        layers=tuple(_layer(layer, diff_id) for layer, diff_id in zip(layers, diff_ids)),
    )


def _layer(descriptor: JsonObject, diff_id: str) -> Layer:
    kind = descriptor.get("mediaType", str, "")
    if kind.endswith("+encrypted"):
        raise SifmanError(
            f"{descriptor.what} has an encrypted layer, which sifman cannot read", code="unsupported-image"
        )
    return Layer(_digest(descriptor), _size(descriptor), kind, diff_id)


def _digest(descriptor: JsonObject) -> str:
    digest = descriptor.get("digest", str)
    if not DIGEST.fullmatch(digest):
        raise descriptor.invalid("digest", "a sha256 or sha512 digest")
    return digest


def _size(descriptor: JsonObject) -> int:
    size = descriptor.get("size", int)
    if not 0 <= size <= limits.UNPACKED_BYTES:
        raise descriptor.invalid("size", f"between 0 and {format_size(limits.UNPACKED_BYTES)}")
    return size


def _seconds(timestamp: str) -> int:
    """An RFC 3339 time as squashfs can hold it; 0 if it is missing or malformed."""
    try:
        moment = datetime.strptime(re.sub(r"\.\d+", "", timestamp), "%Y-%m-%dT%H:%M:%S%z")
    except ValueError:
        return 0
    return min(max(int(moment.timestamp()), 0), 0xFFFFFFFF)
