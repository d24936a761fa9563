"""HTCondor: the submit file for the container universe, submitting it, and waiting for its end.

HTCondor starts the container itself, so the execute node needs no sifman.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.log import logger
from sifman.base.text import excerpt
from sifman.scheduler.commands import call
from sifman.scheduler.job import TASK_ID, Job, Submitted, array_tasks, megabytes, require_one_line, seconds

_WHERE = "a submit file"
_LONGEST_POLL = 2


@dataclass(frozen=True)
class GpuLimits:
    """Which GPUs an image can use."""

    min_capability: str
    capability_below: str
    min_cuda: tuple[int, int] | None
    """The CUDA version that the driver must support."""


@dataclass(frozen=True)
class Payload:
    image: Path
    transfer: bool
    command: Sequence[str]
    """It starts with the image's env program, which sets variables literally and over the image's own."""
    passed: Sequence[str]
    """Variables that HTCondor takes from the submitter's environment, so that no value stands in the file."""
    inputs: Sequence[str]
    gpu_limits: GpuLimits


def submit_file(job: Job, about: str, payload: Payload) -> str:
    stem = job.log or "sifman-$(Cluster).$(Process)"
    stem = stem if not job.log else _text("--log", job.log.removesuffix(".out")) + ".$(Process)" * bool(job.array)
    own = [_directive(item) for item in job.directives]
    wanted = [*_gpu_terms(payload.gpu_limits), *(value for key, value in own if key.lower() == "require_gpus")]
    task = [f"{TASK_ID}=$(task)"] * bool(job.array)
    tasks, at_once = array_tasks(job.array) if job.array else ([], None)
    values = {
        "universe": "container",
        "container_image": _path("the image", str(payload.image), listed=payload.transfer),
        "transfer_container": str(payload.transfer).lower(),
        "executable": payload.command[0],
        "transfer_executable": "false",
        "arguments": '"' + " ".join([*task, *map(_word, payload.command[1:])]) + '"',
        "getenv": " ".join(payload.passed),
        "should_transfer_files": "yes",
        "preserve_relative_paths": "true",
        "transfer_input_files": ", ".join(_path("the input", file) for file in payload.inputs),
        "transfer_output_files": ", ".join(_path("the output", file) for file in job.outputs),
        "output": f"{stem}.out",
        "error": f"{stem}.err",
        "log": "sifman-$(Cluster).log",
        "batch_name": job.name and _text("--name", job.name),
        "accounting_group": job.account and _text("--account", job.account),
        "request_cpus": job.cpus,
        "request_memory": job.memory and f"{megabytes('--memory', job.memory)}MB",
        "request_disk": job.disk and f"{megabytes('--disk', job.disk)}MB",
        "request_gpus": job.gpu_count,
        "require_gpus": " && ".join(f"({term})" for term in wanted) if wants_gpus(job) else "",
        "allowed_execute_duration": job.time and seconds(job.time),
        "max_materialize": at_once,
    }
    lines = [f"{key} = {value}" for key, value in values.items() if value]
    lines += [f"{key} = {value}" for key, value in own if key.lower() != "require_gpus"]
    queue = f"queue task in ({' '.join(map(str, tasks))})" if tasks else "queue"
    return "\n".join([f"# {about}".rstrip("\\"), *lines, queue, ""])


def wants_gpus(job: Job) -> bool:
    return bool(job.gpu_count) or any(_directive(item)[0].lower() == "request_gpus" for item in job.directives)


def submit(text: str, job: Job, environ: Mapping[str, str]) -> Submitted:
    answer = call(["condor_submit", "-terse", "-"], env=environ, input=os.fsencode(text))
    found = re.search(r"(?m)^([0-9]+)\.[0-9]+ - ", answer)
    if not found:
        raise SifmanError(f"condor_submit gave no job id: {excerpt(answer)}", code="scheduler-failed")
    return Submitted("htcondor", found[1], _file(text, "output", found[1], "*" if job.array else "0"))


def wait(job: Submitted, text: str) -> int:
    """The highest status of its tasks, read from the event log."""
    log, queued = Path(_file(text, "log", job.id, "0")), re.search(r"(?m)^queue task in \((.*)\)$", text)
    count, pause, warned = len(queued[1].split()) if queued else 1, 0.1, False
    while True:
        with wrap_os_error(f"read {log}"):
            events = re.findall(
                rf"(?ms)^([0-9]{{3}}) \(0*{job.id}\.([0-9]+)\.[0-9]+\)(.*?)^\.\.\.$", log.read_text(errors="replace")
            )
        for _, _, body in (event for event in events if event[0] == "021" and not warned):
            logger.warning("job %s could not start, and HTCondor tries again: %s", job.id, _cause(body))
            warned = True
        last = {task: (code, body) for code, task, body in events if code in ("005", "009", "012", "013")}
        for body in (body for code, body in last.values() if code == "012"):
            remedy = f"condor_release {job.id}, or condor_rm {job.id}"
            raise SifmanError(f"job {job.id} is held: {_cause(body)}", remedy, code="job-held")
        ended = [body for code, body in last.values() if code in ("005", "009")]
        if len(ended) >= count:
            return max(map(_status, ended))
        time.sleep(pause)
        pause = min(pause * 1.2, _LONGEST_POLL)


def _cause(event: str) -> str:
    return excerpt("".join(event.splitlines()[1:2]).strip(), 300)


def _status(event: str) -> int:
    found = re.search(r"termination \((return value|signal) ([0-9]+)\)", event)
    return int(found[2]) + 128 * (found[1] == "signal") if found else 1


def _gpu_terms(limits: GpuLimits) -> Iterator[str]:
    if limits.min_capability:
        yield f"Capability >= {limits.min_capability}"
    if limits.capability_below:
        yield f"Capability < {limits.capability_below}"
    if limits.min_cuda:
        major, minor = limits.min_cuda
        yield f"MaxSupportedVersion =?= undefined || MaxSupportedVersion >= {major * 1000 + minor * 10}"


def _file(text: str, key: str, cluster: str, process: str) -> str:
    value = re.findall(rf"(?mi)^{key} = (.*)$", text)[-1]
    values = {"cluster": cluster, "clusterid": cluster, "process": process, "procid": process, "dollar": "$"}
    return os.path.abspath(re.sub(r"\$\((\w+)\)", lambda macro: values.get(macro[1].lower(), "*"), value))


def _directive(text: str) -> tuple[str, str]:
    """The user's own line, in which macros keep their meaning."""
    found = re.fullmatch(r"\s*(\+?[A-Za-z_][\w.]*)\s*=\s*(.*?)\s*", require_one_line("--set", text, _WHERE))
    if not found or found[2].endswith("\\"):
        raise SifmanError(
            f"--set: '{excerpt(text)}' is not a line of a submit file", "--set KEY=VALUE", code="invalid-argument"
        )
    return found[1], found[2]


def _text(what: str, text: str) -> str:
    if "$$(" in require_one_line(what, text, _WHERE):
        raise SifmanError(
            f"{what} '{excerpt(text)}' has $$(, which HTCondor always expands",
            "put it into a script",
            code="text-would-change",
        )
    return text.replace("$", "$(DOLLAR)") + "$(sifman_nothing)" * text.endswith("\\")


def _word(word: str) -> str:
    plain = re.fullmatch(r"[\w%@:,./+=-]+", word)
    return word if plain else "'" + _text("the argument", word).replace("'", "''").replace('"', '""') + "'"


def _path(what: str, path: str, *, listed: bool = True) -> str:
    if (listed and "," in path) or path != path.strip():
        raise SifmanError(
            f"{what} '{excerpt(path)}' has a comma or outer spaces, which HTCondor cannot transfer",
            code="unusable-path",
        )
    return _text(what, path)
