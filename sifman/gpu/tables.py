"""NVIDIA's tables of drivers, toolkits and GPUs. The figures and their sources are in tables.json."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

Version = tuple[int, ...]


def version(text: str) -> Version:
    """The dotted number that the text starts with, or nothing. Drivers have leading zeros, as in 535.54.03."""
    found = re.match(r"\s*([0-9]{1,9}(?:\.[0-9]{1,9})*)", text)
    return tuple(map(int, found[1].split("."))) if found else ()


def dotted(number: Version) -> str:
    return ".".join(map(str, number))


def reaches(driver: str, floor: str) -> bool:
    """A bare branch, such as 535, stands for any of its releases."""
    return version(driver) >= version(floor)[: len(version(driver))]


@dataclass(frozen=True)
class Tables:
    drivers: Mapping[Version, str]
    minor: Mapping[int, str]
    forward: Mapping[Version, Sequence[int]]
    capabilities: Mapping[Version, tuple[Version, Version | None]]
    models: Sequence[tuple[str | None, bool | None, str]]
    data_centre_capabilities: Sequence[str]

    def model(self, name: str) -> tuple[str | None, bool | None]:
        """A card's capability, and whether it takes forward compatibility, as far as its name tells."""
        words = " ".join(re.findall(r"[A-Z0-9]+", name.upper()))
        rows = (row[:2] for row in self.models if re.search(rf"\b(?:{row[2]})\b", words))
        return next(rows, (None, None))

    def cuda_of(self, driver: str) -> Version:
        """The newest known toolkit that this driver runs without limits."""
        return max((cuda for cuda, own in self.drivers.items() if reaches(driver, own)), default=())


@functools.cache
def tables() -> Tables:
    text = Path(__file__).with_name("tables.json").read_bytes()
    rows = {name: table["rows"] for name, table in json.loads(text).items()}
    return Tables(
        drivers={version(cuda): driver for cuda, driver in rows["drivers"].items()},
        minor={int(major): driver for major, driver in rows["minor"].items()},
        forward={version(cuda): branches for cuda, branches in rows["forward"].items()},
        capabilities={
            version(capability): (version(first), last and version(last))
            for capability, (first, last) in rows["capabilities"].items()
        },
        models=rows["models"],
        data_centre_capabilities=rows["data_centre_capabilities"],
    )
