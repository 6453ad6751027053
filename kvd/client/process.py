"""Tells when a daemon's process is wholly gone.

A killed process's socket may close before the driver has stopped the copies that it had queued on a GPU.
"""

import ctypes
import os
import select
import socket
import struct

_PIDFD_OPEN = 434  # some builds of Python lack `os.pidfd_open`
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_EXIT_SECONDS = 30  # a process that lasts longer is not dying: it closed the socket itself
_GRACE_SECONDS = 2  # for a process that cannot be watched, as in another container


class PeerProcess:
    """The process at the other end of a Unix socket."""

    def __init__(self, connection: socket.socket) -> None:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        pid, _, _ = _CREDENTIALS.unpack(credentials)  # 0 if this namespace cannot see it
        self._fd: int = ctypes.CDLL(None).syscall(_PIDFD_OPEN, pid, 0)

    def wait_for_exit(self) -> None:
        exits = select.poll()
        if self._fd >= 0:
            exits.register(self._fd, select.POLLIN)
        exits.poll(1000 * (_EXIT_SECONDS if self._fd >= 0 else _GRACE_SECONDS))

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
