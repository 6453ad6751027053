"""What travels on an open lane: records, each a header and a sealed body of KV or of one message.

Long runs in host memory are sealed and opened where they lie. Short ones, and a GPU's, pass through the
thread's stage. Each end chooses for itself.
"""

import socket
import struct
from collections.abc import Callable
from functools import partial

import numpy as np

from kvd.memory.plan import End, Order, runs
from kvd.memory.staging import Piece, own_stage
from kvd.peer.seals import BATCH_BYTES, BATCH_RUNS, Batch, Body, Move, Seal
from kvd.peer.stream import ALIGNMENT, Stream
from kvd.protocol import limits
from kvd.protocol.codec import encode
from kvd.protocol.errors import InvalidRequestError, KvdError

_HEADER = struct.Struct("!?Q23x")  # whether KV follows rather than a message, and how many bytes
_Staging = Callable[[End, Order, Callable[[Piece], None]], None]


class Wire:
    """One end of a lane, for one thread. After any OSError it is out of step, and must be closed."""

    def __init__(self, connection: socket.socket, outgoing: Seal, incoming: Seal) -> None:
        self.connection = connection
        self._stream = Stream(connection)
        self._outgoing, self._incoming = outgoing, incoming

    def send_message(self, message: object) -> None:
        data = encode(message)
        padded = memoryview(data + bytes(-len(data) % ALIGNMENT))
        self._send(_HEADER.pack(False, len(data)), partial(_move_whole, padded))

    def send_kv(self, source: End, order: Order) -> None:
        try:
            body = _body(source, order, self._outgoing, own_stage().read)
            self._send(_HEADER.pack(True, source.nbytes), body)
        except KvdError as error:  # a refusal sent now would be taken for KV, so the lane must end
            raise ConnectionError(f"a record broke off: {error}") from error

    def receive(self, target: End | None = None, most: int = limits.SMALL_MESSAGE_BYTES) -> bytes | None:
        """The next record: a message of up to `most` bytes is returned, KV goes into `target`."""
        header = self._stream.receive(_HEADER.size)
        is_kv, nbytes = _HEADER.unpack(header)
        if is_kv and target is not None and nbytes == target.nbytes:
            body = _body(target, target.order, self._incoming, own_stage().write)
            self._incoming.receive(self._stream, header, body, nbytes)
            return None
        if is_kv or not 0 < nbytes <= most:
            raise ConnectionError(f"an unexpected record of {nbytes} bytes")
        padded = memoryview(bytearray(nbytes + -nbytes % ALIGNMENT))
        self._incoming.receive(self._stream, header, partial(_move_whole, padded), len(padded))
        return bytes(padded[:nbytes])

    def _send(self, header: bytes, body: Body) -> None:
        self._stream.send_more([memoryview(header)])
        self._outgoing.send(self._stream, header, body)


def run_length(end: End, order: Order) -> int:
    return runs(end.part(0, 0), order)[1]


def _body(end: End, order: Order, seal: Seal, staging: _Staging) -> Body:
    if end.arena.on_host and run_length(end, order) >= seal.shortest_run:
        offsets, length = runs(end, order)
        memory = np.asarray(end.arena).data.cast("B")
        if offsets.min() < 0 or offsets.max() + length > len(memory):  # the cipher checks no bounds
            raise InvalidRequestError("a slice lies outside its arena")
        return partial(_move_runs, memory, offsets.tolist(), length)
    return lambda move: staging(end, order, lambda piece: _move_whole(piece.data.cast("B"), move))


def _move_runs(memory: memoryview, offsets: list[int], length: int, move: Move) -> None:
    if each := min(BATCH_BYTES // length, BATCH_RUNS):
        for first in range(0, len(offsets), each):
            move(Batch(memory, offsets[first : first + each], length))
    else:
        for offset in offsets:
            _move_whole(memory[offset : offset + length], move)


def _move_whole(run: memoryview, move: Move) -> None:
    for start in range(0, len(run), BATCH_BYTES):
        move(Batch(run, [start], min(BATCH_BYTES, len(run) - start)))
