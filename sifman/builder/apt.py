"""Adding Debian or Ubuntu packages to an image, which takes a root that can write to it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace

from sifman.base.errors import SifmanError
from sifman.builder import docker
from sifman.builder.context import BuildContext
from sifman.builder.planning import BuildPlan, PlanInputs

_APT_GET = "apt-get -q -o APT::Sandbox::User=root"
"""Without a range of user ids, apt cannot change to the account under which it usually downloads."""


def plan(packages: Sequence[str], inputs: PlanInputs) -> BuildPlan:
    """Return the plan that installs the packages in the one base that `inputs` opens."""
    base = inputs.open_base("base")
    if base.container.contents and not base.container.which("apt-get"):
        raise SifmanError(f"{base.name} has no apt-get to install {packages[0]} with", code="missing-in-image")
    names = sorted(set(packages))
    install = f'DEBIAN_FRONTEND=noninteractive {_APT_GET} install -y --no-install-recommends "$@"'
    script = f"{_APT_GET} update && {install} && apt-get clean && rm -rf /var/lib/apt/lists/*"
    dockerfile = f"FROM base\nUSER root\nRUN {json.dumps(['/bin/sh', '-c', script, 'apt', *names])}\n"
    planned = docker.plan_text(dockerfile, "apt", BuildContext(base.container.path.parent), inputs)
    return replace(planned, fingerprint={"kind": "apt", "packages": names})
