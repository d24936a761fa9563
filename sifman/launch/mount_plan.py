"""What a container sees of the node's files: home, the working directory, and every bind with its reason."""

from __future__ import annotations

import os
import pwd
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sifman._launcher.paths import is_within
from sifman.base.errors import SifmanError
from sifman.base.folders import current_folder
from sifman.base.log import logger
from sifman.base.text import is_utf8
from sifman.launch.bind_requests import (
    BindRequest,
    requests_from_arguments,
    requests_from_links,
    requests_from_variables,
)
from sifman.launch.binds import Bind, bind_flags, can_express, parse_bind
from sifman.launch.container_image import ContainerImage
from sifman.launch.host import Host
from sifman.launch.mounts import MountPlanner
from sifman.launch.runtime import Runtime
from sifman.launch.runtime_options import RuntimeOptions

_OWN_FOLDER = "/.sifman"
"""Holds, inside the container, what cannot be mounted under its own name."""
_CERTIFICATE_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "PIP_CERT",
    "GIT_SSL_CAINFO",
    "AWS_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "SSL_CERT_DIR",
)


@dataclass(frozen=True)
class MountInputs:
    """All that the binds of one start depend on."""

    image: ContainerImage
    host: Host
    runtime: Runtime
    runtime_options: RuntimeOptions
    environ: Mapping[str, str] = field(repr=False)
    arguments: Sequence[str] = field(repr=False)
    """Words that may name paths: mostly those of the command."""
    explicit_binds: Sequence[Bind]
    """The binds that the user has asked for."""
    site_mounts: Sequence[Path] | None
    """The setting of that name. None stands for every network file system."""
    user_packages: Path
    """The folder in which `pip install --user` puts this image's packages."""
    requests: Sequence[BindRequest] = ()
    """More paths that should work, even if the node's other folders are kept out."""
    workdir: str | None = None
    """Where the program starts, if the user has chosen another folder than the working directory."""


@dataclass
class MountPlan:
    """The binds of one start, the runtime's flags for them, and what had to be left out."""

    flags: list[str] = field(default_factory=list)
    workdir: str = "/"
    """Where the program starts."""
    binds: list[Bind] = field(default_factory=list)
    """Every bind, including those that the runtime makes without a flag."""
    skipped: dict[str, str] = field(default_factory=dict)
    """The paths that stay unmounted, each with the reason."""
    certificates: dict[str, str | None] = field(default_factory=dict)
    """The variables whose certificate file has another path inside, with that path. None if it is not there at all."""
    notes: list[str] = field(default_factory=list)
    """What the user should be told."""


def working_directory(environ: Mapping[str, str]) -> str:
    """Return the working directory under the name that the user's shell has for it, which may go through links."""
    real = str(current_folder())
    logical = environ.get("PWD", "")
    is_usable = os.path.isabs(logical) and logical == os.path.normpath(logical)
    return logical if is_usable and os.path.realpath(logical) == real else real


def plan_mounts(inputs: MountInputs) -> MountPlan:
    """Return what to mount, so that the paths that the program is likely to use work inside as they do outside."""
    return _MountPlanBuilder(inputs).build()


class _MountPlanBuilder:
    """Fills in one MountPlan. It gathers the paths that should work, and MountPlanner chooses the binds for them."""

    def __init__(self, inputs: MountInputs) -> None:
        self._inputs = inputs
        self._host = inputs.host
        self._options = inputs.runtime_options
        self._plan = MountPlan()
        self._planner = MountPlanner(inputs.host, inputs.image, inputs.runtime, may_mount=self._options.allows_binds)
        self._mounted_home: str | None = None

    def build(self) -> MountPlan:
        """Return the finished plan."""
        site_requests, site_binds = self._site_mounts()
        explicit_binds = self._add_explicit_binds([*site_binds, *self._inputs.explicit_binds])

        workdir = working_directory(self._inputs.environ)
        requests = [
            *site_requests,
            *self._inputs.requests,
            BindRequest(workdir, "the working directory"),
            BindRequest(os.getcwd(), "the working directory"),
        ]
        if self._inputs.workdir:
            requests.append(BindRequest(self._inputs.workdir, "the folder in which the program starts"))
        if not self._options.is_contained:
            self._add_temporary_folders()
            requests += self._add_home()
            requests += self._requests_of_program(self._inputs.workdir or workdir)
        self._planner.grant(requests)
        if self._inputs.site_mounts:
            self._note_refusals(site_requests)

        renamed_binds = [] if self._inputs.workdir else self._choose_workdir(workdir)
        renamed_binds += self._bind_certificates()
        self._add_flags([*self._planner.inferred, *explicit_binds, *renamed_binds])
        self._record_skipped_paths()
        return self._plan

    def _site_mounts(self) -> tuple[list[BindRequest], list[Bind]]:
        """Return the site's folders that keep their names inside, and its entries of the form SRC:DST[:ro]."""
        host = self._host
        if self._options.is_contained:
            return [], []
        if self._inputs.site_mounts is None:
            mount_points = host.data_file_systems()
            logger.debug("the node's network file systems and autofs roots: %s", ", ".join(mount_points) or "none")
            host.probe(mount_points)
            return [BindRequest(mount_point, "a data file system") for mount_point in mount_points], []

        entries, reason = list(map(str, self._inputs.site_mounts)), "in the setting site_mounts"
        host.probe([*entries, *(entry.partition(":")[0] for entry in entries)])
        requests, binds = [], []
        for entry in entries:
            source = entry.partition(":")[0]
            if host.resolve(entry):
                requests.append(BindRequest(entry, reason))
            elif host.resolve(source):
                try:
                    binds += parse_bind(entry, reason)
                except SifmanError as error:  # a site's slip must not stop every job
                    self._plan.notes.append(str(error))
            elif not any(is_within(source, mount_point) for mount_point in host.unresponsive):
                self._plan.notes.append(f"{source} ({reason}) is not mounted: this node has no such path")
        return requests, binds

    def _add_explicit_binds(self, binds: Sequence[Bind]) -> list[Bind]:
        """Tell the planner of the binds that were asked for, and return them. Of two at one place, the later counts."""
        binds = list({bind.destination: bind for bind in binds}.values())
        for bind in binds:
            if self._options.allows_binds:
                self._planner.add_fixed(bind)
            if hidden := self._planner.hidden_by(bind.destination):
                self._plan.notes.append(f"the mount at {bind.destination} ({bind.reason}) hides {hidden}")
        return binds

    def _add_runtime_bind(self, path: str, reason: str) -> None:
        """Record a folder that the runtime mounts by itself, without a `--bind`."""
        bind = Bind(source=path, destination=path, reason=reason)
        self._plan.binds.append(bind)
        self._planner.add_fixed(bind)

    def _add_temporary_folders(self) -> None:
        if self._options.mounts_tmp:
            for path in ("/tmp", "/var/tmp"):
                self._add_runtime_bind(path, "the runtime mounts it")

    def _add_home(self) -> list[BindRequest]:
        """Tell the runtime which home to mount, if any, and return the requests that make it work under both names."""
        if not self._options.mounts_usual_home:
            return []
        account_home, home_variable = _account_home(), self._inputs.environ.get("HOME", "")
        follows_variable = self._options.allows_binds and os.path.isabs(home_variable)
        home = os.path.normpath(home_variable) if follows_variable else account_home
        real_home = self._host.resolve(home) if home not in ("", "/") else None
        if not real_home:
            logger.debug("home is not mounted, because '%s' is the root folder, is missing or does not answer", home)
            self._plan.flags.append("--no-home")
            return []
        # Nearly every image has a .bashrc in /root, and a home that cannot be written breaks more than hiding
        # that does. So only software on the image's PATH keeps home out.
        if hidden := self._planner.software_under(home):
            self._plan.flags.append("--no-home")
            self._plan.notes.append(f"{home} is not mounted, because it would hide {hidden}")
            return []
        fits_home_flag = is_utf8(home) and not re.search('[:,"\n]', home)
        if home == account_home or fits_home_flag:
            if home != account_home:
                self._plan.flags += ["--home", home]
            self._add_runtime_bind(home, "home")
            self._mounted_home = home
        return [BindRequest(home, "home"), BindRequest(real_home, "home")]

    def _requests_of_program(self, workdir: str) -> list[BindRequest]:
        return [
            *requests_from_variables(self._inputs.environ),
            BindRequest(str(self._inputs.user_packages.parent), "pip install --user"),
            *requests_from_arguments(self._inputs.arguments, workdir, self._host),
            *requests_from_links(workdir, self._inputs.workdir or "."),
        ]

    def _note_refusals(self, requests: Sequence[BindRequest]) -> None:
        skipped = self._planner.skipped
        for request in requests:
            if request.path in skipped and not self._planner.reaches(request.path):
                self._plan.notes.append(f"{request.path} ({request.reason}) is not mounted: {skipped[request.path]}")

    def _choose_workdir(self, workdir: str) -> list[Bind]:
        """Decide where the program starts. Return the bind that this takes, if the folder needs another name."""
        plan = self._plan
        real_workdir = os.getcwd()
        for name in (workdir, real_workdir):
            if self._planner.reaches(name) and is_utf8(name):
                plan.workdir = name
                return []

        refusal = self._planner.skipped.get(workdir, "the runtime cannot use that name")
        if not self._options.allows_binds:
            plan.workdir = self._mounted_home or "/"
            plan.notes.append(f"the program starts in {plan.workdir}, and not in {workdir}: {refusal}")
            return []
        if not can_express(real_workdir, self._inputs.runtime):
            raise SifmanError(f"cannot start in {workdir}: {refusal}", "cd to another folder", code="unusable-workdir")
        plan.workdir = f"{_OWN_FOLDER}/cwd"
        plan.notes.append(f"{workdir} is mounted as {plan.workdir}, because under its own name {refusal}")
        return [Bind(source=real_workdir, destination=plan.workdir, reason="the working directory")]

    def _bind_certificates(self) -> list[Bind]:
        """Return binds for the certificate files that the user's variables name, and record their paths inside.

        They usually lie in /etc, where the image has files of its own, so they get other names.
        """
        binds_by_file: dict[str, Bind] = {}
        for name in _CERTIFICATE_VARIABLES:
            value = self._inputs.environ.get(name)
            if not value or self._planner.reaches(os.path.abspath(value)):
                continue
            file = self._host.resolve(os.path.abspath(value))
            if file and self._can_bind_file(file):
                bind = Bind(source=file, destination=f"{_OWN_FOLDER}/{name}.pem", reason=f"${name}", options=("ro",))
                self._plan.certificates[name] = binds_by_file.setdefault(file, bind).destination
            else:
                self._plan.certificates[name] = None
        return list(binds_by_file.values())

    def _can_bind_file(self, file: str) -> bool:
        return (
            self._options.allows_binds
            and os.path.isfile(file)
            and os.access(file, os.R_OK)
            and can_express(file, self._inputs.runtime)
        )

    def _add_flags(self, binds: Sequence[Bind]) -> None:
        """Add the binds and their flags to the plan, each folder before the paths below it."""
        runtime = self._inputs.runtime
        if runtime.has_no_mount:  # its own mount of the working directory would hide whatever the image has there
            self._plan.flags += ["--no-mount", "cwd"]
        for bind in sorted(binds, key=lambda bind: bind.destination.split("/")):
            self._plan.flags += bind_flags(bind, runtime)
            self._plan.binds.append(bind)

    def _record_skipped_paths(self) -> None:
        for path, reason in self._planner.skipped.items():
            if not self._planner.reaches(path):
                self._plan.skipped[path] = reason
        for mount_point in self._host.unresponsive:
            self._plan.skipped[mount_point] = "it does not answer"
            self._plan.notes.append(f"{mount_point} does not answer, and is left out")


def _account_home() -> str:
    """Return the home in the account's passwd entry, which the runtime mounts unless told otherwise; or ""."""
    try:
        return os.path.normpath(pwd.getpwuid(os.getuid()).pw_dir)
    except KeyError:
        logger.debug("user %d has no passwd entry on this node", os.getuid())
        return ""
