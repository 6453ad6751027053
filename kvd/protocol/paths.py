"""Where the daemon's sockets are."""

import os
import socket
from pathlib import Path

from kvd.protocol.errors import ConfigError

_LONGEST_SOCKET_PATH = 107  # sockaddr_un.sun_path, less its terminator


def default_runtime_dir() -> Path:
    if chosen := os.environ.get("KVD_RUNTIME_DIR"):
        return Path(chosen)
    if os.geteuid() == 0:
        return Path("/run/kvd")
    if session_dir := os.environ.get("XDG_RUNTIME_DIR"):
        return Path(session_dir, "kvd")
    # Not /tmp, where another user could make the directory first. Nodes may share a home.
    return Path.home() / ".cache" / "kvd" / socket.gethostname()


class Sockets:
    def __init__(self, runtime_dir: str | os.PathLike[str] | None = None) -> None:
        self.directory = Path(runtime_dir or default_runtime_dir()).expanduser().absolute()
        self.data = self.directory / "kvd_data_socket"
        self.input = self.directory / "kvd_input_socket"
        self.output = self.directory / "kvd_output_socket"
        self.health = self.directory / "kvd_health_socket"
        self.memory = self.directory / "kvd_memory_socket"
        self.all = (self.data, self.input, self.output, self.health, self.memory)
        for path in self.all:
            if (length := len(bytes(path))) > _LONGEST_SOCKET_PATH:
                raise ConfigError(
                    f"the socket path {path} is too long ({length} bytes; Linux allows "
                    f"{_LONGEST_SOCKET_PATH}): choose a shorter runtime directory"
                )
