"""What gives a container the node's GPUs, or keeps it from them. `gpu` decides it, and `launch` plans with it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class GpuSetup:
    """What the runtime must be told about GPUs."""

    switched_on: Sequence[str] = ()
    """The runtime's options to give, such as "nv"."""
    switched_off: Sequence[str] = ()
    """Those that neither the site's configuration, as with `always use nv`, nor a variable may switch on."""
    devices: Sequence[str] = ()
    """The files to mount if the container does not get the node's /dev."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """The variables that tell the container which GPUs are its own."""

    def flags(self, *, joins_instance: bool) -> list[str]:
        """Return the runtime's flags. An instance got its GPUs when it was started."""
        flags = [f"--no-{option}" for option in self.switched_off]
        if not joins_instance:
            flags += [f"--{option}" for option in self.switched_on]
            flags += [f"--bind={device}" for device in self.devices]
        return flags

    def runtime_variables(self, environ: Mapping[str, str]) -> dict[str, str]:
        """Return new values for those of the runtime's own variables that would switch an option on again."""
        names = (
            f"{prefix}_{option.upper()}" for option in self.switched_off for prefix in ("APPTAINER", "SINGULARITY")
        )
        return {name: "0" for name in names if name in environ}
