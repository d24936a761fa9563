"""buildah, whose images are what sifman's builds of Dockerfiles are compared with."""

import json
import os
import subprocess

from tests.lab.people import need_root
from tests.lab.tools import BUILDAH, missing


class Buildah:
    """A buildah that keeps all it has in one folder."""

    def __init__(self, folder, driver="vfs"):
        need_root("buildah without a range of user ids")
        if not (BUILDAH / "bin/buildah").exists():
            missing("buildah is not installed: run make test")
        self._folder = folder
        (folder / "tmp").mkdir(parents=True, exist_ok=True)
        (folder / "policy.json").write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
        (folder / "containers.conf").write_text(f'[engine]\nhelper_binaries_dir = ["{BUILDAH}/lib/podman"]\n')
        storage = [f"--root={folder}/root", f"--runroot={folder}/run", f"--storage-driver={driver}"]
        # Its mounts must not show in the machine's table, whose changes the launcher's tests would notice.
        self._program = ["unshare", "--mount", BUILDAH / "bin/buildah", *storage]
        self._policy = f"--signature-policy={folder}/policy.json"

    def __call__(self, *arguments, **options):
        env = {**os.environ, "PATH": f"{BUILDAH}/bin:/usr/sbin:/usr/bin", "TMPDIR": f"{self._folder}/tmp"}
        env["CONTAINERS_CONF"] = f"{self._folder}/containers.conf"
        done = subprocess.run([*self._program, *arguments], env=env, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def build(self, context, *options):
        """Build the Dockerfile in a folder, in Docker's own format, and return the image's ID."""
        own_options = ["--quiet", "--format=docker", "--isolation=chroot", "--tls-verify=false", self._policy]
        own_options += ["--ulimit=nofile=1024:1024", "--ulimit=nproc=4096:4096"]  # it may not raise them here
        return self("build", *own_options, *options, ".", cwd=context).split()[-1]

    def config_of(self, image):
        """Return the inner `config` object of the image's configuration."""
        return json.loads(self("inspect", "--type=image", image))["Docker"]["config"]

    def save(self, image, folder):
        """Write the image as an OCI layout whose layers are not compressed."""
        self("push", "--quiet", "--disable-compression", self._policy, image, f"oci:{folder}")
