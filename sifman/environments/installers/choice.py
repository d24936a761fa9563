"""Choosing the installer for a base."""

from __future__ import annotations

import sys
from importlib import metadata

from sifman.base.errors import SifmanError
from sifman.base.log import logger
from sifman.environments.installers import pip, uv
from sifman.environments.installers.protocol import Installer
from sifman.environments.interpreter import Python
from sifman.environments.steps import HOST_PIP, Steps
from sifman.gpu.tables import parse_version


def choose_installer(steps: Steps, python: Python) -> Installer:
    """Return uv if the host has one that runs in the base; else the base's pip; else the pip beside sifman."""
    if parse_version(python.uv_version) >= uv.OLDEST_VERSION:
        logger.debug("the installer is uv %s, from %s", python.uv_version, steps.uv)
        return uv.Uv(steps, python)
    own_pip = python.packages.get("pip")
    if python.pip_folder and own_pip and parse_version(own_pip.version) >= pip.OLDEST_VERSION:
        logger.debug("the installer is the base's pip %s", own_pip.version)
        return pip.Pip(steps, python, python.pip_folder)
    if steps.host_pip and parse_version(metadata.version("pip")) >= pip.OLDEST_VERSION:
        logger.debug("the installer is the pip in %s", steps.host_pip)
        return pip.Pip(steps, python, HOST_PIP)
    raise SifmanError(
        "neither the base nor sifman's own Python has pip 23 or later, and there is no uv that runs in the base",
        f"{sys.executable} -m pip install --upgrade pip uv",
        code="missing-package",
    )
