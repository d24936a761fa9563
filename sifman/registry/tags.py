"""Which tags are images, and which of them is newest. Registries list tags by their letters, without dates."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import zip_longest

from sifman.base.reference import TAG
from sifman.base.text import nearest

_ATTACHMENT = r"sha(256|512)-[0-9a-f]{32,}.*|.*\.(sig|att|sbom|vex)"
_VERSION = r"(?:[vr]|cuda-?)?([0-9]+(?:\.[0-9]+)*)(?=$|[-_.]|(?:rc|a|b)[0-9]+(?:$|[-_.]))(.*)"
_PREVIEW = r"(?:^|[-_.])(rc|alpha|beta|dev|pre|preview|nightly|[ab](?=[0-9]))[0-9]*(?:$|[-_.])"
_STAGES = {"a": 1, "alpha": 1, "b": 2, "beta": 2, "pre": 3, "preview": 3, "rc": 4}
_RELEASE = 5
_REVISION = r"[-_.](?:r|p|post|build)?[0-9]+(?=$|[-_])"
_CONDA_BUILD = r"--(?:(?P<variant>\w*?)(?:h[0-9a-f]{7,8})?_)?(?P<number>[0-9]+)"
"""As BioContainers' tags end: --py39h7132678_9 has a variant, a hash that says nothing, and the build's number."""
_WINDOWS = r"windows|nanoserver"
_LONGEST_MAJOR = 5


def is_image(tag: str) -> bool:
    return bool(TAG.fullmatch(tag)) and not re.fullmatch(_ATTACHMENT, tag)


def newest_first(tags: Iterable[str]) -> list[str]:
    """Versions, then the other tags. Among those of one version, the last build leads, then the plainest.

    Previews trail their release, and images for Windows all others.
    """
    plainest = sorted(tags, key=lambda tag: (len(tag), tag))
    return sorted(plainest, key=_newness, reverse=True)


def matching(pattern: str, tags: Iterable[str]) -> list[str]:
    """Best first: a preview is taken only where no release fits."""
    return sorted(newest_first(tag for tag in tags if fnmatchcase(tag, pattern)), key=_is_preview)


def suggestions(wrong: str, tags: Sequence[str]) -> list[str]:
    """What somebody who asked for a tag that is not there may have meant."""
    if wrong == "latest":
        return matching("*", tags)[:3]
    begun = [tag for tag in tags if tag.lower().startswith(wrong.lower())]
    if not begun:
        # Comparing is slow, so among very many tags only those that start most alike take part.
        alike = sorted(tags, key=lambda tag: [a != b for a, b in zip_longest(tag, wrong)])[:2000]
        return nearest(wrong, alike, 3, cutoff=0.5) or list(tags[:3])
    return sorted(begun, key=len)[:3]


def _is_preview(tag: str) -> bool:
    found = re.fullmatch(_VERSION, tag)
    return bool(re.search(_PREVIEW, found[2] if found else tag))


def _newness(tag: str) -> tuple[object, ...]:
    found = re.fullmatch(_VERSION, tag)
    if not found or len(found[1].partition(".")[0]) > _LONGEST_MAJOR:  # a date or a commit is no version
        numbers = _numbers(tag)
        return (False, not numbers, numbers)
    version, suffix = found.groups()
    stage, revision, flavour = _split_suffix(suffix)
    is_for_windows = bool(re.search(_WINDOWS, flavour))
    words = len(re.findall(r"[^-_]+", flavour))
    return (True, not is_for_windows, _numbers(version), stage, revision, -words, _numbers(flavour))


def _split_suffix(suffix: str) -> tuple[int, tuple[int, ...], str]:
    """Return how finished a tag is, its number within that stage, and the rest, such as "-alpine3.21"."""
    if preview := re.search(_PREVIEW, suffix):
        stage = _STAGES.get(preview[1], 0)
        return stage, _numbers(preview[0]), f"{suffix[: preview.start()]}-{suffix[preview.end() :]}"
    if conda := re.fullmatch(_CONDA_BUILD, suffix):
        return _RELEASE, _numbers(conda["number"]), conda["variant"] or ""
    if revision := re.match(_REVISION, suffix):
        return _RELEASE, _numbers(revision[0]), suffix[revision.end() :]
    return _RELEASE, (), suffix


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]+", text)))
