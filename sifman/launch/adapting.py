"""The user's variables that are right inside only after a look at the image: caches, locales and search paths."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

from sifman.base.contents import PathKind
from sifman.base.settings import Settings
from sifman.launch.binds import Bind
from sifman.launch.container_image import ContainerImage
from sifman.launch.host import within
from sifman.launch.locales import usable_locale
from sifman.launch.mount_plan import CACHE_VARIABLES
from sifman.launch.variables import SEARCH_PATHS, Variables, VariableValue, is_ruled_by_user


def adapt_to_image(
    chosen: Variables, environ: Mapping[str, str], target: ContainerImage, mounts: Sequence[Bind], settings: Settings
) -> None:
    """Add to `chosen` the caches, locales and search paths that suit the image, unless the user has a rule for them."""
    for name, value in environ.items():
        is_cache, is_locale = re.fullmatch(CACHE_VARIABLES, name), name == "LANG" or name.startswith("LC_")
        if not (is_cache or is_locale) or name in chosen.injected or is_ruled_by_user(name, environ, settings):
            continue
        if is_cache and os.path.isabs(value) and _is_useless_cache(target.env.get(name), target, mounts):
            chosen.injected[name] = VariableValue(
                value, f"the image's {target.env[name]} is read-only, and has no files"
            )
        elif is_locale and name not in target.env and (usable := usable_locale(value, target)) != value:
            chosen.replaced[name] = VariableValue(usable, f"the image has no locale {value}")
    for name, entries in relative_search_paths(environ, settings).items():
        if name not in chosen.injected:
            _keep_entries(chosen, name, entries, target)
    for name in (name for name in SEARCH_PATHS if name in chosen.dropped):
        absolute = filter(os.path.isabs, environ[name].split(":"))
        chosen.dropped_entries |= dict.fromkeys(absolute, f"in {name}, which keeps only its relative entries")


def relative_search_paths(environ: Mapping[str, str], settings: Settings) -> dict[str, list[str]]:
    """Return the relative entries of PYTHONPATH and its like, by variable."""
    names = [name for name in SEARCH_PATHS if name in environ and not is_ruled_by_user(name, environ, settings)]
    # An empty entry is what `PYTHONPATH=$PYTHONPATH:/x` leaves, and R expands ~ and % to the host's folders.
    entries = {name: [item for item in environ[name].split(":") if re.match("[^/~%]", item)] for name in names}
    return {name: relative for name, relative in entries.items() if relative}


def _keep_entries(chosen: Variables, name: str, entries: Sequence[str], target: ContainerImage) -> None:
    reason = "your relative entries, before the image's own"
    if target.converted or target.find("/bin/sh") is PathKind.NOTHING:
        chosen.injected[name] = VariableValue(":".join(filter(None, (*entries, target.env.get(name)))), reason)
    else:
        chosen.prepended[name] = VariableValue(":".join(entries), reason)


def _is_useless_cache(folder: str | None, target: ContainerImage, mounts: Sequence[Bind]) -> bool:
    """Return whether the image's own folder can neither be written nor has anything, such as weights, to read."""
    if folder is None or not target.contents:
        return False
    moved = (mount.destination for mount in mounts if mount.source != mount.destination)
    if any(within(folder, destination) or within(destination, folder) for destination in moved):
        return False  # the user has put something there
    return not folder or not target.contents.has_files(folder)
