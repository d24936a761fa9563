"""What Singularity expects in an image beside the image's own files: mount points and /.singularity.d.

From 3.6 the runtime reads the env scripts with a shell interpreter of its own, so they are plain POSIX.
"""

from __future__ import annotations

import json
import re
import shlex
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from sifman.base.log import logger
from sifman.base.oci import Config, OciImage
from sifman.base.text import excerpt
from sifman.sif import sif_format
from sifman.sif.listing import BLOCK_SIZE, Entry, EntryType
from sifman.sif.tree import Tree

_HOME = ".singularity.d"
_IMAGE_ENV = f"{_HOME}/env/10-docker2singularity.sh"
_FOLDERS = ("dev", "proc", "sys", "etc", "home", "root", "tmp", "var/tmp", f"{_HOME}/libs")
_LINKS = {
    "singularity": f"{_HOME}/runscript",
    "environment": f"{_HOME}/env/90-environment.sh",
    **{f".{name}": f"{_HOME}/actions/{name}" for name in ("run", "exec", "shell", "test")},
}
_SHELL = "#!/bin/sh\n"
# A definition file's sections are appended to these, so an image that has its own keeps them.
_PLACEHOLDERS = ("env/01-base.sh", "env/90-environment.sh", "startscript")
# The runtimes' shell interpreter refuses to assign these, and then stops reading the script.
_READ_ONLY = {"UID", "EUID", "GID"}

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

# Singularity 3.5 and older start these; later versions have their own.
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
    """The texts that stand both in the file system and in the SIF's descriptors."""

    definition: str
    labels: Mapping[str, str]
    environment: str
    runscript: str
    source: OciImage

    @classmethod
    def of(cls, source: OciImage) -> SingularityMetadata:
        labels = {
            **source.config.labels,
            "org.label-schema.schema-version": "1.0",
            "org.label-schema.build-arch": source.platform.architecture,
            "org.label-schema.build-date": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(source.created)),
            "org.label-schema.usage.singularity.deffile.bootstrap": "docker",
            "org.label-schema.usage.singularity.deffile.from": source.origin,
            "org.opencontainers.image.base.name": source.origin.partition("@")[0],
            "org.opencontainers.image.base.digest": source.digest,
        }
        definition = f"bootstrap: docker\nfrom: {source.origin}\n"
        return cls(definition, labels, _env_script(source.config.env), runscript(source.config), source)

    def entries(self, tree: Tree) -> Iterator[tuple[Entry, bytes]]:
        """The last layer: what to add to this tree, with each file's content."""
        created = self.source.created
        for path in _FOLDERS:
            if not tree.find(path.encode()):
                yield Entry(path.encode(), EntryType.FOLDER, 0o755, created), b""
        for path, target in _LINKS.items():
            old = tree.find(path.encode())
            if not old or old.entry.kind is EntryType.SYMLINK:
                yield Entry(path.encode(), EntryType.SYMLINK, 0o777, created, target.encode()), b""

        scripts = {_IMAGE_ENV: self.environment, f"{_HOME}/runscript": self.runscript}
        scripts |= {f"{_HOME}/env/{name}": _SHELL + text for name, text in _ENV_SCRIPTS.items()}
        scripts |= {f"{_HOME}/actions/{name}": _SHELL + _LOAD_ENV + text for name, text in _ACTIONS.items()}
        placeholders = (f"{_HOME}/{name}" for name in _PLACEHOLDERS)
        scripts |= {path: _SHELL for path in placeholders if not tree.find(path.encode())}
        texts = {
            "etc/hosts": "",
            "etc/resolv.conf": "",
            f"{_HOME}/Singularity": self.definition,
            f"{_HOME}/labels.json": json.dumps(self.labels, indent="\t", sort_keys=True),
        }
        for files, mode in ((scripts, 0o755), (texts, 0o644)):
            for path, text in files.items():
                data = text.encode()
                yield Entry(path.encode(), EntryType.FILE, mode, created, size=len(data)), data

    def objects(self) -> list[tuple[int, str, bytes]]:
        """The SIF objects that go before the partition: type, name and content."""
        attributes = {
            "labels": self.labels,
            "environment": {f"/{_IMAGE_ENV}": self.environment},
            "runscript": self.runscript,
            "deffile": self.definition,
        }
        metadata = {"data": {"attributes": attributes}, "type": "container"}
        return [
            (sif_format.DEFINITION, "", self.definition.encode()),
            (sif_format.JSON, "inspect-metadata.json", json.dumps(metadata, sort_keys=True).encode()),
            (sif_format.JSON, sif_format.OCI_CONFIG, json.dumps(self.source.config.fields).encode()),
        ]


def in_blocks(entries: Iterable[tuple[Entry, bytes]]) -> Iterator[tuple[Entry, Iterator[bytes]]]:
    for entry, data in entries:
        yield entry, iter([data[at : at + BLOCK_SIZE] for at in range(0, len(data), BLOCK_SIZE)])


def forced_env_script(env: Mapping[str, str]) -> dict[str, str]:
    """By its path, for an image with scripts of its own: it follows them, and those of earlier builds."""
    return {f"/{_HOME}/env/92-sifman-{time.time_ns()}.sh": _env_script(env, forced=True)}


def _env_script(env: Mapping[str, str], *, forced: bool = False) -> str:
    lines = [_SHELL]
    for name, value in env.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) or name in _READ_ONLY:
            logger.warning("skipped the image's variable '%s': a shell cannot set that name", excerpt(name))
        elif re.search("[\0\ud800-\udfff]", value):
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


def runscript(config: Config) -> str:
    """ENTRYPOINT and CMD as Docker treats them. Unlike Apptainer's own, it never evaluates arguments."""
    lines = [_SHELL]
    default = config.cmd or (() if config.entrypoint else ("/bin/sh",))
    if default:
        lines.append(f'if [ "$#" -eq 0 ]; then set -- {shlex.join(default)}; fi\n')
    lines.append(" ".join(["exec", *map(shlex.quote, config.entrypoint), '"$@"\n']))
    return "".join(lines)
