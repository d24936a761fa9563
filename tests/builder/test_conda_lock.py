"""Builds from lists of exact conda packages: a build's packages.txt, conda's @EXPLICIT files, and conda-lock's."""

import hashlib
from pathlib import Path

import pytest
import yaml

from sifman.base import rattler
from sifman.base.conda_archive import ListedPackage
from sifman.base.conda_solver import own_subdir
from sifman.builder.conda import read_lock
from sifman.builder.conda_lock import format_explicit
from sifman.builder.recipes import find_recipe
from tests.lab import micromamba
from tests.lab.errors import fails

HERE, MD5, SHA256 = own_subdir(), "a" * 32, "b" * 64
SITE = "https://channel.example.org/c"
EXPLICIT = f"""\
# platform: {HERE}
# pip install is not needed
@EXPLICIT
{SITE}/{HERE}/a-1-0.conda#{MD5}
{SITE}/noarch/b-1-0.tar.bz2#sha256:{SHA256}  # a comment
{SITE}/noarch/c-1-0.conda
# pip: old==1
# pip: new==2 @ {SITE}/new-2.whl#sha256={SHA256}
# pip rendered @ {SITE}/rendered-3.whl
# variable: WORDS="a\\nb"
"""


def entry(name, url, *, platform=HERE, category="main", manager="conda", **hashes):
    fields = {"name": name, "version": "1", "manager": manager, "platform": platform, "dependencies": {}, "url": url}
    return {**fields, "hash": hashes, "category": category, "optional": category != "main"}


def conda_lock(*entries):
    platforms = sorted({it["platform"] for it in entries})
    metadata = {"content_hash": dict.fromkeys(platforms, SHA256), "platforms": platforms, "sources": ["x.yml"]}
    metadata["channels"] = [{"url": SITE, "used_env_vars": []}]
    return yaml.safe_dump({"version": 1, "metadata": metadata, "package": list(entries)})


CONDA_LOCK = conda_lock(
    entry("a", f"{SITE}/{HERE}/a-1-0.conda", md5=MD5, sha256=SHA256),
    entry("a", f"{SITE}/{HERE}/a-1-0.conda", md5=MD5, sha256=SHA256, category="dev"),
    entry("a", f"{SITE}/osx-arm64/a-1-0.conda", md5=MD5, platform="osx-arm64"),
    entry("__glibc", "file:///fake/__glibc-2.17-0.tar.bz2"),
    entry("tester", f"{SITE}/noarch/tester-1-0.conda", md5=MD5, sha256=None, category="dev"),
    entry("wheel", f"{SITE}/wheel-1.whl", manager="pip", sha256=SHA256),
    entry("repo", "git+https://git.example.org/repo@abc", manager="pip", sha256="abc"),
)


def read(text, name="conda-lock.yml", **arguments):
    Path(name).write_text(text)
    return read_lock(find_recipe(name), arguments, set())


def hashes_of(file):
    return {kind: hashlib.new(kind, file.read_bytes()).hexdigest() for kind in ("md5", "sha256")}


def install(lock, tmp_path):
    prefix, cache = tmp_path / "ours", tmp_path / "cache"
    return rattler.install_listed(lock.packages, prefix, cache=cache, relocated_to="/opt", on_downloaded=len)


def test_an_explicit_list_has_hashes_pip_lines_and_variables():
    lock = read(EXPLICIT, "packages.txt")
    assert [(it.md5, it.sha256) for it in lock.packages] == [(MD5, ""), ("", SHA256), ("", "")]
    assert lock.pip == ["old==1", f"new @ {SITE}/new-2.whl#sha256={SHA256}", f"rendered @ {SITE}/rendered-3.whl"]
    assert lock.variables == {"WORDS": "a\nb"}
    assert read(format_explicit(lock), "packages.txt") == lock


def test_of_a_conda_lock_file_this_platform_and_the_chosen_categories_count(caplog):
    caplog.set_level("INFO")
    lock = read(CONDA_LOCK)
    assert lock.packages == [ListedPackage(f"{SITE}/{HERE}/a-1-0.conda", sha256=SHA256, md5=MD5)]
    assert lock.pip == [f"wheel @ {SITE}/wheel-1.whl#sha256={SHA256}", "repo @ git+https://git.example.org/repo@abc"]
    assert "CATEGORIES=main,dev" in caplog.text
    assert [it.sha256 for it in read(CONDA_LOCK, CATEGORIES="main,dev").packages] == [SHA256, ""]
    with fails("invalid-recipe", "'docs'", "dev, main"):
        read(CONDA_LOCK, CATEGORIES="docs")


@pytest.mark.parametrize(
    ("text", "code", "facts"),
    [
        ("@EXPLICIT\n", "invalid-recipe", ["no packages"]),
        ("@EXPLICIT\nnumpy=2\n", "invalid-recipe", ["line 2", "'numpy=2'"]),
        (f"@EXPLICIT\n{SITE}/noarch/a-1-0.conda#abc\n", "invalid-recipe", ["line 2", "'abc'"]),
        (f"@EXPLICIT\n{SITE}/win-64/a-1-0.conda\n", "wrong-platform", ["line 2", "win-64"]),
        (conda_lock(entry("a", "x", platform="osx-64")), "wrong-platform", ["osx-64", HERE]),
        (conda_lock(entry("a", "x", manager="npm")), "invalid-recipe", ["'npm'"]),
        (CONDA_LOCK.replace("url:", "address:"), "invalid-recipe", ["number 1", "'url'"]),
        (CONDA_LOCK.replace("\nversion: 1", "\nversion: 2"), "unsupported-recipe", ["version 2"]),
        ("dependencies: [python]", "invalid-recipe", ["'package:'"]),
    ],
)
def test_a_broken_list_is_named(text, code, facts):
    with fails(code, "conda-lock.yml", *facts):
        read(text)


def test_the_packages_of_a_conda_lock_file_are_those_of_micromamba(tmp_path):
    micromamba.new_channel(tmp_path / "c", ("app", "1", "lib"), ("lib", "1"), ("tester", "1"))
    (tmp_path / "c/noarch/repodata.json").unlink()
    app, lib, tester = sorted((tmp_path / "c/noarch").iterdir())
    text = conda_lock(
        entry("app", app.as_uri(), **hashes_of(app)),
        entry("lib", lib.as_uri(), **hashes_of(lib)),
        entry("tester", tester.as_uri(), category="dev", **hashes_of(tester)),
        entry("tester", tester.as_uri(), platform="osx-64", **hashes_of(tester)),
    )
    assert [package.name for package in install(read(text), tmp_path)] == ["lib", "app"]
    assert micromamba.installed_in(tmp_path / "ours") == micromamba.create("conda-lock.yml", tmp_path / "theirs")


@pytest.mark.parametrize(
    ("lines", "code", "fact"),
    [
        (f"CHANNEL/a-1-0.tar.bz2#{MD5}", "hash-mismatch", MD5),
        (f"CHANNEL/a-1-0.tar.bz2#{SHA256}", "hash-mismatch", SHA256),
        ("CHANNEL/a-1-0.tar.bz2\nCHANNEL/a-2-0.tar.bz2", "invalid-recipe", "a is listed twice"),
        ("CHANNEL/page-1-0.conda", "conda-failed", "page-1-0.conda is not a conda package"),
        ("CHANNEL/gone-1-0.conda", "os-error", "gone-1-0.conda"),
    ],
)
def test_a_wrong_file_stops_the_build_before_anything_is_installed(tmp_path, lines, code, fact):
    channel = micromamba.new_channel(tmp_path / "c", ("a", "1"), ("a", "2"))
    (tmp_path / "c/noarch/page-1-0.conda").write_text("<html>")
    with fails(code, fact):
        install(read("@EXPLICIT\n" + lines.replace("CHANNEL", f"{channel}/noarch")), tmp_path)
    assert not (tmp_path / "ours").exists()


def test_a_builds_own_list_builds_the_same_image_from_a_mirror(sifman, image, conda_channel, home, tmp_path):
    sifman.env["SIFMAN_CONDA_CHANNEL"] = conda_channel.replace("//", "//me:secret@")
    text = "channels: [defaults]\ndependencies: [cudatoolkit=11.8=0]\nvariables: {SEED: 7}"
    first = sifman("build", sifman.write(home / "one.yml", text), "--from", image, "--driver", "535.104.05")
    assert "conda-forge stands in for 'defaults'" in first.stderr
    show = "toolkit; echo $SEED $CUDA_VERSION; cd $CONDA_PREFIX; cat linked; grep -r secret .; cat packages.txt"
    shown = sifman("run", "one", "sh", "-c", show).stdout
    assert shown.startswith("11.8 /opt/environment\n7 11.8\nlinked\n@EXPLICIT\n")
    listing = shown[shown.index("@EXPLICIT") :]
    assert hashes_of(tmp_path / "channel/noarch/cudatoolkit-11.8-0.tar.bz2")["sha256"] in listing

    (tmp_path / "channel/noarch/repodata.json").write_text("{}")
    file = sifman.write(home / "two.txt", listing.replace(conda_channel, "https://conda.anaconda.org/conda-forge"))
    sifman("build", file, "--from", image)
    assert sifman("run", "two", "sh", "-c", show).stdout == shown
    by_micromamba = micromamba.create(sifman.write(home / "packages.txt", listing), tmp_path / "theirs")
    assert by_micromamba == [f"{conda_channel}/noarch/cudatoolkit-11.8-0.tar.bz2"]
