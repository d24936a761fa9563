"""What the command line hands to the library, for tests that call the library directly."""

import os

from sifman.base.settings import settings_from
from sifman.images.pull import PullOptions, accept_any_image
from sifman.images.session import Session

PULL = PullOptions(on_manifest=accept_any_image)


def new_session(platform=None):
    """Return a session for the test's environment as it is now."""
    return Session.open(os.environ, platform)


def default_settings():
    """Return the settings of a user who has set nothing."""
    return settings_from({}, os.environ)
