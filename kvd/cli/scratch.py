"""Daemons and workers that last as long as one demo, benchmark or test."""

import multiprocessing
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self

import msgspec

from kvd.client.probe import check_health, get_status
from kvd.protocol.errors import DaemonDeadError
from kvd.protocol.paths import Sockets
from kvd.protocol.status import Status

_START_SECONDS = 60
_STOP_AT_ONCE: dict[str, dict[str, object]] = {"service": {"drain": 0}}


def free_port_pair() -> int:
    """A loopback port whose successor is free too, below those that the kernel hands to connections."""
    while True:
        port = secrets.choice(range(10_000, 30_000, 2))
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            socket.create_server(("127.0.0.1", port + 1)).close()
            return port


def loopback_peer(key_file: Path) -> dict[str, object]:
    return {"listen": f"127.0.0.1:{free_port_pair()}", "key_file": str(key_file)}


class ScratchDaemon:
    """A real `kvd serve` in a directory of its own. Keyword arguments are the tables of its config."""

    def __init__(self, **tables: dict[str, object]) -> None:
        self._directory = tempfile.TemporaryDirectory(prefix="kvd-")
        self.runtime_dir = Path(self._directory.name)
        self.config = self.runtime_dir / "kvd.toml"
        self.log = self.runtime_dir / "kvd.log"
        self.process: subprocess.Popen[bytes] | None = None
        self.config.write_text(
            "".join(
                f"{name}.{key} = {msgspec.json.encode(value).decode()}\n"
                for name, table in (_STOP_AT_ONCE | tables).items()
                for key, value in table.items()
            )
        )

    def start(self) -> Self:
        options = ["--config", str(self.config), "--runtime-dir", str(self.runtime_dir)]
        with self.log.open("a") as log:
            self.process = self.launch([sys.executable, "-m", "kvd", "serve", *options], log)
        deadline = time.monotonic() + _START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(DaemonDeadError):
                check_health(Sockets(self.runtime_dir), timeout=1)
                return self
            time.sleep(0.02)
        self.stop(signal.SIGKILL)
        raise DaemonDeadError(f"kvd did not start: {self.log.read_text()}")

    def launch(self, command: list[str], log: IO[str]) -> subprocess.Popen[bytes]:
        return subprocess.Popen(command, stderr=log)

    def status(self) -> Status:
        return get_status(Sockets(self.runtime_dir), timeout=10)

    def stop(self, how: signal.Signals = signal.SIGTERM) -> int | None:
        """Returns the exit code."""
        if not self.process:
            return None
        self.process.send_signal(how)
        self.process.send_signal(signal.SIGCONT)
        return self.process.wait()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._directory.cleanup()


_resident: Any = None  # in a worker process: the object that it serves


def _settle(make: Callable[..., object], *arguments: object) -> None:
    global _resident
    _resident = make(*arguments)


def _call(method: str, *arguments: object) -> Any:
    return getattr(_resident, method)(*arguments)


class Worker:
    """An object in a process of its own: `worker.call("method", ...)`."""

    def __init__(self, make: Callable[..., object], *arguments: object) -> None:
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._made = self._process.submit(_settle, make, *arguments)

    def call(self, method: str, *arguments: object) -> Any:
        self._made.result()
        return self._process.submit(_call, method, *arguments).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.shutdown(cancel_futures=True)
