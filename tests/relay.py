"""A TCP relay on loopback before a daemon's two ports, with a valve on what the lanes carry back."""

import math
import socket
import threading
from contextlib import suppress

from kvd.cli.scratch import free_port_pair


class Relay:
    def __init__(self, target_port):
        while (port := free_port_pair()) == target_port:
            pass
        self.address = f"127.0.0.1:{port}"
        self.lane_bytes = 0
        self.seen = None  # a list here collects all that passes, on both ports and both ways
        self._limit = self._flip_at = math.inf
        self._valve = threading.Condition()
        self._sockets = [socket.create_server(("127.0.0.1", port + lanes)) for lanes in (0, 1)]
        for lanes, listener in enumerate(self._sockets.copy()):
            _in_background(self._accept, listener, target_port + lanes, bool(lanes))

    def stop_after(self, nbytes):
        with self._valve:
            self._limit = self.lane_bytes + nbytes
            self._valve.notify_all()

    def flip_a_bit_after(self, nbytes):
        self._flip_at = self.lane_bytes + nbytes

    def resume(self):
        self.stop_after(math.inf)

    @property
    def stopped(self):
        return self.lane_bytes >= self._limit

    def cut(self):
        """Drop every connection, and go on accepting new ones."""
        while len(self._sockets) > 2:
            _drop(self._sockets.pop())
        self.resume()

    def _accept(self, listener, port, metered):
        while True:
            near = listener.accept()[0]
            try:
                far = socket.create_connection(("127.0.0.1", port))
            except ConnectionRefusedError:
                _drop(near)
                continue
            self._sockets += near, far
            _in_background(self._forward, near, far, False)
            _in_background(self._forward, far, near, metered)

    def _forward(self, source, target, metered):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if metered:
                    with self._valve:
                        self._valve.wait_for(lambda: not self.stopped)
                        if 0 <= (at := self._flip_at - self.lane_bytes) < len(data):
                            data = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
                        self.lane_bytes += len(data)
                if self.seen is not None:
                    self.seen.append(data)
                target.sendall(data)
        target.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cut()
        for listener in self._sockets:
            _drop(listener)


def _drop(connection):
    with connection, suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _in_background(function, *arguments):
    def run():
        with suppress(OSError):
            function(*arguments)

    threading.Thread(target=run, daemon=True).start()
