"""A blocking socket that sends and fills whole lists of runs."""

import socket

ALIGNMENT = 32  # of every part of a record: the kernel copies a stream that is out of line a tenth slower
_MORE, _WAITALL = int(socket.MSG_MORE), int(socket.MSG_WAITALL)


class Stream:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    def send(self, unsent: list[memoryview], flags: int = 0) -> None:
        while unsent:
            unsent = _after(unsent, self._connection.sendmsg(unsent, (), flags))

    def send_more(self, unsent: list[memoryview]) -> None:
        """Their end may wait for the next `send`, to share a packet."""
        self.send(unsent, _MORE)

    def fill(self, unfilled: list[memoryview]) -> None:
        while unfilled:
            if not (count := self._connection.recvmsg_into(unfilled, 0, _WAITALL)[0]):
                raise ConnectionError("the lane was closed")
            unfilled = _after(unfilled, count)

    def receive(self, nbytes: int) -> bytes:
        self.fill([data := memoryview(bytearray(nbytes))])
        return bytes(data)


def _after(runs: list[memoryview], nbytes: int) -> list[memoryview]:
    if nbytes == sum(map(len, runs)):
        return []
    whole = 0
    while nbytes >= len(runs[whole]):
        nbytes -= len(runs[whole])
        whole += 1
    return [runs[whole][nbytes:], *runs[whole + 1 :]]
