"""What travels on an open lane: records, each a header, a body of KV or of one message, and a tag.

Long runs in host memory are sealed and opened where they lie. Short ones, and a GPU's, pass through the
thread's stage. The bytes on the lane are the same, so each end chooses for itself.
"""

import socket
import struct
from collections.abc import Callable, Iterator

import numpy as np

from kvd.memory.plan import End, Order, runs
from kvd.memory.staging import Piece, own_stage
from kvd.peer.seals import BATCH_BYTES, TAG_BYTES, Batch, Move, Seal
from kvd.protocol import limits
from kvd.protocol.codec import encode
from kvd.protocol.errors import KvdError

_HEADER = struct.Struct("!?Q")  # whether KV follows rather than a message, and how many bytes
_MORE, _WAITALL = int(socket.MSG_MORE), int(socket.MSG_WAITALL)
SHORTEST_RUN = 4 << 10  # below which a call for each run costs more than a copy through the stage


class Wire:
    """One end of a lane, for one thread. After any OSError it is out of step, and must be closed."""

    def __init__(self, connection: socket.socket, outgoing: Seal, incoming: Seal) -> None:
        self.connection = connection
        self._outgoing, self._incoming = outgoing, incoming

    def send_message(self, message: object) -> None:
        data = memoryview(encode(message))
        record = bytearray(_HEADER.pack(False, len(data)))
        self._outgoing.begin(bytes(record), sending=True)
        for batch in _batches(data, [0], len(data)):
            self._outgoing.send(batch, lambda sealed: record.extend(b"".join(sealed)))
        self.connection.sendall(record + self._outgoing.tag())

    def send_kv(self, source: End, order: Order) -> None:
        header = _HEADER.pack(True, source.nbytes)
        self._outgoing.begin(header, sending=True)
        self.connection.sendall(header, _MORE)
        try:
            _in_batches(source, order, self._outgoing.most_runs, own_stage().read, self._send)
        except KvdError as error:  # a refusal sent now would be taken for KV, so the lane must end
            raise ConnectionError(f"a record broke off: {error}") from error
        self.connection.sendall(self._outgoing.tag())

    def receive(self, target: End | None = None, most: int = limits.SMALL_MESSAGE_BYTES) -> bytes | None:
        """The next record: a message of up to `most` bytes is returned, KV goes into `target`."""
        header = self._receive_exactly(_HEADER.size)
        is_kv, nbytes = _HEADER.unpack(header)
        self._incoming.begin(header, sending=False)
        message = None
        if is_kv and target is not None and nbytes == target.nbytes:
            _in_batches(target, target.order, self._incoming.most_runs, own_stage().write, self._receive)
        elif not is_kv and 0 < nbytes <= most:
            message = memoryview(bytearray(nbytes))
            for batch in _batches(message, [0], nbytes):
                self._receive(batch)
        else:
            raise ConnectionError(f"an unexpected record of {nbytes} bytes")
        if not self._incoming.matches(self._receive_exactly(TAG_BYTES)):
            raise ConnectionError("a record was changed on its way")
        return None if message is None else bytes(message)

    def _send(self, batch: Batch) -> None:
        self._outgoing.send(batch, self._transmit)

    def _transmit(self, unsent: Batch) -> None:
        while unsent:
            unsent = _after(unsent, self.connection.sendmsg(unsent, (), _MORE))

    def _receive(self, batch: Batch) -> None:
        self._incoming.receive(batch, self._fill)

    def _receive_exactly(self, nbytes: int) -> bytes:
        self._fill([data := memoryview(bytearray(nbytes))])
        return bytes(data)

    def _fill(self, unfilled: Batch) -> None:
        while unfilled:
            if not (count := self.connection.recvmsg_into(unfilled, 0, _WAITALL)[0]):
                raise ConnectionError("the lane was closed")
            unfilled = _after(unfilled, count)


def _in_batches(
    end: End,
    order: Order,
    most_runs: int,
    stage: Callable[[End, Order, Callable[[Piece], None]], None],
    move: Move,
) -> None:
    def move_runs(memory: memoryview, offsets: list[int], length: int) -> None:
        for batch in _batches(memory.cast("B"), offsets, length, most_runs):
            move(batch)

    if end.arena.on_host and run_length(end, order) >= SHORTEST_RUN:
        offsets, length = runs(end, order)
        move_runs(np.asarray(end.arena).data, offsets.tolist(), length)
    else:
        stage(end, order, lambda piece: move_runs(piece.data, [0], piece.staged.nbytes))


def run_length(end: End, order: Order) -> int:
    return runs(end.part(0, 0), order)[1]


def _batches(memory: memoryview, offsets: list[int], length: int, most_runs: int = 1) -> Iterator[Batch]:
    if each := min(BATCH_BYTES // length, most_runs):
        for first in range(0, len(offsets), each):
            yield [memory[offset : offset + length] for offset in offsets[first : first + each]]
    else:
        for offset in offsets:
            for start in range(offset, offset + length, BATCH_BYTES):
                yield [memory[start : min(start + BATCH_BYTES, offset + length)]]


def _after(batch: Batch, nbytes: int) -> Batch:
    if nbytes == sum(map(len, batch)):
        return []
    whole = 0
    while nbytes >= len(batch[whole]):
        nbytes -= len(batch[whole])
        whole += 1
    return [batch[whole][nbytes:], *batch[whole + 1 :]]
