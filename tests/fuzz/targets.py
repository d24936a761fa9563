"""Each parser with what follows it, and sound samples. They work in the current folder, and ask no registry."""

import json
import os
import re
import shutil
import sqlite3
import struct
import tarfile
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import click

import sifman
from sifman.base import limits, project
from sifman.base.environment_spec import EnvironmentSpec
from sifman.base.json_object import JsonObject
from sifman.base.oci import digest_of
from sifman.base.platform import Platform
from sifman.base.reference import Reference
from sifman.base.settings import load_policy, parse_settings
from sifman.base.textfile import read_text
from sifman.builder.conda import read_environment, read_lock
from sifman.builder.conda_pip import PipSection
from sifman.builder.definition import plan_definition
from sifman.builder.planning import BuildOptions
from sifman.builder.recipes import find_recipe
from sifman.cli.build import build
from sifman.cli.pull import pull
from sifman.cli.run import exec_, run, shell
from sifman.cluster.job_records import JobRecord
from sifman.cluster.site.file import read_site_file
from sifman.cluster.site.shpc import read_shpc_file
from sifman.cluster.user_script import find_user_script
from sifman.container.compatibility import requirements_of
from sifman.container.presets.files import named_presets
from sifman.container.service.profiles import read_profile
from sifman.environments.files import ProjectFiles
from sifman.environments.indexes import read_index_settings
from sifman.environments.lists.table import kind_of, read_declaration
from sifman.environments.lock import read_locks
from sifman.gpu.amd import topology
from sifman.gpu.node_info import GpuDevice, NodeInfo, visible_devices
from sifman.gpu.nvidia import smi
from sifman.gpu.nvidia.check import capability_range
from sifman.gpu.requirements import Requirements
from sifman.gpu.software import CodeGroup, Component, GpuSoftware
from sifman.gpu.verdict import check_compatibility
from sifman.images import aliases
from sifman.images.contents import ImageFile
from sifman.images.facts import ImageFacts
from sifman.images.gc import collect_garbage
from sifman.images.inspect import inspect_image
from sifman.images.listing import image_info
from sifman.images.resolve import resolve
from sifman.images.verify import verify_images
from sifman.launch.container_image import ContainerImage
from sifman.launch.envfile import read_env_file
from sifman.launch.image_command import with_paths_in_workdir
from sifman.registry import catalogue
from sifman.registry.authfile import from_authfile
from sifman.registry.challenge import parse_challenge
from sifman.registry.manifests import resolve_platform
from sifman.registry.mirrors import endpoints
from sifman.scheduler.job import Job, Submitted
from sifman.scheduler.sbatch_options import SbatchOptions
from sifman.scheduler.slurm import Slurm
from sifman.scheduler.sweep import read_sweep
from sifman.sif.reader import open_image
from sifman.sif.sandbox_contents import SandboxContents
from sifman.sif.singularity_metadata import SingularityMetadata
from sifman.sif.tree import Tree
from sifman.software.package import Package
from sifman.software.query import PackageQuery
from sifman.software.rpm import parse_header
from sifman.software.sbom import cyclonedx
from tests.builder.dockerfile.test_against_buildah import DOCKERFILES
from tests.builder.dockerfile.test_evaluate import read as read_dockerfile
from tests.builder.test_conda import ENVIRONMENT
from tests.builder.test_conda_lock import CONDA_LOCK, EXPLICIT
from tests.builder.test_definition import SOLVER
from tests.builder.test_recipes import DEFINITION, PASTED
from tests.container.test_services import PROFILE
from tests.fuzz.mutation import overwritten, spliced, with_other_values
from tests.gpu.test_contents_verdict import BUILD_INFO, LISTING_TENSORFLOW
from tests.gpu.test_smi import LISTING, QUERY
from tests.lab.driver import ngc_pytorch
from tests.lab.gpu_code import bundle, cuda_library, elf, torch
from tests.lab.images import Image, Layer, file, folder, hard_link, layer, symlink, tar
from tests.lab.sessions import PULL, default_settings, new_session
from tests.lab.tools import CHECKOUT
from tests.lab.trees import make_sif
from tests.software.test_packages import APK_INSTALLED, DPKG_STATUS, RPM_DATABASE, rpm_database

_STORE = CHECKOUT / "tests/store/format-1"
_RECORDS = sorted(path.relative_to(_STORE) for path in _STORE.rglob("*.json"))
_MEMBERS = [folder("a"), file("a/" + "n" * 120, "x" * 600), symlink("l", "a"), hard_link("h", "a/" + "n" * 120)]
_SPARSE = {"GNU.sparse.major": "1", "GNU.sparse.realsize": "99"}
_IMAGE = Image([layer()], {**ngc_pytorch("25.01", "12.8.0", "570.86.10"), "Entrypoint": ["/e"], "Cmd": ["c"]})
_DIGEST = "sha256:" + "a" * 64
_NODE = NodeInfo("amd64", "535.104.05", (GpuDevice("A100"),))
_SOFTWARE = GpuSoftware(
    frameworks=[
        Component("PyTorch", "2", "/", "NVIDIA", "12.8", [CodeGroup(("sm_75", "compute_80/8.7"), 2)]),
        Component("JAX", "1", "/", "AMD", "6.4", [CodeGroup(("gfx90a:xnack+",))]),
    ],
    cuda_runtimes=["12.8"],
)


class Target(NamedTuple):
    read: Callable
    samples: list
    damage: Callable = spliced


def saved(name, data):
    Path(name).write_bytes(data)
    return Path(name).absolute()


def policy(data):
    saved("key.pub", b"-----BEGIN PUBLIC KEY-----\nMFkw\n-----END PUBLIC KEY-----\n")
    file = saved("policy.toml", data)
    load_policy({"SIFMAN_SITE_CONFIG": str(file)}).require_allowed(Reference("a.io", "b/c"), "the image")


def preset(data):
    Path("presets").mkdir(exist_ok=True)
    saved("presets/mpi.toml", data)
    named_presets(["mpi"], {**os.environ, "SIFMAN_SITE_CONFIG": os.path.abspath("config.toml")})


def shpc_file(data):
    entry = read_shpc_file(saved("container.yaml", data), None)
    text = f'store = "s"\nmodule_dir = "m"\n{entry.as_toml()}'
    read_site_file(saved("site.toml", os.fsencode(text)), os.environ)


def reference(data):
    resolve(os.fsdecode(data), new_session())


def challenge(data):
    parsed = parse_challenge(data.decode("latin1"))
    if parsed and parsed.scheme == "bearer":
        with suppress(ValueError):  # which the session reports as a malformed token service
            parsed.token_url("repository:a:pull")


def tar_entries(data):
    """With the checksums mended, or hardly any damage would get past them."""
    data = bytearray(data)
    for at in (at for at in range(0, len(data) - 511, 512) if data[at + 257 : at + 262] == b"ustar"):
        data[at + 148 : at + 156] = b" " * 8
        data[at + 148 : at + 156] = b"%06o\0 " % sum(data[at : at + 512])
    before, limits.UNPACKED_BYTES = limits.UNPACKED_BYTES, 1 << 24  # a huge sparse file is slow, but no fault
    try:
        open_image(make_sif(Image([Layer.of(bytes(data), bytes)]), Path("x.sif"))).contents.find("/l/h")
    finally:
        limits.UNPACKED_BYTES = before


def sif(data):
    opened = open_image(saved("x.sif", data))
    for path in ("/.singularity.d/env/../runscript", "/singularity", "/no/such") if opened.contents else ():
        opened.contents.find(path)
        opened.contents.start_of(path)
        opened.contents.has_files(os.path.dirname(path))
        opened.contents.read_text(path)
    inspect_image(Path("x.sif"))
    check_compatibility(
        requirements_of(ImageFacts.of_file(opened, "x", ImageFile(Path("x.sif"))), default_settings()), _NODE
    )


def in_image(path):
    """The file lies in a folder that is otherwise an image with PyTorch."""

    def inspect(data):
        shutil.rmtree("root", ignore_errors=True)
        for name, content in {**torch(), path: data}.items():
            Path("root", name).parent.mkdir(parents=True, exist_ok=True)
            Path("root", name).write_bytes(os.fsencode(content))
        inspection = inspect_image(Path("root"))
        _judge(inspection.software)
        cyclonedx("x", None, inspection.packages)
        for package in inspection.packages.packages:
            PackageQuery.parse("*<3.0.7").matches(package)

    return inspect


def _judge(software):
    requirements = requirements_of(ImageFacts("x", software=software), default_settings())
    for node in (_NODE, NodeInfo("amd64", "6.1", (GpuDevice("MI250X"),))):
        check_compatibility(requirements, node)
    capability_range(requirements)


def _rpm_header():
    with closing(sqlite3.connect(saved("rpm.db", rpm_database()))) as connection:
        return connection.execute("SELECT blob FROM Packages").fetchone()[0]


def rpm_header(data):
    with suppress(ValueError, struct.error):  # which its caller takes for a damaged database
        parse_header(data, "x")


def package_query(data):
    query = PackageQuery.parse(os.fsdecode(data))
    for kind in ("dpkg", "apk", "python"):
        query.matches(Package(kind, "open-ssl", "3.0.7", "/"))


def contents_record(data):
    _judge(GpuSoftware.read(JsonObject.parse(data, "x")))


def amd_topology(data):
    text = os.fsdecode(data)
    gpus = list(filter(None, [topology.parse_properties(text)]))
    lists = dict.fromkeys(("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), text.partition("\n")[0])
    cards = tuple(gpu.device for gpu in topology.visible_gpus(gpus, topology.without_double_filter(lists)))
    check_compatibility(Requirements(software=_SOFTWARE), NodeInfo("amd64", None, cards))


def records(data):
    """The damaged record takes the place of each sound one of its kind in turn."""
    number = int(data[:2])
    store = Path(os.environ["HOME"], ".local/share/sifman")
    shutil.rmtree(store, ignore_errors=True)
    shutil.copytree(_STORE, store)
    (store / _RECORDS[number]).unlink()
    (store / _RECORDS[number]).write_bytes(data[2:])
    for name in ("nvcr.io/fixture/image:latest", "ml/production", "imported/mine"):
        for look in (image_info, aliases.history_of):
            with suppress(sifman.SifmanError):
                look(name, new_session("amd64"))
    sifman.ls()
    list(verify_images((), new_session(), PULL, repair=False))
    collect_garbage(new_session(), unused_for=0)


def configuration(data):
    manifest = json.loads(_IMAGE.manifest)
    manifest["config"] |= {"digest": digest_of(data), "size": len(data)}
    _resolved(json.dumps(manifest).encode(), data)


def _resolved(manifest, config=_IMAGE.config_blob):
    images = SimpleNamespace(name="a.io/b", manifest=lambda version: (manifest, _DIGEST), blob=lambda *blob: [config])
    source = resolve_platform(images, "a.io/b:1", _DIGEST, Platform(_IMAGE.architecture))
    check_compatibility(requirements_of(ImageFacts.of_manifest(source, "a.io/b:1"), default_settings()), _NODE)
    if hasattr(source, "layers"):
        list(SingularityMetadata.of(source).entries(Tree()))
        SingularityMetadata.of(source).objects()


def nvidia_smi(data):
    text = os.fsdecode(data)
    parsed = smi.parse(text, text, text)
    visible_devices(parsed.cards, text[:20])
    check_compatibility(Requirements(cuda=(12, 4)), NodeInfo("amd64", parsed.driver, parsed.cards, parsed.cuda))


def project_files(data):
    saved("sifman.toml", b'[images]\ntrain = "a.io/b:1"')
    saved("sifman.lock" if data.startswith(b"{") else "sifman.toml", data)
    project.find_project()
    resolve("train", new_session())


def environment_files(data):
    saved("sifman.toml", _ENVIRONMENT)
    saved("sifman.lock" if data.startswith(b"{") else "sifman.toml", data)
    read_locks(project.require_project())
    project.require_project().environment()


def package_list(name):
    def read_and_edit(data):
        file = saved(name, data)
        spec = EnvironmentSpec(file, "default", "base", packages=file)
        declaration = read_declaration(spec, ProjectFiles())
        declaration.fingerprint(file.parent)
        read_index_settings(declaration, file.parent, {**os.environ, "PIP_CONFIG_FILE": os.devnull}, {})
        assert all(it.line() for it in declaration.dependencies if it.applies_to({"python_version": "3.11"}))
        kind = kind_of(file)
        for add in filter(None, (kind.add, kind.add_for_pip)):
            kind.remove(add(read_text(file), "b>1", file), "a", file)

    return read_and_edit


def registries_conf(data):
    os.environ["CONTAINERS_REGISTRIES_CONF"] = str(saved("registries.conf", data))
    endpoints(Reference("docker.io", "library/a", "1"), default_settings(), os.environ)


def dockerfile(data):
    for name in ("one", "two", "start.sh"):
        saved(name, b"")
    read_dockerfile(find_recipe(str(saved("Dockerfile", data))).text, Path.cwd(), BASE="x")


def _with_relative_paths(data):
    """A recipe's sources are hashed, and a damaged path must not name a folder of this machine, such as /."""
    return re.sub(rb"(?<![:/])/", b"x/", re.sub(rb"\.\.|[~$]", b"", data))


def definition(data):
    base = SimpleNamespace(container=SimpleNamespace(path="/x"))
    options = BuildOptions(arguments={"BASE": "x", "LAST": "y"})
    plan_definition(
        find_recipe(str(saved("x.def", _with_relative_paths(data)))), options, lambda name: base, set(), os.environ
    )


_LOCK = {"format": 1, "images": {"train": {"image": "a.io/b:1", "reference": "a.io/b:1", "digests": {"any": _DIGEST}}}}
_ENVIRONMENT = b'[environments.default]\nbase = "a.io/b:1"\npackages = "x.txt"\napt = ["git"]\nenv = { A = 1 }\n'
_PACKAGE = {"name": "a", "version": "1", "hashes": [_DIGEST], "build": "0", "file": "a/b", "sha256": _DIGEST[7:]}
_PLATFORMS = {"linux/amd64": {"inputs": "x", "kept": {"b": "1"}, "packages": [_PACKAGE], "conda": [_PACKAGE]}}
_ENVIRONMENT_LOCK = {**_LOCK, "environments": {"default": {"base": _LOCK["images"]["train"], "platforms": _PLATFORMS}}}
_PYPROJECT = b"""[project]
name = "p"
dependencies = ["a[x]>=1 ; python_version > '3'", "p[e]", "c @ https://h/c.whl"]
optional-dependencies.e = ["d"]
[tool.uv]
sources.a = { git = "https://h/a", tag = "1" }
no-build-isolation-package = ["a"]
index = [{ name = "i", url = "https://i/simple" }]
"""
_REQUIREMENTS = (
    b"-i https://i/s\na[x]==1 ; os_name == 'posix' \\\n --hash=sha256:0 # c\n-e .\ngit+https://h/b@1#egg=b\n"
)
_INDEX = {"manifests": [{"digest": _DIGEST, "platform": {"os": "linux", "architecture": "arm64", "variant": "v8"}}]}
_AUTHS = {"auths": {"https://a.io/v1/": {"auth": "YTpi"}, "a.io/b": {"username": "a", "password": "b"}}}
_CATALOGUE = {"images": dict(list(json.loads((CHECKOUT / "registry_index.json").read_text())["images"].items())[:2])}


def pasted_line(data):
    words = os.fsdecode(data).replace("\0", "").split(" ")
    for verb in (run, exec_, shell, pull, build):
        with suppress(click.UsageError, click.exceptions.Exit), patch("os.makedirs"):  # -v could name any folder
            verb.make_context(verb.name, list(words))


def images_own_command(data):
    image = ContainerImage(path=Path.cwd(), key="", contents=SandboxContents(saved("a.py", b"").parent))
    with_paths_in_workdir(os.fsdecode(data).replace("\0", "").split("|"), image, "/")


def conda_lock(data):
    read_lock(find_recipe(str(saved("conda-lock.yml", data))), {"CATEGORIES": "main"}, set())


def conda_pip(data):
    Path("project/sub").mkdir(parents=True, exist_ok=True)
    saved("project/more.txt", _with_relative_paths(data.replace(b"%", b"")))
    PipSection.read(["-r more.txt"], Path("project").absolute(), {}).fingerprint()


def batch_script(data):
    if script := find_user_script([str(saved("job.sh", data))]):
        job = Slurm({}).with_script(Job(), script.name, script.text)
        Slurm({"PATH": ""}).placement(job)
        options = SbatchOptions.of(job)
        assert options.lines()
        assert not any("\0" in word for word in (*options.words(), options.log_path("1")))


_JOB_RECORD = JobRecord(Submitted("slurm", "1", "/log"), "a", 1, "b:1", "b@c", _DIGEST, "", ["d"], "/", "sifman submit")

TARGETS = {
    "batch-script": Target(
        batch_script,
        [b"#!/bin/sh\n#SBATCH -N2 -J 'a b' --gres=gpu:a:1 # c\n#SBATCH -o %x-%4j -a 1-9 -D . -Hk\nsrun a\n"],
    ),
    "each-line": Target(lambda data: read_sweep(Job(each_line=str(saved("x", data)))).values(), [b"a b\r\n\n-c\n"]),
    "job-record": Target(
        lambda data: JobRecord.read(JsonObject.parse(data, "x")),
        [json.dumps(asdict(_JOB_RECORD)).encode()],
        with_other_values,
    ),
    "pasted-line": Target(
        pasted_line,
        [
            b'-it --gpus "device=0,1" -v ./a:/b:ro -p 1:1 -u 0:0 -e A=1 --platform amd64 --entrypoint /bin/a b:1 c',
            b'-eH /h --env A=1,"B=2,3" --mount type=bind,src=/,dst=/a,ro --nv=false a.sif b',
            b"--dir a -F a.sif docker://b:1",
            b"-t a -f b .",
        ],
    ),
    "image-command": Target(images_own_command, [b"sh|-c|python a.py --b=./a.py > c; cd 'd'", b"./a.py|--b=a.py"]),
    "reference": Target(
        reference,
        [
            b"docker pull nvcr.io:443/nvidia/tensorflow:21.12-tf2-py3@" + _DIGEST.encode(),
            b"https://catalog.ngc.nvidia.com/orgs/nvidia/containers/pytorch/tags?version=1",
            *(b"me@[::1]:5#a/b:*", b"docker-archive:~/a.tar:b:1", b"ml/production:1", b"tensorflow:2?.*"),
            b"https://a.example.org:8443/singularity/Tool:1.2--0?signature=a",
        ],
    ),
    "challenge": Target(challenge, [b'Bearer realm="https://a.io/t?x=1",service="a\\"b",scope="a:b,c", Basic realm=x']),
    "tar": Target(
        tar_entries,
        [
            *(tar(*_MEMBERS, file("a/.wh.z"), format=kind)[:8192] for kind in (tarfile.PAX_FORMAT, tarfile.GNU_FORMAT)),
            tar(file("s", "1\n0\n1\n".ljust(513, "\0"), pax_headers=_SPARSE))[:3072],
        ],
        overwritten,
    ),
    "sif": Target(sif, [path.read_bytes() for path in sorted(_STORE.glob("images/*/*.sif"))], overwritten),
    "records": Target(
        records,
        list(enumerate(_RECORDS)),
        lambda sample, rng: b"%02d" % sample[0] + with_other_values((_STORE / sample[1]).read_bytes(), rng),
    ),
    "nvidia-smi": Target(nvidia_smi, [(QUERY + LISTING + "Driver Version: 570.1   CUDA Version: 12.8").encode()]),
    "cuda-library": Target(
        in_image("torch/lib/libtorch_cuda.so"), [cuda_library("sm_75 sm_90a", "compute_100f/9.0")], overwritten
    ),
    "hip-library": Target(
        in_image("librocrand.so.1"),
        [elf(".hip_fatbin", bundle("gfx90a:xnack+ gfx942", compressed=version)) for version in (0, 2, 3)],
        overwritten,
    ),
    "torch-version": Target(in_image("torch/version.py"), [torch()["torch/version.py"].encode()]),
    "tensorflow-build": Target(in_image(BUILD_INFO), [LISTING_TENSORFLOW[BUILD_INFO].encode()]),
    "python-metadata": Target(in_image("a-1.dist-info/METADATA"), [b"Name: a\nVersion: 1.0+b\n"]),
    "conda-record": Target(in_image("conda-meta/a.json"), [json.dumps(_PACKAGE).encode()], with_other_values),
    "dpkg": Target(in_image("var/lib/dpkg/status"), [DPKG_STATUS.encode()]),
    "apk": Target(in_image("lib/apk/db/installed"), [APK_INSTALLED.encode()]),
    "rpm": Target(in_image(RPM_DATABASE), [rpm_database], lambda sample, rng: overwritten(sample(), rng)),
    "rpm-header": Target(rpm_header, [_rpm_header], lambda sample, rng: overwritten(sample(), rng)),
    "package-query": Target(package_query, [b"open-ssl* >=1:3.0.7~rc1-2,!=3.1.*"]),
    "contents-record": Target(contents_record, [json.dumps(asdict(_SOFTWARE)).encode()], with_other_values),
    "amd-topology": Target(
        amd_topology, [b"0,GPU-a0\nsimd_count 4\ngfx_target_version 90010\nlocation_id 256\nunique_id 160\n"]
    ),
    "manifest": Target(_resolved, [_IMAGE.manifest, json.dumps(_INDEX).encode()], with_other_values),
    "configuration": Target(configuration, [_IMAGE.config_blob], with_other_values),
    "settings": Target(
        lambda data: list(parse_settings(read_text(saved("x.toml", data)), Path("/x.toml"), os.environ)),
        [b'store = "~/$HOME/a"\nmirrors = ["a.io=b.io/c"]\njobs = 2\nkeep_env = "A*"\ninsecure_registries = ["a:5"]'],
    ),
    "policy": Target(
        policy, [b'allow = ["a.io/b", "/sw"]\n[signatures]\n"docker.io/a" = ["key.pub"]\n[settings]\njobs = 2']
    ),
    "preset": Target(
        preset, [b'libraries = ["/a/libmpi.so.12"]\nbinds = "/b"\nenv = { A = 1 }\nmodule = "m"\ndefault = true']
    ),
    "site-file": Target(
        lambda data: read_site_file(saved("site.toml", data), os.environ),
        [
            b'store = "s"\nmodule_dir = "~/m"\nplatforms = ["arm64"]\n[modules."a/b"]\nimage = "a.io/b:*"\nkeep = 2\n'
            b'fits = ["gpu"]\nbinds = ["$HOME"]\nenv = { A = 1 }\ncommands = ["a", { b = "c \'d\'" }]'
        ],
    ),
    "shpc-file": Target(
        shpc_file,
        [b"docker: a.io/b\nlatest: {1.0: x}\ntags:\n  1.1: y\nenv: {A: b}\naliases:\n- name: c\n  command: c -d\n"],
    ),
    "project": Target(project_files, [b'[images]\ntrain = "a.io/b:1"\n"a.b" = "c:*"', json.dumps(_LOCK).encode()]),
    "environment": Target(environment_files, [_ENVIRONMENT]),
    "environment-lock": Target(environment_files, [json.dumps(_ENVIRONMENT_LOCK).encode()], with_other_values),
    "pyproject": Target(package_list("pyproject.toml"), [_PYPROJECT]),
    "requirements": Target(package_list("requirements.txt"), [_REQUIREMENTS]),
    "conda-list": Target(package_list("environment.yml"), [b"dependencies:\n  - a=1 # c\n  - pip: [a, b]\n"]),
    "env-file": Target(lambda data: read_env_file(saved("x.env", data), {}), [b"export A='b c' # d\nE=\"f\"\nG\n"]),
    "catalogue": Target(
        lambda data: catalogue.search(["a"], catalogue.load([saved("x.json", data)], ())),
        [json.dumps(_CATALOGUE).encode()],
        with_other_values,
    ),
    "logins": Target(
        lambda data: (parsed := from_authfile(saved("x.json", data), "a.io", "b", os.environ)) and parsed.encoded,
        [json.dumps(_AUTHS).encode()],
        with_other_values,
    ),
    "mirrors": Target(
        registries_conf, [b'[[registry]]\nprefix = "*.io"\nlocation = "b.io/c"\n[[registry.mirror]]\nlocation = "d:5"']
    ),
    "dockerfile": Target(dockerfile, [text.encode() for text in (PASTED, *DOCKERFILES.values())]),
    "definition": Target(definition, [DEFINITION.encode()]),
    "conda": Target(lambda data: read_environment(find_recipe(str(saved("x.yml", data)))), [ENVIRONMENT.encode()]),
    "profile": Target(lambda data: read_profile(str(saved("x.toml", data)), os.environ), [PROFILE.encode()]),
    "definition-arguments": Target(definition, [SOLVER.replace("project", "{a,b}/*").encode()]),
    "conda-lock": Target(conda_lock, [CONDA_LOCK.encode(), EXPLICIT.encode()]),
    "conda-pip": Target(
        conda_pip, [b"-e .[a] --no-deps\n--editable=sub\n-e git+x:a#egg=b&c=d\n-r more.txt\n-f ./sub\n"]
    ),
}
