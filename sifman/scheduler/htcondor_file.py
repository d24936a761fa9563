"""The text of an HTCondor submit file for the container universe, and reading facts back out of it."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

from sifman.base.errors import SifmanError
from sifman.base.text import excerpt
from sifman.scheduler.job import (
    PLAIN_WORD,
    TASK_ID,
    Job,
    parse_array,
    parse_megabytes,
    parse_time_limit,
    require_one_line,
)
from sifman.scheduler.payload import ContainerPayload, ContainerTask, GpuLimits

_DESTINATION = "a submit file"


def submit_file(job: Job, comment: str, payload: ContainerPayload) -> str:
    """Return the file for condor_submit. The user's directives come last, and so they win."""
    log_stem = _log_stem(job)
    directives = [_parse_directive(text) for text in job.directives]
    gpu_terms = _gpu_terms(payload.gpu_limits) + [value for key, value in directives if key.lower() == "require_gpus"]
    array = parse_array(job.array) if job.array else None
    parts = [_parts_of(task, job, payload) for task in payload.tasks]
    differing = [name for name in parts[0] if any(own[name] != parts[0][name] for own in parts)]
    shared = parts[0] | {name: f"$({name})" for name in differing}
    if "inputs" in differing and payload.transfer and array and array.most_at_once:
        # With a limit, the access point makes each task later, and does not add the image to a task's own inputs.
        shared["inputs"] += f", {_path('the image', payload.image)}"
    values = {
        "universe": "container",
        "container_image": _path("the image", payload.image, is_in_list=payload.transfer),
        "transfer_container": "true" if payload.transfer else "false",
        "executable": "/bin/sh" if payload.header else payload.env_program,
        "transfer_executable": "false",
        "arguments": _arguments(job, payload, shared["words"]),
        "getenv": " ".join(payload.passed_variables),
        "should_transfer_files": "yes",
        "preserve_relative_paths": "true",
        "transfer_input_files": shared["inputs"],
        "transfer_output_files": shared["outputs"],
        "output": f"{log_stem}.out",
        "error": f"{log_stem}.err",
        "log": "sifman-$(Cluster).log",
        "batch_name": _literal("--name", job.name) if job.name else None,
        "accounting_group": _literal("--account", job.account) if job.account else None,
        "+ProjectName": _classad_text("--account", job.account) if job.account else None,  # OSPool's accounts
        "request_cpus": job.cpus,
        "request_memory": f"{parse_megabytes('--memory', job.memory)}MB" if job.memory else None,
        "request_disk": f"{parse_megabytes('--disk', job.disk)}MB" if job.disk else None,
        "request_gpus": job.gpu_count,
        "require_gpus": " && ".join(f"({term})" for term in gpu_terms) if requests_gpus(job) else None,
        "allowed_execute_duration": parse_time_limit(job.time) if job.time else None,
        "max_materialize": array.most_at_once if array else None,
    }
    lines = [f"# {comment}".rstrip("\\")]  # a backslash at the end would join the next line to the comment
    lines += [f"{key} = {value}" for key, value in values.items() if value]
    lines += [f"{key} = {value}" for key, value in directives if key.lower() != "require_gpus"]
    lines += _queue_statement(array.numbers, differing, parts) if array else ["queue"]
    return "\n".join(lines) + "\n"


def requests_gpus(job: Job) -> bool:
    """Return whether the job asks for a GPU, with `--gpus` or with the directive request_gpus."""
    return job.gpu_count > 0 or any(_parse_directive(text)[0].lower() == "request_gpus" for text in job.directives)


def path_in(text: str, key: str, *, cluster: str, process: str) -> str:
    """Return the absolute path that a submit file gives for a key, with a * for each macro that is not known."""
    value = re.findall(rf"(?mi)^{key} = (.*)$", text)[-1]
    macros = {"cluster": cluster, "clusterid": cluster, "process": process, "procid": process, "dollar": "$"}
    return os.path.abspath(re.sub(r"\$\((\w+)\)", lambda match: macros.get(match[1].lower(), "*"), value))


def _log_stem(job: Job) -> str:
    """Return the name of the files for the job's output and errors, without .out or .err."""
    if not job.log:
        return "sifman-$(Cluster).$(Process)"
    stem = _literal("--log", job.log.removesuffix(".out"))
    return f"{stem}.$(Process)" if job.array else stem


def _parts_of(task: ContainerTask, job: Job, payload: ContainerPayload) -> dict[str, str]:
    """Return the parts of the submit file that can differ between the tasks of a sweep, keyed by a macro's name."""
    for_shell = [_word(task.line), payload.env_program] if payload.header else []
    task_id = [f"{TASK_ID}=$(task)"] if job.array else []
    return {
        "inputs": ", ".join(_path("the input", file) for file in task.inputs),
        "outputs": ", ".join(_path("the output", file) for file in task.outputs),
        "words": " ".join([*for_shell, *task_id, *map(_word, task.arguments)]),
    }


def _arguments(job: Job, payload: ContainerPayload, words: str) -> str:
    """Return the value for `arguments`. The image's shell prints the header, and then becomes the env program."""
    if not payload.header:
        return f'"{words}"'
    commands = payload.header.shell_commands(
        node="$(uname -n)", task="$1" if job.array else "", line="$2" if job.each_line else ""
    )
    code = f'({"; ".join(commands)}); shift 2; exec "$@"'
    return f'"-c {_word(code)} sifman {"$(task)" if job.array else 0} {words}"'


def _queue_statement(numbers: Sequence[int], differing: Sequence[str], parts: Sequence[Mapping[str, str]]) -> list[str]:
    """Return the lines that queue an array. If its tasks differ, each has a row with its number and its own parts."""
    if not differing:
        return [f"queue task in ({' '.join(map(str, numbers))})"]
    *narrow, last = differing
    macros, rows = ["comma = ,"] if narrow else [], []
    for number, own in zip(numbers, parts):
        # Spaces and commas divide a row's fields, apart from the last. A macro for each task would hold anything,
        # but condor_submit takes minutes over some ten thousand of them.
        fields = {name: own[name].replace(", ", "$(comma)") or "$(sifman_nothing)" for name in narrow}
        for name in (name for name in narrow if re.search(r"\s", fields[name])):
            macros.append(f"{name}_{number} = {own[name]}")
            fields[name] = f"$({name}_{number})"
        rows.append(" ".join([str(number), *fields.values(), own[last]]))
    return [*macros, f"queue task, {', '.join(differing)} from (", *rows, ")"]


def _gpu_terms(limits: GpuLimits) -> list[str]:
    """Return the ClassAd expressions that a GPU must satisfy."""
    terms = []
    if limits.min_capability:
        terms.append(f"Capability >= {limits.min_capability}")
    if limits.capability_below:
        terms.append(f"Capability < {limits.capability_below}")
    if limits.min_cuda:
        major, minor = limits.min_cuda
        encoded = major * 1000 + minor * 10  # CUDA 12.2 is 12020
        terms.append(f"MaxSupportedVersion =?= undefined || MaxSupportedVersion >= {encoded}")
    return terms


def _parse_directive(text: str) -> tuple[str, str]:
    """Return the key and the value in a `--set`. It is the user's own line, so macros in it keep their meaning."""
    require_one_line("--set", text, _DESTINATION)
    match = re.fullmatch(r"\s*(\+?[A-Za-z_][\w.]*)\s*=\s*(.*?)\s*", text)
    if not match or match[2].endswith("\\"):
        raise SifmanError(
            f"--set: '{excerpt(text)}' is not a line of a submit file", "--set KEY=VALUE", code="invalid-argument"
        )
    return match[1], match[2]


def _literal(label: str, text: str) -> str:
    """Return a text spelt so that HTCondor expands nothing in it. `label` names it in an error."""
    require_one_line(label, text, _DESTINATION)
    if "$$(" in text:
        raise SifmanError(
            f"{label} '{excerpt(text)}' has $$(, which HTCondor always expands",
            "put it into a script",
            code="text-would-change",
        )
    escaped = text.replace("$", "$(DOLLAR)")
    if text.endswith("\\"):
        escaped += "$(sifman_nothing)"  # an empty macro keeps the backslash from joining the next line to this one
    return escaped


def _classad_text(label: str, text: str) -> str:
    """Return a text as a string of the ClassAd language. `label` names it in an error."""
    return '"' + _literal(label, re.sub(r'([\\"])', r"\\\1", text)) + '"'


def _word(word: str) -> str:
    """Return one argument, quoted for the line `arguments`."""
    if re.fullmatch(PLAIN_WORD, word):
        return word
    return "'" + _literal("the argument", word).replace("'", "''").replace('"', '""') + "'"


def _path(label: str, path: str, *, is_in_list: bool = True) -> str:
    """Return a path for the submit file. One that is transferred stands in a list, which commas divide."""
    if (is_in_list and "," in path) or path != path.strip():
        raise SifmanError(
            f"{label} '{excerpt(path)}' has a comma or outer spaces, which HTCondor cannot transfer",
            code="unusable-path",
        )
    return _literal(label, path)
