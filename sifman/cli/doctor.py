"""`sifman doctor`."""

from __future__ import annotations

import os
import platform

import click

from sifman.base.version import VERSION
from sifman.cli import options, output
from sifman.container.doctor import diagnose


@click.command()
@options.as_json
def doctor(as_json: bool) -> int:
    """Start a test container, and check everything around it.

    It needs no network. The exit status is 1 if a check fails.

    \b
      srun --gres=gpu:1 sifman doctor
    """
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
