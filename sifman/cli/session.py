"""Where a command gets its session: the one place at which the command line reads the settings."""

from __future__ import annotations

import os

from sifman.base.settings import load_settings
from sifman.images.session import Session


def open_session(platform: str | None = None, *, jobs: int | None = None, compression: str | None = None) -> Session:
    """Return the command's session. The flags that are given outrank the settings that no policy fixes."""
    settings = load_settings(os.environ).with_flags(jobs=jobs, compression=compression)
    return Session.with_settings(settings, os.environ, platform)
