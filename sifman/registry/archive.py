"""An image in a file, as `docker save` or `skopeo copy` writes it, offered as a repository offers one."""

from __future__ import annotations

import bz2
import gzip
import hashlib
import json
import lzma
import os
import posixpath
import shutil
import tarfile
import zlib
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, BinaryIO

import zstandard

from sifman.base import limits
from sifman.base.errors import NotFoundError, SifmanError, wrap_os_error
from sifman.base.json_object import JsonObject
from sifman.base.log import ignoring
from sifman.base.oci import digest_of, short_digest
from sifman.base.reference import Archive, parse_reference
from sifman.base.text import excerpt, format_list, format_size

_MOST_MEMBERS = 100_000
_NAMES = ("io.containerd.image.name", "org.opencontainers.image.ref.name")
_UNPACKERS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda file: zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True),
}


class ArchivedRepository:
    name = "archive"
    """Not the file's name, on which the SIF's bytes should not depend."""

    def __init__(self, archive: Archive, file: BinaryIO) -> None:
        self._archive = archive
        self._file = file
        self._members = self._list()
        self._made: dict[str, bytes] = {}
        self._unchecked: dict[str, str] = {}
        """Docker's layers by their digest once unpacked, which the conversion checks."""
        has = [name for name in ("manifest.json", "index.json") if name in self._members]
        if not has:
            raise SifmanError(
                f"{archive.path} is not an image archive: it has no manifest.json or index.json",
                "write it with docker save, not docker export",
                code="not-an-archive",
            )
        is_docker = has[0 if archive.kind == "docker-archive" else -1] == "manifest.json"
        top = json.dumps(self._docker_manifest() if is_docker else self._oci_index()).encode()
        self.root_digest = digest_of(top)
        self._made[self.root_digest] = top

    def manifest(self, version: str) -> tuple[bytes, str]:
        data = self._made.get(version) or self._read(_blob_path(version), limits.MANIFEST_BYTES)
        if digest_of(data, version) != version:
            raise self._damaged(f"manifest {short_digest(version)} does not match its digest")
        return data, digest_of(data)

    def blob(self, digest: str, size: int) -> Generator[bytes, None, None]:
        if digest in self._made:
            yield self._made[digest]
        elif digest in self._unchecked:
            yield from self._chunks(self._unchecked[digest])
        else:
            found = hashlib.new(digest.partition(":")[0])
            if self._member(_blob_path(digest)).size == size:
                for chunk in self._chunks(_blob_path(digest)):
                    found.update(chunk)
                    yield chunk
            if found.hexdigest() != digest.partition(":")[2]:
                raise self._damaged(f"blob {short_digest(digest)} does not match its digest")

    def _oci_index(self) -> dict[str, Any]:
        index = JsonObject.parse(self._read("index.json", limits.MANIFEST_BYTES), f"index.json in {self._archive.path}")
        groups: dict[tuple[str, ...], list[Any]] = {}
        for entry in index.children("manifests"):
            names = tuple(filter(None, (entry.child("annotations").get(key, str, "") for key in _NAMES)))
            groups.setdefault(names, []).append(entry.fields)
        return {"manifests": list(groups.values())[self._choose(list(groups))]}

    def _docker_manifest(self) -> dict[str, Any]:
        what = f"manifest.json in {self._archive.path}"
        images = JsonObject.parse(b'{"images":%s}' % self._read("manifest.json", limits.MANIFEST_BYTES), what)
        entries = images.children("images")
        image = entries[self._choose([entry.texts("RepoTags") for entry in entries])]
        config = self._read(image.get("Config", str), limits.CONFIG_BYTES)
        digest, named = digest_of(config), posixpath.basename(image.get("Config", str)).removesuffix(".json")[-64:]
        if len(named) == 64 and not named.strip("0123456789abcdef") and not digest.endswith(named):
            raise self._damaged("its configuration does not match its digest")
        self._made[digest] = config
        diff_ids = (
            JsonObject.parse(config, f"the configuration in {self._archive.path}").child("rootfs").texts("diff_ids")
        )
        paths = image.texts("Layers")
        if len(paths) != len(diff_ids):
            raise image.invalid("Layers", "one file for each layer of the configuration")
        self._unchecked = dict(zip(diff_ids, paths))
        layers = []
        for diff_id, path in zip(diff_ids, paths):
            packed = next(self._chunks(path), b"").startswith(tuple(_UNPACKERS))
            kind = "application/vnd.oci.image.layer.v1.tar" + "+gzip" * packed
            layers.append({"mediaType": kind, "digest": diff_id, "size": self._member(path).size})
        descriptor = {"mediaType": "application/vnd.oci.image.config.v1+json", "digest": digest, "size": len(config)}
        return {"schemaVersion": 2, "config": descriptor, "layers": layers}

    def _choose(self, images: list[tuple[str, ...]]) -> int:
        """The number of the image that was asked for, given the names of each."""
        wanted, path = self._archive.selector, self._archive.path
        if not wanted and len(images) == 1:
            return 0
        for number, names in enumerate(images):
            if wanted and any(wanted in (name, name.rpartition(":")[2]) or _same(name, wanted) for name in names):
                return number
        known = [excerpt(names[0]) for names in images if names]
        problem = f"has no image {excerpt(wanted)}" if wanted else f"holds {len(images)} images"
        raise NotFoundError(
            f"{path} {problem}" + (f"; it has {format_list(known)}" if known else ""),
            f"{self._archive.kind}:{path}:{known[0]}" if known else None,
            code="not-in-archive",
        )

    def _list(self) -> dict[str, tarfile.TarInfo]:
        members: dict[str, tarfile.TarInfo] = {}
        try:
            with tarfile.open(fileobj=self._file, mode="r:", tarinfo=_BoundedInfo) as archive:
                for count, member in enumerate(archive):
                    if count == _MOST_MEMBERS:
                        raise SifmanError(
                            f"{self._archive.path} is over the limit of {_MOST_MEMBERS:,} files", code="over-limit"
                        )
                    members[posixpath.normpath(member.name)] = member
        except (tarfile.TarError, RecursionError) as error:
            raise SifmanError(
                f"{self._archive.path} is {'cut short' if members else 'not a tar archive'}", code="damaged-archive"
            ) from error
        return members

    def _member(self, name: str) -> tarfile.TarInfo:
        """Docker stores a layer that occurs twice as a link."""
        for _ in range(8):
            member = self._members.get(posixpath.normpath(name))
            if member and member.isreg():
                return member
            if not member or not (member.issym() or member.islnk()):
                break
            name = posixpath.join(posixpath.dirname(name) if member.issym() else "", member.linkname)
        raise self._damaged(f"it lacks {excerpt(name)}")

    def _chunks(self, name: str) -> Iterator[bytes]:
        member = self._member(name)
        for done in range(0, member.size, 1 << 20):
            wanted = min(member.size - done, 1 << 20)
            with wrap_os_error(f"read {self._archive.path}"):
                chunk = os.pread(self._file.fileno(), wanted, member.offset_data + done)
            if len(chunk) < wanted:
                raise SifmanError(f"{self._archive.path} is cut short", code="damaged-archive")
            yield chunk

    def _read(self, name: str, limit: int) -> bytes:
        if self._member(name).size > limit:
            raise SifmanError(
                f"{excerpt(name)} in {self._archive.path} is over the limit of {format_size(limit)}", code="over-limit"
            )
        return b"".join(self._chunks(name))

    def _damaged(self, cause: str) -> SifmanError:
        return SifmanError(f"{self._archive.path} is damaged: {cause}", code="damaged-archive")


class _BoundedInfo(tarfile.TarInfo):
    @classmethod
    def frombuf(cls, buf: Any, encoding: Any, errors: Any) -> Any:
        info = super().frombuf(buf, encoding, errors)
        if info.type in b"xgXLK" and info.size > limits.TAR_HEADER_BYTES:  # tarfile reads these whole
            raise SifmanError(
                f"a tar header is over the limit of {format_size(limits.TAR_HEADER_BYTES)}", code="over-limit"
            )
        return info


@contextmanager
def open_archive(archive: Archive, work: Path) -> Iterator[ArchivedRepository]:
    """A compressed archive cannot be read out of order, so it is first unpacked in `work`."""
    with ExitStack() as files:
        with wrap_os_error(f"read {archive.path}"):
            if not archive.path.is_file():
                raise NotFoundError(
                    f"{archive.path} {'is not a file' if archive.path.exists() else 'does not exist'}",
                    code="no-such-file",
                )
            file: BinaryIO = files.enter_context(open(archive.path, "rb"))
            head = os.pread(file.fileno(), 8, 0)
        if unpacker := next((opener for magic, opener in _UNPACKERS.items() if head.startswith(magic)), None):
            plain = files.enter_context(open(work / "archive.tar", "x+b"))
            _unpack(unpacker(file), plain, archive.path)
            file = plain
        yield ArchivedRepository(archive, file)


def _unpack(packed: IO[bytes], plain: BinaryIO, path: Path) -> None:
    try:
        shutil.copyfileobj(packed, plain, 1 << 20)
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
        if getattr(error, "errno", None):
            raise
        raise SifmanError(f"{path} is damaged or cut short: {error}", code="damaged-archive") from error
    plain.seek(0)


def _blob_path(digest: str) -> str:
    return "blobs/" + digest.replace(":", "/")


def _same(name: str, other: str) -> bool:
    with ignoring(SifmanError):
        return parse_reference(name) == parse_reference(other)
    return False
