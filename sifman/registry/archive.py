"""An image in a file, as `docker save` or `skopeo copy` writes it, offered as a repository offers one."""

from __future__ import annotations

import bz2
import gzip
import hashlib
import json
import lzma
import os
import posixpath
import re
import shutil
import tarfile
import zlib
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, BinaryIO

import zstandard

from sifman.base import limits
from sifman.base.errors import NotFoundError, SifmanError, wrap_os_error
from sifman.base.json_object import JsonObject
from sifman.base.log import logger
from sifman.base.oci import digest_of, short_digest
from sifman.base.reference import Archive, parse_reference
from sifman.base.text import excerpt, format_list, format_size

_MOST_MEMBERS = 100_000
_MOST_LINKS_IN_A_ROW = 8
_CHUNK_BYTES = 1 << 20
_MAGIC_BYTES = 8
_NAME_ANNOTATIONS = ("io.containerd.image.name", "org.opencontainers.image.ref.name")
_CONFIG_TYPE = "application/vnd.oci.image.config.v1+json"
_PLAIN_LAYER_TYPE = "application/vnd.oci.image.layer.v1.tar"
_COMPRESSED_LAYER_TYPE = "application/vnd.oci.image.layer.v1.tar+gzip"
_EXTENDED_HEADER_TYPES = b"xgXLK"
"""The types of tar's pax headers and long names, which tarfile reads into memory whole."""
_DECOMPRESSOR_BY_MAGIC: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda file: zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True),
}


@contextmanager
def open_archive(archive: Archive, temporary_folder: Path) -> Iterator[ArchivedRepository]:
    """Yield the repository in an archive.

    A compressed archive cannot be read out of order, so it is first decompressed into `temporary_folder`.
    """
    with ExitStack() as files:
        with wrap_os_error(f"read {archive.path}"):
            if not archive.path.is_file():
                problem = "is not a file" if archive.path.exists() else "does not exist"
                raise NotFoundError(f"{archive.path} {problem}", code="no-such-file")
            file: BinaryIO = files.enter_context(open(archive.path, "rb"))
            decompressor = _decompressor_for(os.pread(file.fileno(), _MAGIC_BYTES, 0))
        if decompressor:
            logger.debug("decompressing %s into %s", archive.path, temporary_folder)
            plain = files.enter_context(open(temporary_folder / "archive.tar", "x+b"))
            _decompress(decompressor(file), plain, archive.path)
            file = plain
        yield ArchivedRepository(archive, file)


class ArchivedRepository:
    """The manifests and blobs of the image that was chosen in an archive. `file` is the uncompressed tar file."""

    name = "archive"
    """It is not the file's name, because the SIF's bytes should not depend on that."""

    def __init__(self, archive: Archive, file: BinaryIO) -> None:
        self._archive = archive
        self._file = file
        self._members = self._list_members()
        self._in_memory: dict[str, bytes] = {}
        """The root manifest, which is made here, and Docker's configuration, each keyed by its digest."""
        self._docker_layers: dict[str, str] = {}
        """The paths of Docker's layers, keyed by their digest once decompressed. The conversion checks that digest."""
        root = self._make_docker_manifest() if self._has_docker_layout() else self._make_oci_index()
        content = json.dumps(root).encode()
        self.root_digest = digest_of(content)
        self._in_memory[self.root_digest] = content

    def manifest(self, version: str) -> tuple[bytes, str]:
        """Return the manifest or index with the digest `version`, and its sha256 digest."""
        content = self._in_memory.get(version) or self._read_member(_blob_path(version), limits.MANIFEST_BYTES)
        if digest_of(content, version) != version:
            raise self._damaged(f"manifest {short_digest(version)} does not match its digest")
        return content, digest_of(content)

    def blob(self, digest: str, size: int) -> Generator[bytes, None, None]:
        """Yield a blob's bytes. If they do not match the digest, raise in place of ending."""
        if digest in self._in_memory:
            yield self._in_memory[digest]
        elif digest in self._docker_layers:
            yield from self._read_chunks(self._docker_layers[digest])
        else:
            yield from self._read_oci_blob(digest, size)

    def _read_oci_blob(self, digest: str, size: int) -> Iterator[bytes]:
        algorithm, _, expected_hash = digest.partition(":")
        hasher = hashlib.new(algorithm)
        if self._find_member(_blob_path(digest)).size == size:
            for chunk in self._read_chunks(_blob_path(digest)):
                hasher.update(chunk)
                yield chunk
        if hasher.hexdigest() != expected_hash:
            raise self._damaged(f"blob {short_digest(digest)} does not match its digest")

    # Choosing the image.

    def _has_docker_layout(self) -> bool:
        """Return whether to read Docker's manifest.json, and not OCI's index.json. With both, the prefix decides."""
        has_docker, has_oci = "manifest.json" in self._members, "index.json" in self._members
        if not has_docker and not has_oci:
            raise SifmanError(
                f"{self._archive.path} is not an image archive: it has no manifest.json or index.json",
                "write it with docker save, not docker export",
                code="not-an-archive",
            )
        if has_docker and has_oci:
            return self._archive.kind == "docker-archive"
        return has_docker

    def _make_oci_index(self) -> dict[str, Any]:
        """Return an index with only those entries of index.json that have the chosen image's name."""
        logger.debug("reading %s as an OCI archive", self._archive.path)
        content = self._read_member("index.json", limits.MANIFEST_BYTES)
        index = JsonObject.parse(content, f"index.json in {self._archive.path}")
        entries_by_names: dict[tuple[str, ...], list[Any]] = {}
        for entry in index.children("manifests"):
            annotations = entry.child("annotations")
            names = tuple(filter(None, (annotations.get(key, str, "") for key in _NAME_ANNOTATIONS)))
            entries_by_names.setdefault(names, []).append(entry.fields)
        names_of_images = list(entries_by_names)
        chosen_names = names_of_images[self._choose(names_of_images)]
        return {"manifests": entries_by_names[chosen_names]}

    def _make_docker_manifest(self) -> dict[str, Any]:
        """Return an OCI manifest for the chosen image of manifest.json, which lists only the paths of its parts."""
        logger.debug("reading %s as a Docker archive", self._archive.path)
        content = self._read_member("manifest.json", limits.MANIFEST_BYTES)
        # The file holds a list, and JsonObject takes only an object.
        listing = JsonObject.parse(b'{"images":%s}' % content, f"manifest.json in {self._archive.path}")
        images = listing.children("images")
        image = images[self._choose([image.texts("RepoTags") for image in images])]

        config = self._read_docker_config(image.get("Config", str))
        config_digest = digest_of(config)
        self._in_memory[config_digest] = config
        rootfs = JsonObject.parse(config, f"the configuration in {self._archive.path}").child("rootfs")
        diff_ids, paths = rootfs.texts("diff_ids"), image.texts("Layers")
        if len(paths) != len(diff_ids):
            raise image.invalid("Layers", "one file for each layer of the configuration")
        self._docker_layers = dict(zip(diff_ids, paths))
        return {
            "schemaVersion": 2,
            "config": {"mediaType": _CONFIG_TYPE, "digest": config_digest, "size": len(config)},
            "layers": [self._describe_docker_layer(diff_id, path) for diff_id, path in zip(diff_ids, paths)],
        }

    def _read_docker_config(self, path: str) -> bytes:
        """Return an image's configuration. If its file is named after a digest, it must match that."""
        config = self._read_member(path, limits.CONFIG_BYTES)
        hash_in_name = re.search(r"[0-9a-f]{64}\Z", posixpath.basename(path).removesuffix(".json"))
        if hash_in_name and not digest_of(config).endswith(hash_in_name[0]):
            raise self._damaged("its configuration does not match its digest")
        return config

    def _describe_docker_layer(self, diff_id: str, path: str) -> dict[str, Any]:
        is_compressed = _decompressor_for(next(self._read_chunks(path), b"")) is not None
        return {
            "mediaType": _COMPRESSED_LAYER_TYPE if is_compressed else _PLAIN_LAYER_TYPE,
            "digest": diff_id,
            "size": self._find_member(path).size,
        }

    def _choose(self, names_of_images: list[tuple[str, ...]]) -> int:
        """Return the position of the image that was asked for, given the names of each."""
        selector, path = self._archive.selector, self._archive.path
        if selector:
            for position, names in enumerate(names_of_images):
                if any(_selects(selector, name) for name in names):
                    return position
            message = f"{path} has no image {excerpt(selector)}"
        elif len(names_of_images) == 1:
            return 0
        else:
            message = f"{path} holds {len(names_of_images)} images"

        hint = None
        if choices := [excerpt(names[0]) for names in names_of_images if names]:
            message += f"; it has {format_list(choices)}"
            hint = f"{self._archive.kind}:{path}:{choices[0]}"
        raise NotFoundError(message, hint, code="not-in-archive")

    # Reading the tar file.

    def _list_members(self) -> dict[str, tarfile.TarInfo]:
        members: dict[str, tarfile.TarInfo] = {}
        try:
            with tarfile.open(fileobj=self._file, mode="r:", tarinfo=_BoundedTarInfo) as tar:
                for count, member in enumerate(tar):
                    if count == _MOST_MEMBERS:
                        raise SifmanError(
                            f"{self._archive.path} is over the limit of {_MOST_MEMBERS:,} files", code="over-limit"
                        )
                    members[posixpath.normpath(member.name)] = member
        except (tarfile.TarError, RecursionError) as error:
            problem = "is cut short" if members else "is not a tar archive"
            raise SifmanError(f"{self._archive.path} {problem}", code="damaged-archive") from error
        return members

    def _find_member(self, name: str) -> tarfile.TarInfo:
        """Return the regular file that a name leads to. Docker stores a layer that occurs twice as a link."""
        for _ in range(_MOST_LINKS_IN_A_ROW):
            member = self._members.get(posixpath.normpath(name))
            if member is None:
                break
            if member.isreg():
                return member
            if member.issym():
                name = posixpath.join(posixpath.dirname(name), member.linkname)
            elif member.islnk():
                name = member.linkname
            else:
                break
        raise self._damaged(f"it lacks {excerpt(name)}")

    def _read_chunks(self, name: str) -> Iterator[bytes]:
        member = self._find_member(name)
        for offset in range(0, member.size, _CHUNK_BYTES):
            length = min(member.size - offset, _CHUNK_BYTES)
            with wrap_os_error(f"read {self._archive.path}"):
                chunk = os.pread(self._file.fileno(), length, member.offset_data + offset)
            if len(chunk) < length:
                raise SifmanError(f"{self._archive.path} is cut short", code="damaged-archive")
            yield chunk

    def _read_member(self, name: str, limit: int) -> bytes:
        if self._find_member(name).size > limit:
            raise SifmanError(
                f"{excerpt(name)} in {self._archive.path} is over the limit of {format_size(limit)}", code="over-limit"
            )
        return b"".join(self._read_chunks(name))

    def _damaged(self, cause: str) -> SifmanError:
        return SifmanError(f"{self._archive.path} is damaged: {cause}", code="damaged-archive")


class _BoundedTarInfo(tarfile.TarInfo):
    """A tar header that is refused if it would make tarfile read too much into memory."""

    @classmethod
    def frombuf(cls, buf: Any, encoding: Any, errors: Any) -> Any:
        header = super().frombuf(buf, encoding, errors)
        if header.type in _EXTENDED_HEADER_TYPES and header.size > limits.TAR_HEADER_BYTES:
            raise SifmanError(
                f"a tar header is over the limit of {format_size(limits.TAR_HEADER_BYTES)}", code="over-limit"
            )
        return header


def _decompressor_for(first_bytes: bytes) -> Any:
    """Return the function that opens a compressed file which starts with these bytes, or None for any other file."""
    return next((opener for magic, opener in _DECOMPRESSOR_BY_MAGIC.items() if first_bytes.startswith(magic)), None)


def _decompress(decompressing: IO[bytes], plain: BinaryIO, path: Path) -> None:
    try:
        shutil.copyfileobj(decompressing, plain, _CHUNK_BYTES)
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
        if getattr(error, "errno", None):  # a fault of the disk; gzip and bz2 report damage by an OSError without one
            raise
        raise SifmanError(f"{path} is damaged or cut short: {error}", code="damaged-archive") from error
    plain.seek(0)


def _blob_path(digest: str) -> str:
    return "blobs/" + digest.replace(":", "/")


def _selects(selector: str, name: str) -> bool:
    """Return whether a selector means an image's name: it is that name, its tag, or another spelling of it."""
    if selector in (name, name.rpartition(":")[2]):
        return True
    with suppress(SifmanError):  # neither has to be a reference
        return parse_reference(name) == parse_reference(selector)
    return False
