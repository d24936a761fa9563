"""A real Distribution registry on loopback."""

import json
import socket
import subprocess
import time
from contextlib import contextmanager

import requests

from tests.lab.images import Index
from tests.lab.tools import need


class Registry:
    def __init__(self, port, storage):
        self.storage = storage
        self.host = f"127.0.0.1:{port}"
        self.url = f"http://{self.host}"
        self.session = requests.Session()
        self.session.trust_env = False

    def push(self, name, image):
        """Store an image or an index as `repository:tag`, and return its full name."""
        repository, _, tag = name.partition(":")
        for item in image.members if isinstance(image, Index) else ():
            self.push(f"{repository}:{item.digest}", item)
        for digest, blob in {} if isinstance(image, Index) else image.blobs.items():
            self.push_blob(repository, digest, blob)
        self.push_manifest(name, image.manifest, image.media_type)
        return f"{self.host}/{repository}:{tag}"

    def push_blob(self, repository, digest, data):
        base = f"{self.url}/v2/{repository}/blobs"
        if not self.session.head(f"{base}/{digest}").ok:
            location = self.session.post(f"{base}/uploads/").headers["Location"]
            self.session.put(location, params={"digest": digest}, data=data).raise_for_status()

    def push_manifest(self, name, manifest, media_type):
        repository, _, tag = name.partition(":")
        url = f"{self.url}/v2/{repository}/manifests/{tag}"
        response = self.session.put(url, data=manifest, headers={"Content-Type": media_type})
        assert response.ok, response.text


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def distribution(folder, storage=None, http=None, **sections):
    port, storage = free_port(), storage or folder / "storage"
    settings = {
        "version": "0.1",
        "log": {"level": "error", "accesslog": {"disabled": True}},
        "storage": {"filesystem": {"rootdirectory": str(storage)}},
        "http": {"addr": f"127.0.0.1:{port}", "secret": "lab", **(http or {})},
        **sections,
    }
    (folder / "registry.yml").write_text(json.dumps(settings))
    with open(folder / "registry.log", "w") as log:
        process = subprocess.Popen([need("docker-registry"), "serve", folder / "registry.yml"], stdout=log, stderr=log)
    try:
        for _ in range(400):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            assert process.poll() is None, (folder / "registry.log").read_text()
            time.sleep(0.05)
        yield Registry(port, storage)
    finally:
        process.terminate()
        process.wait()
