"""Starts kvd as systemd does, with a descriptor store, following sd_notify(3) and sd_listen_fds(3)."""

import os
import socket
import subprocess
import sys

from kvd.cli.scratch import ScratchDaemon

_EXEC = """
import fcntl, os, sys
fds = [fcntl.fcntl(int(fd), fcntl.F_DUPFD_CLOEXEC, 500) for fd in sys.argv[1].split()]
os.closerange(3, 500)
for place, fd in enumerate(fds, 3):
    os.dup2(fd, place)
os.execve(sys.argv[2], sys.argv[2:], os.environ | {"LISTEN_PID": str(os.getpid())})
"""


class ManagedDaemon(ScratchDaemon):
    def __init__(self, **tables):
        super().__init__(**tables)
        self._stored = {}
        self._notify = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._notify.bind(str(self.runtime_dir / "notify"))

    def stored(self):
        while True:
            try:
                message, fds, _, _ = socket.recv_fds(self._notify, 4096, 1)
            except BlockingIOError:
                return self._stored
            fields = dict(line.split("=") for line in message.decode().splitlines())
            if fields.get("FDSTORE") == "1":
                (self._stored[fields["FDNAME"]],) = fds
            elif fields.get("FDSTOREREMOVE") == "1":
                os.close(self._stored.pop(fields["FDNAME"]))

    def launch(self, command, log):
        stored = self.stored()
        env = os.environ | {
            "NOTIFY_SOCKET": self._notify.getsockname(),
            "LISTEN_FDS": str(len(stored)),
            "LISTEN_FDNAMES": ":".join(stored),
        }
        command = [sys.executable, "-c", _EXEC, " ".join(map(str, stored.values())), *command]
        return subprocess.Popen(command, stderr=log, env=env, pass_fds=list(stored.values()))

    def __exit__(self, *details):
        super().__exit__(*details)
        for fd in self.stored().values():
            os.close(fd)
        self._notify.close()
