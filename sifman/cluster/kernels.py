"""Jupyter kernels that run in an image. Each is a folder with Jupyter's kernel.json, and a wrapper that it calls."""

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
from sifman.base.log import ignoring, logger
from sifman.base.text import excerpt
from sifman.cluster import generated
from sifman.cluster.interpreter import find_interpreter
from sifman.cluster.wrappers import WrapperTemplate, require_same_project
from sifman.container.prepare import ExecOptions, prepare
from sifman.container.presets.applying import require_presets_fit
from sifman.gpu.tables import Version, parse_version
from sifman.images.holds import release_all
from sifman.images.local import LocalImage, open_pinned
from sifman.images.pull import PullOptions
from sifman.images.session import Session
from sifman.launch.request import ExecRequest, WrapperDefaults
from sifman.launch.trial import run_in_container

_SPEC = "kernel.json"
_WRAPPER = "start"
_TRIAL_SECONDS = 300
_PRINT_VERSION = "import ipykernel; print('@sifman ' + ipykernel.__version__)"
_INTERRUPTS_BY_MESSAGE_SINCE = (6, 2)


@dataclass(frozen=True)
class Kernel:
    """A kernel that sifman has written. `sifman kernel ls --json` prints these fields."""

    name: str
    image: str
    """The image's name when the kernel was made."""
    pinned: str
    """The reference by which the kernel starts that very image."""
    folder: Path

    @property
    def holder(self) -> str:
        """The name under which the kernel holds its image. Stores record its hash, so it must never change."""
        return f"kernel {os.path.realpath(self.folder.parent)}/{self.name}"


def add_kernel(
    image_name: str,
    session: Session,
    options: PullOptions,
    *,
    name: str | None,
    title: str | None,
    folder: str | None,
    defaults: WrapperDefaults,
) -> Kernel:
    """Write a kernel for an image that has ipykernel, hold the image, and return the kernel.

    The kernel of an environment follows its project, which has holds of its own.
    """
    if name is not None and not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,200}", name):
        raise SifmanError(
            f"'{excerpt(name)}' cannot be a kernel's name: use letters, digits, '_', '.' and '-'", code="invalid-name"
        )
    image = open_pinned(image_name, session, options)
    require_presets_fit(defaults.presets, image, session.environ, check=session.settings.check)
    python = image.container.which("python3", "python") or "python3"
    ipykernel = _ipykernel_version(image, python, defaults, session)
    logger.debug("%s in %s has ipykernel %s", python, image.name, ipykernel)

    may_replace = name is not None or not image.environment
    name = (name or "-".join(image.name_and_version())).lower()
    kernels_folder = _kernels_folder(folder, session)
    pinned = image.name if image.environment else image.pinned_reference
    kernel = Kernel(name=name, image=image.name, pinned=pinned, folder=kernels_folder / name)
    spec = _spec(kernel, title or f"{' '.join(image.name_and_version())} (sifman)", ipykernel)
    wrappers = WrapperTemplate(
        image=image,
        defaults=defaults,
        interpreter=find_interpreter(session.environ),
        session=session,
        follows_project=True,
    )
    with wrap_os_error(f"write {kernel.folder}"):
        kernels_folder.mkdir(parents=True, exist_ok=True)
    with changing(kernel.folder), wrap_os_error(f"write {kernel.folder}"):
        _require_ours_or_free(kernel.folder)
        if not may_replace and (earlier := _read_kernel(kernel.folder)):
            require_same_project(image, earlier.image, f"the kernel {name}")
        generated.make_folders(kernels_folder, kernel.folder)
        held = [] if image.environment else image.hold(session, options, kernel.holder, f"kernel {name}")
        generated.write(kernel.folder / _WRAPPER, wrappers.for_command(python), executable=True)
        write_json(kernel.folder / _SPEC, spec, mode=kernel.folder.stat().st_mode & 0o664)
        release_all(session, kernel.holder, keep=frozenset(stored.record.digest for stored in held))
    return kernel


def list_kernels(folder: str | None, session: Session) -> list[Kernel]:
    """Return the kernels that sifman has written into a folder, which by default is Jupyter's own for this user."""
    kernels = (_read_kernel(path) for path in sorted(_kernels_folder(folder, session).glob("*")))
    return [kernel for kernel in kernels if kernel]


def remove_kernel(name: str, folder: str | None, session: Session) -> Kernel:
    """Remove a kernel that sifman has written, release its image, and return the kernel."""
    kernel = next((kernel for kernel in list_kernels(folder, session) if kernel.name == name.lower()), None)
    if not kernel:
        raise NotFoundError(f"sifman has made no kernel {excerpt(name)}", "sifman kernel ls", code="no-such-kernel")
    with changing(kernel.folder), wrap_os_error(f"remove {kernel.folder}"):
        generated.require_ours_or_free(kernel.folder / _WRAPPER)
        for file in (_SPEC, _WRAPPER):
            (kernel.folder / file).unlink(missing_ok=True)
        generated.remove_empty_folders(kernel.folder.parent, kernel.folder)
        release_all(session, kernel.holder)
    return kernel


def _ipykernel_version(image: LocalImage, python: str, defaults: WrapperDefaults, session: Session) -> Version:
    """Start the image's Python as the kernel would, and return the version of the ipykernel that it finds."""
    request = ExecRequest(
        command=[python, "-c", _PRINT_VERSION],
        entrypoint=defaults.entrypoint,
        binds=defaults.binds,
        env=defaults.env,
    )
    options = ExecOptions(gpu=False, check=False)
    launch = prepare(image.pinned_reference, image.defaults.under(request), options, session, use="found")
    result = run_in_container(launch.plan, _TRIAL_SECONDS)
    if match := re.search(r"(?m)^@sifman (\S+)", result.out):
        return parse_version(match[1])
    if "No module named" in result.err:
        install = f"sifman run {image.name} {python} -m pip install --user ipykernel"
        raise SifmanError(
            f"{image.name} lacks ipykernel ({excerpt(result.last_message)})",
            "sifman add ipykernel" if image.environment else install,
            code="missing-in-image",
        )
    raise SifmanError(
        f"cannot start {python} in {image.name}: {excerpt(result.last_message, 200)}", code="container-failed"
    )


def _spec(kernel: Kernel, title: str, ipykernel: Version) -> dict[str, object]:
    """Return the contents of kernel.json."""
    return {
        "argv": [str(kernel.folder / _WRAPPER), "-m", "ipykernel_launcher", "-f", "{connection_file}"],
        "display_name": title,
        "language": "python",
        # A message is better, because a signal would go to the runtime's helpers as well.
        "interrupt_mode": "message" if ipykernel >= _INTERRUPTS_BY_MESSAGE_SINCE else "signal",
        "metadata": {"sifman": {"image": kernel.image, "pinned": kernel.pinned}},
    }


def _require_ours_or_free(kernel_folder: Path) -> None:
    if os.path.lexists(kernel_folder / _SPEC) and not _read_kernel(kernel_folder):
        raise SifmanError(
            f"{kernel_folder} is a kernel that sifman did not write", "--name, for another name", code="foreign-file"
        )
    generated.require_ours_or_free(kernel_folder / _WRAPPER)


def _kernels_folder(folder: str | None, session: Session) -> Path:
    jupyter_data = session.environ.get("JUPYTER_DATA_DIR") or personal_folder(session.environ).with_name("jupyter")
    return Path(os.path.abspath(folder or Path(jupyter_data, "kernels")))


def _read_kernel(folder: Path) -> Kernel | None:
    """Return the kernel in a folder, or None if there is none that sifman wrote."""
    with ignoring(OSError, SifmanError):
        metadata = JsonObject.parse((folder / _SPEC).read_bytes(), _SPEC).child("metadata").child("sifman")
        return Kernel(
            name=folder.name,
            image=metadata.get("image", str),
            pinned=metadata.get("pinned", str),
            folder=folder,
        )
    return None
