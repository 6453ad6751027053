"""A process that serves one lane's READs of host memory in the daemon's stead.

Over TCP, UCX answers a READ in software, and aborts its process if the reader goes away meanwhile. Here that
ends only a link that was lost already. The process maps just the arenas that it is sent, and ends with its
socket. A request is an arena's descriptor, answered with its address there and the agent's metadata, or such
an address, to let that arena go.
"""

import os
import resource
import signal
import socket
import struct
import subprocess
import sys
import weakref
from contextlib import suppress

from kvd.memory.arena import Arena
from kvd.memory.host import HostArena
from kvd.peer.agent import Agent

LARGEST_MESSAGE = 1 << 20
_ADDRESS = struct.Struct("Q")


class Deputy:
    """The daemon's end, for one thread. It stands in for a serving `Agent`."""

    def __init__(self, timeout: float) -> None:
        self._addresses: weakref.WeakKeyDictionary[Arena, int] = weakref.WeakKeyDictionary()
        self._mapped: set[int] = set()
        self._news: bytes | None = None
        self._socket, its_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.settimeout(timeout)
        with its_end:
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            command = sys.executable, "-P", "-m", __name__
            self._process = subprocess.Popen(command, stdin=its_end.fileno(), env=environment)

    def register(self, arena: Arena) -> int:
        if arena not in self._addresses:
            socket.send_fds(self._socket, [b"+"], [arena.fd])
            if not (answer := self._socket.recv(LARGEST_MESSAGE)):
                raise ConnectionError("the process that serves NIXL's READs has ended")
            (address,), self._news = _ADDRESS.unpack_from(answer), answer[_ADDRESS.size :]
            self._addresses[arena] = address
            self._mapped.add(address)
        return self._addresses[arena]

    def news(self) -> bytes | None:
        news, self._news = self._news, None
        return news

    def release_closed(self) -> None:
        """The memory of an arena that the daemon has closed is free only after this."""
        self._addresses = weakref.WeakKeyDictionary(
            (arena, address) for arena, address in self._addresses.items() if arena.fd >= 0
        )
        for address in self._mapped - set(self._addresses.values()):
            self._socket.send(_ADDRESS.pack(address))
            self._mapped.remove(address)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._socket.close()


def _serve(daemon: socket.socket) -> None:
    agent, arenas = Agent(serving=True), dict[int, Arena]()
    while True:
        request, descriptors, _, _ = socket.recv_fds(daemon, _ADDRESS.size, 1)
        if descriptors:
            daemon.send(_ADDRESS.pack(_adopt(descriptors[0], agent, arenas)) + (agent.news() or b""))
        elif request:
            del arenas[_ADDRESS.unpack(request)[0]]
        else:
            return


def _adopt(descriptor: int, agent: Agent, arenas: dict[int, Arena]) -> int:
    arena = HostArena(descriptor)
    arenas[arena.address] = arena
    return agent.register(arena)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core would hold the KV
    for stop in (signal.SIGINT, signal.SIGTERM):  # sent to a whole service, while the daemon still drains
        signal.signal(stop, signal.SIG_IGN)
    with suppress(ConnectionError):
        _serve(socket.socket(fileno=sys.stdin.fileno()))
    os._exit(0)  # at once: unmapping an arena under the progress thread would crash it
