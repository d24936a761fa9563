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
import sys

MYPY = False
if MYPY:
    from typing import Any


class NothingRemoved(object):
    def commit(self):
        # type: () -> None
        pass

    rollback = commit


def distributions(folder):
    # type: (str) -> Any
    names = [name for name in os.listdir(folder) if name.endswith((".dist-info", ".egg-info"))]
    return dict((re.sub(r"[-_.]+", "-", re.split(r"-\d|\.egg-info", name)[0]).lower(), name) for name in names)


def files_of(info):
    # type: (str) -> Any
    for listing, start in (("RECORD", os.path.dirname(info)), ("installed-files.txt", info)):
        if os.path.isfile(os.path.join(info, listing)):
            with open(os.path.join(info, listing)) as rows:
                return [os.path.normpath(os.path.join(start, row[0])) for row in csv.reader(rows) if row]
    return []


def replaced(root):
    # type: (str) -> Any
    """An older version in another folder, such as the system's own, is only shadowed: pip leaves those too."""
    gone = set()
    for folder in set(sys.path):
        if os.path.isdir(root + folder) and os.path.isdir(folder):
            old = distributions(folder)
            for name in set(distributions(root + folder)) & set(old):
                info = os.path.join(folder, old[name])
                gone.update([info] + files_of(info))
    for path in [path for path in gone if path.endswith(".py")]:
        folder, name = os.path.split(path)
        gone.update(glob.glob(os.path.join(folder, "__pycache__", name[:-2] + "*.pyc")))
    # An emptied folder would still import, as a namespace package.
    pending = sorted(set(map(os.path.dirname, gone)), key=len)
    while pending:
        folder = pending.pop()
        if folder not in gone and folder not in sys.path and os.path.isdir(folder):
            if all(os.path.join(folder, name) in gone for name in os.listdir(folder)):
                gone.add(folder)
                pending.append(os.path.dirname(folder))
    return sorted(path for path in gone if os.path.lexists(path))


def main(root, removed, arguments):
    # type: (str, str, Any) -> Any
    del sys.path[0]
    try:
        module = __import__("pip._internal.req.req_install", fromlist=["InstallRequirement"])
    except ImportError:  # before pip 10
        module = __import__("pip.req.req_install", fromlist=["InstallRequirement"])
    module.InstallRequirement.uninstall = lambda *arguments, **options: NothingRemoved()
    sys.argv[1:] = ["install", "--root", root] + arguments
    try:
        __import__("runpy").run_module("pip", run_name="__main__", alter_sys=True)
    finally:
        with open(removed, "w") as output:
            json.dump(replaced(root), output)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3:])
