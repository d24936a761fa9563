"""A build, from top to bottom: plan the recipe, look for its key in the store, run its steps, commit, name.

A build that fails changes no image and no name.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.leases import LONG_WORK_SECONDS
from sifman.base.log import logger
from sifman.base.oci import ImageConfig, OciImage
from sifman.base.text import format_list, without_login
from sifman.builder import apt
from sifman.builder.executor import BuildExecutor
from sifman.builder.keys import build_key, first_release_key
from sifman.builder.planning import AbsentBase, BuildOptions, BuildPlan, PlanInputs, PlannedStep, Recipe
from sifman.builder.recipes import default_name, find_recipe, plan_build, shipped_recipes
from sifman.builder.secrets import without_secrets
from sifman.container.check import facts_of_resolved
from sifman.images.aliases import point_alias, require_alias_name
from sifman.images.export import writable_path, write_copy
from sifman.images.ingest import add_built
from sifman.images.listing import Image, describe
from sifman.images.local import LocalImage, open_pinned
from sifman.images.paths import local_path
from sifman.images.pull import PullOptions, settle_with_server
from sifman.images.resolve import resolve, resolve_alias
from sifman.images.scratch import build_scratch
from sifman.images.session import Session
from sifman.registry import catalogue
from sifman.store.layout import name_hash
from sifman.store.records import BuildRecord
from sifman.store.store import StoredImage

_MAX_DEPTH = 10
"""How many recipes may build on each other. A longer chain is taken for a loop."""


def build_image(
    options: BuildOptions,
    session: Session,
    pull_options: PullOptions,
    echo: Callable[[str], None],
) -> Image:
    """Build an image unless the store has it already, point its name at it, and return it.

    `pull_options` apply to the bases, and `echo` is given each line that a step prints.
    """
    copy = None if options.output is None else writable_path(options.output, session)  # before the steps
    builder, request = _Builder(session, pull_options, echo), _Request.of(options, depth=0)
    image = builder.build(request)
    builder.warn_of_unused(options)
    if copy:
        write_copy(image, copy)
    return describe(image, request.name)


def preview_build(options: BuildOptions, session: Session, pull_options: PullOptions) -> list[PlannedStep]:
    """Return what `build_image` would do with each base and each step. No layer is downloaded, and no step runs."""
    builder = _Builder(session, pull_options, echo=lambda line: None)
    return builder.preview(_Request.of(replace(options, is_dry_run=True), depth=0))


def with_apt_packages(
    base: LocalImage, packages: Sequence[str], session: Session, pull_options: PullOptions, echo: Callable[[str], None]
) -> LocalImage:
    """Return the base with Debian packages added. It is built only once, and gets no name."""
    options = BuildOptions(apt_packages=packages, share=pull_options.share)
    return _Builder(session, pull_options, echo).add_apt_packages(base, options)


@dataclass(frozen=True)
class _Request:
    """One image to build: the command's own, or one that a recipe has as its base."""

    options: BuildOptions
    recipe: Recipe | None = None
    name: str | None = None
    """None for a base with Debian packages, which only lies under another image."""
    depth: int = 0
    """How many recipes wait for this one as their base."""

    @classmethod
    def of(cls, options: BuildOptions, *, depth: int) -> _Request:
        if depth > _MAX_DEPTH:
            raise SifmanError(f"{options.recipe} builds on itself", code="recipe-loop")
        recipe = find_recipe(options.recipe) if options.recipe else None
        name = require_alias_name(options.name or default_name(recipe))
        return cls(options=options, recipe=recipe, name=name, depth=depth)

    @property
    def title(self) -> str:
        """What messages call the image."""
        return self.name or "the base with its apt packages"


class _AbsentBaseError(Exception):
    """A dry run has come to a base that it may not pull or build."""

    def __init__(self, base: AbsentBase) -> None:
        super().__init__(base.name)
        self.base = base


class _Builder:
    """Builds the recipe of one command, and the recipes that it names as its bases."""

    def __init__(self, session: Session, pull_options: PullOptions, echo: Callable[[str], None]) -> None:
        self._session = session
        self._pull_options = pull_options
        self._echo = echo
        self._used_arguments: set[str] = set()

    def build(self, request: _Request) -> StoredImage:
        """Return the image, after pointing its name at it."""
        image = self._reuse_or_execute(plan_build(request.recipe, self._inputs(request)), request)
        if request.name and not request.options.is_dry_run:
            point_alias(request.name, image, "", self._session, action="build")
        return image

    def preview(self, request: _Request) -> list[PlannedStep]:
        """Return the lines of a dry run. A recipe whose steps are not known one by one counts as one step."""
        whole = PlannedStep(action="run", text=" ".join(_what_is_built(request)))
        try:
            plan = plan_build(request.recipe, self._inputs(request))
        except _AbsentBaseError as absent:
            return [PlannedStep(action=absent.base.action, text=f"FROM {absent.base.name}"), whole]
        self.warn_of_unused(request.options)
        bases = [PlannedStep(action="stored", text=f"FROM {base.name}") for base in plan.bases]
        steps = list(plan.steps()) if plan.steps else [*bases, whole]
        if self._find_built(self._keys_of(plan, request), request):
            return [replace(step, action="cached") if step.action == "run" else step for step in steps]
        return steps

    def add_apt_packages(self, base: LocalImage, options: BuildOptions) -> LocalImage:
        """Return the image that has the packages of --apt on top of the base."""
        request = _Request(replace(options, recipe=None, name=None, packages=(), arguments={}))
        image = self._reuse_or_execute(apt.plan(base, options.apt_packages, self._inputs(request)), request)
        return self._open_built(image, f"{base.name} with {format_list(options.apt_packages, 3)}")

    def warn_of_unused(self, options: BuildOptions) -> None:
        """Warn of each --build-arg that none of the recipes has."""
        if unused := [argument for argument in options.arguments if argument not in self._used_arguments]:
            logger.warning("the recipe has no argument %s", format_list(unused))

    # 1. Get the bases, as the plan asks for them.

    def _inputs(self, request: _Request) -> PlanInputs:
        return PlanInputs(
            options=request.options,
            session=self._session,
            open_base=partial(self._open_base, request=request),
            find_base=partial(self._find_base, request=request),
            open_executor=self._open_executor,
            used_arguments=self._used_arguments,
        )

    def _find_base(self, base: str, *, request: _Request) -> LocalImage | AbsentBase:
        try:
            return self._open_base(base, request=replace(request, options=replace(request.options, is_dry_run=True)))
        except _AbsentBaseError as absent:
            return absent.base

    def _open_base(self, base: str, *, request: _Request) -> LocalImage:
        """Return a base of the requested image. It is any IMAGE, or another recipe, which is then built first."""
        options = request.options
        if base_recipe := self._recipe_called(base, request.recipe):
            image = self._build_base(base_recipe, request)
        else:
            image = self._open_image(base, request)
        if options.apt_packages and (request.recipe or options.packages):
            return self.add_apt_packages(image, options)
        return image

    def _open_image(self, base: str, request: _Request) -> LocalImage:
        if base == request.name and not local_path(base) and not resolve_alias(base, self._session):
            logger.warning("%s will mean the built image from now on, also in this recipe's next build", base)
        if request.options.is_dry_run and not local_path(base):
            self._require_stored(base)
        image = open_pinned(base, self._session, self._pull_options)
        image.require_one_file(base)
        return image

    def _build_base(self, recipe: str, request: _Request) -> LocalImage:
        options = request.options
        base_options = BuildOptions(
            recipe=recipe,
            arguments=options.arguments,
            nodes=options.nodes,
            channel=options.channel,
            runs_tests=options.runs_tests,
            share=options.share,
            is_dry_run=options.is_dry_run,
        )
        base_request = _Request.of(base_options, depth=request.depth + 1)
        if base_request.recipe and base_request.recipe.kind.has_stages:
            base_options = replace(base_options, secrets=options.secrets, has_network=options.has_network)
        try:
            image = self.build(replace(base_request, options=base_options))
        except _AbsentBaseError as absent:
            raise _AbsentBaseError(AbsentBase(name=recipe, action="build")) from absent
        return self._open_built(image, base_request.title)

    def _open_built(self, image: StoredImage, name: str) -> LocalImage:
        opened = open_pinned(image.record.digest, self._session, self._pull_options)
        return replace(opened, facts=replace(opened.facts, name=name))

    def _require_stored(self, base: str) -> None:
        """Raise _AbsentBaseError, with what the base's manifest says, unless a store has the base."""
        resolved = settle_with_server(resolve(base, self._session), self._session)
        if not resolved.digest or not self._session.stores.image(resolved.digest):
            facts = facts_of_resolved(resolved, self._session)
            raise _AbsentBaseError(AbsentBase(name=facts.name, action="pull", config=facts.config or ImageConfig()))

    def _recipe_called(self, base: str, recipe: Recipe | None) -> str | None:
        """Return the RECIPE that a base means: a file beside `recipe`, or a shipped one whose name is still free."""
        file = recipe.file.parent / base if recipe else Path(base)
        looks_like_recipe = base.endswith(".def") or "dockerfile" in os.path.basename(base).lower()
        if looks_like_recipe and file.is_file():
            return str(file)
        is_shipped = base in shipped_recipes() and base not in catalogue.load(self._session.settings.catalogues)
        if is_shipped and not resolve_alias(base, self._session):
            return base
        return None

    # 2. Look for the build key, under a lease.

    def _reuse_or_execute(self, plan: BuildPlan, request: _Request) -> StoredImage:
        """Return the image of a plan. Of many who build it at the same time, one runs it and the others wait."""
        keys, name = self._keys_of(plan, request), request.title
        find_built = partial(self._find_built, keys, request)
        if request.options.is_dry_run:
            if image := find_built():
                return image
            raise _AbsentBaseError(AbsentBase(name=name, action="build"))

        with self._session.stores.writable.disk.lease(
            f"building-{name_hash(keys[0])}",
            f"building {name}",
            seconds=LONG_WORK_SECONDS,
            until=find_built,
        ):
            if image := find_built():
                logger.debug("build cache hit: %s is %s", name, image.record.digest)
                if request.name:
                    logger.info("%s is unchanged, and so is its base; --force builds it again", name)
                return image
            logger.debug("build cache miss for %s, forced: %s", name, request.options.force)
            return self._execute(plan, request, keys[0])

    def _keys_of(self, plan: BuildPlan, request: _Request) -> list[str]:
        """Return the plan's build key, followed by any that an earlier release gave it."""
        private, base_ids = self._is_private(plan, request), [base.identity for base in plan.bases]
        key = build_key(plan.fingerprint, base_ids, private=private)
        logger.debug("%s has the build key %s; its bases are %s, private: %s", request.title, key, base_ids, private)
        old_key = first_release_key(plan.fingerprint, base_ids, private=private)
        return [key, old_key] if old_key else [key]

    def _is_private(self, plan: BuildPlan, request: _Request) -> bool:
        stored_bases = [base.stored for base in plan.bases if base.stored]
        return self._session.stores.privacy.is_private_build(request.title, stored_bases, share=request.options.share)

    def _find_built(self, keys: Sequence[str], request: _Request) -> StoredImage | None:
        stores = self._session.stores
        for key in () if request.options.force else keys:
            if image := stores.built_image(stores.writable, key, str(self._session.platform)):
                return image
        return None

    # 3. Run the steps, and commit.

    def _execute(self, plan: BuildPlan, request: _Request, key: str) -> StoredImage:
        began, session, base = time.monotonic(), self._session, plan.origin
        if base and base.container.path.is_file():
            size = base.container.path.stat().st_size
            session.stores.writable.require_space(f"building {request.title}", peak=size, final=size)

        origin, digest = "scratch", ""
        if base and base.stored:
            origin, digest = base.stored.record.origin or origin, base.stored.record.digest
        record, private = self._record_of(request, base), self._is_private(plan, request)
        with self._open_executor() as executor:
            result = plan.run(executor)
            description = OciImage.built_now(
                origin=origin, digest=digest, platform=session.platform, config=result.config
            )
            image = add_built(session, description, result.changes, record, converted=result.converted, private=private)
        if result.is_as_planned:
            session.stores.writable.record_index(key, str(session.platform), image.record.digest)
        logger.info("built %s in %.1f s", request.title, time.monotonic() - began)
        return image

    def _record_of(self, request: _Request, base: LocalImage | None) -> BuildRecord:
        """Return what the store is to remember of how an image was built."""
        arguments = {name: value for name, value in request.options.arguments.items() if name in self._used_arguments}
        return BuildRecord(
            name=request.name,
            base=base.name if base else None,
            base_digest=base.stored.record.digest if base and base.stored else None,
            recipe=str(request.recipe.file) if request.recipe else None,
            arguments=without_secrets(arguments),
            options=_content_options(request.options),
        )

    @contextmanager
    def _open_executor(self) -> Iterator[BuildExecutor]:
        with build_scratch(self._session) as scratch, ExitStack() as until_committed:
            yield BuildExecutor(
                session=self._session,
                pull_options=self._pull_options,
                scratch=scratch,
                echo=self._echo,
                until_committed=until_committed,
            )


def _what_is_built(request: _Request) -> list[str]:
    """Return the recipe and the options of a request, as words of a command line."""
    return [*([str(request.recipe.file)] if request.recipe else []), *_content_options(request.options)]


def _content_options(options: BuildOptions) -> list[str]:
    """Return the words of the options that decide an image's content, beside its recipe, base and arguments."""
    values = {
        "--target": [options.target],
        "--context": [options.context and os.path.abspath(options.context)],
        "--apt": options.apt_packages,
        "--pip": options.packages,
        "--driver": [options.nodes.driver],
        "--for-partition": [options.nodes.partition],
    }
    return [word for flag, given in values.items() for value in given if value for word in (flag, without_login(value))]
