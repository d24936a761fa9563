"""Holding an image against this node: before its download, and before its start. Nothing here asks a registry."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from sifman.base.errors import IncompatibleError, SifmanError
from sifman.base.log import logger
from sifman.base.oci import Config
from sifman.base.platform import host_platform
from sifman.base.reference import Reference
from sifman.base.settings import Settings
from sifman.container.partitions import labelled, surveyed
from sifman.gpu.local import processor, this_node
from sifman.gpu.node_info import NodeInfo
from sifman.gpu.requirements import Requirements, ngc_release, read_requirements
from sifman.gpu.tables import version
from sifman.gpu.verdict import CheckResult, check_compatibility
from sifman.images.facts import ImageFacts
from sifman.images.resolve import resolve_reference, stored_tags
from sifman.images.session import Session
from sifman.registry import catalogue
from sifman.registry.tags import newest_first


def requirements_of(facts: ImageFacts, settings: Settings) -> Requirements:
    config, reference = facts.config or Config(), facts.reference
    repository, tag = (reference.repository, reference.tag or "") if reference else ("", "")
    needs = read_requirements(config, facts.architecture, tag, facts.contents)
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


def warn_if_incompatible(facts: ImageFacts, session: Session) -> None:
    if facts.architecture != host_platform().architecture or not session.settings.check:
        return  # it is for another machine
    needs = requirements_of(facts, session.settings)
    verdict, machine = _judge_here(needs, session.environ, gpus=True)
    grave = [item for item in verdict.reasons if item.level in ("warn", "fail") and (item.doubt or item.compat)]
    if grave:
        outcome = "will not run on this node" if verdict.level == "fail" else "may not run here" * (not verdict.runs)
        logger.warning("%s: %s", f"{facts.name} {outcome}".strip(), grave[0].text)
    elif not machine.driver:
        for label, partition in labelled(surveyed(session)).items():
            if (verdict := check_compatibility(needs, partition.machine)).level == "fail":
                logger.warning("%s will not run in the partition %s: %s", facts.name, label, verdict.reasons[0].text)


@dataclass(frozen=True)
class Gate:
    """The check before a start."""

    gpus: bool
    check: bool
    compat: bool | None

    def admit(self, facts: ImageFacts, session: Session) -> CheckResult:
        # An emulator may run another processor's image, which the launch knows about.
        needs = replace(requirements_of(facts, session.settings), architecture=None)
        needs = replace(needs, has_compat=False) if self.compat is False else needs
        verdict, machine = _judge_here(needs, session.environ, gpus=self.gpus)
        if self.check and verdict.level == "fail":
            better = _better(facts.reference, machine, session) if facts.reference and needs.cuda else None
            raise IncompatibleError(
                f"{facts.name} cannot run on this node: {verdict.reasons[0].text}",
                f"{better or ('another image' if needs.cuda else 'another node')}; --no-check starts it all the same",
            )
        return verdict


def _judge_here(needs: Requirements, environ: Mapping[str, str], *, gpus: bool) -> tuple[CheckResult, NodeInfo]:
    needs = needs if gpus else replace(needs, cuda=())
    if not (needs.cuda or needs.cpu_vendors or needs.cpu_flags):
        return check_compatibility(needs, machine := NodeInfo(host_platform().architecture)), machine

    if not needs.cuda:
        return check_compatibility(needs, machine := processor()), machine
    machine = this_node(environ, quick=True)
    if check_compatibility(needs, machine).level == "fail":  # never on the strength of a remembered answer
        machine = this_node(environ, quick=False)
    return check_compatibility(needs, machine), machine


def _better(reference: Reference, machine: NodeInfo, session: Session) -> str:
    """Compute nodes often have no network, so the stores and the catalogue are all that is asked."""
    flavour = (reference.tag or "").partition("-")[2]
    known = dict(_known_releases(reference, session))
    for tag in (tag for tag in newest_first(known) if not flavour or tag.partition("-")[2] == flavour):
        if check_compatibility(requirements_of(known[tag], session.settings), machine).runs:
            return f"{reference.tagged(tag)}, or sifman tags {reference.repository} --fits"
    return f"sifman tags {reference.repository} --fits"


def _known_releases(reference: Reference, session: Session) -> Iterator[tuple[str, ImageFacts]]:
    entries = _entries(session.settings, {reference.repository})
    for entry in (entry for entry in entries if entry.repository == reference.repository):
        for tag, release in entry.releases.items():
            yield tag, ImageFacts(tag, reference.tagged(tag), Config(env={"CUDA_VERSION": release.get("cuda", "")}))
    for tag in stored_tags(reference, session):
        meaning = resolve_reference(reference.tagged(tag), session)
        if meaning.digest and (image := session.stores.image(meaning.digest)):
            yield tag, ImageFacts.of_stored(image, meaning.name)


def _entries(settings: Settings, repositories: Container[str]) -> list[catalogue.CatalogueEntry]:
    try:
        return list(catalogue.load(settings.catalogues, repositories).values())
    except SifmanError as error:  # a site's broken file must not stop every job
        logger.warning("%s; its limits are not checked", error)
        return list(catalogue.load((), repositories).values())
