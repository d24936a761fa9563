"""Carrying out a Dockerfile's steps. Each gives a layer segment, which comes from the cache if it can.

Only a RUN needs the files on disk. So a build whose RUN lines are all cached unpacks nothing.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.files import remove_tree
from sifman.base.log import logger
from sifman.builder.context import BuildContext
from sifman.builder.dockerfile.copying import StageTree, copied_entries, folder_entries
from sifman.builder.dockerfile.faults import InstructionError
from sifman.builder.dockerfile.mounts import MountMaker
from sifman.builder.dockerfile.remote import RemoteSources
from sifman.builder.dockerfile.running import StepRunner
from sifman.builder.dockerfile.sources import is_as_planned
from sifman.builder.dockerfile.step_cache import StepCache, open_step_cache, state_after, state_of_base, step_key
from sifman.builder.dockerfile.steps import Context, CopyStep, Download, FolderStep, GitCheckout, RunStep, Stage, Step
from sifman.builder.executor import BuildExecutor, BuildResult, parts_of
from sifman.builder.source_tree import SourceTree
from sifman.images.local import LocalImage
from sifman.sif.assembly import SifParts
from sifman.sif.derive import Changes
from sifman.sif.folders import read_folder
from sifman.sif.segments import Segment
from sifman.sif.singularity_metadata import forced_env_script, runscript
from sifman.sif.stack import SegmentStack
from sifman.sif.working_copy import WorkingCopy


@dataclass(frozen=True)
class _BaseFiles:
    """The files at the bottom of a stage."""

    packed: SifParts | Segment | None
    """What the new image is written on. None for `FROM scratch`."""
    segments: Sequence[Segment]
    """The segments that the steps see, lowest first."""


def execute(
    executor: BuildExecutor,
    *,
    stages: Sequence[Stage],
    context: BuildContext,
    secrets: Mapping[str, bytes],
    uses_cache: bool,
) -> BuildResult:
    """Build the stages in their order, and return the last as an image."""
    cache = executor.until_committed.enter_context(open_step_cache(executor.session, reads=uses_cache))
    builder = _StageBuilder(executor, cache, context, secrets)
    try:
        for stage in stages:
            builder.build(stage)
    except SifmanError:
        builder.mounts.keep_caches()  # what a failed step has downloaded serves the next try
        raise
    builder.mounts.keep_caches()

    target = stages[-1]
    image = _image_below(target)
    base = builder.base_of(image)
    results = builder.stacks[target].segments[len(base.segments) :]
    converted = not image or image.container.converted
    scripts = _start_scripts(target, image) if image and not converted else {}
    return BuildResult(
        changes=Changes(base=base.packed, borrowed=results, scripts=scripts),
        config=target.config,
        converted=converted,
        is_as_planned=builder.is_as_planned,
    )


def _image_below(stage: Stage) -> LocalImage | None:
    assert stage.base is None or isinstance(stage.base, LocalImage), "only a dry run has bases that are absent"
    return stage.base


def _start_scripts(stage: Stage, base: LocalImage) -> dict[str, str]:
    """Return the scripts that give the stage's configuration to an image whose base has start-up scripts of its own."""
    config, before = stage.config, base.container.config
    scripts = forced_env_script(config.env)
    if (config.entrypoint, config.cmd) != ((before.entrypoint, before.cmd) if before else ((), ())):
        scripts["/.singularity.d/runscript"] = runscript(config)
    return scripts


class _StageBuilder:
    """Builds the stages of one Dockerfile, each after those that it needs."""

    def __init__(
        self, executor: BuildExecutor, cache: StepCache, context: BuildContext, secrets: Mapping[str, bytes]
    ) -> None:
        self._executor = executor
        self._cache = cache
        self._context = context
        self._bases: dict[str, _BaseFiles] = {}
        self._states: dict[Stage, str] = {}
        self.stacks: dict[Stage, SegmentStack] = {}
        self.mounts = MountMaker(executor, cache, context=context, stacks=self.stacks, secrets=secrets)
        self.is_as_planned = True
        """False once a step has taken files that had changed since they were hashed."""

    def build(self, stage: Stage) -> None:
        """Work out the stage's files."""
        if stage.parent:
            stack, state = SegmentStack(self.stacks[stage.parent].segments), self._states[stage.parent]
        else:
            image = _image_below(stage)
            stack, state = SegmentStack(self.base_of(image).segments), state_of_base(image, self._executor.session)
        for step in stage.steps:
            state = state_after(state, self._apply(step, step_key(step, state, self._states), stack))
        self.stacks[stage], self._states[stage] = stack, state

    def base_of(self, image: LocalImage | None) -> _BaseFiles:
        """Return an image's files as segments. One that another program wrote must be packed first, once."""
        if not image:
            return _BaseFiles(packed=None, segments=())
        if image.identity not in self._bases:
            if parts := parts_of(image):
                order = parts.order[:-1] if image.container.converted else parts.order  # without the old metadata
                self._bases[image.identity] = _BaseFiles(
                    packed=parts, segments=[parts.segments[number] for number in order]
                )
            else:
                segment = self._repacked(image)
                self._bases[image.identity] = _BaseFiles(packed=segment, segments=[segment])
        return self._bases[image.identity]

    def _repacked(self, image: LocalImage) -> Segment:
        key = state_of_base(image, self._executor.session)
        # A folder may have changed under its name.
        if image.container.path.is_file() and (segment := self._cache.find(key)):
            return segment
        with wrap_os_error(f"pack {image.name}"):
            sandbox = self._executor.new_sandbox(image, f"base-{len(self._bases)}")
            segment = self._cache.keep(key, self._cache.pack(read_folder(sandbox, "/")))
            remove_tree(sandbox)
        return segment

    # One step.

    def _apply(self, step: Step, key: str, stack: SegmentStack) -> Segment:
        """Lay a step's result over the stack, and return it."""
        if result := self._cache.find(key):
            logger.info("%s (cached)", step.instruction)
            stack.segments.append(result)
            return result

        logger.info("%s", step.instruction)
        try:
            with wrap_os_error(f"build {step.instruction}"), self._step_folder() as folder:
                result = (
                    self._run(step, stack, folder) if isinstance(step, RunStep) else self._copy(step, stack, folder)
                )
                stack.segments.append(result)
                if isinstance(step, RunStep):
                    self._working_copy.adopt(stack)
                stack.merge()  # so that a layer which cannot be applied is never cached
                if is_as_planned(step, self._context):
                    stack.segments[-1] = self._cache.keep(key, result)
                else:
                    logger.info(
                        "%s is not cached, because its files changed during the build", step.instruction.location
                    )
                    self.is_as_planned = False
        except InstructionError as error:
            raise error.at(step.instruction.location) from error
        return result

    @contextmanager
    def _step_folder(self) -> Iterator[Path]:
        folder = self._executor.new_folder("step")
        try:
            yield folder
        finally:
            remove_tree(folder)

    def _run(self, step: RunStep, stack: SegmentStack, folder: Path) -> Segment:
        working_copy, nodes = self._working_copy, stack.nodes()
        self._executor.require_space(working_copy.missing_bytes(nodes))
        working_copy.show(stack, nodes)
        mounts = self.mounts.make(step, folder)
        working_copy.await_next_tick()
        self._runner.run(step, mounts, folder)
        return self._cache.pack(working_copy.changes())

    @cached_property
    def _working_copy(self) -> WorkingCopy:
        return WorkingCopy(self._executor.new_folder("root"), self._cache.pool)

    @cached_property
    def _runner(self) -> StepRunner:
        return StepRunner(self._executor, self._working_copy.root)

    def _copy(self, step: CopyStep | FolderStep, stack: SegmentStack, folder: Path) -> Segment:
        with stack.reading() as reader:
            files = StageTree(stack, reader)
            if isinstance(step, FolderStep):
                return self._cache.pack(folder_entries(step.path, files))
            with self._origin_of(step, folder) as origin:
                return self._cache.pack(copied_entries(step, origin, files))

    @contextmanager
    def _origin_of(self, step: CopyStep, folder: Path) -> Iterator[SourceTree]:
        """Yield the tree that has a step's sources. What must be fetched or written first goes into `folder`."""
        origin, remote = step.origin, RemoteSources(self._executor.session)
        if isinstance(origin, Context):
            yield self._context
        elif isinstance(origin, Stage):
            with self.stacks[origin].reading() as reader:
                yield StageTree(self.stacks[origin], reader)
        elif isinstance(origin, GitCheckout):
            remote.check_out(origin, folder)
            folder.chmod(0o755)
            yield BuildContext(folder, description="that repository")
        elif isinstance(origin, Download):
            remote.download(origin, folder / step.sources[0])
            yield BuildContext(folder)
        else:
            (folder / step.sources[0]).write_bytes(os.fsencode(origin.text))
            (folder / step.sources[0]).chmod(0o644)
            yield BuildContext(folder)
