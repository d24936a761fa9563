"""Saying whether an image will run before it is downloaded, and choosing a tag that will."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from sifman.base.errors import NotFoundError, PlatformError, SifmanError
from sifman.base.log import logger
from sifman.base.platform import Platform, parse_platform
from sifman.base.reference import Archive, Reference
from sifman.base.text import excerpt, format_age, format_list
from sifman.container.compatibility import requirements_of
from sifman.container.partitions import labelled, surveyed
from sifman.gpu.local import this_node
from sifman.gpu.node_info import CPU_VENDORS, NodeInfo, parse_driver, parse_gpu
from sifman.gpu.verdict import CheckResult, Reason, check_compatibility, softened
from sifman.images.download import matching_references
from sifman.images.facts import ImageFacts
from sifman.images.pull import expand_tag_pattern
from sifman.images.resolve import (
    ResolvedImage,
    local_path,
    not_stored,
    reference_for,
    resolve,
    resolve_reference,
    source_of,
)
from sifman.images.search import Tag, find_tags
from sifman.images.session import Session
from sifman.registry.access import with_repository
from sifman.registry.archive import open_archive
from sifman.registry.auth_session import RefusedError
from sifman.registry.client import Repository
from sifman.registry.faults import RetryableError
from sifman.registry.manifests import ImageSource, resolve_platform
from sifman.sif.reader import open_image
from sifman.store.workspaces import workspace

RECENT = 10
_STALE_SECONDS = 90 * 86400
NODES = HERE, DESCRIBED = "this node", "that node"


@dataclass(frozen=True)
class NodeSelector:
    """The node to judge for. With nothing set, this one; or the surveyed ones, if this one has no GPU."""

    driver: str | None = None
    gpu: str | None = None
    cpu: str | None = None
    partition: str | None = None
    platform: str | None = None


def machines(where: NodeSelector, session: Session) -> Mapping[str, NodeInfo]:
    """By what to call each."""
    if where.partition is not None:
        if where.driver or where.gpu or where.cpu:
            raise SifmanError(
                "--for-partition says what the node has, so --driver, --gpu and --cpu cannot",
                code="conflicting-options",
            )
        return _partitions(where.partition, session)
    architecture = parse_platform(where.platform).architecture
    vendor = where.cpu and CPU_VENDORS[where.cpu]
    driver = None if where.driver is None else parse_driver(where.driver)
    cards = () if where.gpu is None else (parse_gpu(where.gpu),)
    if driver and cards:
        return {DESCRIBED: NodeInfo(architecture, driver, cards, cpu_vendor=vendor)}
    here = this_node(session.environ, quick=False)
    if not here.driver and where == NodeSelector() and (known := _partitions(None, session)):
        return known
    if architecture != here.architecture or ((driver or cards) and not here.driver):
        here = NodeInfo(architecture)
    # A login node without GPUs says nothing about those of the other nodes.
    here = replace(here, driver=driver or here.driver or None, cards=cards or here.cards)
    here = replace(here, cuda=None) if driver else here
    return {HERE: replace(here, cpu_vendor=vendor, cpu_flags=None) if vendor else here}


def _partitions(name: str | None, session: Session) -> dict[str, NodeInfo]:
    known = labelled(surveyed(session))
    chosen = {label: item for label, item in known.items() if name in (None, item.name, label)}
    if name is not None and not chosen:
        others = f"; surveyed are {format_list(list(known), 20)}" if known else ""
        raise NotFoundError(
            f"the partition {excerpt(name)} has not been surveyed{others}",
            f"sifman survey -p {name}",
            code="not-surveyed",
        )
    if chosen and (age := time.time() - min(item.time for item in chosen.values())) > _STALE_SECONDS:
        logger.warning("the survey is from %s, and drivers change; sifman survey renews it", format_age(age))
    return {label: item.machine for label, item in chosen.items()}


def overall(verdicts: Mapping[str, CheckResult]) -> CheckResult:
    """It fails only if it fails everywhere."""
    if len(verdicts) == 1:
        return next(iter(verdicts.values()))
    somewhere = any(verdict.level != "fail" for verdict in verdicts.values())
    reasons = (replace(item, text=f"{label}: {item.text}") for label, one in verdicts.items() for item in one.reasons)
    return CheckResult.of(softened(reason) if somewhere else reason for reason in reasons)


def check(image: str, where: NodeSelector, session: Session) -> Mapping[str, CheckResult]:
    """No layer is downloaded, and for a stored image no request is made."""
    nodes = machines(where, session)
    subjects: dict[str, ImageFacts | PlatformError] = {}
    for architecture in {machine.architecture for machine in nodes.values()}:
        try:
            subjects[architecture] = subject_of(image, _for(session, architecture))
        except PlatformError as error:
            subjects[architecture] = error
    return {label: _verdict(subjects[machine.architecture], [machine], session) for label, machine in nodes.items()}


def subject_of(image: str, session: Session) -> ImageFacts:
    if path := local_path(image):
        return ImageFacts.of_file(open_image(path), image)
    meaning = expand_tag_pattern(resolve(image, session), session)
    if found := _stored(meaning, session):
        return found
    source, name = source_of(meaning), meaning.name
    if not source or not name:
        raise not_stored(meaning, session)
    if isinstance(source, Archive):
        with workspace(session.stores.writable.disk) as work, open_archive(source, work) as images:
            return _remote(images, name, images.root_digest, session)
    wanted = meaning.digest or source.version
    return with_repository(
        source, session.settings, session.environ, lambda repository: _remote(repository, name, wanted, session)
    )


def recent_tags(
    repository: str, match: Sequence[str], where: NodeSelector, session: Session, most: int = RECENT
) -> Iterator[tuple[Tag, CheckResult]]:
    nodes = gpu_nodes(where, session)
    session = _for(session, nodes[0].architecture)
    found = find_tags(repository, session, match)
    reference = reference_for(repository, session.settings)

    def judge_all(repository_client: Repository) -> list[CheckResult]:
        return [_judge_tag(reference.tagged(item.tag), repository_client, nodes, session) for item in found[:most]]

    if len(found) > most:
        logger.info("these are the newest %d of %d tags; --match or --last shows others", most, len(found))
    return zip(found, with_repository(reference, session.settings, session.environ, judge_all))


def newest_fit(pattern: str, where: NodeSelector, session: Session) -> tuple[str, str]:
    """Its name and its platform. Newer tags are taken to need no older driver or GPU, so that halving finds it."""
    nodes = gpu_nodes(where, session)
    session = _for(session, nodes[0].architecture)
    reference = reference_for(pattern, session.settings)
    if reference.tag == "latest" and not pattern.strip().endswith(":latest"):
        reference = reference.tagged("*")
    candidates = matching_references(reference, session) if reference.is_pattern else [reference]

    def search(repository_client: Repository) -> tuple[int, CheckResult]:
        return _halve(len(candidates), lambda number: _judge_tag(candidates[number], repository_client, nodes, session))

    number, verdict = with_repository(reference, session.settings, session.environ, search)
    if not verdict.runs:
        doubt = next(reason.text for reason in verdict.reasons if reason.doubt)
        raise NotFoundError(
            f"no tag of {excerpt(pattern)} is known to run; for {candidates[number].version}, {doubt}",
            f"sifman tags {reference.repository} --fits",
            code="no-compatible-tag",
        )
    logger.info("%s is the newest that fits: %s", candidates[number], verdict.reasons[0].text)
    return str(candidates[number]), str(session.platform)


def _halve(count: int, ask: Callable[[int], CheckResult]) -> tuple[int, CheckResult]:
    """The first that runs; failing that, the one that comes nearest."""
    verdict = functools.cache(ask)
    low, high = (1, count) if verdict(0).too_new else (0, 0)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if verdict(middle).too_new else (low, middle)
    running = (number for number in range(low, min(low + RECENT, count)) if verdict(number).runs)
    best = next(running, min(low, count - 1))
    return best, verdict(best)


def _for(session: Session, architecture: str) -> Session:
    return (
        session if session.platform.architecture == architecture else replace(session, platform=Platform(architecture))
    )


def gpu_nodes(where: NodeSelector, session: Session) -> list[NodeInfo]:
    """The kinds of node on all of which the image must run."""
    found = {label: machine for label, machine in machines(where, session).items() if machine.driver}
    if not found:
        what = f"the partition {where.partition}" if where.partition else HERE
        raise SifmanError(
            f"this needs to know the NVIDIA driver, and {what} has none",
            "--driver 535.104.05 --gpu A100; or sifman survey, and --for-partition",
            code="driver-unknown",
        )
    if not where.partition and len({(item.driver, item.cards) for item in found.values()}) > 1:
        raise SifmanError(
            f"the partitions differ: {format_list(list(found), 20)}", "--for-partition NAME", code="partitions-differ"
        )
    return [item for item in found.values() if item.architecture == next(iter(found.values())).architecture]


def _stored(meaning: ResolvedImage, session: Session) -> ImageFacts | None:
    image = session.stores.image(meaning.digest) if meaning.digest else None
    return ImageFacts.of_stored(image, meaning.name) if image else None


def _remote(images: ImageSource, name: str, version: str, session: Session) -> ImageFacts:
    return ImageFacts.of_manifest(resolve_platform(images, name, version, session.platform), name)


def _verdict(facts: ImageFacts | PlatformError, nodes: Sequence[NodeInfo], session: Session) -> CheckResult:
    if isinstance(facts, PlatformError):
        return CheckResult([Reason("fail", str(facts), "other")])
    needs = requirements_of(facts, session.settings)
    return CheckResult.of(reason for machine in nodes for reason in check_compatibility(needs, machine).reasons)


def _judge_tag(
    reference: Reference, repository_client: Repository, nodes: Sequence[NodeInfo], session: Session
) -> CheckResult:
    """One odd tag does not spoil the list, but a registry that fails does."""
    try:
        stored = _stored(resolve_reference(reference, session), session)
        return _verdict(
            stored or _remote(repository_client, str(reference), reference.version, session), nodes, session
        )
    except PlatformError as error:
        return _verdict(error, nodes, session)
    except (RetryableError, RefusedError):
        raise
    except SifmanError as error:
        return CheckResult([Reason("unknown", str(error), "other")])
