"""Deciding what a start tells the site about itself. `sifman/_launcher/usage.py` writes that down."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from sifman._launcher import usage as writer
from sifman.base.errors import SifmanError
from sifman.base.folders import cache_folder
from sifman.base.log import ignoring, logger
from sifman.base.programs import own_program, run_command
from sifman.base.settings import Settings
from sifman.gpu.grant import scheduler_of
from sifman.store.layout import digest_in

if TYPE_CHECKING:
    from sifman.images.local import LocalImage

LONGEST_NAME = 400
"""How much of an image's or a module's name is recorded."""

_RANK_VARIABLES = (
    *("SLURM_PROCID", "_CONDOR_PROCNO", "FLUX_TASK_RANK"),
    *("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "PALS_RANKID", "ALPS_APP_PE"),
)
_HANDOVER_SECONDS = 5


def is_usage_recorded(settings: Settings) -> bool:
    """Return whether the site wants to know of starts."""
    return settings.usage_dir is not None or settings.usage == "syslog"


def usage_of(
    image: LocalImage, settings: Settings, environ: Mapping[str, str], *, module: str | None = None
) -> bytes | None:
    """Return what to record of a start of an image, as `leave_record` takes it, or None if nothing is recorded."""
    if not image.stored:
        # Its folder is left out, because each of a million tasks may have a copy in a folder of its own.
        path = image.container.path
        digest = digest_in(path.parent.name)  # as after `sifman path`
        return usage_by_name(digest or path.name, digest, settings, environ, module=module)
    name = replace(image, layer=None).pinned_reference if image.layer else image.name
    return usage_by_name(name, image.stored.record.digest, settings, environ, module=module)


def usage_by_name(
    name: str, digest: str | None, settings: Settings, environ: Mapping[str, str], *, module: str | None = None
) -> bytes | None:
    """Return what `usage_of` does, for an image that has not been opened."""
    if not is_usage_recorded(settings) or _is_later_rank(environ):
        return None
    kind = {
        "image": name.partition("?")[0][:LONGEST_NAME],  # the query of a web address may hold a token
        "digest": digest,
        "module": module[:LONGEST_NAME] if module else None,
        "job": scheduler_of(environ) is not None,
    }
    logger.debug("the site's record of usage gets %s", kind)
    return writer.Usage(
        kind=json.dumps(kind),
        folder=str(settings.usage_dir) if settings.usage_dir else None,
        to_log=settings.usage == "syslog",
        spare_link=str(cache_folder(environ) / "usage-folder"),
    ).to_bytes()


def record_child_start(image: LocalImage, settings: Settings, environ: Mapping[str, str]) -> None:
    """Record a start whose container is a child of this process. A caller of the library is not forked for that."""
    if usage := usage_of(image, settings, environ):
        with ignoring(SifmanError):
            run_command(own_program(writer), _HANDOVER_SECONDS, env=environ, input=usage)


def _is_later_rank(environ: Mapping[str, str]) -> bool:
    """Return whether this is a rank of a parallel program other than the first, which speaks for them all."""
    ranks = [environ.get(name, "") for name in _RANK_VARIABLES]
    if "WORLD_SIZE" in environ:  # as under torchrun. RANK alone may be any script's own variable
        ranks.append(environ.get("RANK", ""))
    return any(rank.isdigit() and rank.strip("0") for rank in ranks)
