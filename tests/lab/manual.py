"""Following the manual's pages as a reader would."""

import re

from tests.lab import installation
from tests.lab.modules import shell_with
from tests.lab.tools import CHECKOUT, WHEELS


def blocks(page, language="sh"):
    """Return the text of a guide's code blocks in that language."""
    return re.findall(rf"(?s)```{language}\n(.*?)```", (CHECKOUT / "docs/guides" / page).read_text())


def follow(user, *lines):
    """Run the lines in one shell that has Lmod, and return what they print."""
    return user.call("bash", "-c", "\n".join([shell_with("lmod"), "set -e", *lines])).stdout


def own_clone(user):
    """Return the user's copy of the repository. Their pip takes the dependencies from the lab's wheels."""
    folder = installation.copy_checkout(user.home / "clone")
    for path in (folder, *folder.rglob("*")):
        user.own(path)
    user.env |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": WHEELS, "PIP_CONFIG_FILE": "/dev/null"}
    user.env["PIP_NO_COMPILE"] = "0"  # which, to pip, means "do not compile", and saves seconds
    return folder
