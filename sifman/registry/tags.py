"""Which tags are images, and which of them is newest. Registries list tags by their letters, without dates."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import zip_longest

from sifman.base.reference import TAG
from sifman.base.text import nearest

_ATTACHMENT = r"sha(256|512)-[0-9a-f]{32,}.*|.*\.(sig|att|sbom|vex)"
"""The tags under which signatures, attestations and the like are stored beside an image."""
_VERSIONED_TAG = (
    r"(?:[vr]|cuda-?)?(?P<version>[0-9]+(?:\.[0-9]+)*)(?=$|[-_.]|(?:rc|a|b)[0-9]+(?:$|[-_.]))(?P<suffix>.*)"
)
_PREVIEW = r"(?:^|[-_.])(?P<word>rc|alpha|beta|dev|pre|preview|nightly|[ab](?=[0-9]))[0-9]*(?:$|[-_.])"
_MATURITY_OF_PREVIEW = {"dev": 0, "nightly": 0, "a": 1, "alpha": 1, "b": 2, "beta": 2, "pre": 3, "preview": 3, "rc": 4}
_MATURITY_OF_RELEASE = 5
_REVISION = r"[-_.](?:r|p|post|build)?[0-9]+(?=$|[-_])"
_CONDA_BUILD = r"--(?:(?P<variant>\w*?)(?:h[0-9a-f]{7,8})?_)?(?P<number>[0-9]+)"
"""How BioContainers' tags end: --py39h7132678_9 has a variant, a hash that says nothing, and the build's number."""
_WINDOWS = r"windows|nanoserver"
_MOST_DIGITS_OF_A_MAJOR = 5
"""A longer number is a date or a commit, and no version."""
_SUGGESTIONS = 3
_MOST_TAGS_COMPARED = 2000


def is_image_tag(tag: str) -> bool:
    """Return whether a listed tag is well formed, and names an image and not something attached to one."""
    return bool(TAG.fullmatch(tag)) and not re.fullmatch(_ATTACHMENT, tag)


def newest_first(tags: Iterable[str]) -> list[str]:
    """Return the tags that are versions, newest first, and then the other tags.

    Among the tags of one version, the last build comes first, and then the plainest. Previews come after their release,
    and images for Windows after all other versions.
    """
    plainest_first = sorted(tags, key=lambda tag: (len(tag), tag))
    return sorted(plainest_first, key=_newness, reverse=True)


def matching(pattern: str, tags: Iterable[str]) -> list[str]:
    """Return the tags that fit a pattern, best first: the releases from the newest on, and only then the previews."""
    return sorted(newest_first(tag for tag in tags if fnmatchcase(tag, pattern)), key=_is_preview)


def suggestions(missing_tag: str, tags: Sequence[str]) -> list[str]:
    """Return a few of the tags that somebody who asked for a missing one may have meant."""
    if missing_tag == "latest":
        return matching("*", tags)[:_SUGGESTIONS]
    if completions := [tag for tag in tags if tag.lower().startswith(missing_tag.lower())]:
        return sorted(completions, key=len)[:_SUGGESTIONS]

    def differences(tag: str) -> list[bool]:
        return [letter != typed for letter, typed in zip_longest(tag, missing_tag)]

    # Comparing is slow, so among very many tags only those that start most alike take part.
    alike = sorted(tags, key=differences)[:_MOST_TAGS_COMPARED]
    return nearest(missing_tag, alike, _SUGGESTIONS, cutoff=0.5) or list(tags[:_SUGGESTIONS])


def _is_preview(tag: str) -> bool:
    versioned = re.fullmatch(_VERSIONED_TAG, tag)
    return bool(re.search(_PREVIEW, versioned["suffix"] if versioned else tag))


def _newness(tag: str) -> tuple[object, ...]:
    """Return a key by which a newer tag sorts higher. Its first element says whether the tag is a version."""
    versioned = re.fullmatch(_VERSIONED_TAG, tag)
    if not versioned or len(versioned["version"].partition(".")[0]) > _MOST_DIGITS_OF_A_MAJOR:
        numbers = _numbers_in(tag)
        return (False, not numbers, numbers)
    maturity, revision, flavour = _split_suffix(versioned["suffix"])
    is_for_linux = not re.search(_WINDOWS, flavour)
    plainness = -len(re.findall(r"[^-_]+", flavour))
    return (True, is_for_linux, _numbers_in(versioned["version"]), maturity, revision, plainness, _numbers_in(flavour))


def _split_suffix(suffix: str) -> tuple[int, tuple[int, ...], str]:
    """Return how mature a tag is, its number among those that are as mature, and the rest, such as "-alpine3.21"."""
    if preview := re.search(_PREVIEW, suffix):
        rest = f"{suffix[: preview.start()]}-{suffix[preview.end() :]}"
        return _MATURITY_OF_PREVIEW[preview["word"]], _numbers_in(preview[0]), rest
    if conda_build := re.fullmatch(_CONDA_BUILD, suffix):
        return _MATURITY_OF_RELEASE, _numbers_in(conda_build["number"]), conda_build["variant"] or ""
    if revision := re.match(_REVISION, suffix):
        return _MATURITY_OF_RELEASE, _numbers_in(revision[0]), suffix[revision.end() :]
    return _MATURITY_OF_RELEASE, (), suffix


def _numbers_in(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]+", text)))
