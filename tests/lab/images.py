"""Images for tests: tar layers written by Python's tarfile, and the OCI documents around them."""

import gzip
import hashlib
import io
import json
import os
import tarfile
from dataclasses import dataclass, field

from sifman.base.platform import host_platform

MTIME = 1_700_000_000
HOST = host_platform().architecture
OCI = {
    "index": "application/vnd.oci.image.index.v1+json",
    "manifest": "application/vnd.oci.image.manifest.v1+json",
    "config": "application/vnd.oci.image.config.v1+json",
    "layer": "application/vnd.oci.image.layer.v1.tar+gzip",
}
DOCKER = {
    "index": "application/vnd.docker.distribution.manifest.list.v2+json",
    "manifest": "application/vnd.docker.distribution.manifest.v2+json",
    "config": "application/vnd.docker.container.image.v1+json",
    "layer": "application/vnd.docker.image.rootfs.diff.tar.gzip",
}


def member(name, kind, mode, data=b"", **attributes):
    info = tarfile.TarInfo(os.fsdecode(name))
    info.type, info.mode, info.size, info.mtime = kind, mode, len(data), MTIME
    for key, value in attributes.items():
        setattr(info, key, value)
    return info, data


def file(name, data=b"", mode=0o644, **attributes):
    return member(name, tarfile.REGTYPE, mode, os.fsencode(data), **attributes)


def folder(name, mode=0o755, **attributes):
    return member(name, tarfile.DIRTYPE, mode, **attributes)


def symlink(name, target):
    return member(name, tarfile.SYMTYPE, 0o777, linkname=os.fsdecode(target))


def hard_link(name, target):
    return member(name, tarfile.LNKTYPE, 0o644, linkname=os.fsdecode(target))


def tar(*members, format=tarfile.PAX_FORMAT):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format) as archive:
        for info, data in members:
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


def descriptor(data, media_type, **more):
    return {"mediaType": media_type, "digest": digest(data), "size": len(data), **more}


@dataclass
class Layer:
    blob: bytes
    diff_id: str

    @property
    def digest(self):
        return digest(self.blob)

    @classmethod
    def of(cls, archive, compress=lambda data: gzip.compress(data, 1, mtime=0)):
        return cls(compress(archive), digest(archive))


def layer(*members):
    return Layer.of(tar(*members))


@dataclass
class Image:
    layers: list
    config: dict = field(default_factory=dict)
    architecture: str = HOST
    variant: str = ""
    types: dict = field(default_factory=OCI.copy)

    @property
    def platform(self):
        return {"os": "linux", "architecture": self.architecture, **({"variant": self.variant} if self.variant else {})}

    @property
    def config_blob(self):
        rootfs = {"type": "layers", "diff_ids": [layer.diff_id for layer in self.layers]}
        fields = {"created": "2023-11-14T22:13:20.123456789Z", "config": self.config, "rootfs": rootfs}
        return json.dumps({**self.platform, **fields}).encode()

    @property
    def blobs(self):
        return {digest(blob): blob for blob in (self.config_blob, *(layer.blob for layer in self.layers))}

    @property
    def media_type(self):
        return self.types["manifest"]

    @property
    def manifest(self):
        config = descriptor(self.config_blob, self.types["config"])
        layers = [descriptor(layer.blob, self.types["layer"]) for layer in self.layers]
        fields = {"schemaVersion": 2, "mediaType": self.media_type, "config": config, "layers": layers}
        return json.dumps(fields).encode()

    @property
    def digest(self):
        return digest(self.manifest)

    def write_layout(self, target):
        """An OCI layout in which the image is tagged `latest`."""
        (target / "blobs/sha256").mkdir(parents=True)
        for name, blob in {**self.blobs, self.digest: self.manifest}.items():
            (target / "blobs" / name.replace(":", "/")).write_bytes(blob)
        entry = descriptor(self.manifest, self.media_type, annotations={"org.opencontainers.image.ref.name": "latest"})
        (target / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [entry]}))
        (target / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
        return target


@dataclass
class Index:
    members: list
    types: dict = field(default_factory=OCI.copy)
    platform = None

    @property
    def media_type(self):
        return self.types["index"]

    @property
    def manifest(self):
        entries = [
            descriptor(item.manifest, item.media_type, **({"platform": item.platform} if item.platform else {}))
            for item in self.members
        ]
        return json.dumps({"schemaVersion": 2, "mediaType": self.media_type, "manifests": entries}).encode()

    @property
    def digest(self):
        return digest(self.manifest)


class Attestation(Image):
    """What BuildKit puts beside an image in its index."""

    def __init__(self):
        types = {**OCI, "layer": "application/vnd.in-toto+json"}
        super().__init__([Layer.of(b"{}", bytes)], types=types)

    platform = {"os": "unknown", "architecture": "unknown"}  # noqa: RUF012


def marked(text, **options):
    """A tiny image that `mark_in` tells from others."""
    return Image([layer(file("which", text))], **options)


class Artifact(Image):
    """A SIF as `apptainer push oras://` stores it."""

    def __init__(self, sif, layer_type="application/vnd.sylabs.sif.layer.v1.sif"):
        types = {**OCI, "config": "application/vnd.sylabs.sif.config.v1+json", "layer": layer_type}
        super().__init__([Layer.of(sif, bytes)], types=types)

    config_blob = b"{}"
