"""Every kind of file that people write for sifman: a sample of any size, and sifman's own reading of it."""

import base64
import hashlib
import json
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from sifman.base.conda_solver import own_subdir
from sifman.base.environment_spec import EnvironmentSpec
from sifman.base.policy_file import read_policy
from sifman.base.project import Project, read_project
from sifman.base.public_key import read_public_keys
from sifman.base.settings import check_value, parse_settings
from sifman.base.textfile import read_text
from sifman.builder.conda import read_environment, read_lock
from sifman.builder.context import BuildContext
from sifman.builder.definition_arguments import filled_stages
from sifman.builder.definition_file import source_of_stage, split_sections
from sifman.builder.pip import requirement_lines
from sifman.builder.recipes import find_recipe
from sifman.cluster.site.file import read_site_file
from sifman.cluster.site.shpc import read_shpc_file
from sifman.cluster.user_script import find_user_script
from sifman.container.presets.files import named_presets
from sifman.container.service.profiles import read_profile
from sifman.environments.files import ProjectFiles
from sifman.environments.lists.table import read_declaration
from sifman.environments.lock import read_locks
from sifman.launch.envfile import read_env_file
from sifman.registry import catalogue
from sifman.scheduler.job import Job
from sifman.scheduler.sbatch_lines import read_sbatch_lines
from sifman.scheduler.sweep import read_sweep
from tests.builder.dockerfile.test_evaluate import read as read_dockerfile


class Kind(NamedTuple):
    file_name: str
    sample: Callable[[int], str]
    """Returns the text of a file that has so many entries."""
    read: Callable[[Path], object]
    """Returns what sifman makes of a file, in a form that can be compared."""
    usual_count: int
    entries: str
    """What `usual_count` counts."""

    def save(self, folder, content):
        """Write text or bytes to a file of this kind, and return its path."""
        file = folder / self.file_name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return file


def _repeating(start, entry, end=""):
    """Return a `sample` that repeats `entry`, with each entry's number for <N> and a hash of it for <HASH>."""

    def sample(count):
        return start + "".join(entry.replace("<N>", str(n)).replace("<HASH>", _hash(n)) for n in range(count)) + end

    return sample


def _hash(number):
    return hashlib.sha256(str(number).encode()).hexdigest()


def _lock(count):
    base = {"image": "a.io/b:1", "reference": "a.io/b:1", "digests": {"linux/amd64": f"sha256:{_hash(0)}"}}
    packages = [{"name": f"package-{n}", "version": "1.0", "hashes": [f"sha256:{_hash(n)}"]} for n in range(count)]
    environment = {"base": base, "platforms": {"linux/amd64": {"inputs": _hash(0), "packages": packages}}}
    return json.dumps({"format": 1, "images": {}, "environments": {"default": environment}}, indent=2) + "\n"


def _catalogue(count):
    images = {f"tool-{n}": {"repository": f"a.io/tool-{n}", "summary": "Tool", "tags": "1.*"} for n in range(count)}
    return json.dumps({"format": 1, "images": images}, indent=2) + "\n"


def _keys(count):
    texts = (textwrap.fill(base64.b64encode(_hash(n).encode()).decode(), 64) for n in range(count))
    return "".join(f"-----BEGIN PUBLIC KEY-----\n{text}\n-----END PUBLIC KEY-----\n" for text in texts)


def _read_project(file):
    project = read_project(file)
    return project.images, project.environment()


def _read_package_list(file):
    return read_declaration(EnvironmentSpec(file, "default", "base", packages=file), ProjectFiles())


def _read_conda_lock(file):
    return read_lock(find_recipe(str(file)), {}, set())


def _read_dockerfile(file):
    stages = read_dockerfile(find_recipe(str(file)).text, file.parent)
    return [(stage.config.env, [step.instruction.words for step in stage.steps]) for stage in stages]


def _read_definition(file):
    (stage,) = filled_stages(find_recipe(str(file)).text, file, {}, set())
    header, sections = split_sections(stage)
    return source_of_stage(header), [(section.name, list(map(str.split, section.lines))) for section in sections]


def _read_batch_script(file):
    script = find_user_script([str(file)])
    return read_sbatch_lines(script.name, script.text)


def _read_policy(file):
    return read_policy([file], lambda key, value, _: check_value(key, value)).files


def _read_preset(file):
    return named_presets([file.name], {"XDG_CONFIG_HOME": str(file.parents[2]), "SIFMAN_SITE_CONFIG": "/dev/null"})


_SUBDIR = own_subdir()
_ARCHIVE = f"https://conda.example.org/conda-forge/{_SUBDIR}/package-<N>-1.0-0.conda"
_REQUIREMENTS = _repeating("# Café\n--extra-index-url https://example.org/simple\n", "package-<N> >= 1.0  # why\n")
_ENVIRONMENT_YML = _repeating(
    "# Café\nname: lab\nchannels:\n  - conda-forge\ndependencies:\n", "  - package-<N>=1.0\n", "  - pip:\n    - tool\n"
)

KINDS = {
    "settings": Kind(
        "config.toml",
        _repeating("# Café\noffline = true\ninsecure_registries = [\n", '  "host-<N>.example.org",\n', "]\n"),
        lambda file: list(parse_settings(read_text(file), file, {})),
        10,
        "hosts",
    ),
    "sifman.toml": Kind(
        "sifman.toml",
        _repeating(
            '# Café\n[environments.default]\nbase = "python:3.12"\napt = ["git"]\nenv = { SEED = 1 }\n[images]\n',
            'image-<N> = "nvcr.io/nvidia/pytorch:24.<N>-py3"\n',
        ),
        _read_project,
        10,
        "images",
    ),
    "sifman.lock": Kind(
        "sifman.lock", _lock, lambda file: read_locks(Project(file.with_suffix(".toml"), {})), 200, "packages"
    ),
    "pyproject.toml": Kind(
        "pyproject.toml",
        _repeating('# Café\n[project]\nname = "lab"\ndependencies = [\n', '  "package-<N> >= 1.0",\n', "]\n"),
        _read_package_list,
        30,
        "packages",
    ),
    "requirements.txt of an environment": Kind("requirements.txt", _REQUIREMENTS, _read_package_list, 200, "packages"),
    "requirements.txt as a recipe": Kind(
        "requirements.txt",
        _REQUIREMENTS,
        lambda file: list(requirement_lines(find_recipe(str(file)).file)),
        200,
        "packages",
    ),
    "environment.yml of an environment": Kind("environment.yml", _ENVIRONMENT_YML, _read_package_list, 200, "packages"),
    "environment.yml as a recipe": Kind(
        "environment.yml", _ENVIRONMENT_YML, lambda file: read_environment(find_recipe(str(file))), 200, "packages"
    ),
    "conda-lock.yml": Kind(
        "conda-lock.yml",
        _repeating(
            f"# Café\nversion: 1\nmetadata:\n  platforms:\n  - {_SUBDIR}\npackage:\n",
            f"- name: package-<N>\n  version: '1.0'\n  manager: conda\n  platform: {_SUBDIR}\n"
            "  dependencies:\n    libgcc: '>=13'\n    python: '>=3.9'\n"
            f"  url: {_ARCHIVE}\n  hash:\n    sha256: <HASH>\n  category: main\n  optional: false\n",
        ),
        _read_conda_lock,
        200,
        "packages",
    ),
    "explicit conda list": Kind(
        "packages.txt", _repeating("# Café\n@EXPLICIT\n", f"{_ARCHIVE}#<HASH>\n"), _read_conda_lock, 200, "packages"
    ),
    "Dockerfile": Kind(
        "Dockerfile",
        _repeating("# Café\nARG TAG=12\nFROM debian:$TAG\n", "ENV PART_<N>=/opt/<N>\nRUN make \\\n  part-<N>\n"),
        _read_dockerfile,
        15,
        "steps",
    ),
    ".dockerignore": Kind(
        ".dockerignore",
        _repeating("# Café\n! keep.log\n", "**/data-<N>/*.log\n"),
        lambda file: BuildContext.of(file.with_name("Dockerfile"), file.parent).ignore_rules,
        50,
        "rules",
    ),
    "definition file": Kind(
        "image.def",
        _repeating(
            "Bootstrap: docker\nFrom: debian:{{ TAG }}\n# Café\n%arguments\n  TAG=12\n%post\n",
            "  make part-<N> TAG={{ TAG }}\n",
        ),
        _read_definition,
        100,
        "lines",
    ),
    "lines of a sweep": Kind(
        "inputs.txt",
        _repeating("", "data/café-<N>.csv\n"),
        lambda file: read_sweep(Job(each_line=str(file))).values(),
        1000,
        "lines",
    ),
    "batch script": Kind(
        "job.sbatch",
        _repeating("#!/usr/bin/env python3\n# Café\n#SBATCH --time 10:00\n#SBATCH -p gpu  # why\n", "print(<N>)\n"),
        _read_batch_script,
        100,
        "lines",
    ),
    "env file": Kind(
        "job.env",
        _repeating("# Café\nexport TITLE='café'  # why\n", "NAME_<N> = value-<N>\n"),
        lambda file: read_env_file(file, {}),
        30,
        "variables",
    ),
    "site file": Kind(
        "site.toml",
        _repeating(
            '# Café\nstore = "store"\nmodule_dir = "modules"\n',
            '[modules.tool-<N>]\nimage = "quay.io/lab/tool-<N>"\ntags = ["1.*"]\nkeep = 2\ncommands = ["tool"]\n',
        ),
        lambda file: read_site_file(file, {}),
        100,
        "modules",
    ),
    "policy": Kind(
        "policy.toml",
        _repeating("# Café\nallow = [\n", '  "quay.io/team-<N>",\n', "]\n[settings]\noffline = true\n"),
        _read_policy,
        20,
        "rules",
    ),
    "preset": Kind(
        "sifman/presets/mpi.toml",
        _repeating('# Café\nmodule = "mpich"\nlibraries = [\n', '  "/opt/lib/lib<N>.so",\n', "]\n[env]\nSEED = 1\n"),
        _read_preset,
        30,
        "libraries",
    ),
    "service profile": Kind(
        "serve.toml",
        _repeating('# Café\nimage = "python:3.12"\ncommand = "python serve.py"\nport = 0\n[env]\n', "NAME_<N> = 1\n"),
        lambda file: read_profile(str(file), {}),
        10,
        "variables",
    ),
    "public keys": Kind("cosign.pub", _keys, read_public_keys, 2, "keys"),
    "shpc's container.yaml": Kind(
        "container.yaml",
        _repeating(
            "# Café\ndocker: quay.io/lab/tool\naliases:\n  tool: /bin/tool -v\ntags:\n", "  1.<N>: sha256:<HASH>\n"
        ),
        lambda file: read_shpc_file(file, None),
        30,
        "tags",
    ),
    "catalogue": Kind("catalogue.json", _catalogue, lambda file: catalogue.load([file]), 50, "images"),
}
