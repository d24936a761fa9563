"""`sifman doctor`."""

from __future__ import annotations

import os
import platform

import click

from sifman.base.version import VERSION
from sifman.cli import options, output
from sifman.container.doctor import diagnose
from sifman.container.presets.files import own_presets_folder
from sifman.container.presets.mpi_draft import draft_mpi_preset


@click.command()
@click.option("--mpi", is_flag=True, help="Instead, print a draft of a preset for the mpicc on PATH.")
@options.as_json
def doctor(mpi: bool, as_json: bool) -> int:
    """Start a test container, and check everything around it.

    It needs no network. The exit status is 1 if a check fails.

    \b
      srun --gres=gpu:1 sifman doctor
      sifman doctor --mpi > mpi.toml
    """
    if mpi and as_json:
        raise click.UsageError("--mpi prints a preset, which is TOML, so it does not go with --json")
    if mpi:
        output.show_line(draft_mpi_preset(os.environ))
        output.say(f"save this as {own_presets_folder(os.environ)}/mpi.toml, and then use --with mpi")
        return 0
    findings = list(diagnose(os.environ))
    if as_json:
        versions = {"sifman": VERSION, "python": platform.python_version(), "system": platform.platform()}
        output.show_json({**versions, "checks": findings})
    else:
        rows: list[tuple[str, str, str]] = []
        for finding in findings:
            rows.append((finding.status, finding.check, finding.detail))
            if finding.remedy:
                rows.append(("", "", f"try: {finding.remedy}"))
        output.show_table(rows)
    return 1 if any(finding.status == "fail" for finding in findings) else 0
