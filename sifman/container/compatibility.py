"""What an image requires, and checking that against this node before a start. Nothing here asks a registry."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from sifman.base.errors import IncompatibleError, SifmanError
from sifman.base.log import logger
from sifman.base.oci import ImageConfig
from sifman.base.platform import host_platform
from sifman.base.reference import Reference
from sifman.base.settings import Settings
from sifman.gpu.local import this_cpu, this_node
from sifman.gpu.node_info import NodeInfo
from sifman.gpu.reasons import CheckResult
from sifman.gpu.requirements import Requirements, ngc_release, read_requirements, with_software
from sifman.gpu.tables import major_and_minor, parse_version
from sifman.gpu.verdict import check_compatibility, find_refusal
from sifman.images.facts import ImageFacts
from sifman.images.resolve import resolve_reference, stored_tags
from sifman.images.session import Session
from sifman.registry import catalogue
from sifman.registry.catalogue import CatalogueEntry, Limit
from sifman.registry.tags import newest_first

# What an image requires.


def requirements_of(facts: ImageFacts, settings: Settings) -> Requirements:
    """Return what an image requires of a node: by its description, by the catalogue, and by its contents if known."""
    config = facts.config or ImageConfig()
    repository = facts.reference.repository if facts.reference else ""
    tag = (facts.reference.tag or "") if facts.reference else ""
    requirements = read_requirements(config, facts.architecture, facts.reference, facts.contents)

    releases = _releases_of(facts)
    entries = _catalogue_entries(settings, releases) if releases else []
    for entry in entries:
        if entry.repository == repository:
            requirements = _with_tag_facts(requirements, entry, tag)
        for limit in entry.limits:
            if parse_version(releases[entry.repository]) >= parse_version(limit.since or ""):
                requirements = _with_limit(requirements, limit)
    if facts.software:
        requirements = with_software(requirements, facts.software)
    logger.debug("%s has %s", facts.name, requirements)
    return requirements


def _releases_of(facts: ImageFacts) -> dict[str, str]:
    """Return the image's release in each repository whose limits apply: its own, and that of its NGC base."""
    releases = {}
    if facts.reference:
        releases[facts.reference.repository] = facts.reference.tag or ""
    if facts.config and (base := ngc_release(facts.config)):
        repository, release = base
        releases[repository] = release
    return releases


def _with_tag_facts(requirements: Requirements, entry: CatalogueEntry, tag: str) -> Requirements:
    """Add what the catalogue knows of this very tag: its CUDA version, or that it uses no GPU."""
    cuda = major_and_minor(entry.releases.get(tag, {}).get("cuda", ""))
    if cuda and not requirements.cuda:
        requirements = replace(requirements, cuda=cuda, cuda_inferred_from="the catalogue")
    if any(fnmatchcase(tag, pattern) for pattern in entry.cpu_only):
        requirements = replace(requirements, cpu_only=True)
    return requirements


def _with_limit(requirements: Requirements, limit: Limit) -> Requirements:
    return replace(
        requirements,
        min_capability=max(requirements.min_capability, parse_version(limit.min_capability or "")),
        tested_capability=max(requirements.tested_capability, parse_version(limit.tested_capability or "")),
        cpu_vendors=limit.cpu_vendors or requirements.cpu_vendors,
        cpu_flags=tuple(dict.fromkeys(requirements.cpu_flags + limit.cpu_flags)),
    )


def _catalogue_entries(settings: Settings, repositories: Container[str]) -> list[CatalogueEntry]:
    """Return the catalogue's entries for these repositories."""
    try:
        entries = catalogue.load(settings.catalogues, repositories)
    except SifmanError as error:  # a site's broken file must not stop every job
        logger.warning("%s; its limits are not checked", error)
        entries = catalogue.load((), repositories)
    return [entry for entry in entries.values() if entry.repository in repositories]


# The check before a start.


@dataclass(frozen=True)
class LaunchCheck:
    """The check before a start, with the choices that the user has made for that start."""

    gpus: bool
    """Whether the container will use GPUs. If it will not, the image's CUDA version does not matter."""
    check: bool
    """Whether an image that is certain to fail is refused."""
    compat: bool | None
    """Whether forward compatibility is forced or forbidden. None leaves that to the verdict."""

    def require_compatible(self, facts: ImageFacts, session: Session) -> CheckResult:
        """Return the verdict on the image for this node, or raise IncompatibleError if the image is refused."""
        requirements = self._requirements(facts, session)
        verdict, node = check_this_node(requirements, session.environ)
        by_description = verdict
        if requirements.basis != "description":
            by_description = check_compatibility(self._requirements(replace(facts, software=None), session), node)
        if self.check and (refusal := find_refusal(verdict, by_description)):
            raise IncompatibleError(
                f"{facts.name} cannot run on this node: {refusal.text}",
                f"{_alternative(facts, requirements, node, session)}; --no-check starts it all the same",
            )
        if verdict.needs_compat:
            return verdict
        # The base's own CUDA may need its libraries although no framework does.
        compat_reasons = [reason for reason in by_description.reasons if reason.compat]
        return CheckResult.of([*verdict.reasons, *compat_reasons], verdict.basis)

    def _requirements(self, facts: ImageFacts, session: Session) -> Requirements:
        # The launch checks the architecture itself, because it knows whether an emulator can run another one.
        requirements = replace(requirements_of(facts, session.settings), architecture=None)
        if self.compat is False:
            requirements = replace(requirements, has_compat=False)
        return requirements if self.gpus else requirements.without_gpus()


def check_this_node(requirements: Requirements, environ: Mapping[str, str]) -> tuple[CheckResult, NodeInfo]:
    """Return the verdict, and the node. Every start waits for this, so it looks only at what the image requires."""
    if requirements.vendors:
        node = this_node(environ, quick=True)
    elif requirements.cpu_vendors or requirements.cpu_flags:
        node = this_cpu()
    else:
        node = NodeInfo(host_platform().architecture)
    verdict = check_compatibility(requirements, node)
    if requirements.vendors and verdict.level == "fail":
        logger.debug("looking at the node again, because a failure must not rest on a cached answer")
        node = this_node(environ, quick=False)
        verdict = check_compatibility(requirements, node)
    return verdict, node


# What to try in place of an image that is refused.


def _alternative(facts: ImageFacts, requirements: Requirements, node: NodeInfo, session: Session) -> str:
    if not requirements.vendors:
        return "another node"
    if not facts.reference:
        return "another image"
    command = f"sifman tags {facts.reference.repository} --fits"
    tag = _newest_known_tag_that_runs(facts.reference, node, session)
    return f"{facts.reference.tagged(tag)}, or {command}" if tag else command


def _newest_known_tag_that_runs(reference: Reference, node: NodeInfo, session: Session) -> str | None:
    """Return the newest tag that runs on the node, and has the reference's flavour, such as "tf2-py3"."""
    flavour = _flavour_of(reference.tag or "")
    facts_by_tag = _known_tags(reference, session)
    for tag in newest_first(facts_by_tag):
        if flavour and _flavour_of(tag) != flavour:
            continue
        if check_compatibility(requirements_of(facts_by_tag[tag], session.settings), node).runs:
            return tag
    return None


def _flavour_of(tag: str) -> str:
    return tag.partition("-")[2]


def _known_tags(reference: Reference, session: Session) -> dict[str, ImageFacts]:
    """Return the repository's tags that the catalogue or a store has. Compute nodes often cannot reach a registry."""
    facts_by_tag = {}
    for entry in _catalogue_entries(session.settings, {reference.repository}):
        for tag, release in entry.releases.items():
            config = ImageConfig(env={"CUDA_VERSION": release.get("cuda", "")})
            facts_by_tag[tag] = ImageFacts(name=tag, reference=reference.tagged(tag), config=config)
    for tag in stored_tags(reference, session):
        resolved = resolve_reference(reference.tagged(tag), session)
        if resolved.digest and (stored := session.stores.image(resolved.digest)):
            facts_by_tag[tag] = ImageFacts.of_stored(stored, resolved.name).with_recorded_software(session)
    return facts_by_tag
