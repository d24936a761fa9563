"""What sifman keeps of each service of this user on this node: a record and a log."""

from __future__ import annotations

import os
import re
import shlex
import socket
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path

from sifman.base import leases
from sifman.base.errors import NotFoundError, SifmanError, wrap_os_error
from sifman.base.files import write_json
from sifman.base.folders import personal_folder
from sifman.base.json_object import JsonObject
from sifman.base.log import ignoring
from sifman.base.process_id import user_name
from sifman.base.text import excerpt, format_list
from sifman.container.service import ports


@dataclass(frozen=True)
class Service:
    name: str
    image: str
    pinned: str
    folder: str
    env: Mapping[str, str]
    activate: str
    gpu: bool
    host: str
    port: int | None
    process: str = ""
    """A private name, by which its command is told from a later process of the same number."""

    @property
    def log(self) -> Path:
        return file_of(self.name, ".log")

    @property
    def tunnel(self) -> str | None:
        """The line that reaches it from a laptop."""
        node, login = socket.getfqdn(), os.environ.get("SLURM_SUBMIT_HOST", "")
        jump = ["-J", f"{user_name()}@{login}"] * (login.partition(".")[0] not in ("", node.partition(".")[0]))
        forward = f"{self.port}:{ports.reachable(self.host)}:{self.port}"
        return shlex.join(["ssh", "-N", "-L", forward, *jump, f"{user_name()}@{node}"]) if self.port else None

    @property
    def address(self) -> str | None:
        """With the token that a server such as Jupyter has printed."""
        with ignoring(OSError):
            if found := re.search(rf"http://127\.0\.0\.1:{self.port}/[!-~]*", self.log.read_text(errors="replace")):
                return found[0].rstrip(").")
        return f"http://127.0.0.1:{self.port}/" if self.port else None


def recorded() -> list[Service]:
    return [read(file.stem) for file in sorted(_folder().glob("*.json"))]


def log_of(name: str) -> Path:
    if not file_of(name, ".log").exists():
        raise _unknown(name)
    return file_of(name, ".log")


def _folder() -> Path:
    """A home is shared between nodes, and an instance is not."""
    return personal_folder(os.environ) / "services" / os.uname().nodename


def require_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}", name):
        raise SifmanError(
            f"'{excerpt(name)}' cannot be a service's name: use letters, digits, '_', '.' and '-'", code="invalid-name"
        )


def file_of(name: str, suffix: str) -> Path:
    require_name(name)
    return _folder() / f"{name}{suffix}"


def changing(name: str) -> AbstractContextManager[None]:
    """Return the claim under which a service starts or stops, so that its record, hold and instance stay in step."""
    file = file_of(name, ".json")
    with wrap_os_error(f"write {file}"):
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    return leases.changing(file)


def save(service: Service) -> None:
    write_json(file_of(service.name, ".json"), asdict(service), mode=0o600)


def read(name: str) -> Service:
    file = file_of(name, ".json")
    if not file.exists():
        raise _unknown(name)
    record = JsonObject.parse(file.read_bytes(), str(file))
    image, pinned, folder, activate, host, process = (
        record.get(key, str, "") for key in ("image", "pinned", "folder", "activate", "host", "process")
    )
    env, gpu = record.get("env", dict), record.get("gpu", bool)
    return Service(name, image, pinned, folder, env, activate, gpu, host, record.get("port", int, 0) or None, process)


def _unknown(name: str) -> NotFoundError:
    nodes = sorted(file.parent.name for file in _folder().parent.glob(f"*/{name}.json"))
    return NotFoundError(
        f"there is no service {name} on this node" + (f"; it was started on {format_list(nodes)}" if nodes else ""),
        "sifman service ls",
        code="no-such-service",
    )
