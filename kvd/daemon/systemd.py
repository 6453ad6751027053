"""systemd's descriptor store, as sd_notify(3) and sd_listen_fds(3) describe it. Without systemd, a no-op."""

import os
import socket
from array import array

import structlog

log = structlog.get_logger()

_FIRST_FD = 3


class DescriptorStore:
    def inherited(self) -> dict[str, int]:
        """What the last daemon of this service gave to `keep`."""
        if os.environ.get("LISTEN_PID") != str(os.getpid()):
            return {}
        names = os.environ.get("LISTEN_FDNAMES", "").split(":")[: int(os.environ.get("LISTEN_FDS", 0))]
        return {name: fd for fd, name in enumerate(names, _FIRST_FD)}

    def keep(self, name: str, fd: int) -> None:
        _notify(f"FDSTORE=1\nFDNAME={name}\nFDPOLL=0", fd)

    def drop(self, name: str) -> None:
        _notify(f"FDSTOREREMOVE=1\nFDNAME={name}")


def _notify(message: str, *fds: int) -> None:
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    if address.startswith("@"):
        address = f"\0{address[1:]}"
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", fds))] if fds else []
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.settimeout(5)
        try:
            manager.sendmsg([message.encode()], rights, 0, address)
        except OSError as error:
            log.warning("cannot reach systemd", cause=str(error))
