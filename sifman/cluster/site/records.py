"""What `site apply` records of each module that it has written, in site.json beside the module's own record."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.files import in_subfolders, write_json
from sifman.base.folders import WRAPPERS
from sifman.base.json_object import JsonObject
from sifman.base.log import logger
from sifman.cluster import generated
from sifman.cluster.module_records import SITE_RECORD, Module, require_module_name
from sifman.launch.request import WrapperDefaults

_FORMAT = 1


@dataclass(frozen=True)
class SiteRecord:
    """A module that belongs to a site file. The record is written before the module, and again once that is whole."""

    name: str
    image: str
    root_digest: str = ""
    digests: Mapping[str, str] = field(default_factory=dict)
    """The module's image for each platform. There is none until the module has been written."""
    fingerprint: str = ""
    """A hash of all else that the module was written from. It is empty while the module is being written."""
    is_from_shpc: bool = False
    retired: int = 0
    """When the file stopped naming the module, in Unix seconds; or 0."""
    warning: str = ""
    """What the retired module says when it is loaded."""

    @property
    def family(self) -> str:
        """The module's name without its version."""
        return self.name.rpartition("/")[0]

    def module_in(self, folder: Path) -> Module:
        """Return a module that has this one's paths and its holder, and no commands."""
        return Module(
            name=self.name,
            folder=folder,
            image=self.image,
            pinned="",
            commands=(),
            syntax="tcl",
            extras=WrapperDefaults(),
        )

    def save(self, folder: Path) -> None:
        """Write the record into a folder of modules."""
        file = self.module_in(folder).site_record_file
        with wrap_os_error(f"write {file}"):
            generated.make_folders(folder, file.parent)
            write_json(file, {"format": _FORMAT, **asdict(self)}, mode=file.parent.stat().st_mode & 0o664)


def read_site_records(folder: Path) -> dict[str, SiteRecord]:
    """Return the records in a folder of modules, by name. A damaged one is written again if the file still names it."""
    records = {}
    for file in in_subfolders(folder / WRAPPERS, SITE_RECORD):
        try:
            record = _read(file)
            records[record.name] = record
        except SifmanError as error:
            if error.code == "newer-format":
                raise
            logger.warning("ignored a damaged record: %s", error)
    return records


def _read(file: Path) -> SiteRecord:
    with wrap_os_error(f"read {file}"):
        fields = JsonObject.parse(file.read_bytes(), str(file))
    if fields.get("format", int) != _FORMAT:
        raise SifmanError(f"{file} is from a newer sifman", "upgrade sifman", code="newer-format")
    digests = fields.child("digests")
    return SiteRecord(
        name=require_module_name(fields.get("name", str)),
        image=fields.get("image", str),
        root_digest=fields.get("root_digest", str),
        digests={platform: digests.get(platform, str) for platform in digests.fields},
        fingerprint=fields.get("fingerprint", str),
        is_from_shpc=fields.get("is_from_shpc", bool),
        retired=fields.get("retired", int),
        warning=fields.get("warning", str),
    )
