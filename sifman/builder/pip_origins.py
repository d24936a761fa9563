"""Finding out where pip took each package from, so that a list of an image's packages can name the very files."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name


def reported_origins(report: Path) -> dict[str, str]:
    """Return the address of each package in pip's report, keyed by its normalised name. An old pip writes none."""
    installed = json.loads(report.read_bytes())["install"] if report.exists() else []
    return {canonicalize_name(entry["metadata"]["name"]): _address_of(entry["download_info"]) for entry in installed}


def direct_origins(prefix: Path) -> dict[str, str]:
    """Return the address of each installed package that did not come from an index, keyed by its normalised name."""
    return {
        canonicalize_name(record.parent.name.partition("-")[0]): _address_of(json.loads(record.read_bytes()))
        for record in prefix.glob("lib/python*/site-packages/*.dist-info/direct_url.json")
    }


def _address_of(origin: Mapping[str, Any]) -> str:
    """Return the address, with its commit or hash, that pip's record of a package's origin gives. It has no login."""
    address, fragments = origin["url"], []
    if repository := origin.get("vcs_info"):
        address = f"{repository['vcs']}+{address}@{repository['commit_id']}"
    if archive_hash := origin.get("archive_info", {}).get("hash"):
        fragments.append(archive_hash)
    if subdirectory := origin.get("subdirectory"):
        fragments.append(f"subdirectory={subdirectory}")
    return f"{address}#{'&'.join(fragments)}" if fragments else str(address)
