"""Runs an image's own pip in a read-only image. Its Python may be as old as 2.7.

    python pip_driver.py ROOT REMOVED PIP-ARGUMENT...

pip sees what the image has, and installs what it lacks under ROOT. Where it would uninstall an older version,
that version's files are written to REMOVED instead, as a JSON list.
"""

import csv
import glob
import json
import os
import re
import runpy
import sys


class NothingRemoved(object):
    """Stands in for pip's record of an uninstallation, which pip later commits or rolls back."""

    def commit(self):
        # type: () -> None
        """Do nothing, because no file was removed."""

    rollback = commit


def distributions(folder):
    # type: (str) -> dict[str, str]
    """Return the name of each package's metadata in a folder, keyed by the package's normalised name."""
    metadata_names = {}
    for name in os.listdir(folder):
        if name.endswith((".dist-info", ".egg-info")):
            package = re.split(r"-\d|\.egg-info", name)[0]
            metadata_names[re.sub(r"[-_.]+", "-", package).lower()] = name
    return metadata_names


def files_of(metadata):
    # type: (str) -> list[str]
    """Return the files that a package has installed, as its .dist-info or .egg-info lists them."""
    for listing, start in (("RECORD", os.path.dirname(metadata)), ("installed-files.txt", metadata)):
        if os.path.isfile(os.path.join(metadata, listing)):
            with open(os.path.join(metadata, listing)) as rows:
                return [os.path.normpath(os.path.join(start, row[0])) for row in csv.reader(rows) if row]
    return []


def replaced_files(root):
    # type: (str) -> list[str]
    """Return the files and folders of the image's packages that have a new version under `root`.

    An older version in another folder, such as the system's own, is only shadowed: pip leaves those too.
    """
    replaced = set()
    for folder in set(sys.path):
        if os.path.isdir(root + folder) and os.path.isdir(folder):
            old = distributions(folder)
            for package in set(distributions(root + folder)) & set(old):
                metadata = os.path.join(folder, old[package])
                replaced.update([metadata] + files_of(metadata))
    for source in [path for path in replaced if path.endswith(".py")]:
        folder, name = os.path.split(source)
        replaced.update(glob.glob(os.path.join(folder, "__pycache__", name[: -len("py")] + "*.pyc")))
    add_emptied_folders(replaced)
    return sorted(path for path in replaced if os.path.lexists(path))


def add_emptied_folders(replaced):
    # type: (set[str]) -> None
    """Add each folder of which nothing else is left. It would still import, as a namespace package."""
    pending = sorted(set(map(os.path.dirname, replaced)), key=len)
    while pending:
        folder = pending.pop()
        if folder not in replaced and folder not in sys.path and os.path.isdir(folder):
            if all(os.path.join(folder, name) in replaced for name in os.listdir(folder)):
                replaced.add(folder)
                pending.append(os.path.dirname(folder))


def main(root, removed_file, pip_arguments):
    # type: (str, str, list[str]) -> None
    """Run `pip install` without letting it uninstall anything, and list what it would have removed."""
    del sys.path[0]  # this script's own folder
    try:
        module = __import__("pip._internal.req.req_install", fromlist=["InstallRequirement"])
    except ImportError:  # before pip 10
        module = __import__("pip.req.req_install", fromlist=["InstallRequirement"])
    module.InstallRequirement.uninstall = lambda *arguments, **options: NothingRemoved()
    sys.argv[1:] = ["install", "--root", root] + pip_arguments
    try:
        runpy.run_module("pip", run_name="__main__", alter_sys=True)
    finally:
        with open(removed_file, "w") as output:
            json.dump(replaced_files(root), output)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3:])
