"""Jupyter kernels that run in an image."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

from sifman.base.errors import NotFoundError, SifmanError, wrap_os_error
from sifman.base.files import write_json
from sifman.base.folders import personal_folder
from sifman.base.json_object import JsonObject
from sifman.base.leases import changing
from sifman.base.log import ignoring
from sifman.base.oci import Progress
from sifman.base.text import excerpt
from sifman.cluster import generated
from sifman.cluster.wrappers import wrapper
from sifman.container.compatibility import warn_if_incompatible
from sifman.container.prepare import ExecOptions, prepare
from sifman.gpu.tables import Version, version
from sifman.images.holds import release_all
from sifman.images.local import LocalImage, open_pinned
from sifman.images.pull import PullOptions
from sifman.images.session import Session
from sifman.launch.plan import ExecRequest, WrapperDefaults
from sifman.launch.trial import run_in_container

_SPEC, _START = "kernel.json", "start"
_SECONDS = 300
_ASK = "import ipykernel; print('@sifman ' + ipykernel.__version__)"
_INTERRUPTS_BY_MESSAGE = (6, 2)


@dataclass(frozen=True)
class Kernel:
    name: str
    image: str
    pinned: str
    folder: Path


def add_kernel(
    image: str, *, name: str | None, title: str | None, folder: str | None, extras: WrapperDefaults, progress: Progress
) -> Kernel:
    if name is not None and not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,200}", name):
        raise SifmanError(
            f"'{excerpt(name)}' cannot be a kernel's name: use letters, digits, '_', '.' and '-'", code="invalid-name"
        )
    session = Session.open(os.environ)
    pinned = open_pinned(image, session, PullOptions(warn_if_incompatible, progress))
    python = pinned.container.which("python3", "python") or "python3"
    ipykernel = _ipykernel(pinned, python, extras)
    top, name = _kernels_folder(folder), (name or "-".join(pinned.name_and_version())).lower()
    kernel = Kernel(name, pinned.name, pinned.pinned_reference, top / name)
    spec = {
        "argv": [str(kernel.folder / _START), "-m", "ipykernel_launcher", "-f", "{connection_file}"],
        "display_name": title or f"{' '.join(pinned.name_and_version())} (sifman)",
        "language": "python",
        # A signal would go to the runtime's helpers as well.
        "interrupt_mode": "message" if ipykernel >= _INTERRUPTS_BY_MESSAGE else "signal",
        "metadata": {"sifman": {"image": kernel.image, "pinned": kernel.pinned}},
    }
    with wrap_os_error(f"write {kernel.folder}"):
        top.mkdir(parents=True, exist_ok=True)
    with changing(kernel.folder), wrap_os_error(f"write {kernel.folder}"):
        if os.path.lexists(kernel.folder / _SPEC) and not _read(kernel.folder):
            raise SifmanError(
                f"{kernel.folder} is a kernel that sifman did not write",
                "--name, for another name",
                code="foreign-file",
            )
        generated.require_ours_or_free(kernel.folder / _START)
        generated.make_folders(top, kernel.folder)
        pinned.hold(session, PullOptions(warn_if_incompatible, progress), _holder(kernel), f"kernel {name}")
        generated.write(kernel.folder / _START, wrapper(pinned, extras, session.settings, [python]), executable=True)
        write_json(kernel.folder / _SPEC, spec, mode=kernel.folder.stat().st_mode & 0o664)
        release_all(session, _holder(kernel), keep=pinned.digests)
    return kernel


def kernels(folder: str | None) -> list[Kernel]:
    return list(filter(None, map(_read, sorted(_kernels_folder(folder).glob("*")))))


def remove_kernel(name: str, folder: str | None) -> Kernel:
    kernel = next((item for item in kernels(folder) if item.name == name.lower()), None)
    if not kernel:
        raise NotFoundError(f"sifman has made no kernel {excerpt(name)}", "sifman kernel ls", code="no-such-kernel")
    with changing(kernel.folder), wrap_os_error(f"remove {kernel.folder}"):
        generated.require_ours_or_free(kernel.folder / _START)
        for file in (_SPEC, _START):
            (kernel.folder / file).unlink(missing_ok=True)
        generated.remove_empty(kernel.folder.parent, kernel.folder)
        release_all(Session.open(os.environ), _holder(kernel))
    return kernel


def _ipykernel(pinned: LocalImage, python: str, extras: WrapperDefaults) -> Version:
    request = ExecRequest([python, "-c", _ASK], entrypoint=extras.entrypoint, binds=extras.binds, env=extras.env)
    plan = prepare(
        pinned.pinned_reference, request, ExecOptions(gpu=False, check=False), Session.open(os.environ), use="found"
    ).plan
    answer = run_in_container(plan, _SECONDS)
    if found := re.search(r"(?m)^@sifman (\S+)", answer.out):
        return version(found[1])
    if "No module named" in answer.err:
        raise SifmanError(
            f"{pinned.name} lacks ipykernel ({excerpt(answer.complaint)})",
            f"sifman run {pinned.name} {python} -m pip install --user ipykernel",
            code="missing-in-image",
        )
    raise SifmanError(
        f"cannot start {python} in {pinned.name}: {excerpt(answer.complaint, 200)}", code="container-failed"
    )


def _kernels_folder(folder: str | None) -> Path:
    data = os.environ.get("JUPYTER_DATA_DIR") or personal_folder(os.environ).with_name("jupyter")
    return Path(os.path.abspath(folder or Path(data, "kernels")))


def _holder(kernel: Kernel) -> str:
    return f"kernel {os.path.realpath(kernel.folder.parent)}/{kernel.name}"


def _read(folder: Path) -> Kernel | None:
    with ignoring(OSError, SifmanError):
        ours = JsonObject.parse((folder / _SPEC).read_bytes(), _SPEC).child("metadata").child("sifman")
        return Kernel(folder.name, ours.get("image", str), ours.get("pinned", str), folder)
    return None
