"""Making a store and a folder of modules match a site file.

For each name, the new versions come first, then the default moves, and only then are old versions retired. So a kill at
any moment leaves every module working, and the next run does the rest.
"""

from __future__ import annotations

import shlex
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.files import make_public_folder, make_public_parents
from sifman.base.leases import LONG_WORK_SECONDS
from sifman.base.log import logger
from sifman.base.oci import short_digest
from sifman.base.settings import load_settings
from sifman.base.text import format_list
from sifman.base.threads import Pool
from sifman.cluster.interpreter import find_interpreter
from sifman.cluster.module_records import require_module_name, reread
from sifman.cluster.module_writing import erase_module, require_fit_for_path, write_modulefiles
from sifman.cluster.site import defaults
from sifman.cluster.site.file import Entry, SiteFile
from sifman.cluster.site.installing import Installer
from sifman.cluster.site.records import SiteRecord, read_site_records
from sifman.cluster.site.versions import Version, VersionFinder, Wanted
from sifman.container.partitions import surveyed
from sifman.images.gc import collect_garbage
from sifman.images.listing import utc_time
from sifman.images.pull import PullOptions
from sifman.images.session import Session
from sifman.images.store_setup import init_store
from sifman.registry.tags import matching
from sifman.registry.transport import Transport
from sifman.store.store import Store

Action = Literal["added", "moved", "rewritten", "restored", "default", "retired", "removed", "deleted", "failed"]
_QUESTIONS_AT_ONCE = 4


@dataclass(frozen=True)
class Change:
    """One thing that `site apply` has done, or would do. Its JSON has these fields."""

    action: Action
    module: str | None
    """The module's name. It is None for an image that is deleted."""
    image: str | None = None
    detail: str | None = None


OnError = Callable[[str, SifmanError], None]
"""Is told of each failure, with the name of the module or the entry that it concerns."""


def apply_site_file(
    site: SiteFile, environ: Mapping[str, str], options: PullOptions, on_error: OnError, *, dry_run: bool
) -> Iterator[Change]:
    """Make the tree match the file, and yield each change as it is made. One failure does not stop the others."""
    require_fit_for_path(site.module_dir)
    _require_fit_for_a_site(Store(site.store))
    settings = replace(load_settings(environ), store=site.store, site_stores=())
    if not dry_run:
        _make_folders(site)
    session = Session.with_settings(settings, environ)
    store = session.stores.writable
    turn = (
        nullcontext() if dry_run else store.disk.lease("site-apply", "applying a site file", seconds=LONG_WORK_SECONDS)
    )
    with turn, closing(Transport(settings, environ)) as transport, Pool(_QUESTIONS_AT_ONCE) as pool:
        partitions = surveyed(session) if any(entry.fits is not None for entry in site.entries) else []
        finder = VersionFinder(session, transport, partitions)
        installer = Installer(site=site, session=session, interpreter=find_interpreter(environ), options=options)
        tree = _Tree(installer, finder, on_error, dry_run=dry_run)
        try:
            for entry, wanted in zip(site.entries, pool.map(finder.wanted, site.entries)):
                yield from tree.apply_entry(entry, wanted)
        finally:
            transport.close()  # after Ctrl-C, the questions that are still open end at once
        yield from tree.retire_unnamed_families()
        if store.config.site:
            for image in collect_garbage(session, dry_run=dry_run).removed:
                yield Change("deleted", None, image.digest, "it has had no name for the store's grace period")


def _require_fit_for_a_site(store: Store) -> None:
    """Refuse a person's or a group's store that has images, because all users could then read them."""
    if not store.config.site and store.digests():
        raise SifmanError(
            f"{store.root} has images and is not a site's store, and applying would open it to all users",
            f"another store; or, if that is meant, sifman store init {shlex.quote(str(store.root))} --site",
            code="not-a-site-store",
        )


def _make_folders(site: SiteFile) -> None:
    """Make the store and the folder of modules, or open them to everybody. Whatever is put into them follows suit."""
    store = Store(site.store)
    if not store.config.site or site.store.stat().st_mode & 0o055 != 0o055:
        with wrap_os_error(f"make {site.store}"):
            make_public_parents(site.store)
        init_store(str(site.store), group=None, site=True, quota=None, grace=None, reuse=None)
    with wrap_os_error(f"make {site.module_dir}"):
        make_public_folder(site.module_dir)


class _Tree:
    """The modules of one site file. In a dry run, only this object's records change."""

    def __init__(self, installer: Installer, finder: VersionFinder, on_error: OnError, *, dry_run: bool) -> None:
        self._installer = installer
        self._finder = finder
        self._on_error = on_error
        self._dry_run = dry_run
        self._folder: Path = installer.site.module_dir
        self._store = installer.session.stores.writable
        self._families: dict[str, dict[str, SiteRecord]] = {}
        for name, record in read_site_records(self._folder).items():
            self._families.setdefault(record.family, {})[name] = record

    def apply_entry(self, entry: Entry, wanted: Wanted) -> Iterator[Change]:
        """Install an entry's versions and retire its others. After any failure none is retired."""
        changes = [self._failure(entry.name, error) for error in wanted.errors]
        yield from changes
        for version in wanted.versions:
            changes += (made := list(self._guarded(f"{entry.name}/{version.tag}", self._install(entry, version))))
            yield from made
        records = self._families.get(entry.name, {})
        has_failed = any(change.action == "failed" for change in changes)
        names = {f"{entry.name}/{version.tag}" for version in wanted.versions}
        staying = [name for name, it in records.items() if (name in names or (has_failed and not it.retired))]
        yield from self._settle_family(entry.name, staying, entry)

    def retire_unnamed_families(self) -> Iterator[Change]:
        """Retire the modules whose whole entry has left the file."""
        for family in sorted(self._families.keys() - {entry.name for entry in self._installer.site.entries}):
            yield from self._settle_family(family, [], None)

    def _guarded(self, name: str, changes: Iterator[Change]) -> Iterator[Change]:
        try:
            yield from changes
        except SifmanError as error:
            yield self._failure(name, error)

    def _failure(self, name: str, error: SifmanError) -> Change:
        self._on_error(name, error)
        return Change("failed", name, detail=str(error))

    # Versions that the file names.

    def _install(self, entry: Entry, version: Version) -> Iterator[Change]:
        name = require_module_name(f"{entry.name}/{version.tag}")
        records = self._families.setdefault(entry.name, {})
        old = records.get(name) or SiteRecord(name=name, image=version.image)
        if self._installer.is_in_place(entry, version, old):
            return
        digests = self._finder.digests_by_platform(version, entry.options.platforms)
        if lacking := [str(platform) for platform in entry.options.platforms if str(platform) not in digests]:
            logger.warning(
                "%s has no image for %s, so %s will not work there", version.image, format_list(lacking), name
            )
        if self._dry_run:
            self._installer.check(entry, old)
            records[name] = replace(old, image=version.image, digests=digests, retired=0)
        else:
            records[name] = self._installer.install(entry, version, digests, old)
            if old.image != version.image:  # first, because only the old record tells of the old name
                self._unname(old)
            records[name].save(self._folder)
        yield Change(_action_for(old, version, digests), name, version.image, short_digest(version.root_digest))

    # The default, and the versions that the file no longer names.

    def _settle_family(self, family: str, staying: Sequence[str], entry: Entry | None) -> Iterator[Change]:
        records, now = self._families.get(family, {}), int(time.time())
        leaving = [record for name, record in sorted(records.items()) if name not in staying]
        grace = self._store.config.grace
        expired = [it for it in leaving if not it.digests or (it.retired and now - it.retired >= grace)]
        remaining = [name for name, record in records.items() if record.digests and record not in expired]
        working = [name for name in remaining if name in staying]

        named = f"{family}/{entry.default}" if entry else None
        default = named if named in working else _newest(working or remaining)
        yield from self._guarded(family, self._set_default(family, default, remaining, is_news=bool(working)))
        for record in leaving:
            if record in expired:
                yield from self._guarded(record.name, self._remove(record))
            else:
                yield from self._guarded(record.name, self._retire(record, default if working else None, now))

    def _set_default(
        self, family: str, default: str | None, names: Sequence[str], *, is_news: bool
    ) -> Iterator[Change]:
        earlier = defaults.current_default(self._folder, family)
        if not self._dry_run and default:
            from_shpc = [name for name in sorted(names) if self._families[family][name].is_from_shpc]
            defaults.write_default(self._folder, family, default, {f"{name}/module": name for name in from_shpc})
        elif not self._dry_run:
            defaults.remove_default(self._folder, family)
        if is_news and default and default != earlier:
            yield Change("default", default, self._families[family][default].image)

    def _retire(self, record: SiteRecord, successor: str | None, now: int) -> Iterator[Change]:
        retired = record.retired or now
        last_day = utc_time(retired + self._store.config.grace).date()
        advice = f"; use {successor} instead" if successor else ""
        warning = f"{record.name} is retired, and will be removed on {last_day}{advice}"
        if warning != record.warning and not self._dry_run:
            replace(record, retired=retired).save(self._folder)
            write_modulefiles(reread(record.module_in(self._folder)), warning=warning)
            replace(record, retired=retired, warning=warning).save(self._folder)
        if not record.retired:
            yield Change("retired", record.name, record.image, f"it goes on {last_day}{advice}")

    def _remove(self, record: SiteRecord) -> Iterator[Change]:
        del self._families[record.family][record.name]
        if not self._dry_run:
            self._unname(record)
            module = record.module_in(self._folder)
            with module.changing():
                erase_module(module, self._installer.session)
        if record.digests:
            yield Change("removed", record.name, record.image)

    def _unname(self, record: SiteRecord) -> None:
        """Take a module's tag out of the store, unless another module has it. The image can then be deleted."""
        if all(other.image != record.image for records in self._families.values() for other in records.values()):
            for name in self._store.names.all(record.image):
                if name.name == record.image:
                    self._store.remove_name(name)


def _action_for(old: SiteRecord, version: Version, digests: Mapping[str, str]) -> Action:
    if not old.digests:
        return "added"
    if old.retired:
        return "restored"
    is_same = old.root_digest == version.root_digest or old.digests == digests
    return "rewritten" if is_same else "moved"


def _newest(names: Sequence[str]) -> str | None:
    """Return the module with the newest version. A preview counts only if there is no release."""
    by_tag = {name.rpartition("/")[2]: name for name in names}
    return by_tag[matching("*", by_tag)[0]] if names else None
