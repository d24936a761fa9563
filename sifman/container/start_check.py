"""What `sifman check` says about a start, apart from its GPUs: the site's rules, and the libraries that come in."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from sifman.base.errors import RefusedError, SifmanError
from sifman.base.log import ignoring, logger
from sifman.base.text import format_list
from sifman.container.driver_libraries import CUDA_LIBRARY
from sifman.container.image_libraries import Unloadable, swap_for, unloadable_driver_libraries
from sifman.container.node_selector import THIS_NODE, NodeSelector
from sifman.container.presets.files import Preset, named_presets
from sifman.container.presets.on_node import find_on_node
from sifman.gpu.reasons import CheckResult, Reason
from sifman.images.local import LocalImage, open_local
from sifman.images.paths import local_path
from sifman.images.pull import PullOptions, accept_any_image
from sifman.images.resolve import resolve
from sifman.images.session import Session
from sifman.launch.discovery import find_runtime


def with_start_reasons(
    verdicts: Mapping[str, CheckResult],
    name: str,
    preset_names: Sequence[str],
    selector: NodeSelector,
    session: Session,
) -> Mapping[str, CheckResult]:
    """Return the verdicts on IMAGE with those reasons. Every node is taken to have this one's rules and presets."""
    presets = named_presets(preset_names, session.environ)
    try:
        image = _on_disk(name, session)
    except RefusedError as error:
        reasons = [Reason("fail", str(error), doubt="other", code=error.code)]
    else:
        reasons = [reason for preset in presets for reason in _preset_reasons(preset, image, session.environ)]
        if image and THIS_NODE in verdicts and not selector.describes_node:
            reasons += _driver_reasons(image, session)
    return {label: CheckResult.of([*verdict.reasons, *reasons], verdict.basis) for label, verdict in verdicts.items()}


def _on_disk(name: str, session: Session) -> LocalImage | None:
    """Return the image if it can be opened without a download or a build. One that may not be started is an error."""
    session = replace(session, settings=replace(session.settings, offline=True))
    try:
        digest = None if local_path(name) else resolve(name, session).digest
        if local_path(name) or (digest and session.stores.image(digest)):
            return open_local(name, session, PullOptions(accept_any_image))
    except RefusedError:
        raise
    except SifmanError as error:
        logger.debug("%s cannot be compared with libraries: %s", name, error)
    return None


def _preset_reasons(preset: Preset, image: LocalImage | None, environ: Mapping[str, str]) -> Iterator[Reason]:
    subject = f"the preset {preset.name}"
    try:
        found = find_on_node(preset, environ)
    except SifmanError as error:
        yield Reason("unknown", str(error), code="preset-unknown")
        return
    if not found.libraries:
        yield Reason("ok", f"{subject} brings no library", code="preset-fits")
    elif not image:
        yield Reason("unknown", f"{subject} can be compared with it once it is pulled", code="preset-unknown")
    else:
        swap = swap_for(found.libraries, image, {**environ, **found.module_variables})
        yield from (Reason("warn", f"{subject} may not work: {doubt}", code="preset-doubt") for doubt in swap.doubts)
        if swap.mismatch:
            text = f"{subject} does not suit it: {swap.mismatch.problem}; use {swap.mismatch.remedy}"
            yield Reason("fail", text, doubt="other", code="preset-mismatch")
        elif image.container.contents:
            names = format_list([library.soname for library in found.libraries], 3)
            yield Reason("ok", f"it can use {names} from {subject}", code="preset-fits")


def _driver_reasons(image: LocalImage, session: Session) -> Iterator[Reason]:
    unloadable: Mapping[str, Unloadable] = {}
    with ignoring(SifmanError):  # a login node may have no runtime
        unloadable = unloadable_driver_libraries(
            image, find_runtime(session.settings, session.environ), session.environ
        )
    if CUDA_LIBRARY in unloadable:
        yield Reason("fail", unloadable[CUDA_LIBRARY].reason, doubt="other", code="driver-library")
    elif unloadable:
        names = sorted(unloadable)
        text = f"it must do without the node's {format_list(names, 3)}: {unloadable[names[0]].reason}"
        yield Reason("ok", text, code="driver-library-left-out")
