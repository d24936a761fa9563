"""What foreign flags mean in sifman's own words. Each function is a `Meaning`, or returns one."""

from __future__ import annotations

import csv
import os
import re
from collections.abc import Sequence

from sifman.base.platform import host_platform, parse_platform
from sifman.base.process_id import user_name
from sifman.base.text import format_count
from sifman.cli.foreign.flags import Given, Meaning
from sifman.gpu.grant import NO_DEVICES, VISIBLE_DEVICES, is_granted, scheduler_of
from sifman.launch.variables import VARIABLE_NAME

_SHARED_NETWORK = "the container uses the node's own network"
_POINTLESS_VOLUME_OPTIONS = ("", "rw", "z", "Z", "cached", "delegated", "consistent", "rprivate", "rslave", "slave")
"""These concern SELinux's labels, Docker Desktop's file sharing, or what the runtime does anyway."""


# Meanings that fit many flags.


def nothing(given: Given) -> list[str]:
    """Return no words, for a flag that has nothing to do here."""
    return []


def to_runtime(given: Given) -> list[str]:
    """Return the words that hand a flag on to the runtime."""
    return [f"--runtime-arg={given.flag.name}={given.value}" if given.has_value else f"--runtime-arg={given.flag.name}"]


def same_as(own_flag: str) -> Meaning:
    """Return the meaning of a flag that is another spelling of one of sifman's."""
    return lambda given: [own_flag, given.value] if given.flag.takes_value else [own_flag]


def refused(reason: str, hint: str, *, unless: str | None = None) -> Meaning:
    """Return the meaning of a flag that cannot be honoured. A value that matches `unless` has nothing to do."""

    def refuse(given: Given) -> list[str]:
        if unless and re.fullmatch(unless, given.value, re.IGNORECASE):
            return []
        raise given.refusal(reason, hint)

    return refuse


# GPUs.


def all_gpus(given: Given) -> list[str]:
    """Return `--gpu`, except in a job that was granted none. There it would take the GPUs of other jobs."""
    return [] if scheduler_of(os.environ) and not is_granted(os.environ) else ["--gpu"]


def chosen_gpus(given: Given) -> list[str]:
    """Return the words for Docker's `all`, a count, or `device=0,1`. The start refuses a GPU that is not the job's."""
    wish = re.sub(r'"|,?\b(capabilities=[a-z",]*(?![a-z]*=)|driver=nvidia)', "", given.value).strip(",")
    wish = wish.removeprefix("count=")
    if wish in ("all", "-1", "device=all"):
        return all_gpus(given)
    if re.fullmatch(r"device=[\w/-]+(,[\w/-]+)*", wish):
        return _only_devices(given, wish.removeprefix("device="))
    if not re.fullmatch("[0-9]{1,3}", wish):
        raise given.refusal("this is no choice of GPUs", "--gpus all, --gpus 2 or --gpus device=0,1")
    count, listed = int(wish), os.environ.get(VISIBLE_DEVICES)
    if not count:
        return ["--no-gpu"]
    if listed is None:
        return _only_devices(given, ",".join(map(str, range(count))))
    devices = [] if listed in NO_DEVICES else listed.split(",")
    if len(devices) < count:
        raise given.refusal(f"{VISIBLE_DEVICES} leaves you {format_count(len(devices), 'GPU')}", "--gpus all")
    return _only_devices(given, ",".join(devices[:count]))


def docker_runtime(given: Given) -> list[str]:
    """Return the words for `--runtime nvidia`, which is how Docker gave GPUs before it had `--gpus`."""
    if given.value != "nvidia":
        raise given.refusal("containers are started by Apptainer or Singularity", "leave it out")
    return all_gpus(given)


def device(given: Given) -> list[str]:
    """Return the words for `--device`. A container has all of the node's /dev, and Podman names GPUs this way."""
    if gpus := re.fullmatch(r"(?:nvidia|amd)\.com/gpu=([\w-]+)", given.value):
        return all_gpus(given) if gpus[1] == "all" else _only_devices(given, gpus[1])
    if not re.fullmatch(r"(/dev/[^:]+)(:\1)?(:rwm?)?", given.value):
        raise given.refusal("the container has the node's devices, under their own names", "--bind SRC:DST")
    return []


def _only_devices(given: Given, devices: str) -> list[str]:
    return [*all_gpus(given), "--env", f"{VISIBLE_DEVICES}={devices}"]


# Files.


def volume(given: Given) -> list[str]:
    """Return the bind for Docker's `-v SRC:DST[:OPTIONS]`."""
    source, destination, options = split_volume(given)
    unknown = [option for option in options if option not in (*_POINTLESS_VOLUME_OPTIONS, "ro")]
    if unknown:
        raise given.refusal(f"a bind has no option {unknown[0]}", "ro, or none")
    return _bind(source, destination, is_read_only="ro" in options)


def split_volume(given: Given) -> tuple[str, str, list[str]]:
    """Return the source, the destination and the options of a `-v` that names a path of the host."""
    match = re.fullmatch(r"(.+?):(/[^:]*)(?::([^:/]*))?", given.value, re.DOTALL)
    if not match:
        raise given.refusal("there are no volumes here, only folders of the host", "-v /a/folder:/where/inside")
    source, destination, options = match.groups("")
    if not source.startswith(("/", ".", "~")):
        raise given.refusal("there are no named volumes here", f"-v ./{source}:{destination}, for a folder")
    return os.path.expanduser(source), destination, options.split(",")


def mount(given: Given) -> list[str]:
    """Return the bind for `--mount type=bind,source=SRC,target=DST`, which Apptainer and Docker spell alike."""
    fields = {name.lower(): value for name, _, value in (field.partition("=") for field in _fields_of(given))}
    source = fields.get("source") or fields.get("src")
    destination = fields.get("target") or fields.get("destination") or fields.get("dst")
    if fields.get("type", "bind") != "bind" or not source or not destination:
        raise given.refusal("only a path of the host can be mounted", "--mount type=bind,source=SRC,target=DST")
    if "image-src" in fields or "id" in fields:  # a folder inside an image file
        return to_runtime(given)
    is_read_only = fields.get("readonly", fields.get("ro", "false")).lower() not in ("false", "0")
    return _bind(source, destination, is_read_only=is_read_only)


def docker_workdir(given: Given) -> list[str]:
    """Return `--workdir` for Docker's `-w`. Apptainer's `-w` has no value, so its image would end up here."""
    if not given.value.startswith("/"):
        raise given.refusal("Docker's -w takes an absolute path", "sifman exec, if you mean Apptainer's -w")
    return ["--workdir", given.value]


def _bind(source: str, destination: str, *, is_read_only: bool) -> list[str]:
    return ["--bind", f"{source}:{destination}:{'ro' if is_read_only else 'rw'}"]


def _fields_of(given: Given) -> list[str]:
    """Return the fields of a value that is a line of CSV."""
    try:
        return next(csv.reader([given.value]), [])
    except csv.Error as error:
        raise given.refusal("this is no list with commas", "double quotes around a field") from error


# Variables.


def docker_variable(given: Given) -> list[str]:
    """Return `--env` for Docker's `-e`, which passes over a name that is not set."""
    name, equals, value = given.value.partition("=")
    if not equals and not VARIABLE_NAME.fullmatch(name):
        raise given.refusal("Docker's -e takes NAME=VALUE", "--cleanenv, if you mean Apptainer's -e")
    if not equals and name not in os.environ:
        return []
    if name == "NVIDIA_VISIBLE_DEVICES" and value not in ("", "all"):  # only Docker's runtime would heed it
        return ["--no-gpu"] if value in NO_DEVICES else _only_devices(given, value)
    return ["--env", given.value]


def apptainer_variables(given: Given) -> list[str]:
    """Return an `--env` for each variable in Apptainer's, which takes a list such as A=1,B=2."""
    assignments: Sequence[str] = [given.value]
    if given.value.count("=") > 1 and all("=" in field for field in _fields_of(given)):
        assignments = _fields_of(given)
    return [word for assignment in assignments for word in ("--env", assignment)]


# The network, the user and the platform.


def published_port(given: Given) -> list[str]:
    """Return no words for a port that keeps its number, and refuse any other."""
    inner_port = given.value.rpartition(":")[2].partition("/")[0]
    if re.fullmatch(r"(0\.0\.0\.0:)?([0-9-]+):\2(/(tcp|udp))?", given.value):
        return []
    raise given.refusal(
        f"{_SHARED_NETWORK}, so a port cannot be moved or fenced off",
        f"leave it out and connect to port {inner_port}, or tell the program where to listen",
    )


def network(given: Given) -> list[str]:
    """Return the words for Docker's `--network`, which can be the node's or none."""
    if given.value == "none":
        return ["--runtime-arg=--net", "--runtime-arg=--network=none"]
    if given.value != "host":
        raise given.refusal(_SHARED_NETWORK, "leave it out; or sifman exec, if you mean Apptainer's flag")
    return []


def user(given: Given) -> list[str]:
    """Return no words for the user's own name or id, and refuse any other."""
    name, _, group = given.value.partition(":")
    is_foreign_group = group.isdecimal() and group not in map(str, (os.getgid(), *os.getgroups()))
    if name not in (str(os.getuid()), user_name()) or is_foreign_group:
        raise given.refusal("in a container you are yourself", "leave it out; or --fakeroot, to seem to be root")
    return []


def own_platform(given: Given) -> list[str]:
    """Return no words for this machine's platform, and refuse any other."""
    if parse_platform(given.value).architecture != host_platform().architecture:
        raise given.refusal(f"this machine is {host_platform()}", "leave it out, or use a node of that kind")
    return []


def architecture(given: Given) -> list[str]:
    """Return `--platform` for Apptainer's `--arch`."""
    return ["--platform", f"linux/{given.value}"]
