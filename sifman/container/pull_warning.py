"""Warning, before an image is downloaded, that it will not run on this node or in a partition."""

from __future__ import annotations

from sifman.base.log import logger
from sifman.base.platform import host_platform
from sifman.container.compatibility import check_this_node, requirements_of
from sifman.container.partitions import labelled, surveyed
from sifman.gpu.requirements import Requirements
from sifman.gpu.verdict import CheckResult, check_compatibility
from sifman.images.facts import ImageFacts
from sifman.images.session import Session


def warn_if_incompatible(facts: ImageFacts, session: Session) -> None:
    """Warn if an image may not run on this node. On a node without GPUs, warn of each partition where it will not.

    This is the `on_manifest` of a pull that does not start the image.
    """
    is_for_another_node = facts.architecture != host_platform().architecture
    if is_for_another_node or not session.settings.check:
        logger.debug("%s is not checked: it is for another architecture, or the setting check is off", facts.name)
        return
    requirements = requirements_of(facts, session.settings)
    verdict, node = check_this_node(requirements, session.environ)
    if warning := _warning_for(facts.name, verdict):
        logger.warning("%s", warning)
    elif not node.driver:
        _warn_of_partitions(facts.name, requirements, session)


def _warning_for(name: str, verdict: CheckResult) -> str | None:
    """Return a warning if the image may not run, or runs only with its forward-compatibility libraries."""
    serious = [
        reason for reason in verdict.reasons if reason.level in ("warn", "fail") and (reason.doubt or reason.compat)
    ]
    if not serious:
        return None
    if verdict.level == "fail":
        return f"{name} will not run on this node: {serious[0].text}"
    if not verdict.runs:
        return f"{name} may not run here: {serious[0].text}"
    return f"{name}: {serious[0].text}"


def _warn_of_partitions(name: str, requirements: Requirements, session: Session) -> None:
    for label, partition in labelled(surveyed(session)).items():
        verdict = check_compatibility(requirements, partition.machine)
        if verdict.level == "fail":
            logger.warning("%s will not run in the partition %s: %s", name, label, verdict.reasons[0].text)
