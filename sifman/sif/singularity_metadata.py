"""Singularity metadata: what the runtime expects in an image beside its own files.

That is some mount points, and the scripts and labels in /.singularity.d. From version 3.6 the runtime reads the env
scripts with a shell interpreter of its own, so they are plain POSIX.
"""

from __future__ import annotations

import json
import re
import shlex
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from sifman.base.log import logger
from sifman.base.oci import ImageConfig, OciImage
from sifman.base.text import excerpt
from sifman.sif import sif_format
from sifman.sif.listing import Entry, EntryType
from sifman.sif.sif_format import SifObject
from sifman.sif.tree import Tree

_METADATA_FOLDER = ".singularity.d"
_IMAGE_ENV_SCRIPT = f"{_METADATA_FOLDER}/env/10-docker2singularity.sh"
_MOUNT_POINTS = ("dev", "proc", "sys", "etc", "home", "root", "tmp", "var/tmp", f"{_METADATA_FOLDER}/libs")
_LINKS = {
    "singularity": f"{_METADATA_FOLDER}/runscript",
    "environment": f"{_METADATA_FOLDER}/env/90-environment.sh",
    **{f".{name}": f"{_METADATA_FOLDER}/actions/{name}" for name in ("run", "exec", "shell", "test")},
}
_SHEBANG = "#!/bin/sh\n"
# A definition file's sections are appended to these, so an image that has its own keeps them.
_PLACEHOLDERS = ("env/01-base.sh", "env/90-environment.sh", "startscript")
# The runtimes' shell interpreter refuses to assign these, and then stops reading the script.
_READ_ONLY_VARIABLES = {"UID", "EUID", "GID"}
_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_NUL_OR_SURROGATE = re.compile("[\0\ud800-\udfff]")

_ENV_SCRIPTS = {
    "95-apps.sh": """\
if [ -n "${SINGULARITY_APPNAME:-}" ]; then
    export SCIF_APPS=/scif/apps SCIF_DATA=/scif/data SINGULARITY_APPNAME
    if [ ! -d "$SCIF_APPS/$SINGULARITY_APPNAME" ]; then
        echo "This image has no app named $SINGULARITY_APPNAME" >&2
        exit 1
    fi
    export PATH="$SCIF_APPS/$SINGULARITY_APPNAME/bin:$SCIF_APPS/$SINGULARITY_APPNAME:$PATH"
    export LD_LIBRARY_PATH="$SCIF_APPS/$SINGULARITY_APPNAME/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
    for sifman_script in "$SCIF_APPS/$SINGULARITY_APPNAME"/scif/env/*.sh; do
        if [ -f "$sifman_script" ]; then . "$sifman_script"; fi
    done
    unset sifman_script
fi
""",
    # The runtime applies --env straight after a script of this name, and --nv mounts into this folder.
    "99-base.sh": """\
export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/.singularity.d/libs"
export PS1='Singularity> '
""",
    "99-runtimevars.sh": """\
PATH="${SING_USER_DEFINED_PREPEND_PATH:+$SING_USER_DEFINED_PREPEND_PATH:}$PATH"
PATH="$PATH${SING_USER_DEFINED_APPEND_PATH:+:$SING_USER_DEFINED_APPEND_PATH}"
export PATH="${SING_USER_DEFINED_PATH:-$PATH}"
unset SING_USER_DEFINED_PREPEND_PATH SING_USER_DEFINED_APPEND_PATH SING_USER_DEFINED_PATH
""",
}

# Singularity 3.5 and older start the action scripts; later versions have their own.
_LOAD_ENV = """\
for sifman_script in /.singularity.d/env/*.sh; do
    if [ -f "$sifman_script" ]; then . "$sifman_script"; fi
done
unset sifman_script
"""
_ACTIONS = {
    "exec": 'exec "$@"\n',
    "run": 'exec /.singularity.d/runscript "$@"\n',
    "shell": 'if [ -x /bin/bash ]; then exec /bin/bash --norc "$@"; fi\nexec /bin/sh "$@"\n',
    "start": 'exec /.singularity.d/startscript "$@"\n',
    "test": 'if [ -x /.singularity.d/test ]; then exec /.singularity.d/test "$@"; fi\n',
}


@dataclass(frozen=True)
class SingularityMetadata:
    """The metadata of one image. Its texts stand both in the file system and in the SIF's objects."""

    definition: str
    labels: Mapping[str, str]
    env_script: str
    runscript: str
    image: OciImage

    @classmethod
    def of(cls, image: OciImage) -> SingularityMetadata:
        """Return the metadata that follows from an image's configuration and origin."""
        labels = {
            **image.config.labels,
            "org.label-schema.schema-version": "1.0",
            "org.label-schema.build-arch": image.platform.architecture,
            "org.label-schema.build-date": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(image.created)),
            "org.label-schema.usage.singularity.deffile.bootstrap": "docker",
            "org.label-schema.usage.singularity.deffile.from": image.origin,
            "org.opencontainers.image.base.name": image.origin.partition("@")[0],
            "org.opencontainers.image.base.digest": image.digest,
        }
        return cls(
            definition=f"bootstrap: docker\nfrom: {image.origin}\n",
            labels=labels,
            env_script=_env_script(image.config.env),
            runscript=runscript(image.config),
            image=image,
        )

    def entries(self, tree: Tree) -> Iterator[tuple[Entry, bytes]]:
        """Yield the entries that must be added to this tree as its last layer, each with its content."""
        mtime = self.image.created
        for path in _MOUNT_POINTS:
            if not tree.find(path.encode()):
                yield Entry(path=path.encode(), kind=EntryType.FOLDER, mode=0o755, mtime=mtime), b""
        for path, target in _LINKS.items():
            existing = tree.find(path.encode())
            if not existing or existing.entry.kind is EntryType.SYMLINK:
                link = Entry(
                    path=path.encode(), kind=EntryType.SYMLINK, mode=0o777, mtime=mtime, target=target.encode()
                )
                yield link, b""
        for files, mode in ((self._scripts(tree), 0o755), (self._plain_files(), 0o644)):
            for path, text in files.items():
                data = text.encode()
                yield Entry(path=path.encode(), kind=EntryType.FILE, mode=mode, mtime=mtime, size=len(data)), data

    def _scripts(self, tree: Tree) -> dict[str, str]:
        """Return the text of each script, keyed by its path."""
        scripts = {_IMAGE_ENV_SCRIPT: self.env_script, f"{_METADATA_FOLDER}/runscript": self.runscript}
        for name, text in _ENV_SCRIPTS.items():
            scripts[f"{_METADATA_FOLDER}/env/{name}"] = _SHEBANG + text
        for name, text in _ACTIONS.items():
            scripts[f"{_METADATA_FOLDER}/actions/{name}"] = _SHEBANG + _LOAD_ENV + text
        for name in _PLACEHOLDERS:
            path = f"{_METADATA_FOLDER}/{name}"
            if not tree.find(path.encode()):
                scripts[path] = _SHEBANG
        return scripts

    def _plain_files(self) -> dict[str, str]:
        """Return the text of each file that is not a script, keyed by its path."""
        return {
            "etc/hosts": "",
            "etc/resolv.conf": "",
            f"{_METADATA_FOLDER}/Singularity": self.definition,
            f"{_METADATA_FOLDER}/labels.json": json.dumps(self.labels, indent="\t", sort_keys=True),
        }

    def objects(self) -> list[SifObject]:
        """Return the SIF objects that go before the partition."""
        attributes = {
            "labels": self.labels,
            "environment": {f"/{_IMAGE_ENV_SCRIPT}": self.env_script},
            "runscript": self.runscript,
            "deffile": self.definition,
        }
        inspect_json = json.dumps({"data": {"attributes": attributes}, "type": "container"}, sort_keys=True)
        config_json = json.dumps(self.image.config.fields)
        return [
            SifObject(type=sif_format.DEFINITION, name="", content=self.definition.encode()),
            SifObject(type=sif_format.JSON, name="inspect-metadata.json", content=inspect_json.encode()),
            SifObject(type=sif_format.JSON, name=sif_format.OCI_CONFIG, content=config_json.encode()),
        ]


def forced_env_script(env: Mapping[str, str]) -> dict[str, str]:
    """Return a script that sets the variables whatever they held before, keyed by its path in the image.

    It is for an image with env scripts of its own. Its name makes it run after them, and after those of earlier builds.
    """
    return {f"/{_METADATA_FOLDER}/env/92-sifman-{time.time_ns()}.sh": _env_script(env, forced=True)}


def _env_script(env: Mapping[str, str], *, forced: bool = False) -> str:
    """Return a script that exports the variables. Unless it is `forced`, any but PATH keeps a value that it has."""
    lines = [_SHEBANG]
    for name, value in env.items():
        if not _VARIABLE_NAME.fullmatch(name) or name in _READ_ONLY_VARIABLES:
            logger.warning("skipped the image's variable '%s': a shell cannot set that name", excerpt(name))
        elif _NUL_OR_SURROGATE.search(value):
            logger.warning("skipped the image's variable '%s': no environment can hold its value", name)
        elif name == "PATH" or forced:
            lines.append(f"export {name}={_quoted(value)}\n")
        else:
            lines.append(f'if [ -z "${{{name}:-}}" ]; then export {name}={_quoted(value)}; fi\n')
    return "".join(lines)


def _quoted(value: str) -> str:
    # The runtimes' interpreter joins lines at a backslash, and drops a carriage return before a newline,
    # even between single quotes. So each newline gets quotes of its own.
    return "'" + value.replace("'", "'\"'\"'").replace("\n", "''\n''") + "'"


def runscript(config: ImageConfig) -> str:
    """Return a script that treats ENTRYPOINT and CMD as Docker does. Unlike Apptainer's, it evaluates no argument."""
    default_arguments = config.cmd
    if not config.cmd and not config.entrypoint:
        default_arguments = ("/bin/sh",)
    lines = [_SHEBANG]
    if default_arguments:
        lines.append(f'if [ "$#" -eq 0 ]; then set -- {shlex.join(default_arguments)}; fi\n')
    lines.append(" ".join(["exec", *map(shlex.quote, config.entrypoint), '"$@"\n']))
    return "".join(lines)
