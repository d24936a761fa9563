"""What sifman keeps of each service of this user on this node: a record and a log."""

from __future__ import annotations

import os
import re
import shlex
import socket
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path

from sifman.base import leases
from sifman.base.errors import NotFoundError, SifmanError, wrap_os_error
from sifman.base.files import in_subfolders, write_json
from sifman.base.folders import personal_folder
from sifman.base.json_object import JsonObject
from sifman.base.log import ignoring
from sifman.base.process_id import user_name
from sifman.base.text import excerpt, format_list
from sifman.container.service import ports


@dataclass(frozen=True)
class Service:
    """The record of a service that has been started. Its fields are the keys of the file, so they keep their names."""

    name: str
    image: str
    """What messages call the image."""
    pinned: str
    """An IMAGE that will always mean that same image."""
    folder: str
    """The working directory in which the service was started."""
    env: Mapping[str, str]
    activate: str
    gpu: bool
    host: str
    port: int | None
    process: str = ""
    """The owner token of its command, which tells that from a later process of the same number. Empty without one."""
    presets: Sequence[str] = ()

    def tunnel(self, environ: Mapping[str, str]) -> str | None:
        """Return the ssh command that reaches the service from a laptop, if it has a port."""
        if not self.port:
            return None
        command = ["ssh", "-N", "-L", f"{self.port}:{ports.local_address(self.host)}:{self.port}"]
        node, login_node = socket.getfqdn(), environ.get("SLURM_SUBMIT_HOST", "")
        if login_node.partition(".")[0] not in ("", node.partition(".")[0]):
            command += ["-J", f"{user_name()}@{login_node}"]
        return shlex.join([*command, f"{user_name()}@{node}"])

    def address(self, log: Path) -> str | None:
        """Return the address to open in a browser, with any token that a server such as Jupyter has put in its log."""
        if not self.port:
            return None
        with ignoring(OSError):
            if printed := re.search(rf"http://127\.0\.0\.1:{self.port}/[!-~]*", read_log(log)):
                return printed[0].rstrip(").")
        return f"http://127.0.0.1:{self.port}/"


class ServiceRecords:
    """The folder with the records and logs. Each node has its own, because nodes share a home but no instances."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._folder = personal_folder(environ) / "services" / os.uname().nodename

    def all(self) -> list[Service]:
        """Return every service that has a record, whether it still runs or not."""
        return [self.read(file.stem) for file in sorted(self._folder.glob("*.json"))]

    def read(self, name: str) -> Service:
        """Return the record of a service, or raise NotFoundError."""
        file = self._record_file(name)
        if not file.exists():
            raise self._unknown(name)
        record = JsonObject.parse(file.read_bytes(), str(file))
        return Service(
            name=name,
            image=record.get("image", str, ""),
            pinned=record.get("pinned", str, ""),
            folder=record.get("folder", str, ""),
            env=record.get("env", dict),
            activate=record.get("activate", str, ""),
            gpu=record.get("gpu", bool),
            host=record.get("host", str, ""),
            port=record.get("port", int, 0) or None,
            process=record.get("process", str, ""),
            presets=record.texts("presets"),
        )

    def save(self, service: Service) -> None:
        """Write the record of a service. Only the user can read it, because its variables may be secret."""
        write_json(self._record_file(service.name), asdict(service), mode=0o600)

    def remove(self, name: str) -> None:
        """Remove the record of a service. Its log stays."""
        self._record_file(name).unlink(missing_ok=True)

    def changing(self, name: str) -> AbstractContextManager[None]:
        """Return the lease under which a service starts or stops, to keep its record, hold and instance in step."""
        file = self._record_file(name)
        with wrap_os_error(f"write {file}"):
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        return leases.changing(file)

    def log_file(self, name: str) -> Path:
        """Return the file that takes a service's output."""
        return self._path(name, ".log")

    def existing_log_file(self, name: str) -> Path:
        """Return the log of a service that runs or has run, or raise NotFoundError."""
        log = self.log_file(name)
        if not log.exists():
            raise self._unknown(name)
        return log

    def holder(self, name: str) -> str:
        """Return the holder of a service's hold on its image. It is hashed into a file's name, so it is fixed."""
        return f"service {self._path(name)}"

    def _record_file(self, name: str) -> Path:
        return self._path(name, ".json")

    def _path(self, name: str, suffix: str = "") -> Path:
        require_service_name(name)
        return self._folder / f"{name}{suffix}"

    def _unknown(self, name: str) -> NotFoundError:
        message = f"there is no service {name} on this node"
        if nodes := [file.parent.name for file in in_subfolders(self._folder.parent, f"{name}.json")]:
            message += f"; it was started on {format_list(nodes)}"
        return NotFoundError(message, "sifman service ls", code="no-such-service")


def require_service_name(name: str) -> None:
    """Raise an error unless the name is fit for a file and for an instance of the runtime."""
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}", name):
        raise SifmanError(
            f"'{excerpt(name)}' cannot be a service's name: use letters, digits, '_', '.' and '-'",
            code="invalid-name",
        )


def read_log(log: Path) -> str:
    """Return the text of a service's log, whatever bytes its command has printed."""
    return log.read_text("utf-8", errors="replace")
