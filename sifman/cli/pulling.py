"""How the verbs pull an image that they do not start."""

from __future__ import annotations

from sifman.cli import output
from sifman.container.pull_warning import pull_with_warnings
from sifman.images.pull import PullOptions


def pull_options(*, share: bool = False) -> PullOptions:
    """Return how a command pulls: with a progress bar, and with a warning about an image that will not run here."""
    return pull_with_warnings(output.progress, share=share)
