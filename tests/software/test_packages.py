"""The packages of an image, against syft."""

import functools
import json
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path
from urllib.parse import unquote

import pytest

from sifman.images.inspect import inspect_image
from sifman.software.sbom import cyclonedx
from tests.lab import software
from tests.lab.gpu_code import dist_info, installed
from tests.lab.images import Image, file, layer, symlink
from tests.lab.tools import MPI, need
from tests.lab.trees import make_sif, unsquash

RPM_DATABASE = "var/lib/rpm/rpmdb.sqlite"
DPKG_STATUS = """\
Package: libssl3
Status: install ok installed
Architecture: amd64
Source: openssl
Version: 3.0.2-0ubuntu1.10
Description: a library
 Version: 9, says its description

Package: gone
Status: deinstall ok config-files
Version: 1
"""
APK_INSTALLED = (
    "P:libcrypto3\nV:3.0.7-r0\nA:x86_64\no:openssl\nF:lib\nR:libcrypto.so.3\n\nP:musl\nV:1.2.4-r2\nA:x86_64\n\n"
)
_SPEC = """\
Name: openssl
Epoch: 1
Version: 3.0.1
Release: 47.el9
Summary: s
License: l
BuildArch: noarch
%description
%package libs
Summary: s
%description libs
%package -n openssl-data
Summary: s
Version: 7
%description -n openssl-data
%files
%files libs
%files -n openssl-data
"""
_KIND_BY_SYFTS_TYPE = {"deb": "dpkg"}


@functools.cache
def rpm_database():
    """Three packages, built and installed by the real rpm."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "it.spec").write_text(_SPEC)
        subprocess.run(
            [need("rpmbuild"), "--quiet", f"--define=_topdir {folder}", "-bb", f"{folder}/it.spec"], check=True
        )
        install = [need("rpm"), "--force-debian", f"--dbpath={folder}/db", "--justdb", "--nodeps", "-i"]
        subprocess.run([*install, *Path(folder).glob("RPMS/*/*.rpm")], check=True)
        return Path(folder, "db/rpmdb.sqlite").read_bytes()


def os_release(name, version):
    return [
        file("usr/lib/os-release", f'ID={name}\nVERSION_ID="{version}"\n'),
        symlink("etc/os-release", "../usr/lib/os-release"),
    ]


def debian():
    """This machine's own database, a real conda environment's records, and real Python packages with vendored ones."""
    conda = [file(f"opt/conda/conda-meta/{path.name}", path.read_bytes()) for path in MPI.glob("conda-meta/*.json")]
    status = file("var/lib/dpkg/status", Path("/var/lib/dpkg/status").read_bytes())
    eggs = [
        file("usr/lib/python2/old-1.0.egg-info", "Name: old\nVersion: 1.0\n"),
        file("src/A_b.egg-info/PKG-INFO", "Name: A_b\nVersion: 2\n"),
    ]
    return [layer(*os_release("debian", "12"), status, *conda, *eggs), software.packages("requests")]


SYSTEMS = {
    "debian": debian,
    "distroless": lambda: [layer(*os_release("debian", "12"), file("var/lib/dpkg/status.d/libssl3", DPKG_STATUS))],
    "rocky": lambda: [layer(*os_release("rocky", "9.1"), file(RPM_DATABASE, rpm_database()))],
    "alpine": lambda: [layer(*os_release("alpine", "3.17.0"), file("lib/apk/db/installed", APK_INSTALLED))],
}


def packages_in(tmp_path, *members):
    return inspect_image(make_sif(Image([layer(*members)]), tmp_path / "x.sif")).packages


@pytest.mark.parametrize("system", [pytest.param("debian", marks=pytest.mark.huge), *list(SYSTEMS)[1:]])
def test_the_packages_and_their_urls_are_those_that_syft_finds(system, tmp_path):
    sif = make_sif(Image(SYSTEMS[system]()), tmp_path / "x.sif")
    catalogers = (
        "dpkg-db-cataloger,rpm-db-cataloger,apk-db-cataloger,python-installed-package-cataloger,conda-meta-cataloger"
    )
    command = [need("syft"), "scan", f"dir:{(folder := unsquash(sif))}", "-q", "-o", "syft-json"]
    listing = subprocess.check_output(
        [*command, f"--override-default-catalogers={catalogers}"],
        env={"SYFT_CHECK_FOR_APP_UPDATE": "false", "HOME": tmp_path},
    )
    theirs = json.loads(listing)["artifacts"]
    ours = inspect_image(sif).packages
    assert ours == inspect_image(folder).packages

    def plain(kind, name, version):
        return _KIND_BY_SYFTS_TYPE.get(kind, kind), name.lower().replace("_", "-"), version

    found = {plain(package.kind, package.name, package.version) for package in ours.packages}
    assert found == {plain(package["type"], package["name"], package["version"]) for package in theirs} != set()
    urls = [component["purl"] for component in cyclonedx("x", None, ours)["components"] if "purl" in component]
    assert {unquote(url) for url in urls if not url.startswith("pkg:conda")} == {
        unquote(it["purl"]) for it in theirs
    } - {""}


def test_what_is_removed_or_only_downloaded_is_not_installed(tmp_path):
    in_caches = ("opt/conda/pkgs/a/site-packages", "root/.cache/uv/archive-v0/a", "proc/1/root")
    members = [member for folder in in_caches for member in installed(dist_info("cached", "1"), folder)]
    found = packages_in(tmp_path, *members, file("var/lib/dpkg/status", DPKG_STATUS), symlink("loop", "/"))
    assert [(package.name, package.version) for package in found.packages] == [("libssl3", "3.0.2-0ubuntu1.10")]


def endless_view():
    with closing(sqlite3.connect("view.db")) as connection:
        connection.execute(
            "CREATE VIEW Packages AS WITH n(blob) AS (SELECT 1 UNION ALL SELECT 1 FROM n) SELECT * FROM n ORDER BY 1"
        )
    return Path("view.db").read_bytes()


@pytest.mark.parametrize(
    ("path", "content"),
    [("var/lib/rpm/Packages", bytes), (RPM_DATABASE, lambda: b"damaged" * 99), (RPM_DATABASE, endless_view)],
)
def test_an_rpm_database_that_cannot_be_read_is_named(path, content, tmp_path):
    found = packages_in(tmp_path, file(path, content()), *installed(dist_info("a", "1")))
    assert (found.unread, len(found.packages)) == ((f"/{path}",), 1)


def test_the_command_line_lists_searches_and_exports_them(sifman, publish):
    old = publish(
        file("var/lib/dpkg/status", DPKG_STATUS), file("var/lib/rpm/Packages"), *installed(dist_info("a", "1"))
    )
    new = publish(file("lib/apk/db/installed", APK_INSTALLED))
    sifman("pull", old, new)
    listed = sifman("info", "--packages", "--json", old)
    found = [
        (package["name"], package["version"], package["kind"]) for package in json.loads(listed.stdout)["packages"]
    ]
    assert found == [("libssl3", "3.0.2-0ubuntu1.10", "dpkg"), ("a", "1", "python")]
    assert "not read: /var/lib/rpm/Packages" in listed.stderr
    assert [image["name"] for image in json.loads(sifman("ls", "--json", "--package", "openssl<3.0.7").stdout)] == [old]
    assert "libcrypto3 3.0.7-r0" in sifman("ls", "--package", "openssl", "--package", "MUSL>=1.2,<2").stdout
    document = json.loads(sifman("info", "--sbom", new).stdout)
    assert (document["bomFormat"], document["metadata"]["component"]["name"]) == ("CycloneDX", new)
    assert [component["name"] for component in document["components"]] == ["libcrypto3", "musl", "testimage"]
