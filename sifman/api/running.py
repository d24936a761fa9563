"""`sifman.run`."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sifman.api.arguments import AnyImage, AnyPath, Binds, Word, image_text, request_of, text_of
from sifman.api.syncing import synced_environment
from sifman.container.prepare import ExecOptions
from sifman.container.pull_warning import pull_with_warnings
from sifman.container.run import Stream, Streams, run_and_wait
from sifman.images.session import Session


def run(
    image: AnyImage,
    command: Sequence[Word] = (),
    *,
    binds: Binds = (),
    env: Mapping[str, Word] | None = None,
    gpu: bool | None = None,
    cuda_compat: bool | None = None,
    check: bool | None = None,
    entrypoint: bool = False,
    clean_env: bool = False,
    stage: bool = False,
    runtime_args: Sequence[str] = (),
    presets: Sequence[str] = (),
    input: str | bytes | None = None,
    capture_output: bool = False,
    text: bool = False,
    cwd: AnyPath | None = None,
    timeout: float | None = None,
    stdout: Stream = None,
    stderr: Stream = None,
) -> subprocess.CompletedProcess[Any]:
    """Run `command` in `image`, which is pulled first if need be, and wait for it.

    `check` is not that of `subprocess.run`: it says whether to refuse an image that cannot run on this node's GPUs.
    A program that fails is never an error. Call `check_returncode()` on the result to make it one.

    From `input` on, the arguments are those of `subprocess.run`, and the others are the options of `sifman run`,
    where `presets` is --with.
    """
    request = request_of(
        command,
        binds=binds,
        env=env,
        entrypoint=entrypoint,
        clean_env=clean_env,
        runtime_args=runtime_args,
        presets=presets,
    )
    if cwd is not None:
        request = replace(request, workdir=os.path.abspath(text_of(cwd, "cwd")))
    if capture_output:
        if stdout is not None or stderr is not None:
            raise ValueError("capture_output does not go with stdout or stderr")
        stdout = stderr = subprocess.PIPE
    streams = Streams(input=input, stdout=stdout, stderr=stderr, text=text)
    options = ExecOptions(gpu=gpu, compat=cuda_compat, check=check, stage=stage)
    image, session = image_text(image), Session.open(os.environ)
    synced_environment(image, session, pull_with_warnings())
    return run_and_wait(image, request, options.under(session.settings), session, streams, timeout=timeout)
