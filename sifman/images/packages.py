"""The packages and the frameworks of images, for `info` and `ls --package`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sifman.base.errors import SifmanError
from sifman.base.log import logger, warn_once
from sifman.images.contents import ImageFile, files_of, read_packages
from sifman.images.listing import Image, list_images, require_stored
from sifman.images.paths import local_path
from sifman.images.session import Session
from sifman.software.package import Package, PackageList
from sifman.software.query import PackageQuery


@dataclass(frozen=True)
class ImageWithPackages:
    """A stored image, with those of its packages that were asked for."""

    image: Image
    packages: Sequence[Package]


def packages_of(image: str, session: Session) -> PackageList:
    """Return the packages of a stored image, a file, a folder or an environment. It is never pulled."""
    path = local_path(image)
    files = [ImageFile(path)] if path else files_of(require_stored(image, session)[0], session)
    return _read_and_warn(files, image, session)


def images_with(queries: Sequence[PackageQuery], session: Session) -> Iterator[ImageWithPackages]:
    """Yield the stored images that have a package for each of the queries. One that cannot be read gets a warning."""
    for image in list_images(session):
        name = image.name or image.digest
        stored = session.stores.image(image.digest)
        try:
            packages = _read_and_warn(files_of(stored, session), name, session).packages if stored else ()
        except SifmanError as error:
            logger.warning("%s is not searched: %s", name, error)
            continue
        matches = [list(filter(query.matches, packages)) for query in queries]
        if all(matches):
            yield ImageWithPackages(image, list(dict.fromkeys(package for found in matches for package in found)))


def _read_and_warn(files: Sequence[ImageFile], name: str, session: Session) -> PackageList:
    packages = read_packages(files, session)
    for database in packages.unread:
        warn_once(f"the rpm packages of {name} are not read: {database} is not a sound database in SQLite's format")
    return packages
