"""`sifman ls`, `info` and `path`."""

from __future__ import annotations

import shlex
import time
from collections.abc import Collection, Sequence
from dataclasses import fields

import click

from sifman.base.oci import short_digest
from sifman.base.text import format_age, format_list, format_size
from sifman.cli import options, output
from sifman.cli.session import open_session
from sifman.images.listing import (
    FileInfo,
    FrameworkInfo,
    Image,
    ImageInfo,
    file_info,
    image_info,
    image_path,
    list_images,
    withdrawn_digests,
)
from sifman.images.packages import ImageWithPackages, images_with, packages_of
from sifman.images.paths import local_path
from sifman.software.package import Package
from sifman.software.query import PackageQuery
from sifman.software.sbom import cyclonedx
from sifman.store.records import BuildRecord

_MOST_MATCHES_SHOWN = 4


@click.command()
@click.option(
    "--package",
    "queries",
    metavar="NAME[<VERSION]",
    multiple=True,
    help="Only the images that have this package; also with <=, ==, !=, >= and >.",
)
@options.as_json
def ls(queries: tuple[str, ...], as_json: bool) -> None:
    """List the stored images.

    \b
      sifman ls
      sifman ls --package 'openssl<3.0.7'
    """
    if queries:
        found = list(images_with(list(map(PackageQuery.parse, queries)), open_session()))
        _show_matches(found, queries, as_json=as_json)
        return
    session = open_session()
    images = list_images(session)
    if as_json:
        output.show_json(images)
    elif images:
        _show_images(images, withdrawn_digests(images, session))
    else:
        output.say("the store is empty; sifman pull IMAGE adds to it")


def _show_images(images: Sequence[Image], withdrawn: Collection[str]) -> None:
    has_several_stores = len({image.store for image in images}) > 1
    rows = [
        (
            (image.name or "(no name)") + (" (withdrawn)" if image.digest in withdrawn else ""),
            short_digest(image.digest),
            image.platform.removeprefix("linux/"),
            format_size(image.size),
            image.cuda or "-",
            format_age(time.time() - image.last_used.timestamp()),
            f"{image.owner} (private)" if image.private else image.owner,
            ", ".join(image.holds) or "-",
            str(image.store) if has_several_stores else "",
        )
        for image in images
    ]
    titles = (
        "IMAGE",
        "ID",
        "PLATFORM",
        "SIZE",
        "CUDA",
        "LAST USE",
        "OWNER",
        "HELD BY",
        "STORE" if has_several_stores else "",
    )
    output.show_table([titles, *rows])


def _show_matches(found: Sequence[ImageWithPackages], queries: Sequence[str], *, as_json: bool) -> None:
    if as_json:
        output.show_json([{**vars(it.image), "packages": list(map(_package_fields, it.packages))} for it in found])
    elif found:
        rows = [
            (
                it.image.name or "(no name)",
                short_digest(it.image.digest),
                format_list([f"{package.name} {package.version}" for package in it.packages], _MOST_MATCHES_SHOWN),
            )
            for it in found
        ]
        output.show_table([("IMAGE", "ID", "PACKAGES"), *rows])
    else:
        output.say(f"no stored image has {' and '.join(queries)}")


def _package_fields(package: Package) -> dict[str, str]:
    return {"name": package.name, "version": package.version, "kind": package.kind, "location": package.location}


@click.command()
@click.argument("image")
@click.option("--packages", "lists_packages", is_flag=True, help="List its dpkg, rpm, apk, conda and Python packages.")
@click.option("--sbom", is_flag=True, help="Print those packages as a CycloneDX bill of materials.")
@options.platform
@options.as_json
def info(image: str, lists_packages: bool, sbom: bool, platform: str | None, as_json: bool) -> None:
    """Show an image's digest, frameworks, command, variables and labels.

    It must be stored, or be a file or a folder. It is neither mounted nor started.

    \b
      sifman info nvcr.io/nvidia/tensorflow:21.12-tf2-py3
      sifman info --packages ./image.sif
    """
    session = open_session(platform)
    file = local_path(image)
    details = file_info(file, image, session) if file else image_info(image, session)
    if sbom:
        digest = details.digest if isinstance(details, ImageInfo) else None
        output.show_json(cyclonedx(details.name or image, digest, packages_of(image, session)))
        return
    packages = packages_of(image, session).packages if lists_packages else None
    if as_json:
        unknown: dict[str, object] = {
            **dict.fromkeys(field.name for field in fields(ImageInfo)),
            "names": [],
            "holds": [],
        }
        listed = {} if packages is None else {"packages": list(map(_package_fields, packages))}
        output.show_json({**unknown, **vars(details), **listed})
    elif packages:
        rows = [tuple(_package_fields(package).values()) for package in packages]
        output.show_table([("NAME", "VERSION", "KIND", "LOCATION"), *rows])
    elif lists_packages:
        output.say(f"found no package in {image}")
    else:
        _show_details(details)


def _show_details(details: ImageInfo | FileInfo) -> None:
    """Print a table with a title for each fact. A file outside the stores has fewer of them."""
    stored = details if isinstance(details, ImageInfo) else None
    facts: dict[str, Sequence[str]] = {"Withdrawn": [details.withdrawn or ""]}
    if stored:
        facts |= {"Names": stored.names, "Digest": [stored.digest], "Base": [stored.base or ""]}
    if stored and stored.build:
        facts |= _facts_of_build(stored.build)
    facts |= {
        "Platform": [details.platform or ""],
        "Path": [str(details.path)],
        "Size": [] if details.size is None else [format_size(details.size)],
        "CUDA": [details.cuda or ""],
        "Frameworks": list(map(_describe_framework, details.frameworks)),
    }
    if stored:
        facts |= {
            "Created": [f"{stored.created:%Y-%m-%d %H:%M} UTC"] if stored.created else [],
            "Pulled": [f"{stored.pulled:%Y-%m-%d %H:%M} UTC by {stored.owner}"],
            "Signer": [stored.signer or ""],
            "Last use": [f"{stored.last_used:%Y-%m-%d %H:%M} UTC"],
            "Held by": stored.holds,
        }
    facts |= {
        "Packages" if stored and stored.base else "Your pip packages": details.added_packages,
        "Entrypoint": [shlex.join(details.entrypoint)],
        "Command": [shlex.join(details.cmd)],
        "Variables": [f"{name}={value}" for name, value in details.env.items()],
        "Labels": [f"{name}={value}" for name, value in details.labels.items()],
    }
    output.show_table(
        (title if number == 0 else "", line)
        for title, lines in facts.items()
        for number, line in enumerate(lines)
        if line
    )


def _facts_of_build(build: BuildRecord) -> dict[str, Sequence[str]]:
    version = f" ({short_digest(build.base_digest)})" if build.base_digest else ""
    return {
        "Base": [(build.base or "scratch") + version],
        "Recipe": [" ".join(filter(None, (build.recipe, shlex.join(build.options))))],
        "Arguments": [f"{name}={value}" for name, value in build.arguments.items()],
    }


def _describe_framework(framework: FrameworkInfo) -> str:
    toolkits = {"CUDA": framework.cuda, "ROCm": framework.rocm}
    built_for = next((f"{name} {version}" for name, version in toolkits.items() if version is not None), "the CPU")
    text = " ".join(f"{framework.name} {framework.version or ''} for {built_for}".split())
    return f"{text}: {' '.join(framework.targets)}" if framework.targets else text


@click.command()
@click.argument("image")
@options.platform
def path(image: str, platform: str | None) -> None:
    """Print the path of a stored image's SIF. It never pulls.

    \b
      apptainer inspect "$(sifman path ubuntu:24.04)"
    """
    output.show_path(image_path(image, open_session(platform)))
