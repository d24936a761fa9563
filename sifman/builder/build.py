"""A build, from top to bottom: plan the recipe, look for its key in the store, run its steps, commit, name.

A build that fails changes nothing.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.leases import LONG_WORK_SECONDS
from sifman.base.log import logger
from sifman.base.oci import OciImage
from sifman.base.text import format_list
from sifman.builder import apt
from sifman.builder.executor import BuildExecutor
from sifman.builder.keys import build_key, first_release_key
from sifman.builder.planning import BuildOptions, BuildPlan, PlanInputs, Recipe
from sifman.builder.recipes import default_name, find_recipe, plan_build, shipped
from sifman.images.aliases import point_alias, require_alias_name
from sifman.images.export import writable_path, write_copy
from sifman.images.ingest import add_built
from sifman.images.listing import Image, describe
from sifman.images.local import LocalImage, open_pinned
from sifman.images.pull import PullOptions
from sifman.images.resolve import local_path, resolve_alias
from sifman.images.scratch import build_scratch
from sifman.images.session import Session
from sifman.registry import catalogue
from sifman.store.layout import name_hash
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
    builder = _Builder(session, pull_options, echo)
    image, name = builder.build(options, depth=0)
    if unused := [argument for argument in options.arguments if argument not in builder.used_arguments]:
        logger.warning("the recipe has no argument %s", format_list(unused))
    if copy:
        write_copy(image, copy)
    return describe(image, name)


def with_apt_packages(
    base: LocalImage, packages: Sequence[str], session: Session, pull_options: PullOptions, echo: Callable[[str], None]
) -> LocalImage:
    """Return the base with Debian packages added. It is built only once, and gets no name."""
    image = _Builder(session, pull_options, echo).add_apt_packages(base, packages)
    return open_pinned(image.record.digest, session, pull_options)


class _Builder:
    """Builds the recipe of one command, and the recipes that it names as its bases."""

    def __init__(self, session: Session, pull_options: PullOptions, echo: Callable[[str], None]) -> None:
        self._session = session
        self._pull_options = pull_options
        self._echo = echo
        self.used_arguments: set[str] = set()

    def build(self, options: BuildOptions, *, depth: int) -> tuple[StoredImage, str]:
        """Return the image and its name. `depth` counts the recipes that wait for this one as their base."""
        if depth > _MAX_DEPTH:
            raise SifmanError(f"{options.recipe} builds on itself", code="recipe-loop")
        recipe = find_recipe(options.recipe) if options.recipe else None
        name = require_alias_name(options.name or default_name(recipe))
        inputs = PlanInputs(
            options=options,
            session=self._session,
            open_base=partial(self._open_base, recipe=recipe, options=options, name=name, depth=depth),
            open_executor=self._open_executor,
            used_arguments=self.used_arguments,
        )
        image = self._reuse_or_execute(plan_build(recipe, inputs), name, options)
        point_alias(name, image, "", self._session, action="build")
        return image, name

    def add_apt_packages(self, base: LocalImage, packages: Sequence[str]) -> StoredImage:
        """Return the image that has these packages on top of the base."""
        options = BuildOptions(share=self._pull_options.share)
        inputs = PlanInputs(
            options=options,
            session=self._session,
            open_base=lambda name: base,
            open_executor=self._open_executor,
            used_arguments=set(),
        )
        return self._reuse_or_execute(apt.plan(packages, inputs), "the base with its apt packages", options)

    # 1. Get the bases, as the plan asks for them.

    def _open_base(
        self, base: str, *, recipe: Recipe | None, options: BuildOptions, name: str, depth: int
    ) -> LocalImage:
        """Return a base of the image `name`. It is any IMAGE, or another recipe, which is then built first."""
        if base_recipe := self._recipe_called(base, recipe):
            base_options = BuildOptions(
                recipe=base_recipe,
                arguments=options.arguments,
                nodes=options.nodes,
                channel=options.channel,
                runs_tests=options.runs_tests,
                share=options.share,
            )
            _, base = self.build(base_options, depth=depth + 1)
        elif base == name and not local_path(base) and not resolve_alias(base, self._session):
            logger.warning("%s will mean the built image from now on, also in this recipe's next build", name)
        image = open_pinned(base, self._session, self._pull_options)
        image.require_one_file(base)
        return image

    def _recipe_called(self, base: str, recipe: Recipe | None) -> str | None:
        """Return the RECIPE that a base means: a file beside `recipe`, or a shipped one whose name is still free."""
        file = recipe.file.parent / base if recipe else Path(base)
        looks_like_recipe = base.endswith(".def") or "dockerfile" in os.path.basename(base).lower()
        if looks_like_recipe and file.is_file():
            return str(file)
        is_shipped = base in shipped() and base not in catalogue.load(self._session.settings.catalogues)
        if is_shipped and not resolve_alias(base, self._session):
            return base
        return None

    # 2. Look for the build key, under a lease.

    def _reuse_or_execute(self, plan: BuildPlan, name: str, options: BuildOptions) -> StoredImage:
        """Of many who build the same recipe at the same time, one runs it under a lease, and the others wait."""
        stores = self._session.stores
        stored_bases = [base.stored for base in plan.bases if base.stored]
        private = stores.privacy.is_private_build(name, stored_bases, share=options.share)
        base_ids = [base.stored.record.digest if base.stored else base.container.key for base in plan.bases]
        key = build_key(plan.fingerprint, base_ids, private=private)
        logger.debug("%s has the build key %s; its bases are %s, private: %s", name, key, base_ids, private)

        old_key = first_release_key(plan.fingerprint, base_ids, private=private)
        known_keys = [key, old_key] if old_key else [key]
        find_built = partial(self._built_under, [] if options.force else known_keys)
        with stores.writable.disk.lease(
            f"building-{name_hash(key)}",
            f"building {name}",
            seconds=LONG_WORK_SECONDS,
            until=find_built,
        ):
            if image := find_built():
                logger.debug("build cache hit: %s is %s", name, image.record.digest)
                if options.recipe or options.packages:
                    logger.info("%s is unchanged, and so is its base; --force builds it again", name)
                return image
            logger.debug("build cache miss for %s, forced: %s", name, options.force)
            image = self._execute(plan, name, private=private)
            stores.writable.record_index(key, str(self._session.platform), image.record.digest)
            return image

    def _built_under(self, keys: Sequence[str]) -> StoredImage | None:
        stores = self._session.stores
        for key in keys:
            if image := stores.built_image(stores.writable, key, str(self._session.platform)):
                return image
        return None

    # 3. Run the steps, and commit.

    def _execute(self, plan: BuildPlan, name: str, *, private: bool) -> StoredImage:
        began = time.monotonic()
        base = plan.bases[-1] if plan.bases else None
        if base and base.container.path.is_file():
            size = base.container.path.stat().st_size
            self._session.stores.writable.require_space(f"building {name}", peak=size, final=size)

        origin, digest = "scratch", ""
        if base and base.stored:
            origin, digest = base.stored.record.origin or origin, base.stored.record.digest
        with self._open_executor() as executor:
            result = plan.run(executor)
            description = OciImage.built_now(
                origin=origin, digest=digest, platform=self._session.platform, config=result.config
            )
            image = add_built(self._session, description, result.changes, converted=result.converted, private=private)
        logger.info("built %s in %.1f s", name, time.monotonic() - began)
        return image

    @contextmanager
    def _open_executor(self) -> Iterator[BuildExecutor]:
        with build_scratch(self._session) as scratch:
            yield BuildExecutor(
                session=self._session, pull_options=self._pull_options, scratch=scratch, echo=self._echo
            )
