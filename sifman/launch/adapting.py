"""Variables whose right value inside depends on what the image has: caches, locales and search paths."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

from sifman._launcher.paths import is_within
from sifman.base.contents import PathKind
from sifman.base.settings import Settings
from sifman.launch.bind_requests import CACHE_VARIABLES
from sifman.launch.binds import Bind
from sifman.launch.container_image import ContainerImage
from sifman.launch.locales import usable_locale
from sifman.launch.variables import SEARCH_PATHS, Variables, VariableValue, is_ruled_by_user

# An empty entry is what `PYTHONPATH=$PYTHONPATH:/x` leaves, and R expands ~ and % to the host's folders.
_RELATIVE_ENTRY = re.compile("[^/~%]")


def adapt_to_image(
    variables: Variables,
    environ: Mapping[str, str],
    image: ContainerImage,
    binds: Sequence[Bind],
    settings: Settings,
) -> None:
    """Add to `variables` the caches, locales and search paths that suit the image.

    A variable for which the user has made a rule is left alone.
    """
    for name, value in environ.items():
        is_cache = re.fullmatch(CACHE_VARIABLES, name)
        is_locale = name == "LANG" or name.startswith("LC_")
        if not (is_cache or is_locale) or name in variables.injected or is_ruled_by_user(name, environ, settings):
            continue
        if is_cache and os.path.isabs(value) and _is_useless_cache(image.env.get(name), image, binds):
            reason = f"the image's {image.env[name]} is read-only, and has no files"
            variables.injected[name] = VariableValue(value, reason)
        elif is_locale and name not in image.env:
            locale = usable_locale(value, image)
            if locale != value:
                variables.replaced[name] = VariableValue(locale, f"the image has no locale {value}")
    _adapt_search_paths(variables, environ, image, settings)


def relative_search_paths(environ: Mapping[str, str], settings: Settings) -> dict[str, list[str]]:
    """Return the relative entries of PYTHONPATH and its like, keyed by the variable's name."""
    entries_by_name = {}
    for name in SEARCH_PATHS:
        if name in environ and not is_ruled_by_user(name, environ, settings):
            entries = [entry for entry in environ[name].split(":") if _RELATIVE_ENTRY.match(entry)]
            if entries:
                entries_by_name[name] = entries
    return entries_by_name


def _adapt_search_paths(
    variables: Variables,
    environ: Mapping[str, str],
    image: ContainerImage,
    settings: Settings,
) -> None:
    """Put the relative entries of each search path before the image's own, and record the loss of the others."""
    reason = "your relative entries, before the image's own"
    for name, entries in relative_search_paths(environ, settings).items():
        if name in variables.injected:
            continue
        if image.converted or image.find("/bin/sh") is PathKind.NOTHING:
            value = ":".join(filter(None, (*entries, image.env.get(name))))
            variables.injected[name] = VariableValue(value, reason)
        else:
            variables.prepended[name] = VariableValue(":".join(entries), reason)

    for name in SEARCH_PATHS:
        if name in variables.dropped:
            absolute_entries = filter(os.path.isabs, environ[name].split(":"))
            reason = f"in {name}, which keeps only its relative entries"
            variables.dropped_entries |= dict.fromkeys(absolute_entries, reason)


def _is_useless_cache(folder: str | None, image: ContainerImage, binds: Sequence[Bind]) -> bool:
    """Return whether the image's own folder can neither be written nor has anything, such as weights, to read."""
    if folder is None or not image.contents:
        return False
    destinations = (bind.destination for bind in binds if bind.source != bind.destination)
    if any(is_within(folder, destination) or is_within(destination, folder) for destination in destinations):
        return False  # the user has put something there
    return not folder or not image.contents.has_files(folder)
