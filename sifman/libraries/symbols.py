"""Whether an image's C library can serve a library of the node: it must define each symbol version that is needed."""

from __future__ import annotations

from collections.abc import Sequence

from sifman.libraries.image import ImageLibraries
from sifman.libraries.library import Library, is_part_of_glibc, numbers_in


def why_unloadable(library: Library, image: ImageLibraries) -> str | None:
    """Return why the image's C library cannot serve a library, with both versions; or None if it can."""
    if library.needed and not image.on_library_path("libc.so.6"):
        return f"the node's {library.soname} needs glibc, which the image does not have"
    for soname in filter(is_part_of_glibc, library.needed):
        part = image.on_library_path(soname)
        if not part:
            return f"the node's {library.soname} needs {soname}, which the image's glibc lacks"
        if lacking := lacking_versions(library, part):
            defined = _newest(part.defined_versions) or "no version"
            return f"the node's {library.soname} needs {_newest(lacking)}, and the image's {soname} has {defined}"
    return None


def lacking_versions(library: Library, provider: Library) -> list[str]:
    """Return the symbol versions that a library needs of a provider, and that this copy of it does not define."""
    return [
        version
        for version in library.needed_versions.get(provider.soname, ())
        if version not in provider.defined_versions
    ]


def _newest(versions: Sequence[str]) -> str:
    """Return the highest of these versions. A library's own soname stands among those that it defines."""
    return max((version for version in versions if ".so" not in version), key=numbers_in, default="")
