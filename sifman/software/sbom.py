"""An image's software bill of materials, as a CycloneDX 1.6 document."""

from __future__ import annotations

from urllib.parse import quote

from sifman.base.version import VERSION
from sifman.software.package import Package, PackageList

_PURL_TYPES = {"dpkg": "deb", "rpm": "rpm", "apk": "apk", "conda": "conda", "python": "pypi"}


def cyclonedx(name: str, digest: str | None, packages: PackageList) -> dict[str, object]:
    """Return the document for the image of this name. It has no time or serial number, so it is always the same."""
    places_by_purl: dict[str, list[Package]] = {}
    for package in packages.packages:
        places_by_purl.setdefault(package_url(package, packages), []).append(package)
    components = [_library(purl, copies) for purl, copies in places_by_purl.items()]
    if packages.distribution:
        components.append({"type": "operating-system", "name": packages.distribution, **_version(packages.release)})
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {
            "tools": {"components": [{"type": "application", "name": "sifman", "version": VERSION}]},
            "component": {"type": "container", "name": name, **_version(digest)},
        },
        "components": components,
    }


def package_url(package: Package, image_packages: PackageList) -> str:
    """Return the package URL (purl), by which scanners look a package up in their lists of vulnerabilities."""
    name, version, namespace, qualifiers = package.name, package.version, "", {}
    if package.kind == "python":
        name = name.lower().replace("_", "-")
    elif package.kind == "conda":
        qualifiers = {"build": package.build, "subdir": package.architecture}
    else:
        namespace = image_packages.distribution.lower()
        if package.kind == "rpm":
            qualifiers["epoch"], _, version = version.rpartition(":")
        qualifiers |= {
            "arch": package.architecture,
            "distro": "-".join(filter(None, (image_packages.distribution, image_packages.release))),
            "upstream": _upstream(package),
        }
    path = "/".join(_quoted(part) for part in (_PURL_TYPES.get(package.kind, "generic"), namespace, name) if part)
    query = "&".join(f"{key}={_quoted(value)}" for key, value in sorted(qualifiers.items()) if value)
    return f"pkg:{path}@{_quoted(version)}" + (f"?{query}" if query else "")


def _library(purl: str, copies: list[Package]) -> dict[str, object]:
    return {
        "type": "library",
        "bom-ref": purl,
        "name": copies[0].name,
        "version": copies[0].version,
        "purl": purl,
        "evidence": {"occurrences": [{"location": package.location} for package in copies]},
    }


def _upstream(package: Package) -> str:
    """Return the source package as syft spells it, since scanners match on that."""
    if package.kind == "rpm" and package.source:
        return f"{package.source}-{package.source_version or package.version.rpartition(':')[2]}.src.rpm"
    if package.source_version:
        return f"{package.source}@{package.source_version}"
    return "" if package.source == package.name else package.source


def _version(version: str | None) -> dict[str, str]:
    return {"version": version} if version else {}


def _quoted(text: str) -> str:
    return quote(text, safe="", errors="replace")
