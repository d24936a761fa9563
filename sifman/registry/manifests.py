"""From a reference, through any index, to one platform's manifest and configuration."""

from __future__ import annotations

import re
from collections.abc import Sequence
from datetime import datetime

from sifman.base import limits
from sifman.base.documents import Document
from sifman.base.errors import NotFoundError, SifmanError
from sifman.base.oci import Config, Layer, Source
from sifman.base.platform import Platform
from sifman.base.reference import DIGEST, Reference
from sifman.base.text import excerpt, in_units, listed
from sifman.registry.client import Repository

_IMAGE_CONFIGS = ("application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json")


def resolve(repository: Repository, reference: Reference, platform: Platform) -> tuple[Source, str]:
    """The image, and the digest that the reference itself has: that of the index, if there is one."""
    what = f"the manifest of {reference}"
    data, top = repository.manifest(reference.version)
    pending = [(Document.parse(data, what), top, 1)]
    offered: list[Platform] = []
    budget = 4 * limits.INDEX_DEPTH
    while pending:
        manifest, digest, depth = pending.pop()
        if "manifests" not in manifest.fields:
            source = _source(repository, reference, manifest, digest)
            if _rank(source.platform, platform) is not None:
                return source, top
            offered.append(source.platform)
            continue
        entries = manifest.children("manifests")
        offered += filter(None, map(_platform_of, entries))
        for entry in reversed(_candidates(entries, platform)):
            budget -= 1
            if depth > limits.INDEX_DEPTH or budget < 0:
                raise SifmanError(f"{reference} is over the limit of {limits.INDEX_DEPTH} nested indexes")
            data, digest = repository.manifest(_digest(entry))
            pending.append((Document.parse(data, what), digest, depth + 1))

    names = sorted({excerpt(str(item), 40) for item in offered if item.system != "unknown"})
    usable = [name for name in names if name.startswith("linux/")]
    raise NotFoundError(
        f"{reference} has no image for {platform}" + (f", only for {listed(names)}" if names else ""),
        f"another tag, or --platform {usable[0]} to pull it for another machine" if usable else None,
    )


def _candidates(entries: Sequence[Document], wanted: Platform) -> list[Document]:
    """The best entry that names the platform. Failing that, those that name none and may hold it."""
    ranked = []
    for number, entry in enumerate(entries):
        platform = _platform_of(entry)
        if platform and (rank := _rank(platform, wanted)) is not None:
            ranked.append((rank, number))
    if ranked:
        return [entries[min(ranked)[1]]]
    return [entry for entry in entries if not _platform_of(entry) and "artifactType" not in entry.fields]


def _rank(offered: Platform, wanted: Platform) -> tuple[int, str] | None:
    """Lower is better. Without a wish, the variant that asks least of the processor leads."""
    if (offered.system, offered.architecture) != (wanted.system, wanted.architecture):
        return None
    if offered.variant == wanted.variant:
        return 0, ""
    return None if offered.variant and wanted.variant else (1 + len(offered.variant), offered.variant)


def _platform_of(entry: Document) -> Platform | None:
    return _platform(entry.child("platform")) if entry.fields.get("platform") else None


def _platform(document: Document) -> Platform:
    return Platform.of(
        document.get("architecture", str, "") or "amd64",
        document.get("variant", str, ""),
        document.get("os", str, "") or "linux",
    )


def _source(repository: Repository, reference: Reference, manifest: Document, digest: str) -> Source:
    if manifest.fields.get("schemaVersion") == 1:
        raise SifmanError(f"{reference} is in Docker's obsolete schema 1 format", "a newer tag")
    descriptor = Document(manifest.get("config", dict), manifest.what)
    kind = descriptor.get("mediaType", str, "")
    if kind not in (*_IMAGE_CONFIGS, "application/octet-stream"):
        raise SifmanError(f"{reference} is not a container image: its type is '{excerpt(kind)}'")
    what = f"the configuration of {reference}"
    if _size(descriptor) > limits.CONFIG_BYTES:
        raise SifmanError(f"{what} is over the limit of {in_units(limits.CONFIG_BYTES)}")
    layers = manifest.children("layers")
    if len(layers) > limits.LAYERS:
        raise SifmanError(f"{reference} is over the limit of {limits.LAYERS} layers")

    config = Document.parse(b"".join(repository.blob(_digest(descriptor), _size(descriptor))), what)
    diff_ids = config.child("rootfs").texts("diff_ids")
    if len(diff_ids) != len(layers) or not all(DIGEST.fullmatch(item) for item in diff_ids):
        raise config.invalid("diff_ids", "one digest for each layer")
    return Source(
        origin=str(reference.at(digest)),
        digest=digest,
        platform=_platform(config),
        created=_seconds(config.get("created", str, "")),
        config=Config.read(config.child("config")),
        layers=tuple(_layer(layer, diff_id) for layer, diff_id in zip(layers, diff_ids)),
    )


def _layer(descriptor: Document, diff_id: str) -> Layer:
    kind = descriptor.get("mediaType", str, "")
    if kind.endswith("+encrypted"):
        raise SifmanError(f"{descriptor.what} has an encrypted layer, which sifman cannot read")
    return Layer(_digest(descriptor), _size(descriptor), kind, diff_id)


def _digest(descriptor: Document) -> str:
    digest = descriptor.get("digest", str)
    if not DIGEST.fullmatch(digest):
        raise descriptor.invalid("digest", "a sha256 or sha512 digest")
    return digest


def _size(descriptor: Document) -> int:
    size = descriptor.get("size", int)
    if not 0 <= size <= limits.UNPACKED_BYTES:
        raise descriptor.invalid("size", f"between 0 and {in_units(limits.UNPACKED_BYTES)}")
    return size


def _seconds(timestamp: str) -> int:
    """An RFC 3339 time as squashfs can hold it; 0 if it is missing or malformed."""
    try:
        moment = datetime.strptime(re.sub(r"\.\d+", "", timestamp), "%Y-%m-%dT%H:%M:%S%z")
    except ValueError:
        return 0
    return min(max(int(moment.timestamp()), 0), 0xFFFFFFFF)
