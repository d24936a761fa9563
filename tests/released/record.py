"""Let a release write one of everything that users keep, into the folder of its version.

    RELEASE=/path/to/venv python -m pytest tests/released/record.py

RELEASE is a virtual environment of the system's Python with that release installed. A recorded folder never changes.
This file patches the internals of the code beside it, so run it from the release's own commit.
"""

import io
import json
import os
import shutil
import tarfile
from pathlib import Path

from tests.lab import fixed_paths
from tests.lab.images import Image, file, folder, layer, marked
from tests.lab.software import ACCOUNTS

RELEASE = os.environ.get("RELEASE")
HERE = Path(__file__).parent
NAME = "nvcr.io/fixture/released:1"
BIND = ("--bind", f"{fixed_paths.TOOLS}:/bin")
FILES = {
    "sifman.toml": f'[images]\ntrain = "{NAME}"\n',
    "recipes/requirements.txt": "numpy>=2\n./recipes/local\n",
    "recipes/local/setup.cfg": "[metadata]\nname = local\n",
    "recipes/environment.yml": "channels: [conda-forge]\ndependencies: [python=3.11, {pip: [./local]}]\n"
    "variables: {WHO: zoë}\n",
    "recipes/tool.def": f"Bootstrap: docker\nFrom: {NAME}\n%files\n  recipes/local /local\n%post\n  echo 'é' > /a\n",
    "recipes/Dockerfile": f"""\
FROM {NAME} AS maker
ARG LEVEL=1
RUN echo "it's $LEVEL" > /é
COPY nothing* /
FROM maker
SHELL ["/bin/bash", "-c"]
ENV A=b
LABEL version=1
WORKDIR /app
COPY --chmod=755 local .
COPY --from=maker /é /b
EXPOSE 80
RUN ["true"]
CMD echo
""",
}
BUILDS = {
    "built/pip": ["--from", NAME, "recipes/requirements.txt"],
    "built/conda": ["--from", NAME, "recipes/environment.yml", "--driver", "535.104.05"],
    "built/definition": ["recipes/tool.def"],
    "built/dockerfile": ["recipes/Dockerfile"],
}
SETTINGS = """\
store = "~/store"
site_stores = ["/sw/sifman"]
catalogues = []
offline = false
mirrors = ["docker.io=mirror.example.org"]
insecure_registries = ["registry.example.org:5000"]
ca_file = ""
timeout = 20
jobs = 2
compression = "fast"
runtime = "apptainer"
runtime_module = "apptainer/1.4"
conda_channel = "https://mirror.example.org/conda-forge"
gpu = "never"
check = true
site_mounts = ["~/recipes"]
keep_env = ["LICENCE_*"]
drop_env = ["SITE_*"]
module_dir = "~/modules"
stage_dir = "~/stages"
"""
# The image has no programs, so nothing can be built on it. Each build's key is real, and its result is its base.
WITHOUT_BUILDING = """
from unittest.mock import patch
from sifman.cli.main import main
with patch("sifman.build.build._Builder._execute", lambda builder, plan, name, private: plan.bases[0].stored):
    main()
"""
# A lease is taken by renaming a folder into the store's `claims`.
SHOWING_LEASES = """
import os, sys
from sifman.cli.main import main
def show(event, details):
    if event == "os.rename" and os.path.basename(os.path.dirname(details[1])) == "claims":
        print("lease", os.path.basename(details[1]))
sys.addaudithook(show)
main()
"""


def archive_of(image, scratch):
    """Return the bytes of an OCI archive that holds the image."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        archive.add(image.write_layout(scratch / "layout"), ".")
    return data.getvalue()


def test_record(user, front, tmp_path):
    person, home, python = fixed_paths.at_fixed_paths(user, RELEASE), user.home, fixed_paths.VENV / "bin/python"
    recording = HERE / person("--version").stdout.split()[1]
    recording.mkdir()
    members = [*ACCOUNTS, folder("bin"), file("which", "released"), file("usr/local/bin/python3", mode=0o755)]
    front.push(NAME, Image([layer(*members)]))
    for name, text in {**FILES, ".config/sifman/config.toml": SETTINGS}.items():
        person.write(home / name, text)

    person("pull", "-o", "copy.sif", NAME)
    person.write(home / "archive.tar", archive_of(marked("archived"), tmp_path))
    for name in ("copy.sif", "archive.tar"):
        os.utime(home / name, (fixed_paths.TIME, fixed_paths.TIME))
    leasing_commands = [["pull", "oci-archive:archive.tar"], ["rm", "oci-archive:archive.tar"]]
    leases = [
        {"command": command, "key": line.split()[1]}
        for command in leasing_commands
        for line in person.call(python, "-c", SHOWING_LEASES, *command).stdout.splitlines()
        if line.startswith("lease ")
    ]
    person(*leasing_commands[0])

    install = "mkdir -p $PYTHONUSERBASE/bin; cd $PYTHONUSERBASE/bin; echo $0 > tool; echo $1 >> tool; chmod +x tool"
    for image, word in ((NAME, "stored"), ("./copy.sif", "copied")):
        person("run", *BIND, image, "sh", "-c", install, "#!/bin/sh", f"echo {word}")
    for name, arguments in BUILDS.items():
        person.call(python, "-c", WITHOUT_BUILDING, "build", *arguments, "--name", name)

    person("module", "add", NAME, "--name", "tool/1", *BIND, "--env", "A=b")
    person("module", "add", NAME, "--name", "tool/2", "--format", "lua", *BIND)
    stand_in = person.write(home / "python3", '#!/bin/sh\necho "@sifman 6.29" "$@"\n', 0o755)
    binds = [*BIND, "--bind", f"{stand_in.name}:/usr/local/bin/python3"]
    person("kernel", "add", NAME, "--name", "one", *binds)
    person("alias", "set", "ml/production", NAME)
    person("hold", "--reason", "paper", NAME)
    person("links", "--for", "nextflow", "links", NAME)
    person("lock")
    person("sync")
    job = person("submit", "--dry-run", "--array", "4", *BIND, NAME, "sh", "-c", "echo $SIFMAN_TASK_ID; cat /which")
    person.write(home / "job.sh", job.stdout)

    person("service", "start", "web", "--env", "A=b", *BIND, NAME, "httpd", "-f", "-p", "{host}:{port}")
    try:
        unkept = shutil.ignore_patterns(".apptainer", ".cache", "used")
        shutil.copytree(home, recording / "home", symlinks=True, ignore=unkept)
    finally:
        person("service", "stop", "web")
    interface = person.call(python, "-", input=(HERE / "interface.py").read_bytes()).stdout
    (recording / "interface.json").write_text(interface)
    (recording / "commands.json").write_text(json.dumps({"builds": BUILDS, "claims": leases}, indent=1) + "\n")
