"""Installing conda packages without conda and without root, through py-rattler."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.text import excerpt


def install(specs: Sequence[str], prefix: Path, *, channel: str, cache: Path) -> None:
    """Solve and install. The prefix is written into the programs, so it cannot move afterwards."""
    try:
        import rattler
    except ImportError as error:
        raise SifmanError(
            "installing a runtime needs the py-rattler package", f"{sys.executable} -m pip install py-rattler"
        ) from error

    async def work() -> None:
        gateway = rattler.Gateway(cache_dir=cache / "index")
        machine = rattler.VirtualPackage.detect()
        records = await rattler.solve([channel], specs, gateway=gateway, virtual_packages=machine)
        await rattler.install(
            records, prefix, cache_dir=cache / "packages", execute_link_scripts=False, show_progress=False
        )

    try:
        if _in_event_loop():  # as in a notebook
            with ThreadPoolExecutor(1) as pool:
                pool.submit(asyncio.run, work()).result()
        else:
            asyncio.run(work())
    except Exception as error:  # rattler's errors share no base class
        raise SifmanError(
            f"cannot install {' '.join(specs)} from {excerpt(channel)}: {excerpt(' '.join(str(error).split()), 300)}",
            "a machine with internet access, or --channel with your site's mirror of conda-forge",
        ) from error


def _in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
