"""Saying whether an image will run before it is downloaded, and choosing a tag that will."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from sifman.base.errors import NotFoundError, PlatformError, SifmanError
from sifman.base.log import logger
from sifman.base.platform import Platform
from sifman.base.reference import Archive, Reference, WebAddress
from sifman.base.text import excerpt
from sifman.container.compatibility import requirements_of
from sifman.container.node_selector import DESCRIBED_NODE, THIS_NODE, NodeSelector, gpu_nodes, selected_nodes
from sifman.gpu.node_info import NodeInfo
from sifman.gpu.reasons import CheckResult, Reason
from sifman.gpu.verdict import check_compatibility
from sifman.images.download import matching_references
from sifman.images.facts import ImageFacts
from sifman.images.local import open_file, open_local
from sifman.images.paths import local_path
from sifman.images.pull import PullOptions, accept_any_image, settle_with_server
from sifman.images.resolve import reference_for, resolve, resolve_reference
from sifman.images.resolved import ResolvedImage, not_stored, source_of
from sifman.images.search import Tag, find_tags
from sifman.images.session import Session
from sifman.images.suggestions import suggesting_own_names
from sifman.registry.access import with_repository
from sifman.registry.archive import open_archive
from sifman.registry.auth_session import LoginRefusedError
from sifman.registry.client import Repository
from sifman.registry.faults import RetryableError
from sifman.registry.manifests import ImageSource, resolve_platform
from sifman.store.workspaces import workspace

RECENT_TAGS = 10
"""How many tags are checked one by one. Each costs a manifest, and registries limit how many a user may fetch."""


# One image.


def check_image(
    find_facts: Callable[[Session], ImageFacts], selector: NodeSelector, session: Session
) -> Mapping[str, CheckResult]:
    """Return the verdict on an image for each selected node, keyed by the node's label.

    `find_facts` returns the image's facts for the platform of the session that it is given.
    """
    nodes = selected_nodes(selector, session)
    facts_by_architecture: dict[str, ImageFacts | PlatformError] = {}
    for architecture in {node.architecture for node in nodes.values()}:
        try:
            facts_by_architecture[architecture] = find_facts(_for_architecture(session, architecture))
        except PlatformError as error:
            facts_by_architecture[architecture] = error
    return {label: _verdict(facts_by_architecture[node.architecture], [node], session) for label, node in nodes.items()}


def overall_verdict(verdicts: Mapping[str, CheckResult]) -> CheckResult:
    """Return one verdict for several nodes, whose labels lead its reasons. It is "fail" only if all of them are."""
    if len(verdicts) == 1:
        return next(iter(verdicts.values()))
    reasons = [
        replace(reason, text=f"{label}: {reason.text}")
        for label, verdict in verdicts.items()
        for reason in verdict.reasons
    ]
    if any(verdict.level != "fail" for verdict in verdicts.values()):
        reasons = [reason.softened() for reason in reasons]
    bases = {verdict.basis for verdict in verdicts.values()}
    return CheckResult.of(reasons, bases.pop() if len(bases) == 1 else "description")


def partition_verdicts(verdicts: Mapping[str, CheckResult]) -> dict[str, CheckResult]:
    """Return those of the verdicts that are about surveyed partitions, keyed by their labels."""
    return {label: verdict for label, verdict in verdicts.items() if label not in (THIS_NODE, DESCRIBED_NODE)}


def facts_of(image: str, session: Session) -> ImageFacts:
    """Return the facts of IMAGE. No layer is downloaded, and for a stored image no request is made."""
    if path := local_path(image):
        return open_file(path, image).facts.with_software(session)
    return facts_of_resolved(resolve(image, session), session)


def facts_of_resolved(resolved: ResolvedImage, session: Session) -> ImageFacts:
    """Return the facts of an image from its contents if it is stored, and otherwise from its manifest."""
    resolved = settle_with_server(resolved, session)
    if facts := _stored_facts(resolved, session):
        return facts

    source, name = source_of(resolved), resolved.name
    if not source or not name:
        raise not_stored(resolved, session)
    if isinstance(source, WebAddress):  # a file has no manifest that could describe it
        return ImageFacts(name)
    if isinstance(source, Archive):
        with workspace(session.stores.writable.disk) as folder, open_archive(source, folder) as archive:
            return _manifest_facts(archive, name, archive.root_digest, session)
    tag_or_digest = resolved.digest or source.version
    with suggesting_own_names(name, session):
        return with_repository(
            source,
            session.settings,
            session.environ,
            lambda repository: _manifest_facts(repository, name, tag_or_digest, session),
        )


def _stored_facts(resolved: ResolvedImage, session: Session) -> ImageFacts | None:
    stored = session.stores.image(resolved.digest) if resolved.digest else None
    if not stored:
        return None
    if stored.record.base:
        facts = open_local(resolved.name or stored.record.digest, session, PullOptions(accept_any_image)).facts
    else:
        facts = ImageFacts.of_stored(stored, resolved.name)
    return facts.with_software(session)


def _manifest_facts(source: ImageSource, name: str, tag_or_digest: str, session: Session) -> ImageFacts:
    return ImageFacts.of_manifest(resolve_platform(source, name, tag_or_digest, session.platform), name)


def _verdict(facts: ImageFacts | PlatformError, nodes: Sequence[NodeInfo], session: Session) -> CheckResult:
    """Return the verdict on running on all of the nodes. An image that does not exist for their platform fails."""
    if isinstance(facts, PlatformError):
        logger.debug("the verdict is fail: %s", facts)
        return CheckResult([Reason("fail", str(facts), doubt="other", code="wrong-platform")])
    requirements = requirements_of(facts, session.settings)
    reasons = (reason for node in nodes for reason in check_compatibility(requirements, node).reasons)
    return CheckResult.of(reasons, requirements.basis)


def _for_architecture(session: Session, architecture: str) -> Session:
    """Return a session for the images of this architecture. A variant that the user has named for it is kept."""
    if session.platform.architecture == architecture:
        return session
    return session.for_platform(Platform(architecture))


# The tags of a repository.


def check_recent_tags(
    repository: str,
    match: Sequence[str],
    selector: NodeSelector,
    session: Session,
    limit: int = RECENT_TAGS,
) -> list[tuple[Tag, CheckResult]]:
    """Return the newest tags that match, at most `limit` of them, each with its verdict."""
    nodes = gpu_nodes(selector, session)
    session = _for_architecture(session, nodes[0].architecture)
    tags = find_tags(repository, session, match)
    reference = reference_for(repository, session.settings)

    def check_each(client: Repository) -> list[tuple[Tag, CheckResult]]:
        return [(tag, _check_tag(reference.tagged(tag.tag), client, nodes, session)) for tag in tags[:limit]]

    if len(tags) > limit:
        logger.info("these are the newest %d of %d tags; --match or --last shows others", limit, len(tags))
    return with_repository(reference, session.settings, session.environ, check_each)


def newest_fit(pattern: str, selector: NodeSelector, session: Session) -> tuple[str, str]:
    """Return the full name and the platform of the newest image that matches the pattern and runs on the nodes.

    A name without a tag stands for all the tags of its repository.
    """
    nodes = gpu_nodes(selector, session)
    session = _for_architecture(session, nodes[0].architecture)
    reference = reference_for(pattern, session.settings)
    if reference.tag == "latest" and not pattern.strip().endswith(":latest"):
        reference = reference.tagged("*")
    candidates = matching_references(reference, session) if reference.is_pattern else [reference]

    def search(client: Repository) -> tuple[int, CheckResult]:
        return _binary_search(len(candidates), lambda index: _check_tag(candidates[index], client, nodes, session))

    index, verdict = with_repository(reference, session.settings, session.environ, search)
    best = candidates[index]
    if not verdict.runs:
        doubt = next(reason.text for reason in verdict.reasons if reason.doubt)
        raise NotFoundError(
            f"no tag of {excerpt(pattern)} is known to run; for {best.version}, {doubt}",
            f"sifman tags {reference.repository} --fits",
            code="no-compatible-tag",
        )
    logger.info("%s is the newest that fits: %s", best, verdict.reasons[0].text)
    return str(best), str(session.platform)


def _binary_search(count: int, check_tag_at: Callable[[int], CheckResult]) -> tuple[int, CheckResult]:
    """Return the index and the verdict of the newest tag that runs, or else of the tag that comes nearest.

    The tags are in order, newest first. A newer tag is taken never to accept an older driver or GPU, so those that are
    too new all come before the others.
    """
    verdict_at = functools.cache(check_tag_at)
    low = 0
    if verdict_at(0).too_new:  # otherwise there is nothing to search for
        low, high = 1, count
        while low < high:
            middle = (low + high) // 2
            if verdict_at(middle).too_new:
                low = middle + 1
            else:
                high = middle

    # The first tag that is not too new may fail for another reason, so a few older ones are tried as well.
    for index in range(low, min(low + RECENT_TAGS, count)):
        if verdict_at(index).runs:
            return index, verdict_at(index)
    nearest = min(low, count - 1)
    return nearest, verdict_at(nearest)


def _check_tag(reference: Reference, client: Repository, nodes: Sequence[NodeInfo], session: Session) -> CheckResult:
    """Return the verdict on one tag of a list. One odd tag does not spoil the list, but a registry that fails does."""
    try:
        facts = _stored_facts(resolve_reference(reference, session), session)
        if not facts:
            facts = _manifest_facts(client, str(reference), reference.version, session)
        return _verdict(facts, nodes, session)
    except PlatformError as error:
        return _verdict(error, nodes, session)
    except (RetryableError, LoginRefusedError):
        raise
    except SifmanError as error:
        logger.debug("the verdict on %s is unknown, because of an error with the code %s", reference, error.code)
        return CheckResult([Reason("unknown", str(error), doubt="other", code="image-unreadable")])
