"""Whether a container gets this node's GPUs, and what the runtime must be told for that."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from sifman.base.gpu_setup import GpuSetup
from sifman.base.log import logger
from sifman.container.whole_nodes import job_has_whole_node
from sifman.gpu.grant import GpuChoice, choose_gpus, is_granted, scheduler_of
from sifman.gpu.local import local_vendor
from sifman.gpu.software import NVIDIA, GpuSoftware
from sifman.gpu.vendor import Vendor
from sifman.gpu.vendors import VENDORS
from sifman.images.session import Session
from sifman.launch.runtime_options import RuntimeOptions


@dataclass(frozen=True)
class GpuAccess:
    """This node's GPUs, and whether one container gets them."""

    vendor: Vendor | None
    """It is None on a node without GPUs."""
    choice: GpuChoice

    @classmethod
    def choose(cls, flag: bool | None, session: Session) -> GpuAccess:
        """Return the access that `--gpu` or `--no-gpu`, the settings and the job's grant add up to."""
        environ = session.environ
        vendor = local_vendor(environ)
        presence = vendor.presence if vendor else None
        choice = choose_gpus(flag, session.settings.gpu, presence, environ, lambda: job_has_whole_node(environ))
        logger.debug("the container gets %s, because %s", "the GPUs" if choice.wanted else "no GPU", choice.reason)
        return cls(vendor=vendor, choice=choice)

    def checked_against_grant(self, environ: Mapping[str, str], *, must_succeed: bool) -> GpuAccess:
        """Return the access with a note if the container will get fewer GPUs than the job has, or else raise that."""
        if not (self.vendor and self.choice.wanted and scheduler_of(environ) and is_granted(environ)):
            return self
        error = self.vendor.find_shortfall(environ)
        if error and must_succeed:
            raise error
        return replace(self, choice=replace(self.choice, note=f"{error}; try: {error.hint}")) if error else self

    def require_within_grant(self, requested: Mapping[str, str], environ: Mapping[str, str]) -> None:
        """Raise an error if the variables that are set for the container would give it another job's GPU."""
        if scheduler_of(environ):
            self._vendor_or_default.require_within_grant(requested, environ)

    def will_use_gpus(self, requested: Mapping[str, str], environ: Mapping[str, str]) -> bool:
        """Return whether programs will see a GPU. A job that hides them all uses the CPU on purpose."""
        return bool(self.choice.wanted and self.vendor and self.vendor.leaves_any_gpu({**environ, **requested}))

    def setup(self, software: GpuSoftware | None, options: RuntimeOptions, environ: Mapping[str, str]) -> GpuSetup:
        """Return the runtime's flags and the container's variables. `software` is None if it has not been read."""
        wanted = self.choice.wanted
        setup = self._vendor_or_default.setup(software, environ, wanted=wanted) if self.vendor or wanted else GpuSetup()
        return replace(setup, devices=()) if options.mounts_dev else setup

    @property
    def _vendor_or_default(self) -> Vendor:
        """The node's vendor. Without one, `--gpu` means `--nv`: the runtime may find a driver that sifman misses."""
        return self.vendor or VENDORS[NVIDIA]
