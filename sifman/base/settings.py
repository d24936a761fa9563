"""Where sifman keeps things, and what it has been told to use."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    store: Path
    runtime: str | None = None


def load_settings() -> Settings:
    store = os.environ.get("SIFMAN_STORE")
    return Settings(
        store=Path(os.path.abspath(os.path.expanduser(store))) if store else personal_folder(),
        runtime=os.environ.get("SIFMAN_RUNTIME") or None,
    )


def personal_folder() -> Path:
    """The default store, which also holds the runtime that sifman installs."""
    data = os.environ.get("XDG_DATA_HOME", "")
    return Path(data if os.path.isabs(data) else os.path.expanduser("~/.local/share"), "sifman")
