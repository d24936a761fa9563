"""What the runtime is told by others than sifman: by --runtime-arg, by its own variables and by its configuration.

The plan must know all this. It cannot count on a home that the runtime will not mount, for example.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from sifman.launch.runtime import Runtime

_LONG_NAMES = {"c": "contain", "C": "containall", "e": "cleanenv", "f": "fakeroot", "H": "home", "u": "userns"}
_LONG_NAMES |= {"n": "net", "w": "writable"}
_NEEDING_OWN_MOUNT = (
    "fakeroot writable unsquash oci net netns-path sharens nvccli fusemount "
    "apply-cgroups blkio-weight cpu-shares cpus cpuset-cpus cpuset-mems memory memory-reservation pids-limit"
)
"""The options that need the image's file, or that do not work in the user namespace of a shared mount."""
_SHORT_FLAGS_WITHOUT_VALUE = "cCefinpuw"
_FALSE_VALUES = ("", "0", "f", "false")


@dataclass(frozen=True)
class RuntimeOptions:
    """What those three sources add up to. Its repr goes to the debug log, so it leaves out the user's own text."""

    words: Sequence[str] = field(repr=False)
    """The flags to put after sifman's own."""
    workdir: str = field(repr=False)
    """Where the runtime's variables say that the program starts, or "" if they do not."""
    mounts_usual_home: bool
    """Whether the runtime would mount home under its own name, so that sifman may say which folder that is."""
    mounts_tmp: bool
    """Whether the runtime mounts the node's /tmp and /var/tmp."""
    mounts_dev: bool
    """Whether the container gets all of the node's /dev."""
    is_contained: bool
    """Whether the node's folders are to be kept out."""
    cleans_environment: bool
    """Whether the runtime passes on only the variables that it is told to set."""
    allows_binds: bool
    """Whether the site lets users choose binds."""
    wants_user_namespace: bool
    wants_oci_mode: bool
    needs_own_mount: str | None
    """The name of an option that rules out a shared mount, if there is one."""


def read_runtime_options(runtime: Runtime, runtime_args: Sequence[str], environ: Mapping[str, str]) -> RuntimeOptions:
    """Return the options that the runtime will work with. A variable or a directive counts as its flag does."""
    words = [word for argument in runtime_args for word in _split_argument(argument)]
    if unmounted := runtime.variable("NO_MOUNT", environ):  # sifman gives that flag itself, which would outrank it
        words += ["--no-mount", unmounted]
    flags = _parse_flags(words)

    def is_any_on(*names: str) -> bool:
        values = (flags.get(name, runtime.variable(name.upper().replace("-", "_"), environ)) for name in names)
        return any(value.lower() not in _FALSE_VALUES for value in values)

    def mounts(name: str) -> bool:
        return runtime.directive(f"mount {name}") != "no" and name not in flags.get("no-mount", "").split(",")

    is_contained = is_any_on("contain", "containall", "compat")
    return RuntimeOptions(
        words=words,
        workdir=runtime.variable("PWD", environ) or runtime.variable("CWD", environ),
        mounts_usual_home=mounts("home") and not is_any_on("home", "no-home", "fakeroot"),
        mounts_tmp=mounts("tmp"),
        mounts_dev=mounts("dev") and runtime.directive("mount dev") != "minimal" and not is_contained,
        is_contained=is_contained,
        cleans_environment=is_any_on("cleanenv", "containall", "compat"),
        allows_binds=runtime.directive("user bind control") != "no",
        wants_user_namespace=is_any_on("userns"),
        wants_oci_mode=is_any_on("oci"),
        needs_own_mount=next(filter(is_any_on, _NEEDING_OWN_MOUNT.split()), None),
    )


def _split_argument(argument: str) -> list[str]:
    """Return the words of one --runtime-arg: '--overlay my file.img' is a flag and its one value."""
    match = re.fullmatch(r"(-[\w-]+)\s+(.+)", argument, re.DOTALL)
    return [match[1], match[2]] if match else [argument]


def _parse_flags(words: Sequence[str]) -> dict[str, str]:
    """Return the flags by their long names. A bare one is "true", and the values of --no-mount are joined."""
    flags: dict[str, str] = {}
    for word, following in zip(words, [*words[1:], ""]):
        name, equals, value = word.partition("=")
        if name == "--no-mount":
            flags["no-mount"] = f"{flags.get('no-mount', '')},{value if equals else following}"
        elif name.startswith("--"):
            flags[name.removeprefix("--")] = value if equals else "true"
        elif letters := re.match(f"-([{_SHORT_FLAGS_WITHOUT_VALUE}]*H?)", name):
            flags |= {_LONG_NAMES[letter]: "true" for letter in letters[1] if letter in _LONG_NAMES}
    return flags
