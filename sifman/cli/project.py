"""The verbs of a project: `sifman init`, `add`, `remove`, `lock` and `sync`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import click
from packaging.utils import canonicalize_name

from sifman.base.errors import SifmanError
from sifman.base.oci import short_digest
from sifman.base.project import DEFAULT_ENVIRONMENT, Project, require_project
from sifman.base.text import excerpt, format_count, format_list
from sifman.cli import options, output
from sifman.cli.mixups import if_images_are_meant
from sifman.cli.pulling import pull_options
from sifman.cli.session import open_session
from sifman.cli.syncing import sync_options
from sifman.environments.editing import add_packages, init_environment, remove_packages
from sifman.environments.folder import environment_folder
from sifman.environments.lock import LockedBase, read_locks
from sifman.environments.sync import Changes, MayLock, lock_environment, release_environment, sync_environment
from sifman.images.lock import lock_images, release_images, sync_images

_environment = click.option("--environment", metavar="NAME", help="By default the project's default or only one.")


@click.command()
@click.option("--from", "base", metavar="IMAGE", required=True, help="The image to add the project's packages to.")
@click.option("--name", metavar="NAME", default=DEFAULT_ENVIRONMENT, help="A name, for a project with several.")
@click.option("--packages", metavar="FILE", help="The file that lists the packages; by default the one found.")
def init(base: str, name: str, packages: str | None) -> None:
    """Give the project in this folder an environment, in sifman.toml.

    Its packages are those of its pyproject.toml, requirements.txt or environment.yml.

    \b
      sifman init --from nvcr.io/nvidia/pytorch:24.10-py3
      sifman run . python train.py
    """
    spec = init_environment(base, open_session(), name=name, packages=packages)
    assert spec.packages
    output.say(f"the environment {name} is {spec.base} with the packages of {spec.packages.name}")
    output.say("sifman sync builds it, and sifman add PACKAGE adds to it", "next: ")


@click.command()
@click.argument("packages", metavar="PACKAGE...", nargs=-1, required=True)
@_environment
@click.option("--pip", "for_pip", is_flag=True, help="In an environment.yml: add it to the pip: section.")
@click.option("-e", "--editable", is_flag=True, hidden=True)  # a folder always is, but pip and uv teach the flag
@options.share
def add(packages: tuple[str, ...], environment: str | None, for_pip: bool, editable: bool, share: bool) -> None:
    """Add packages to the project's own list, lock them, and build the environment.

    PACKAGE is a name with any limits on its version, NAME @ ADDRESS, or a path. A folder stays editable.

    \b
      sifman add lightning 'numpy<2' ../our-library
    """
    spec = require_project().environment(environment)
    options = sync_options(share=share)
    changes = add_packages(spec, packages, open_session(), options, for_pip=for_pip or editable)
    _show(changes)
    if (changes.before.versions, changes.before.kept) == (changes.after.versions, changes.after.kept):
        output.say("the environment has all of that already")


@click.command()
@click.argument("packages", metavar="PACKAGE...", nargs=-1, required=True)
@_environment
@options.share
def remove(packages: tuple[str, ...], environment: str | None, share: bool) -> None:
    """Remove packages from the project's own list, and from its environment.

    \b
      sifman remove lightning
    """
    session = open_session()
    with if_images_are_meant(packages, session, suggest="rm"):
        spec = require_project().environment(environment)
        _show(remove_packages(spec, packages, session, sync_options(share=share)))


@click.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--update", is_flag=True, help="Take the newest again: of an image, environment or package, or of all.")
@options.as_json
def lock(names: tuple[str, ...], update: bool, as_json: bool) -> None:
    """Pin the images and the packages of sifman.toml in sifman.lock.

    \b
      sifman lock
      sifman lock --update lightning
    """
    if names and not update:
        raise click.UsageError("NAME goes with --update")
    session, project = open_session(), require_project()
    renewed = (names or (*project.images, *project.environments)) if update else ()
    packages = _packages_among(renewed, project)
    entries = {name: LockedBase.of(entry) for name, entry in lock_images(project, session, renewed=renewed).items()}
    for name in project.environments:
        options = replace(sync_options(), update_all=name in renewed, updated=packages.get(name, ()))
        environment_lock, changes = lock_environment(project.environment(name), session, options)
        entries[name] = environment_lock.base
        _show(changes)

    references = {name: str(base.entry.reference) if base.entry else base.image for name, base in entries.items()}
    if as_json:
        output.show_json(
            [
                {"name": name, "image": base.image, "reference": references[name], "digests": base.digests}
                for name, base in entries.items()
            ]
        )
    else:
        output.show_table(
            (name, references[name], platform, short_digest(digest))
            for name, base in entries.items()
            for platform, digest in sorted(base.digests.items())
        )


@click.command()
@click.argument("names", metavar="[ENVIRONMENT]...", nargs=-1)
@options.platform
@options.share
@options.packing
@options.locked
@click.option("--reinstall", is_flag=True, help="Build the editable packages again.")
@click.option("--release", is_flag=True, help="Fetch nothing, and let go of the project's images.")
def sync(
    names: tuple[str, ...],
    platform: str | None,
    share: bool,
    jobs: int | None,
    compression: str | None,
    locked: bool,
    reinstall: bool,
    release: bool,
) -> None:
    """Fetch exactly the images and packages of sifman.lock, and hold them.

    It prints the path of each image, and the folder of each environment. One that was never locked is locked first.

    \b
      sifman sync && sifman run . python train.py
    """
    session, project = open_session(platform, jobs=jobs, compression=compression), require_project()
    specs = [project.environment(None if name == "." else name) for name in names or project.environments]
    if release:
        count = sum(release_environment(spec, session) for spec in specs)
        count += 0 if names else release_images(project, session)
        output.say(f"released {format_count(count, 'image')}")
        return
    for path in () if names else sync_images(project, session, pull_options(share=share)):
        output.show_path(path)
    may_lock = MayLock.NEVER if locked else MayLock.IF_MISSING
    for spec in specs:
        _show(
            sync_environment(spec, session, replace(sync_options(share=share), may_lock=may_lock, reinstall=reinstall))
        )
        output.show_path(environment_folder(spec))


def _packages_among(names: Sequence[str], project: Project) -> dict[str, list[str]]:
    """Return the names that are those of locked packages, keyed by environment. A name that is nothing is an error."""
    packages: dict[str, list[str]] = {}
    others = [name for name in names if name not in project.images and name not in project.environments]
    locks = read_locks(project) if others else {}
    for name in others:
        for environment, environment_lock in locks.items():
            locked = (package for lock in environment_lock.platforms.values() for package in lock.versions)
            if matches := [package for package in locked if canonicalize_name(package) == canonicalize_name(name)]:
                packages.setdefault(environment, []).append(matches[0])
        if not any(canonicalize_name(name) in map(canonicalize_name, found) for found in packages.values()):
            raise SifmanError(
                f"{project.file} has no image, environment or added package '{excerpt(name)}'; "
                f"it has {format_list([*project.images, *project.environments])}",
                code="not-in-project",
            )
    return packages


def _show(changes: Changes) -> None:
    """Say how an environment's lock has changed."""
    before, after = changes.before.versions, changes.after.versions
    kept = changes.after.kept
    lists = {
        "added": [f"{name} {version}" for name, version in after.items() if name not in before],
        "moved": [
            f"{name} from {before[name]} to {after[name]}"
            for name in after
            if before.get(name, after[name]) != after[name]
        ],
        "removed": [f"{name} {version}" for name, version in before.items() if name not in after],
        "kept the base's": [f"{name} {version}" for name, version in kept.items() if name not in changes.before.kept],
    }
    for verb, packages in lists.items():
        if packages:
            output.say(f"{verb} {format_list(packages)}")
