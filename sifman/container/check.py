"""Saying whether an image will run before it is downloaded, and choosing a tag that will."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from sifman.base import log
from sifman.base.errors import NotFoundError, PlatformError, SifmanError
from sifman.base.frozen import frozen, replace
from sifman.base.platform import Platform, parse_platform
from sifman.base.reference import Archive, Reference
from sifman.base.text import ago, excerpt, listed
from sifman.container.compatibility import Subject, needs_of
from sifman.container.partitions import labelled, surveyed
from sifman.gpu.local import this_machine
from sifman.gpu.node_info import CPU_VENDORS, Machine, parse_card, parse_driver
from sifman.gpu.verdict import Reason, Verdict, judge, softened
from sifman.images.pull import settled
from sifman.images.resolve import Meaning, Scene, local_path, meaning_of, not_stored, of_reference, reference_for
from sifman.images.search import Tag, matches, tags
from sifman.registry.access import with_repository
from sifman.registry.archive import open_archive
from sifman.registry.auth_session import RefusedError
from sifman.registry.client import Repository
from sifman.registry.faults import Fault
from sifman.registry.manifests import Images, resolve
from sifman.sif.reader import open_image
from sifman.store.workspaces import workspace

RECENT = 10
_STALE_SECONDS = 90 * 86400
NODES = HERE, DESCRIBED = "this node", "that node"


@frozen
class Where:
    """The node to judge for. With nothing set, this one; or the surveyed ones, if this one has no GPU."""

    driver: str | None = None
    gpu: str | None = None
    cpu: str | None = None
    partition: str | None = None
    platform: str | None = None


def machines(where: Where) -> Mapping[str, Machine]:
    """By what to call each."""
    if where.partition is not None:
        if where.driver or where.gpu or where.cpu:
            raise SifmanError("--for-partition says what the node has, so --driver, --gpu and --cpu cannot")
        return _partitions(where.partition)
    architecture = parse_platform(where.platform).architecture
    vendor = where.cpu and CPU_VENDORS[where.cpu]
    driver = None if where.driver is None else parse_driver(where.driver)
    cards = () if where.gpu is None else (parse_card(where.gpu),)
    if driver and cards:
        return {DESCRIBED: Machine(architecture, driver, cards, cpu_vendor=vendor)}
    here = this_machine(os.environ, quick=False)
    if not here.driver and where == Where() and (known := _partitions(None)):
        return known
    if architecture != here.architecture or ((driver or cards) and not here.driver):
        here = Machine(architecture)
    # A login node without GPUs says nothing about those of the other nodes.
    here = replace(here, driver=driver or here.driver or None, cards=cards or here.cards)
    here = replace(here, cuda=None) if driver else here
    return {HERE: replace(here, cpu_vendor=vendor, cpu_flags=None) if vendor else here}


def _partitions(name: str | None) -> dict[str, Machine]:
    known = labelled(surveyed(Scene.load().stores))
    chosen = {label: item for label, item in known.items() if name in (None, item.name, label)}
    if name is not None and not chosen:
        others = f"; surveyed are {listed(list(known), 20)}" if known else ""
        raise NotFoundError(f"the partition {excerpt(name)} has not been surveyed{others}", f"sifman survey -p {name}")
    if chosen and (age := time.time() - min(item.time for item in chosen.values())) > _STALE_SECONDS:
        log.warning("the survey is from %s, and drivers change; sifman survey renews it", ago(age))
    return {label: item.machine for label, item in chosen.items()}


def overall(verdicts: Mapping[str, Verdict]) -> Verdict:
    """It fails only if it fails everywhere."""
    if len(verdicts) == 1:
        return next(iter(verdicts.values()))
    somewhere = any(verdict.level != "fail" for verdict in verdicts.values())
    reasons = (replace(item, text=f"{label}: {item.text}") for label, one in verdicts.items() for item in one.reasons)
    return Verdict.of(softened(reason) if somewhere else reason for reason in reasons)


def check(image: str, where: Where) -> Mapping[str, Verdict]:
    """No layer is downloaded, and for a stored image no request is made."""
    nodes, scene = machines(where), Scene.load(where.platform)
    subjects: dict[str, Subject | PlatformError] = {}
    for architecture in {machine.architecture for machine in nodes.values()}:
        try:
            subjects[architecture] = subject_of(image, _for(scene, architecture))
        except PlatformError as error:
            subjects[architecture] = error
    return {label: _verdict(subjects[machine.architecture], [machine], scene) for label, machine in nodes.items()}


def subject_of(image: str, scene: Scene) -> Subject:
    if path := local_path(image):
        return Subject.of_file(open_image(path), image)
    meaning = settled(meaning_of(image, scene), scene)
    if found := _stored(meaning, scene):
        return found
    source, name = meaning.source, meaning.name
    if not source or not name:
        raise not_stored(meaning, scene)
    if isinstance(source, Archive):
        with workspace(scene.stores.writable.disk) as work, open_archive(source, work) as images:
            return _remote(images, name, images.top, scene)
    wanted = meaning.digest or source.version
    return with_repository(source, scene.settings, lambda repository: _remote(repository, name, wanted, scene))


def recent_tags(
    repository: str, match: Sequence[str], where: Where, most: int = RECENT
) -> Iterator[tuple[Tag, Verdict]]:
    nodes = gpu_nodes(where)
    scene = _for(Scene.load(where.platform), nodes[0].architecture)
    found = tags(repository, match, platform=str(scene.platform))
    reference = reference_for(repository, scene.settings)

    def judge_all(session: Repository) -> list[Verdict]:
        return [_judge_tag(reference.tagged(item.tag), session, nodes, scene) for item in found[:most]]

    if len(found) > most:
        log.info("these are the newest %d of %d tags; --match or --last shows others", most, len(found))
    return zip(found, with_repository(reference, scene.settings, judge_all))


def newest_fit(pattern: str, where: Where) -> tuple[str, str]:
    """Its name and its platform. Newer tags are taken to need no older driver or GPU, so that halving finds it."""
    nodes = gpu_nodes(where)
    scene = _for(Scene.load(where.platform), nodes[0].architecture)
    reference = reference_for(pattern, scene.settings)
    if reference.tag == "latest" and not pattern.strip().endswith(":latest"):
        reference = reference.tagged("*")
    candidates = matches(reference, scene) if reference.is_pattern else [reference]

    def search(session: Repository) -> tuple[int, Verdict]:
        return _halve(len(candidates), lambda number: _judge_tag(candidates[number], session, nodes, scene))

    number, verdict = with_repository(reference, scene.settings, search)
    if not verdict.runs:
        doubt = next(reason.text for reason in verdict.reasons if reason.doubt)
        raise NotFoundError(
            f"no tag of {excerpt(pattern)} is known to run; for {candidates[number].version}, {doubt}",
            f"sifman tags {reference.repository} --fits",
        )
    log.info("%s is the newest that fits: %s", candidates[number], verdict.reasons[0].text)
    return str(candidates[number]), str(scene.platform)


def _halve(count: int, ask: Callable[[int], Verdict]) -> tuple[int, Verdict]:
    """The first that runs; failing that, the one that comes nearest."""
    verdict = functools.cache(ask)
    low, high = (1, count) if verdict(0).too_new else (0, 0)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if verdict(middle).too_new else (low, middle)
    running = (number for number in range(low, min(low + RECENT, count)) if verdict(number).runs)
    best = next(running, min(low, count - 1))
    return best, verdict(best)


def _for(scene: Scene, architecture: str) -> Scene:
    return scene if scene.platform.architecture == architecture else replace(scene, platform=Platform(architecture))


def gpu_nodes(where: Where) -> list[Machine]:
    """The kinds of node on all of which the image must run."""
    found = {label: machine for label, machine in machines(where).items() if machine.driver}
    if not found:
        what = f"the partition {where.partition}" if where.partition else HERE
        raise SifmanError(
            f"this needs to know the NVIDIA driver, and {what} has none",
            "--driver 535.104.05 --gpu A100; or sifman survey, and --for-partition",
        )
    if not where.partition and len({(item.driver, item.cards) for item in found.values()}) > 1:
        raise SifmanError(f"the partitions differ: {listed(list(found), 20)}", "--for-partition NAME")
    return [item for item in found.values() if item.architecture == next(iter(found.values())).architecture]


def _stored(meaning: Meaning, scene: Scene) -> Subject | None:
    image = scene.stores.image(meaning.digest) if meaning.digest else None
    return Subject.of_stored(image, meaning) if image else None


def _remote(images: Images, name: str, version: str, scene: Scene) -> Subject:
    return Subject.of_source(resolve(images, name, version, scene.platform), name)


def _verdict(subject: Subject | PlatformError, nodes: Sequence[Machine], scene: Scene) -> Verdict:
    if isinstance(subject, PlatformError):
        return Verdict([Reason("fail", str(subject), "other")])
    needs = needs_of(subject, scene.settings)
    return Verdict.of(reason for machine in nodes for reason in judge(needs, machine).reasons)


def _judge_tag(reference: Reference, session: Repository, nodes: Sequence[Machine], scene: Scene) -> Verdict:
    """One odd tag does not spoil the list, but a registry that fails does."""
    try:
        stored = _stored(of_reference(reference, scene), scene)
        return _verdict(stored or _remote(session, str(reference), reference.version, scene), nodes, scene)
    except PlatformError as error:
        return _verdict(error, nodes, scene)
    except (Fault, RefusedError):
        raise
    except SifmanError as error:
        return Verdict([Reason("unknown", str(error), "other")])
