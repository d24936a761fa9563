"""The sources of COPY, ADD and bind mounts: which paths they match, and the hashes of those in the build context."""

from __future__ import annotations

import re
from collections.abc import Sequence

from sifman.base.text import excerpt
from sifman.builder.context import BuildContext
from sifman.builder.dockerfile.faults import InstructionError
from sifman.builder.dockerfile.steps import BindMount, Context, CopyStep, RunStep, Step
from sifman.builder.source_tree import IgnoreRule, SourceTree


def source_paths(sources: Sequence[str], tree: SourceTree, *, deep: bool = False) -> list[str]:
    """Return the paths in a tree that the sources match. Only a source with a wildcard may match nothing.

    With `deep`, ** stands for any number of folders.
    """
    paths = []
    for source in sources:
        matches = tree.matches(source, deep=deep)
        if not matches and not re.search(r"[*?\[]", source):
            raise InstructionError(f"{excerpt(source)} is not in {tree.description}")
        paths += matches
    return paths


def exclude_rules(patterns: Sequence[str]) -> list[IgnoreRule]:
    """Return the rules for the values of --exclude."""
    try:
        return [IgnoreRule.parse(pattern) for pattern in patterns]
    except ValueError as error:
        raise InstructionError(f"--exclude: {error}") from error


def hashed_sources(
    context: BuildContext, sources: Sequence[str], excludes: Sequence[str] = (), *, deep: bool = False
) -> Context:
    """Return the build context as the origin of these sources, with the hash that each match has now."""
    rules = exclude_rules(excludes)
    paths = source_paths(sources, context, deep=deep)
    return Context(contents=[f"{path} {context.fingerprint(path, rules)}" for path in paths])


def hashed_sources_of(step: CopyStep, context: BuildContext) -> Context:
    """Return the build context as the origin of what a step copies."""
    if step.keeps_parents:  # its excludes start at another folder than the hash would take them to
        return hashed_sources(context, step.sources, deep=True)
    return hashed_sources(context, step.sources, step.excludes)


def is_as_planned(step: Step, context: BuildContext) -> bool:
    """Return whether the files that a step takes from the build context still have the hashes in its key."""
    if isinstance(step, CopyStep):
        return not isinstance(step.origin, Context) or step.origin == hashed_sources_of(step, context)
    mounts = step.mounts if isinstance(step, RunStep) else ()
    binds = (mount for mount in mounts if isinstance(mount, BindMount) and isinstance(mount.origin, Context))
    return all(bind.origin == hashed_sources(context, [bind.source]) for bind in binds)
