"""What the runtime has been told past sifman: by --runtime-arg, by its own variables and by its configuration file.

The plan must know. It cannot count on a home that the runtime will not mount, for example.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sifman.launch.runtime import Runtime

_SHORT = {"c": "contain", "C": "containall", "e": "cleanenv", "f": "fakeroot", "H": "home", "u": "userns"}
_SHORT_WITHOUT_VALUE = "cCefinpuw"
_FALSE = ("", "0", "f", "false")


@dataclass(frozen=True)
class RuntimeOptions:
    words: Sequence[str]
    """Flags to put after sifman's own."""
    folder: str
    """Where the runtime's variables say that the program starts, if they do."""
    leaves_home_to_us: bool
    """Whether the runtime would mount home under its own name, so that sifman may say which folder that is."""
    mounts_tmp: bool
    is_contained: bool
    """Whether the node's folders are to be kept out."""
    cleans_environment: bool
    allows_binds: bool
    wants_user_namespace: bool
    wants_oci_mode: bool


def read_runtime_options(runtime: Runtime, runtime_args: Sequence[str], environ: Mapping[str, str]) -> RuntimeOptions:
    """Return what the three sources add up to. A variable or a directive counts as its flag does."""
    words = [word for argument in runtime_args for word in _words(argument)]
    if unmounted := runtime.variable("NO_MOUNT", environ):  # sifman gives that flag itself, which would outrank it
        words += ["--no-mount", unmounted]
    flags = _flags(words)

    def is_on(*names: str) -> bool:
        values = (flags.get(name, runtime.variable(name.upper().replace("-", "_"), environ)) for name in names)
        return any(value.lower() not in _FALSE for value in values)

    def mounts(what: str) -> bool:
        return runtime.directive(f"mount {what}") != "no" and what not in flags.get("no-mount", "").split(",")

    return RuntimeOptions(
        words=words,
        folder=runtime.variable("PWD", environ) or runtime.variable("CWD", environ),
        leaves_home_to_us=mounts("home") and not is_on("home", "no-home", "fakeroot"),
        mounts_tmp=mounts("tmp"),
        is_contained=is_on("contain", "containall", "compat"),
        cleans_environment=is_on("cleanenv", "containall", "compat"),
        allows_binds=runtime.directive("user bind control") != "no",
        wants_user_namespace=is_on("userns"),
        wants_oci_mode=is_on("oci"),
    )


def _words(argument: str) -> list[str]:
    """Return the words of one --runtime-arg: '--overlay my file.img' is a flag and its one value."""
    found = re.fullmatch(r"(-[\w-]+)\s+(.+)", argument, re.DOTALL)
    return [found[1], found[2]] if found else [argument]


def _flags(words: Sequence[str]) -> dict[str, str]:
    """Return the flags by their long names. A bare one is "true", and the values of --no-mount are joined."""
    flags: dict[str, str] = {}
    for word, following in zip(words, [*words[1:], ""]):
        name, equals, value = word.partition("=")
        if name == "--no-mount":
            flags["no-mount"] = f"{flags.get('no-mount', '')},{value if equals else following}"
        elif name.startswith("--"):
            flags[name[2:]] = value if equals else "true"
        elif letters := re.match(f"-([{_SHORT_WITHOUT_VALUE}]*H?)", name):
            flags |= {_SHORT[letter]: "true" for letter in letters[1] if letter in _SHORT}
    return flags
