"""The container's view of the node's files: home, the working directory, and every mount with its reason."""

from __future__ import annotations

import os
import pwd
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.folders import current_folder
from sifman.base.text import is_utf8
from sifman.launch.binds import Bind, bind_flags, can_express, parse_bind
from sifman.launch.container_image import ContainerImage
from sifman.launch.host import Host, within
from sifman.launch.mounts import BindRequest, MountPlanner
from sifman.launch.runtime import Runtime
from sifman.launch.runtime_options import RuntimeOptions

_OWN_FOLDER = "/.sifman"
CACHE_VARIABLES = (
    r"XDG_CACHE_HOME|(HF|TORCH|KERAS|SENTENCE_TRANSFORMERS)_HOME|(HF_\w+|HUGGINGFACE_HUB|TRANSFORMERS)_CACHE"
    r"|\w+_CACHE_DIR|CUDA_CACHE_PATH|TORCH_EXTENSIONS_DIR|TFDS_DATA_DIR|MPLCONFIGDIR"
)
"""Matches the variables that tell libraries where to keep what they download or compile."""
_FOLDER_VARIABLES = re.compile(
    r"\w*(SCRATCH|TMPDIR)\w*|TE?MP|WORK|PROJECT|PBS_JOBFS|SLURM_SUBMIT_DIR|PBS_O_WORKDIR|XDG_RUNTIME_DIR|"
    + CACHE_VARIABLES
)
_RUNTIMES_OWN = ("APPTAINER", "SINGULARITY")
CERTIFICATE_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "PIP_CERT",
    "GIT_SSL_CAINFO",
    "AWS_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "SSL_CERT_DIR",
)
_SCANNED_ENTRIES = 1000
_EMBEDDED_PATH = r"""(?<![^\s=,:;'"(<>\[])/[^\s=,:;'"()<>|&\]/][^\s,:;'"()<>|&\]]*"""


@dataclass
class MountPlan:
    flags: list[str] = field(default_factory=list)
    folder: str = "/"
    """Where the program starts."""
    mounts: list[Bind] = field(default_factory=list)
    """Those of the runtime too, although they need no flag."""
    skipped: dict[str, str] = field(default_factory=dict)
    certificates: dict[str, str | None] = field(default_factory=dict)
    """Variables whose file has another name inside, or is not there at all."""
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class MountInputs:
    arguments: Sequence[str]
    asked: Sequence[Bind]
    site_mounts: Sequence[Path] | None
    user_packages: Path
    runtime_options: RuntimeOptions


def working_directory(environ: Mapping[str, str]) -> str:
    """Under the name that the user's shell has for it."""
    real = str(current_folder())
    logical = environ.get("PWD", "")
    usable = os.path.isabs(logical) and logical == os.path.normpath(logical)
    return logical if usable and os.path.realpath(logical) == real else real


def plan_mounts(
    needs: MountInputs, host: Host, target: ContainerImage, runtime: Runtime, environ: Mapping[str, str]
) -> MountPlan:
    view, told = MountPlan(), needs.runtime_options
    site_wishes, site_binds = ([], []) if told.is_contained else _plan_site(view, needs.site_mounts, host)
    asked = list({mount.destination: mount for mount in (*site_binds, *needs.asked)}.values())
    planner = MountPlanner(host, target, runtime, asked if told.allows_binds else (), may_mount=told.allows_binds)
    for mount in asked:
        if hidden := planner.hidden_by(mount.destination):
            view.notes.append(f"the mount at {mount.destination} ({mount.reason}) hides {hidden}")

    cwd = working_directory(environ)
    wishes = [
        *site_wishes,
        BindRequest(cwd, "the working directory"),
        BindRequest(os.getcwd(), "the working directory"),
    ]
    if not told.is_contained:
        if told.mounts_tmp:
            view.mounts += [Bind(path, path, "the runtime mounts it") for path in ("/tmp", "/var/tmp")]
        if told.leaves_home_to_us:
            wishes += _plan_home(view, host, planner, environ, may_choose=told.allows_binds)
        wishes += _wishes(needs, cwd, host, environ)
    for mount in view.mounts:
        planner.add(mount)
    planner.grant(wishes)
    for wish in site_wishes if needs.site_mounts else ():
        if wish.path in planner.skipped and not planner.reaches(wish.path):
            view.notes.append(f"{wish.path} ({wish.reason}) is not mounted: {planner.skipped[wish.path]}")

    extra = []
    if not planner.reaches(cwd) or not is_utf8(cwd):
        real = os.getcwd()
        why = planner.skipped.get(cwd, "the runtime cannot use that name")
        if planner.reaches(real) and is_utf8(real):
            cwd = real
        elif not told.allows_binds:
            home = next((mount.destination for mount in view.mounts if mount.reason == "home"), "/")
            view.notes.append(f"the program starts in {home}, and not in {cwd}: {why}")
            cwd = home
        elif can_express(real, runtime):
            extra.append(Bind(real, f"{_OWN_FOLDER}/cwd", "the working directory"))
            view.notes.append(f"{cwd} is mounted as {_OWN_FOLDER}/cwd, because under its own name {why}")
            cwd = extra[-1].destination
        else:
            raise SifmanError(f"cannot start in {cwd}: {why}", "cd to another folder", code="unusable-workdir")
    extra += _plan_certificates(view, host, planner, runtime, environ, may_mount=told.allows_binds)

    # The runtime's own mount of the working directory would hide whatever the image has there.
    view.flags += ["--no-mount", "cwd"] if runtime.has_no_mount else []
    mounts = sorted([*planner.inferred, *asked, *extra], key=lambda mount: mount.destination.split("/"))
    view.flags += [flag for mount in mounts for flag in bind_flags(mount, runtime)]
    view.folder = cwd
    view.mounts += mounts
    view.skipped |= {path: why for path, why in planner.skipped.items() if not planner.reaches(path)}
    view.skipped |= dict.fromkeys(host.silent, "it does not answer")
    view.notes += [f"{path} does not answer, and is left out" for path in host.silent]
    return view


def _plan_site(view: MountPlan, site_mounts: Sequence[Path] | None, host: Host) -> tuple[list[BindRequest], list[Bind]]:
    """Return the site's folders that keep their names inside, and its entries of the form SRC:DST[:ro]."""
    if site_mounts is None:
        host.probe(points := host.data_file_systems())
        return [BindRequest(point, "a data file system") for point in points], []
    entries, reason = list(map(str, site_mounts)), "in the setting site_mounts"
    host.probe([*entries, *(entry.partition(":")[0] for entry in entries)])
    wishes, binds = [], []
    for entry in entries:
        source = entry.partition(":")[0]
        if host.resolve(entry):
            wishes.append(BindRequest(entry, reason))
        elif host.resolve(source):
            try:
                binds += parse_bind(entry, reason)
            except SifmanError as error:  # a site's slip must not stop every job
                view.notes.append(str(error))
        elif not any(within(source, point) for point in host.silent):
            view.notes.append(f"{source} ({reason}) is not mounted: this node has no such path")
    return wishes, binds


def _plan_home(
    view: MountPlan, host: Host, planner: MountPlanner, environ: Mapping[str, str], *, may_choose: bool
) -> list[BindRequest]:
    try:
        account = os.path.normpath(pwd.getpwuid(os.getuid()).pw_dir)
    except KeyError:
        account = ""
    home = os.path.normpath(environ["HOME"]) if may_choose and os.path.isabs(environ.get("HOME", "")) else account
    real = host.resolve(home) if home not in ("", "/") else None
    if not real:
        view.flags.append("--no-home")
        return []
    # Nearly every image has a .bashrc in /root, and a home that cannot be written breaks more than hiding
    # that does. So only software on the image's PATH keeps home out.
    if hidden := planner.software_under(home):
        view.flags.append("--no-home")
        view.notes.append(f"{home} is not mounted, because it would hide {hidden}")
        return []
    if home == account or (is_utf8(home) and not re.search('[:,"\n]', home)):
        view.flags += [] if home == account else ["--home", home]
        view.mounts.append(Bind(home, home, "home"))
    return [BindRequest(home, "home"), BindRequest(real, "home")]


def _wishes(needs: MountInputs, cwd: str, host: Host, environ: Mapping[str, str]) -> Iterator[BindRequest]:
    for name, value in sorted(environ.items()):
        if _FOLDER_VARIABLES.fullmatch(name) and not name.startswith(_RUNTIMES_OWN) and os.path.isabs(value):
            yield BindRequest(value, f"${name}")
    yield BindRequest(str(needs.user_packages.parent), "pip install --user")
    for path in dict.fromkeys(path for argument in needs.arguments for path in _paths_in(argument, host)):
        yield BindRequest(
            path if path.startswith("/") else f"{cwd.rstrip('/')}/{path}", "named in the command", may_be_new=True
        )
    for name in host.links_in(".", _SCANNED_ENTRIES):
        yield BindRequest(os.path.join(cwd, name), f"the link {name} in the working directory")


def _paths_in(argument: str, host: Host) -> Iterator[str]:
    """The argument, the value in `--data=/x` or `-I/x`, and absolute paths in a list or a line of code."""
    if "\0" in argument or len(argument) > 100_000:
        return
    pieces = [argument, argument.partition("=")[2], argument[2:] if argument.startswith("-") else ""]
    for found in re.finditer(_EMBEDDED_PATH, argument) if "/" in argument else ():
        # In "/data/my set/in", "/data/my" is no new file, but half the name of a folder that exists.
        longer = found[0] + argument[found.end() :].partition("/")[0]
        if len(longer) >= 4096 or longer == found[0] or not host.resolve(longer):
            pieces.append(found[0])
    yield from (piece for piece in pieces if 0 < len(piece) < 4096)


def _plan_certificates(
    view: MountPlan, host: Host, planner: MountPlanner, runtime: Runtime, environ: Mapping[str, str], *, may_mount: bool
) -> list[Bind]:
    """They usually lie in /etc, where the image has files of its own."""
    mounts: dict[str, Bind] = {}
    for name in CERTIFICATE_VARIABLES:
        value = environ.get(name)
        if not value or planner.reaches(os.path.abspath(value)):
            continue
        real = host.resolve(os.path.abspath(value))
        if may_mount and real and os.path.isfile(real) and os.access(real, os.R_OK) and can_express(real, runtime):
            mount = mounts.setdefault(real, Bind(real, f"{_OWN_FOLDER}/{name}.pem", f"${name}", ("ro",)))
            view.certificates[name] = mount.destination
        else:
            view.certificates[name] = None
    return list(mounts.values())
