"""The session: all that one command knows about its surroundings. It is made once, and passed down."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from sifman.base.folders import personal_folder
from sifman.base.log import logger
from sifman.base.platform import Platform, parse_platform
from sifman.base.policy import Policy
from sifman.base.settings import Settings, load_settings
from sifman.launch.host import describe_file_system
from sifman.store.stores import Stores


@dataclass(frozen=True)
class Session:
    """The settings, the stores, the platform and the environment of one command or one call of the API."""

    settings: Settings
    stores: Stores
    platform: Platform
    """The platform whose images are meant. It is this machine's unless the user has named another."""
    environ: Mapping[str, str] = field(repr=False)
    """The caller's environment variables. Code below the edge reads these, and never `os.environ`."""

    @classmethod
    def open(cls, environ: Mapping[str, str], platform: str | None = None) -> Session:
        """Read the settings, and return a session with them. `platform` is spelt as a user would type it."""
        return cls.with_settings(load_settings(environ), environ, platform)

    @classmethod
    def with_settings(cls, settings: Settings, environ: Mapping[str, str], platform: str | None = None) -> Session:
        """Return a session with settings that the caller has read, and perhaps changed."""
        if logger.isEnabledFor(logging.DEBUG):
            for root in (settings.store, *settings.site_stores):
                logger.debug("the store %s is on %s", root, describe_file_system(Path(os.path.realpath(root))))
        return cls(
            settings=settings,
            stores=Stores(settings, personal_folder(environ)),
            platform=parse_platform(platform),
            environ=dict(environ),
        )

    @property
    def policy(self) -> Policy:
        """The site's rules about images."""
        return self.settings.policy

    def with_policy(self, policy: Policy) -> Session:
        """Return the same session under other rules about images."""
        return replace(self, settings=replace(self.settings, policy=policy))

    def for_platform(self, platform: Platform) -> Session:
        """Return the same session for the images of another platform."""
        return replace(self, platform=platform)
