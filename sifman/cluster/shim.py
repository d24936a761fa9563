"""The shim: two scripts that pose as the runtime, so that an unchanged workflow engine uses the store.

A call that needs no image from the store costs only the shell, unless a policy or a withdrawal may forbid its image.
Any other goes to `sifman/cli/shimmed.py`.
"""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from sifman.base.errors import wrap_os_error
from sifman.base.log import logger
from sifman.base.policy_file import policy_paths
from sifman.base.setting_kinds import Folder, Folders
from sifman.base.settings import check_value, kind_of, site_file
from sifman.base.text import format_list
from sifman.cluster import generated
from sifman.cluster.interpreter import find_interpreter
from sifman.images.session import Session
from sifman.launch.discovery import RUNTIME_NAMES, SHIM_START, find_runtime
from sifman.launch.runtime import Runtime
from sifman.launch.variables import is_registry_login
from sifman.store.layout import WITHDRAWN

_FORMAT = 1
_SETTINGS_OF_A_PULL = (
    *("store", "site_stores", "offline", "mirrors", "insecure_registries", "ca_file", "timeout", "jobs", "compression"),
    *("runtime", "runtime_module"),
)
_PATHS_FOR_EVERYBODY = (
    *("SIFMAN_SITE_CONFIG", "CONTAINERS_REGISTRIES_CONF", "LMOD_CMD", "MODULES_CMD"),
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
)
_TEXTS_FOR_EVERYBODY = re.compile(r"(?i:(https?|all|no)_proxy)|SSL_CERT_DIR|MODULEPATH")
_PERSONAL_PATHS = (
    *("HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME"),
    *("NGC_CLI_HOME", "APPTAINER_CONFIGDIR", "SINGULARITY_CONFIGDIR", "REGISTRY_AUTH_FILE", "DOCKER_CONFIG"),
    "ENROOT_CONFIG_PATH",
)
"""The variables that lead to one user's settings, store and logins."""

_SCRIPT = """\
{start}# It takes images from the store, and hands all else to the real runtime.
sifman_runtime= sifman_verb=
sifman_consider() {{
    [ -z "$sifman_runtime" ] && [ -f "$1" ] && [ -x "$1" ] || return 1
    {{ read -r sifman_line && [ "$sifman_line" = {first_line} ] &&
        read -r sifman_line && [ "$sifman_line" = {second_line} ]; }} 2>/dev/null <"$1" && return 1
    sifman_runtime=$1
}}
sifman_search() {{
    sifman_folders=$PATH:
    while [ -z "$sifman_runtime" ] && [ -n "$sifman_folders" ]; do
        sifman_folder=${{sifman_folders%%:*}} sifman_folders=${{sifman_folders#*:}}
        sifman_consider "${{sifman_folder:-.}}/$1"
    done
}}
{search}
for sifman_word do
    case $sifman_verb/$sifman_word in
        /pull | /-c | /--config | found/docker://* | found/oras://*) sifman_verb=ours; break ;;
        /[!-]*) sifman_verb=found ;;
    esac
done
for sifman_rule in {rules}; do
    [ "$sifman_verb" != found ] || {{ [ ! -e "$sifman_rule" ] && [ ! -L "$sifman_rule" ]; }} || sifman_verb=ours
done
[ -z "$sifman_runtime" ] || [ "$sifman_verb" = ours ] || exec "$sifman_runtime" "$@"
exec {python} \\
    {spec} \\
    "$sifman_runtime" "$@"
"""


def write_shim(folder: Path, session: Session) -> list[Path]:
    """Write the shim into a folder under each name of the runtime, and return the two files."""
    files = [folder / name for name in RUNTIME_NAMES]
    generated.require_ours_or_free(*files, remedy="move it away, or choose a folder of the shim's own")
    runtime = find_runtime(session.settings, session.environ)
    python = shlex.join(find_interpreter(session.environ).calling("sifman.cli.shimmed"))
    spec = shlex.quote(_spec(session.environ))
    first_line, second_line = map(shlex.quote, SHIM_START.splitlines())
    with wrap_os_error(f"write the shim into {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        for file in files:
            text = _SCRIPT.format(
                start=SHIM_START,
                first_line=first_line,
                second_line=second_line,
                search=_search_lines(file.name, runtime, is_chosen=bool(session.settings.runtime)),
                rules=_rule_files(session),
                python=python,
                spec=spec,
            )
            generated.write(file, text, executable=True)
    if logins := sorted(filter(is_registry_login, session.environ)):
        logger.warning("the shim does not carry %s; sifman login stores a login where it finds it", format_list(logins))
    return files


def _search_lines(name: str, runtime: Runtime, *, is_chosen: bool) -> str:
    """Return the lines that find the real runtime. If they find none, sifman looks among the site's modules.

    PATH comes before today's runtime, unless the setting `runtime` has chosen that.
    """
    on_path = [f"sifman_search {each}" for each in sorted(RUNTIME_NAMES, key=lambda each: each != name)]
    known = []
    if set(runtime.environment) <= {"PATH"}:  # what a module sets beyond that may change, so it is not written down
        line = f"sifman_consider {shlex.quote(runtime.program)}"
        helpers = shlex.quote(os.path.dirname(os.path.realpath(runtime.program)))
        known = [f"{line} && PATH={helpers}:$PATH" if runtime.environment else line]
    return "\n".join(known if is_chosen else [*on_path, *known])


def _rule_files(session: Session) -> str:
    """Return the shell's words for the files that may forbid an image: policies, and the stores' withdrawals."""
    policies = [shlex.quote(str(path)) for path in policy_paths(site_file(session.environ))]
    stores = (session.settings.store, *session.settings.site_stores)
    return " ".join([*policies, *(f"{shlex.quote(str(store / WITHDRAWN))}/*" for store in stores)])


def _spec(environ: Mapping[str, str]) -> str:
    """Return the JSON that the shim hands to sifman. Every later release must be able to read it."""
    common = {name: value for name, value in environ.items() if _TEXTS_FOR_EVERYBODY.fullmatch(name)}
    for name in [name for name, value in common.items() if name.lower().endswith("_proxy") and "@" in value]:
        logger.warning("the shim does not carry %s, which holds a password", name)
        del common[name]
    common |= _absolute_paths(_PATHS_FOR_EVERYBODY, environ)
    for key in _SETTINGS_OF_A_PULL:
        if text := environ.get(variable := f"SIFMAN_{key.upper()}"):
            common[variable] = _valid_in_any_folder(key, text)
    personal = _absolute_paths(_PERSONAL_PATHS, environ)
    return json.dumps({"format": _FORMAT, "env": common, "uid": os.getuid(), "personal_env": personal})


def _absolute_paths(names: tuple[str, ...], environ: Mapping[str, str]) -> dict[str, str]:
    return {name: os.path.abspath(environ[name]) for name in names if environ.get(name)}


def _valid_in_any_folder(key: str, text: str) -> str:
    """Return the text of a setting's variable, with absolute paths in place of relative ones."""
    kind = kind_of(key)
    if not isinstance(kind, (Folder, Folders)):
        return text
    value = check_value(key, kind.from_text(text))
    return ":".join(map(str, value)) if isinstance(value, tuple) else str(value or "")
