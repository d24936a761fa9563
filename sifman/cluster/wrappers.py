"""The text of a wrapper: a script that starts a command in an image. `sifman/cli/wrapper.py` is what it calls."""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from sifman.base.errors import SifmanError
from sifman.base.folders import WRAPPERS
from sifman.base.log import ignoring
from sifman.base.text import printable
from sifman.cluster.interpreter import Interpreter
from sifman.images.local import LocalImage
from sifman.images.session import Session
from sifman.launch.discovery import find_runtime
from sifman.launch.request import WrapperDefaults

_FORMAT = 1
_SCRIPT = """\
#!/bin/sh
# {about}
case ${{APPTAINER_CONTAINER:-${{SINGULARITY_CONTAINER:-}}}} in {own_container})
    # Called inside its own container. No wrapper may stay on PATH, or this one would find itself.
    sifman_folders=$PATH PATH= IFS=:
    set -f
    for sifman_folder in $sifman_folders; do
        case $sifman_folder in */{wrappers}/*/bin) ;; *) PATH=${{PATH:+$PATH:}}$sifman_folder ;; esac
    done
    exec {inside}"$@" ;;
?*)
    if ! {trial} >/dev/null 2>&1; then
        printf 'sifman: %s belongs to another image, and cannot be started from inside the container %s\\n' \\
            "${{0##*/}}" "${{APPTAINER_CONTAINER:-$SINGULARITY_CONTAINER}}" >&2
        echo "try: call it outside the container, or use one image that has both programs" >&2
        exit 125
    fi
esac
exec {start} \\
    {spec} \\
    {command}"$@"
"""


@dataclass(frozen=True)
class WrapperTemplate:
    """What all the wrappers of one module or kernel have in common."""

    image: LocalImage
    defaults: WrapperDefaults
    interpreter: Interpreter
    session: Session
    follows_project: bool = False
    """Whether an environment is started as its project has it at each start, and not as it is now."""
    module: str | None = None
    """The module's name, for the site's record of usage. A kernel has none."""
    pinned: str | None = None
    """The reference by which to start the image, if that is not its own `pinned_reference`."""
    other_platforms: Sequence[LocalImage] = ()
    """The images to which that reference leads on other kinds of node."""

    def for_command(self, command: str, *arguments: str) -> str:
        """Return a wrapper that passes these arguments, and then its own, to one command in the image."""
        return self._script(command, [command, *arguments], is_shell=False)

    def for_any_command(self) -> str:
        """Return a wrapper whose arguments are the whole command."""
        return self._script("a command", [], is_shell=False)

    def for_shell(self) -> str:
        """Return a wrapper that opens a shell in the image."""
        return self._script("a shell", [], is_shell=True)

    def _script(self, description: str, command: Sequence[str], *, is_shell: bool) -> str:
        containers = [image.container for image in (self.image, *self.other_platforms)]
        return _SCRIPT.format(
            about=printable(f"Starts {description} in {self.image.name}"),
            own_container=" | ".join(f"*{it.key}* | {shlex.quote(str(it.path))}" for it in containers),
            wrappers=WRAPPERS,
            inside=_leading_words(["/bin/sh"] if is_shell else command),
            trial=shlex.join(self.interpreter.running("import click, sifman")),
            start=shlex.join(self.interpreter.calling("sifman.cli.wrapper")),
            spec=shlex.quote(self._spec(is_shell=is_shell)),
            command=_leading_words(command),
        )

    def _spec(self, *, is_shell: bool) -> str:
        """Return the JSON that the wrapper hands to sifman. Every later release must be able to read it."""
        image, defaults = self.pinned or self.image.pinned_reference, self.image.defaults.under(self.defaults)
        if self.follows_project and self.image.environment:
            image, defaults = self.image.environment.qualified_name, self.defaults
        spec = {"format": _FORMAT, "image": image, "shell": is_shell, **asdict(defaults)}
        if self.module:
            spec["module"] = self.module
        if defaults.presets and (site_config := self.session.environ.get("SIFMAN_SITE_CONFIG")):
            spec["site_config"] = os.path.abspath(site_config)
        for key, stored in zip(("store", "layer_store"), self.image.stored_files):
            spec[key] = str(stored.store.root)
        with ignoring(SifmanError):  # a login node may have no runtime
            spec["runtime"] = find_runtime(self.session.settings, self.session.environ).program
        return json.dumps(spec)


def require_same_project(environment: LocalImage, earlier_image: str, subject: str) -> None:
    """Refuse to replace another project's module or kernel, which has the same name because its folder has."""
    if environment.name != earlier_image:
        raise SifmanError(
            f"{subject} is there already, for {earlier_image}",
            "--name, with another name; or with that one, to replace it",
            code="ambiguous-name",
        )


def _leading_words(words: Sequence[str]) -> str:
    """Return the words quoted for the shell, each with a space after it."""
    return "".join(f"{shlex.quote(word)} " for word in words)
