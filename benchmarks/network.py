"""A single-layer image from a registry that gives each connection 20 MB/s, and answers after 50 ms."""

import socket
import socketserver
import threading
import time
from contextlib import suppress

from benchmarks import reference_image
from benchmarks.measure import cold, empty_home, installed_sifman, show
from tests.lab.registry import distribution

RATE, DELAY = 20e6, 0.05


class Relay(socketserver.BaseRequestHandler):
    def handle(self):
        time.sleep(DELAY)
        with socket.create_connection(self.server.target) as registry:
            threading.Thread(target=self.ask, args=(registry,), daemon=True).start()
            due = 0
            with suppress(OSError):
                while data := registry.recv(256 << 10):
                    due = max(due, time.monotonic() - 0.01) + len(data) / RATE
                    time.sleep(max(due - time.monotonic(), 0))
                    self.request.sendall(data)

    def ask(self, registry):
        with suppress(OSError):
            while data := self.request.recv(1 << 16):
                time.sleep(DELAY)
                registry.sendall(data)
            registry.shutdown(socket.SHUT_RDWR)


def main():
    (layer,) = reference_image.layers("single")
    with installed_sifman() as sifman, empty_home() as folder, distribution(folder) as registry:
        name = reference_image.push(registry, "single", [layer])
        with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
            relay.target, relay.daemon_threads = ("127.0.0.1", int(registry.host.partition(":")[2])), True
            threading.Thread(target=relay.serve_forever, daemon=True).start()
            cost, size = cold([sifman, "pull", name.replace(registry.host, f"127.0.0.1:{relay.server_address[1]}")])
            relay.shutdown()
    show("sifman pull, limited connections", cost, size)
    rate = layer["descriptor"]["size"] / cost.seconds
    print(f"{rate / 1e6:.0f} MB/s for the whole pull: {rate / RATE:.1f} times one connection")


if __name__ == "__main__":
    main()
