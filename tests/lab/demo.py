"""`make demo`: pull and run an image. Without DEMO_IMAGE, it is one made of this machine's shell and Python."""

import os
import shlex
import subprocess
import sys
import tempfile
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from tests.lab import software
from tests.lab.images import Image, file, layer
from tests.lab.servers import serving

TRAINING = """\
import sys

print("Python", sys.version.split()[0], "in", open("/etc/os-release").read().strip())
points = [(x / 10, 3 * x / 10 + 1) for x in range(-10, 11)]
slope = offset = 0.0
for step in range(200):
    for x, y in points:
        error = slope * x + offset - y
        slope, offset = slope - 0.05 * error * x, offset - 0.05 * error
print("learned y = %.2f x + %.2f" % (slope, offset))
"""


def sifman(*arguments, **options):
    print(f"\n$ sifman {shlex.join(arguments)}", flush=True)
    if status := subprocess.run([sys.executable, "-m", "sifman", *arguments], **options).returncode:
        sys.exit(status)


def registry_of(image):
    """The two requests of the registry protocol that a pull needs, so that the demo takes only Python."""
    documents = {"1": image.manifest, image.digest: image.manifest, **image.blobs}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            data = documents.get(self.path.rpartition("/")[2])
            self.send_response(404 if data is None else 200)
            self.end_headers()
            self.wfile.write(data or b"")

        def handle(self):
            if self.rfile.peek(1)[:1] == b"\x16":  # a TLS greeting, which need not end in a newline
                self.wfile.write(b"HTTP/1.0 400 Plain HTTP only\r\n\r\n")
            else:
                super().handle()

        def log_message(self, *arguments):
            pass

    return serving(Handler)


def main():
    if subprocess.run([sys.executable, "-m", "sifman", "runtime"], capture_output=True).returncode:
        sifman("runtime", "install")
    if name := os.environ.get("DEMO_IMAGE"):
        sifman("pull", name)
        sifman("run", name, "sh", "-c", "cat /etc/os-release 2>/dev/null || echo Hello from the image")
        return

    print("Making a small image of this machine's shell and Python", flush=True)
    layers = [software.shell(), software.python(), layer(file("etc/os-release", 'NAME="sifman demo"\n'))]
    with (
        tempfile.TemporaryDirectory(prefix="sifman-demo-", dir="/var/tmp") as folder,
        registry_of(Image(layers, {"Env": software.PYTHON_ENV})) as server,
    ):
        os.environ |= {"SIFMAN_STORE": f"{folder}/store", "SIFMAN_STAGE_DIR": folder}  # so that nothing stays
        Path(folder, "train.py").write_text(TRAINING)
        name = f"127.0.0.1:{server.server_port}/demo/python:1"
        sifman("pull", name)
        sifman("ls")
        sifman("run", name, "python", "train.py", cwd=folder)


if __name__ == "__main__":
    main()
