"""A real Valkey or Redis on loopback. `make .tools/ready` unpacks Debian's Redis; a Valkey on PATH wins."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from kvd.cli.scratch import free_port_pair
from tests.prometheus import tool
from tests.support import eventually

_LIBRARIES = (Path(__file__).parent.parent / ".tools/usr/lib").glob("*-linux-gnu")
_ENVIRONMENT = os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(map(str, _LIBRARIES))}


class DirectoryServer:
    def __init__(self, password=None, certificate=None):
        """With `certificate`, a file that also holds its key, the port speaks TLS."""
        self.port = free_port_pair()
        self.url = f"valkey{'s' if certificate else ''}://127.0.0.1:{self.port}"
        self._options = {"bind": "127.0.0.1", "port": self.port, "save": "", "requirepass": password or ""}
        if certificate:
            self._options |= {"port": 0, "tls-port": self.port, "tls-auth-clients": "no"}
            self._options |= {"tls-cert-file": certificate, "tls-key-file": certificate}

    def start(self):
        command = [shutil.which("valkey-server") or tool("redis-server")]
        command += [word for name, value in self._options.items() for word in (f"--{name}", str(value))]
        self.process = subprocess.Popen(
            command, cwd=self._home.name, env=_ENVIRONMENT, stdout=subprocess.DEVNULL
        )
        eventually(self._listens)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _listens(self):
        assert self.process.poll() is None, "the server did not start"
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True

    def __enter__(self):
        self._home = tempfile.TemporaryDirectory()
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self._home.cleanup()
