"""Starts kvd as systemd does, and takes its notifications, following sd_notify(3) and sd_listen_fds(3)."""

import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

from kvd.cli.scratch import ScratchDaemon

_EXEC = """
import fcntl, os, sys
fds = [fcntl.fcntl(int(fd), fcntl.F_DUPFD_CLOEXEC, 500) for fd in sys.argv[1].split()]
os.closerange(3, 500)
for place, fd in enumerate(fds, 3):
    os.dup2(fd, place)
own = str(os.getpid())
os.execve(sys.argv[2], sys.argv[2:], os.environ | {"LISTEN_PID": own, "WATCHDOG_PID": own})
"""


class ManagedDaemon(ScratchDaemon):
    def __init__(self, watchdog=0, fault=None, **tables):
        """`watchdog` is in seconds. `fault` names one of tests/faulty.py."""
        super().__init__(**tables)
        self._watchdog, self._fault = watchdog, fault
        self._stored, self._notices = {}, []
        self._caught_up = threading.Semaphore(0)
        self._address = str(self.runtime_dir / "notify")
        self._notify = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._notify.bind(self._address)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def stored(self):
        self._catch_up()
        return self._stored

    def notices(self):
        """All that the daemon has said so far, as lines such as READY=1."""
        self._catch_up()
        return self._notices.copy()

    def launch(self, command, log):
        stored = self.stored()
        env = os.environ | {
            "NOTIFY_SOCKET": self._address,
            "LISTEN_FDS": str(len(stored)),
            "LISTEN_FDNAMES": ":".join(stored),
        }
        if self._watchdog:
            env["WATCHDOG_USEC"] = str(int(self._watchdog * 1e6))
        if self._fault:
            command = [sys.executable, "-m", "tests.faulty", self._fault, *command[3:]]
        command = [sys.executable, "-c", _EXEC, " ".join(map(str, stored.values())), *command]
        root = Path(__file__).parent.parent
        return subprocess.Popen(command, stderr=log, env=env, pass_fds=list(stored.values()), cwd=root)

    def __exit__(self, *details):
        self.stop()
        for fd in self.stored().values():
            os.close(fd)
        self._notify.sendto(b"", self._address)
        self._listener.join()
        self._notify.close()
        super().__exit__(*details)

    def _catch_up(self):
        self._notify.sendto(b"CAUGHT_UP=1", self._address)
        self._caught_up.acquire()

    def _listen(self):
        while (received := socket.recv_fds(self._notify, 4096, 1))[0]:
            lines, fds = received[0].decode().splitlines(), received[1]
            fields = dict(line.split("=") for line in lines)
            if "CAUGHT_UP" in fields:
                self._caught_up.release()
            elif fields.get("FDSTORE") == "1":
                (self._stored[fields["FDNAME"]],) = fds
            elif fields.get("FDSTOREREMOVE") == "1":
                os.close(self._stored.pop(fields["FDNAME"]))
            else:
                self._notices += lines
