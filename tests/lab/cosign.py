"""Real cosign, with keys of its own. It talks to the lab's registry and to no public service."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

from tests.lab.registry import free_port
from tests.lab.tools import need

FORMATS = ("old", "new")
_OFFLINE = ("--use-signing-config=false", "--tlog-upload=false")


def cosign(folder, *arguments):
    nowhere = f"http://127.0.0.1:{free_port()}"
    env = {"HOME": str(folder), "COSIGN_PASSWORD": "", "http_proxy": nowhere, "https_proxy": nowhere}
    done = subprocess.run([need("cosign"), *arguments], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@dataclass(frozen=True)
class Signer:
    folder: Path

    @classmethod
    def new(cls, folder, private_pem=None):
        """A signer with a new pair of keys, or with a private key that another program has made."""
        folder.mkdir(exist_ok=True)
        if private_pem:
            (folder / "private.pem").write_bytes(private_pem)
            cosign(folder, "import-key-pair", "--key", "private.pem", "--output-key-prefix", "cosign")
        else:
            cosign(folder, "generate-key-pair")
        return cls(folder)

    @property
    def key(self):
        return self.folder / "cosign.pub"

    def sign(self, registry, name, digest, format="new"):
        """Sign a digest in the repository of `name`, which is a name at the front."""
        flag = f"--new-bundle-format={str(format == 'new').lower()}"
        cosign(self.folder, "sign", "-y", "--key", "cosign.key", *_OFFLINE, flag, _at(registry, name, digest))

    def attest(self, registry, name, digest):
        (self.folder / "predicate.json").write_text('{"tested": true}')
        about = ("--predicate", "predicate.json", "--type", "https://example.org/tested")
        cosign(self.folder, "attest", "-y", "--key", "cosign.key", *_OFFLINE, *about, _at(registry, name, digest))


def _at(registry, name, digest):
    return f"{registry.host}/{name.rpartition(':')[0]}@{digest}"
