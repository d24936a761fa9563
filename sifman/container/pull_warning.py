"""Warning that an image will not run on this node or in a partition: before its download, and by its contents."""

from __future__ import annotations

import logging

from sifman.base.log import logger
from sifman.base.oci import Progress, no_progress
from sifman.base.platform import host_platform
from sifman.container.compatibility import check_this_node, requirements_of
from sifman.container.partitions import labelled, surveyed
from sifman.gpu.local import this_node
from sifman.gpu.reasons import CheckResult
from sifman.gpu.requirements import Requirements
from sifman.gpu.verdict import check_compatibility
from sifman.images.facts import ImageFacts
from sifman.images.pull import PullOptions
from sifman.images.session import Session


def pull_with_warnings(progress: Progress = no_progress, *, share: bool = False) -> PullOptions:
    """Return the options of a pull that does not start the image, and so only warns if it will not run."""
    return PullOptions(_warn_if_incompatible, progress=progress, share=share, on_contents=_report_changed_verdicts)


def _is_checked(facts: ImageFacts, session: Session) -> bool:
    if facts.architecture == host_platform().architecture and session.settings.check:
        return True
    logger.debug("%s is not checked: it is for another architecture, or the setting check is off", facts.name)
    return False


def _warn_if_incompatible(facts: ImageFacts, session: Session) -> None:
    """Warn if an image may not run on this node. On a node without GPUs, warn of each partition where it will not."""
    if not _is_checked(facts, session):
        return
    requirements = requirements_of(facts, session.settings)
    verdict, node = check_this_node(requirements, session.environ)
    if warning := _warning_for(facts.name, verdict):
        logger.warning("%s", warning)
    elif not node.has_gpu_driver:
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


def _report_changed_verdicts(described: ImageFacts, stored: ImageFacts, session: Session) -> None:
    """Tell the user of each place where the image's contents give another verdict than its description did."""
    if not _is_checked(stored, session):
        return
    before, after = requirements_of(described, session.settings), requirements_of(stored, session.settings)
    if after.basis == "description" or not (after.vendors or after.built_for("")):
        return
    node = this_node(session.environ, quick=True)
    places = {"on this node": node}
    if not node.has_gpu_driver:
        partitions = labelled(surveyed(session)).items()
        places = {f"in the partition {label}": it.machine for label, it in partitions if it.machine.has_gpu_driver}
    for place, machine in places.items():
        old, new = check_compatibility(before, machine), check_compatibility(after, machine)
        if (old.level, old.runs) != (new.level, new.runs):
            change = (
                f"from {old.level} to {new.level}" if old.level != new.level else f"to {new.level}, for a new reason"
            )
            text = f"the contents of {stored.name} change the verdict {place} {change}: {new.reasons[0].text}"
            logger.log(logging.INFO if new.runs else logging.WARNING, "%s", text)
