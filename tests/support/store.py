"""A real redis-server on loopback, which keeps nothing on disk."""

import shutil
import socket
import subprocess
import time

import pytest

from tests.support.command import free_ports

needs_redis = pytest.mark.skipif(
    not shutil.which("redis-server"), reason="redis-server is not installed"
)


class Store:
    """`with Store() as store`. It comes back from `kill` and `start` empty, on the same port."""

    def __init__(self, *options, tls=False):
        (self.port,) = free_ports(1)
        self.url = f"{'rediss' if tls else 'redis'}://127.0.0.1:{self.port}"
        ports = ["--port", 0, "--tls-port", self.port] if tls else ["--port", self.port]
        self._options = [str(word) for word in ("--bind", "127.0.0.1", *ports, *options)]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.kill()

    def start(self):
        command = ["redis-server", "--save", "", "--dbfilename", "none.rdb", *self._options]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        deadline = time.monotonic() + 30
        while self.process.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", self.port)):
                    return
            time.sleep(0.01)
        self.kill()
        raise RuntimeError(f"{command} did not start")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def cli(self, *words):
        """The answer to one command, as bytes."""
        command = ["redis-cli", "-h", "127.0.0.1", "-p", str(self.port), "--raw", *words]
        return subprocess.run(command, capture_output=True, check=True, timeout=30).stdout.strip()
