"""Holding an image against this node: before its download, and before its start. Nothing here asks a registry."""

from __future__ import annotations

import os
from collections.abc import Callable, Container, Iterator
from fnmatch import fnmatchcase
from typing import Any

from sifman.base import log
from sifman.base.contents import Contents
from sifman.base.errors import SifmanError, UnfitError
from sifman.base.frozen import frozen, replace
from sifman.base.oci import Config, SifSource, Source
from sifman.base.platform import host_platform
from sifman.base.reference import Reference
from sifman.base.settings import Settings
from sifman.gpu.node_info import Machine
from sifman.gpu.requirements import Needs, ngc_release, read_needs
from sifman.gpu.tables import version
from sifman.gpu.verdict import Verdict, judge
from sifman.images.resolve import Meaning, Scene, of_reference, parse_source, stored_tags
from sifman.registry import catalogue
from sifman.registry.tags import newest_first
from sifman.sif.reader import Opened, open_image
from sifman.store.store import StoredImage

Vet = Callable[["Subject", Scene], object]
"""Sees an image before its layers are downloaded, and may refuse it."""


@frozen
class Subject:
    """An image, as far as a verdict needs it."""

    name: str
    reference: Reference | None = None
    config: Config | None = None
    architecture: str | None = None
    contents: Contents[Any] | None = None

    @classmethod
    def of_source(cls, source: Source | SifSource, name: str) -> Subject:
        architecture = source.platform.architecture if isinstance(source, Source) else source.architecture
        return cls(name, reference_among(name, source.origin), source.config, architecture)

    @classmethod
    def of_file(cls, opened: Opened, name: str, origin: str = "") -> Subject:
        return cls(name, reference_among(name, origin), opened.config, opened.architecture, opened.contents)

    @classmethod
    def of_stored(cls, image: StoredImage, meaning: Meaning) -> Subject:
        return cls.of_file(open_image(image.path), meaning.name or image.record.origin, image.record.origin)


def reference_among(name: str, origin: str) -> Reference | None:
    """The name has the tag, unless it is an alias. The origin always has the repository."""
    named, pinned = parse_source(name), parse_source(origin)
    if not isinstance(pinned, Reference):
        return None
    return named if isinstance(named, Reference) and named.repository == pinned.repository else pinned


def needs_of(subject: Subject, settings: Settings) -> Needs:
    config, reference = subject.config or Config(), subject.reference
    repository, tag = (reference.repository, reference.tag or "") if reference else ("", "")
    needs = read_needs(config, subject.architecture, tag, subject.contents)
    releases = dict(filter(None, [(repository, tag) if reference else None, ngc_release(config)]))
    entries = _entries(settings, releases) if releases else []
    for entry in (entry for entry in entries if entry.repository == repository):
        if not needs.cuda and (cuda := version(entry.releases.get(tag, {}).get("cuda", ""))):
            needs = replace(needs, cuda=(*cuda, 0)[:2], hint="the catalogue")
        needs = replace(needs, cpu_only=needs.cpu_only or any(fnmatchcase(tag, item) for item in entry.cpu_only))
    for entry in (entry for entry in entries if entry.repository in releases):
        for limit in entry.limits:
            if version(releases[entry.repository]) >= version(limit.since or ""):
                needs = replace(
                    needs,
                    min_capability=max(needs.min_capability, version(limit.min_capability or "")),
                    tested_capability=max(needs.tested_capability, version(limit.tested_capability or "")),
                    cpu_vendors=limit.cpu_vendors or needs.cpu_vendors,
                    cpu_flags=tuple(dict.fromkeys(needs.cpu_flags + limit.cpu_flags)),
                )
    return needs


def warn_if_unfit(subject: Subject, scene: Scene) -> None:
    if subject.architecture != host_platform().architecture or not scene.settings.check:
        return  # it is for another machine
    needs = needs_of(subject, scene.settings)
    verdict, machine = _judge_here(needs, gpus=True)
    grave = [item for item in verdict.reasons if item.level in ("warn", "fail") and (item.doubt or item.compat)]
    if grave:
        outcome = "will not run on this node" if verdict.level == "fail" else "may not run here" * (not verdict.runs)
        log.warning("%s: %s", f"{subject.name} {outcome}".strip(), grave[0].text)
    elif not machine.driver:
        from sifman.container.partitions import labelled, surveyed

        for label, partition in labelled(surveyed(scene.stores)).items():
            if (verdict := judge(needs, partition.machine)).level == "fail":
                log.warning("%s will not run in the partition %s: %s", subject.name, label, verdict.reasons[0].text)


@frozen
class Gate:
    """The check before a start."""

    gpus: bool
    check: bool
    compat: bool | None

    def admit(self, subject: Subject, scene: Scene) -> Verdict:
        # An emulator may run another processor's image, which the launch knows about.
        needs = replace(needs_of(subject, scene.settings), architecture=None)
        needs = replace(needs, has_compat=False) if self.compat is False else needs
        verdict, machine = _judge_here(needs, gpus=self.gpus)
        if self.check and verdict.level == "fail":
            better = _better(subject.reference, machine, scene) if subject.reference and needs.cuda else None
            raise UnfitError(
                f"{subject.name} cannot run on this node: {verdict.reasons[0].text}",
                f"{better or ('another image' if needs.cuda else 'another node')}; --no-check starts it all the same",
            )
        return verdict


def _judge_here(needs: Needs, *, gpus: bool) -> tuple[Verdict, Machine]:
    needs = needs if gpus else replace(needs, cuda=())
    if not (needs.cuda or needs.cpu_vendors or needs.cpu_flags):
        return judge(needs, machine := Machine(host_platform().architecture)), machine
    from sifman.gpu.local import processor, this_machine

    if not needs.cuda:
        return judge(needs, machine := processor()), machine
    machine = this_machine(os.environ, quick=True)
    if judge(needs, machine).level == "fail":  # never on the strength of a remembered answer
        machine = this_machine(os.environ, quick=False)
    return judge(needs, machine), machine


def _better(reference: Reference, machine: Machine, scene: Scene) -> str:
    """Compute nodes often have no network, so the stores and the catalogue are all that is asked."""
    flavour = (reference.tag or "").partition("-")[2]
    known = dict(_known_releases(reference, scene))
    for tag in (tag for tag in newest_first(known) if not flavour or tag.partition("-")[2] == flavour):
        if judge(needs_of(known[tag], scene.settings), machine).runs:
            return f"{reference.tagged(tag)}, or sifman tags {reference.repository} --fits"
    return f"sifman tags {reference.repository} --fits"


def _known_releases(reference: Reference, scene: Scene) -> Iterator[tuple[str, Subject]]:
    entries = _entries(scene.settings, {reference.repository})
    for entry in (entry for entry in entries if entry.repository == reference.repository):
        for tag, release in entry.releases.items():
            yield tag, Subject(tag, reference.tagged(tag), Config(env={"CUDA_VERSION": release.get("cuda", "")}))
    for tag in stored_tags(reference, scene):
        meaning = of_reference(reference.tagged(tag), scene)
        if meaning.digest and (image := scene.stores.image(meaning.digest)):
            yield tag, Subject.of_stored(image, meaning)


def _entries(settings: Settings, repositories: Container[str]) -> list[catalogue.Entry]:
    try:
        return list(catalogue.load(settings.catalogues, repositories).values())
    except SifmanError as error:  # a site's broken file must not stop every job
        log.warning("%s; its limits are not checked", error)
        return list(catalogue.load((), repositories).values())
