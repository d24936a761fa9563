"""Putting one version of a site's module in place: its images in the store, their name, and the module's files."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from sifman.base.errors import SifmanError
from sifman.base.files import sha256_hex
from sifman.base.log import ignoring, logger
from sifman.base.platform import Platform
from sifman.base.text import format_list
from sifman.base.version import VERSION
from sifman.cluster import generated
from sifman.cluster.interpreter import Interpreter
from sifman.cluster.module_commands import choose_commands, is_missing
from sifman.cluster.module_records import reread
from sifman.cluster.module_writing import write_module
from sifman.cluster.site.file import Entry, SiteFile
from sifman.cluster.site.records import SiteRecord
from sifman.cluster.site.versions import Version
from sifman.container.presets.applying import require_presets_fit
from sifman.container.presets.files import named_presets
from sifman.images.kept_signatures import has_signature
from sifman.images.local import LocalImage, open_pinned
from sifman.images.pull import PullOptions, fetch
from sifman.images.session import Session
from sifman.launch.binds import parse_bind
from sifman.launch.request import WrapperDefaults
from sifman.store.records import HistoryEntry


@dataclass(frozen=True)
class Installer:
    """Installs versions into one site's tree. The session's only store is the site's."""

    site: SiteFile
    session: Session
    interpreter: Interpreter
    options: PullOptions

    def fingerprint(self, entry: Entry) -> str:
        """Return a hash of all that the files of an entry's modules depend on, apart from their images."""
        return sha256_hex(ascii((VERSION, self.interpreter, self.site.store, self.site.module_dir, entry.options)))

    def is_in_place(self, entry: Entry, version: Version, record: SiteRecord) -> bool:
        """Return whether a version is installed as the file says, with nothing removed, damaged or unsigned."""
        wanted = (version.image, version.root_digest, self.fingerprint(entry))
        if record.retired or (record.image, record.root_digest, record.fingerprint) != wanted:
            return False
        store = self.session.stores.writable
        rules = self.session.policy.signature_rules(version.source) if version.source else []
        for platform, digest in record.digests.items():
            name = store.names.get(record.image, platform) or store.aliases.get(record.image, platform)
            if not (name and name.current.digest == digest and store.image(digest)):
                return False
            if not all(has_signature(digest, rule, store, self.session) for rule in rules):
                return False
        with ignoring(SifmanError, OSError):
            module = reread(record.module_in(self.site.module_dir))
            return generated.is_ours(module.file) and set(module.wrapper_names) <= set(os.listdir(module.bin_folder))
        return False

    def check(self, entry: Entry, record: SiteRecord) -> WrapperDefaults:
        """Refuse a module whose faults show without its image, and return what its wrappers add to each start."""
        module, options = record.module_in(self.site.module_dir), entry.options
        generated.require_ours_or_free(module.tcl_file, module.lua_file, remedy="move it away, or rename the entry")
        if module.record_file.exists() and not module.site_record_file.exists():
            raise SifmanError(
                f"sifman module add has made {module.name}, and its options would be lost",
                f"put them into the entry, and sifman module rm {module.name} --dir {shlex.quote(str(module.folder))}",
                code="foreign-file",
            )
        named_presets(options.presets, self.session.environ)
        return WrapperDefaults(
            binds=[bind for text in options.binds for bind in parse_bind(text, f"the module {entry.name}")],
            env=options.env,
            entrypoint=options.entrypoint,
            presets=options.presets,
        )

    def install(self, entry: Entry, version: Version, digests: Mapping[str, str], record: SiteRecord) -> SiteRecord:
        """Install a version over what `record` describes, and return the new record, which is not saved yet.

        The old image stays held until the last wrapper leads to the new one, so the module works at every moment.
        """
        options, extras = entry.options, self.check(entry, record)
        replace(record, fingerprint="").save(self.site.module_dir)
        by_platform = {platform: self._stored(entry, version, platform) for platform in map(Platform.read, digests)}
        images = list(by_platform.values())
        require_presets_fit(options.presets, images[0], self.session.environ, check=self.session.settings.check)
        words_by_command = self._commands(entry, images, extras)
        aliases = {
            name: words for name, words in words_by_command.items() if list(map(os.path.basename, words)) != [name]
        }
        module = replace(
            record.module_in(self.site.module_dir),
            image=version.image,
            # Each node finds its own platform's image under the digest of the index.
            pinned=str(version.source) if len(images) > 1 else images[0].pinned_reference,
            commands=[words[0] for name, words in words_by_command.items() if name not in aliases],
            aliases=aliases,
            extras=extras,
            is_from_shpc=options.is_from_shpc,
        )
        with module.changing():
            write_module(module, by_platform, self.interpreter, self.session, self.options)
        return SiteRecord(
            name=record.name,
            image=version.image,
            root_digest=version.root_digest,
            digests={str(platform): image.identity for platform, image in by_platform.items()},
            fingerprint=self.fingerprint(entry),
            is_from_shpc=options.is_from_shpc,
        )

    def _stored(self, entry: Entry, version: Version, platform: Platform) -> LocalImage:
        """Return one platform's image of a version, after pulling it if need be and giving it its tag in the store."""
        session = self.session.for_platform(platform)
        store, options = session.stores.writable, replace(self.options, share=entry.share)
        if version.source:
            fetched = fetch(version.source, version.image, session, options)
            if fetched.image.store is not store or fetched.image.record.private:
                raise SifmanError(
                    f"{version.image} needs a login, and a site's images are open to all users",
                    "share = true in its entry, if its licence allows that",
                    code="private-image",
                )
            digest, is_new = fetched.image.record.digest, not store.names.get(version.image, str(platform))
            store.record_index(version.root_digest, str(platform), digest)
            step = HistoryEntry(
                digest=digest,
                resolved=version.root_digest,
                action="pull" if is_new else "update",
                private=fetched.needs_login,
            )
            store.point(version.image, str(platform), step)
        return open_pinned(version.image, session, options)

    def _commands(
        self, entry: Entry, images: Sequence[LocalImage], extras: WrapperDefaults
    ) -> dict[str, Sequence[str]]:
        """Return the entry's commands that this version has. An old tag may lack what a newer one has brought."""
        asked = entry.options.commands
        if not asked:
            return {name: [name] for name in choose_commands(images[0], (), extras, self.session)}
        missing = [
            name
            for name, words in asked.items()
            if all(is_missing(words[0], it, extras, self.session) for it in images)
        ]
        problem = f"{images[0].name} has no command {format_list([asked[name][0] for name in missing])}"
        if len(missing) == len(asked):
            raise SifmanError(problem, "entrypoint = true, if that puts it on PATH", code="missing-in-image")
        if missing:
            logger.warning("%s, so its module offers only the others", problem)
        return {name: words for name, words in asked.items() if name not in missing}
