"""From a recipe to a named image in the store. A build that fails changes nothing."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.leases import LONG_WORK_SECONDS
from sifman.base.log import logger
from sifman.base.oci import OciImage, Progress
from sifman.base.text import format_list
from sifman.build import conda
from sifman.build.definition import plan_definition
from sifman.build.docker import plan_dockerfile
from sifman.build.executor import BuildExecutor, BuildPlan
from sifman.build.keys import build_key, first_release_key
from sifman.build.pip import plan_pip
from sifman.build.recipes import Recipe, find_recipe, shipped
from sifman.container.check import NodeSelector, gpu_nodes, machines
from sifman.gpu.tables import dotted, tables, version
from sifman.images.aliases import point_alias, require_alias_name
from sifman.images.ingest import add_built
from sifman.images.listing import Image, describe
from sifman.images.local import LocalImage, open_pinned
from sifman.images.pull import PullOptions, accept_any_image
from sifman.images.resolve import local_path, resolve_alias
from sifman.images.scratch import build_scratch
from sifman.images.session import Session
from sifman.launch.plan import ExecRequest
from sifman.registry import catalogue
from sifman.store.layout import hashed
from sifman.store.store import StoredImage

_DEEPEST = 10
_OF_THE_RUN = ("APPTAINER", "SINGULARITY", "SLURM", "PYTHONUSERBASE", "LD_PRELOAD", "USER_PATH", "PROMPT_COMMAND")


@dataclass(frozen=True)
class BuildOptions:
    recipe: str | None = None
    name: str | None = None
    base: str | None = None
    packages: Sequence[str] = ()
    arguments: Mapping[str, str] = field(default_factory=dict)
    context: str | None = None
    where: NodeSelector = field(default_factory=NodeSelector)
    channel: str | None = None
    force: bool = False
    share: bool = False


def build(order: BuildOptions, session: Session, progress: Progress, echo: Callable[[str], None]) -> Image:
    builder = _Builder(session, progress, echo)
    image, name = builder.build(order, 0)
    if unused := [name for name in order.arguments if name not in builder.used]:
        logger.warning("the recipe has no argument %s", format_list(unused))
    return describe(image, name)


@dataclass
class _Builder:
    session: Session
    progress: Progress
    echo: Callable[[str], None]
    used: set[str] = field(default_factory=set)

    def build(self, order: BuildOptions, depth: int) -> tuple[StoredImage, str]:
        if depth > _DEEPEST:
            raise SifmanError(f"{order.recipe} builds on itself", code="recipe-loop")
        recipe = find_recipe(order.recipe) if order.recipe else None
        name = require_alias_name(order.name or _default_name(recipe))
        planned = self._plan(recipe, order, name, depth)
        stores, platform = self.session.stores, str(self.session.platform)
        stored_bases = [base.stored for base in planned.bases if base.stored]
        private = stores.privacy.is_private_build(name, stored_bases, share=order.share)
        identities = [base.stored.record.digest if base.stored else base.container.key for base in planned.bases]
        key = build_key(planned.fingerprint, identities, private=private)
        keys = () if order.force else (key, first_release_key(planned.fingerprint, identities, private=private))

        def cached() -> StoredImage | None:
            digests = filter(None, (stores.writable.indexed_digest(known, platform) for known in keys))
            return next(filter(None, (stores.image(digest, "found") for digest in digests)), None)

        disk = stores.writable.disk
        with disk.lease(f"building-{hashed(key)}", f"building {name}", seconds=LONG_WORK_SECONDS, until=cached):
            if image := cached():
                logger.info("%s is unchanged, and so is its base; --force builds it again", name)
            else:
                image = self._run(planned, name, private)
                stores.writable.record_index(key, platform, image.record.digest)
        point_alias(name, image, "", self.session, "build")
        return image, name

    def _plan(self, recipe: Recipe | None, order: BuildOptions, name: str, depth: int) -> BuildPlan:
        def base(image: str) -> LocalImage:
            """A recipe's file, any IMAGE, or a shipped recipe whose name means nothing else yet."""
            beside = recipe.file.parent / image if recipe else Path(image)
            is_file = image.endswith(".def") or "dockerfile" in os.path.basename(image).lower()
            is_shipped = image in shipped() and image not in catalogue.load(self.session.settings.catalogues)
            if (is_file and beside.is_file()) or (is_shipped and not resolve_alias(image, self.session)):
                inner = BuildOptions(str(beside) if is_file else image, arguments=order.arguments, share=order.share)
                image = self.build(replace(inner, where=order.where, channel=order.channel), depth + 1)[1]
            elif image == name and not local_path(image) and not resolve_alias(image, self.session):
                logger.warning("%s will mean the built image from now on, also in this recipe's next build", name)
            return open_pinned(image, self.session, PullOptions(accept_any_image, self.progress, order.share))

        kind = recipe.kind if recipe else "pip"
        if order.packages and kind != "pip":
            raise SifmanError(
                "--pip goes with --from IMAGE, not with a recipe of another kind", code="conflicting-options"
            )
        if kind == "pip":
            if not order.base:
                raise SifmanError("Python packages need an image to go into", "--from IMAGE", code="missing-option")
            return plan_pip(base(order.base), recipe.file if recipe else None, order.packages)
        assert recipe
        if kind == "conda":
            environment, cuda = conda.read_environment(recipe), _cuda_for(order.where, self.session)
            return conda.plan_conda(
                recipe,
                environment,
                base(order.base or conda.DEFAULT_BASE),
                cuda,
                order.channel or self.session.settings.conda_channel,
            )
        if order.base:
            raise SifmanError(
                f"{recipe.file} names its own base, so --from cannot",
                "--build-arg, if it has an argument",
                code="conflicting-options",
            )
        if kind == "definition":
            return plan_definition(recipe, order.arguments, base, self.used)
        context = Path(os.path.abspath(order.context or recipe.file.parent))
        return plan_dockerfile(recipe, context, order.arguments, base, self.used, self._environment_of)

    def _environment_of(self, base: LocalImage) -> dict[str, str]:
        """Of an image whose scripts sifman does not know. What the runtime and the caller add is left out."""
        with self._workshop() as executor:
            found = executor.environment_in(base, ExecRequest(env={"PYTHONUSERBASE": os.devnull}))
        own = {"HOME", "PWD", "OLDPWD", "SHLVL", "_", "PS1", "TERM", "LANG"}
        mine = {name for name, value in os.environ.items() if found.get(name) == value and name != "PATH"}
        return {
            name: value
            for name, value in found.items()
            if value and name not in own | mine and not name.startswith(_OF_THE_RUN)
        }

    def _run(self, planned: BuildPlan, name: str, private: bool) -> StoredImage:
        last = planned.bases[-1] if planned.bases else None
        store, began = self.session.stores.writable, time.monotonic()
        if last and last.container.path.is_file():
            size = last.container.path.stat().st_size
            store.require_space(f"building {name}", peak=size, final=size)
        with self._workshop() as executor:
            product = planned.run(executor)
            origin, digest = (
                (last.stored.record.origin, last.stored.record.digest) if last and last.stored else ("", "")
            )
            source = OciImage(origin or "scratch", digest, self.session.platform, int(time.time()), product.config, ())
            image = add_built(self.session, source, product.changes, converted=product.converted, private=private)
        logger.info("built %s in %.1f s", name, time.monotonic() - began)
        return image

    @contextmanager
    def _workshop(self) -> Iterator[BuildExecutor]:
        with build_scratch(self.session) as scratch:
            yield BuildExecutor(self.session, scratch, self.echo)


def _default_name(recipe: Recipe | None) -> str:
    if not recipe or recipe.kind == "pip":
        raise SifmanError("the new image needs a name", "--name NAME", code="missing-option")
    return (recipe.kind == "conda" and conda.read_environment(recipe).name) or recipe.default_name


def _cuda_for(where: NodeSelector, session: Session) -> str | None:
    """The newest that all the nodes meant can run."""
    if where == NodeSelector() and not any(machine.driver for machine in machines(where, session).values()):
        return None
    newest = [version(node.cuda or "") or tables().cuda_of(node.driver or "") for node in gpu_nodes(where, session)]
    return dotted(min(newest)) or None
