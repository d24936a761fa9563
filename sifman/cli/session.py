"""Where a command gets its session: the one place at which the command line reads the settings."""

from __future__ import annotations

import os
from dataclasses import replace

from sifman.base.settings import load_settings
from sifman.images.session import Session


def open_session(platform: str | None = None, *, jobs: int | None = None, compression: str | None = None) -> Session:
    """Return the command's session. The flags that are given outrank the settings of the same name."""
    settings = load_settings(os.environ)
    settings = replace(settings, jobs=jobs or settings.jobs, compression=compression or settings.compression)
    return Session.with_settings(settings, os.environ, platform)
