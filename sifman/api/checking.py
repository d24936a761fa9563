"""`sifman.check_image`, and its result."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sifman.api.arguments import AnyImage, image_text, texts_of
from sifman.container import check
from sifman.container.node_selector import NodeSelector
from sifman.container.start_check import with_start_reasons
from sifman.environments.check import facts_of_image_or_environment
from sifman.gpu.reasons import Basis, CheckResult, Level
from sifman.images.session import Session


@dataclass(frozen=True)
class Verdict:
    """Whether an image will run. The fields are those of `sifman check --json`."""

    verdict: Level
    reasons: tuple[str, ...]
    """Sentences for a person, with the most serious one first. Their wording may change in any release."""
    basis: Basis
    partitions: Mapping[str, Verdict]
    """The verdict for each surveyed partition that was looked at, keyed by its label."""


def check_image(
    image: AnyImage,
    *,
    driver: str | None = None,
    gpu: str | None = None,
    cpu: str | None = None,
    partition: str | None = None,
    platform: str | None = None,
    presets: Sequence[str] = (),
) -> Verdict:
    """Return whether an image will run on this node, on the one described, or in a partition. No layer is downloaded.

    The options are those of `sifman check`, where `partition` is --for-partition and `presets` is --with. The verdict
    "fail" is no error.
    """
    selector = NodeSelector(driver=driver, gpu=gpu, cpu=cpu, partition=partition, platform=platform)
    image, session = image_text(image), Session.open(os.environ, platform)
    results = check.check_image(functools.partial(facts_of_image_or_environment, image), selector, session)
    results = with_start_reasons(results, image, texts_of(presets, "presets"), selector, session)
    partitions = {label: _verdict(result, {}) for label, result in check.partition_verdicts(results).items()}
    return _verdict(check.overall_verdict(results), partitions)


def _verdict(result: CheckResult, partitions: Mapping[str, Verdict]) -> Verdict:
    reasons = tuple(reason.text for reason in result.reasons)
    return Verdict(verdict=result.level, reasons=reasons, basis=result.basis, partitions=partitions)
