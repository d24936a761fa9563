"""Adding Debian or Ubuntu packages to an image, which takes a root that can write to it."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import replace

from sifman.base.errors import SifmanError
from sifman.base.text import excerpt
from sifman.builder.context import BuildContext
from sifman.builder.dockerfile.plan import plan_text
from sifman.builder.planning import BuildPlan, PlanInputs
from sifman.images.local import LocalImage

_APT_GET = "apt-get -q -o APT::Sandbox::User=root"
"""Without a range of user ids, apt cannot change to the account under which it usually downloads."""


def plan_alone(inputs: PlanInputs) -> BuildPlan:
    """Return the plan for a build that has only --from and --apt."""
    if not inputs.options.base:
        raise SifmanError("Debian packages need an image to go into", "--from IMAGE", code="missing-option")
    return plan(inputs.open_base(inputs.options.base), inputs.options.apt_packages, inputs)


def plan(base: LocalImage, packages: Sequence[str], inputs: PlanInputs) -> BuildPlan:
    """Return the plan that installs the packages in a base."""
    if wrong_names := [name for name in packages if not re.fullmatch(r"[A-Za-z0-9]\S*", name)]:
        problem = f"'{excerpt(wrong_names[0])}' is not the name of a Debian package"
        raise SifmanError(problem, "one --apt for each package", code="invalid-recipe")
    if base.container.contents and not base.container.which("apt-get"):
        raise SifmanError(f"{base.name} has no apt-get to install {packages[0]} with", code="missing-in-image")
    names = sorted(set(packages))
    install = f'DEBIAN_FRONTEND=noninteractive {_APT_GET} install -y --no-install-recommends "$@"'
    script = f"{_APT_GET} update && {install} && apt-get clean && rm -rf /var/lib/apt/lists/*"
    dockerfile = f"FROM base\nUSER root\nRUN {json.dumps(['/bin/sh', '-c', script, 'apt', *names])}\n"
    on_base = replace(inputs, open_base=lambda name: base, find_base=lambda name: base)
    planned = plan_text(dockerfile, "apt", BuildContext(base.container.path.parent), on_base, runs_triggers=False)
    return replace(planned, fingerprint={"kind": "apt", "packages": names}, steps=None)
