"""Lanes: long-lived TCP connections, each with a thread at either end."""

import asyncio
import socket
import threading
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, suppress

from kvd.memory.plan import End
from kvd.memory.queue import Job, SliceQueue
from kvd.memory.staging import own_stage
from kvd.peer import wire
from kvd.peer.messages import LaneRead
from kvd.protocol.claims import Read
from kvd.protocol.codec import Decoder
from kvd.protocol.errors import Failure, InvalidRequestError, KvdError, TransferError

Slice = tuple[Read, End]

_READS_IN_FLIGHT = 2  # so that the sender has its next read before it has finished the last
_decode_read = Decoder[LaneRead](LaneRead)
_decode_failure = Decoder[Failure](Failure)


class Lane:
    """Runs `work` on a thread, then reports on the loop what ended it. Only the loop closes the socket."""

    def __init__(
        self,
        connection: socket.socket,
        work: Callable[[socket.socket], None],
        on_end: Callable[["Lane", Exception | None], None],
    ) -> None:
        loop = asyncio.get_running_loop()
        self._connection = connection

        def ended(error: Exception | None) -> None:
            connection.close()
            on_end(self, error)

        def run() -> None:
            try:
                with closing(own_stage()):
                    work(connection)
            except Exception as error:
                loop.call_soon_threadsafe(ended, error)
            else:
                loop.call_soon_threadsafe(ended, None)

        self._thread = threading.Thread(target=run, name="lane", daemon=True)
        self._thread.start()

    def cut(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def join(self) -> None:
        self._thread.join()


def fetch_slices(queue: SliceQueue[Slice], peer: str, connection: socket.socket) -> None:
    """The receiving end."""
    asked: deque[tuple[Job[Slice], Slice]] = deque()
    try:
        while True:
            while len(asked) < _READS_IN_FLIGHT and (work := queue.take(wait=not asked)):
                asked.append(work)
                read, target = work[1]
                wire.send_message(connection, LaneRead(read, target.order))
            if not asked:
                return
            job, (_, target) = asked[0]
            refusal = wire.receive(connection, target)
            failure = None if refusal is None else _decode_failure(refusal).error()
            asked.popleft()
            queue.done(job, failure)
    except Exception as cause:
        why = "it stalled for longer than peer.timeout" if isinstance(cause, BlockingIOError) else cause
        error = TransferError(f"a lane to {peer} failed: {why}")
        for job, _ in asked:
            queue.done(job, error)
        raise error from None


def serve_slices(reading: Callable[[Read], AbstractContextManager[End]], connection: socket.socket) -> None:
    """The sending end. A refused read fails its own pull, and the lane goes on."""
    while request := wire.receive(connection):
        try:
            asked = _decode_read(request)
            with reading(asked.read) as source:
                if source.nbytes > max(wire.LARGEST_SLICE, source.page_bytes):
                    raise InvalidRequestError(f"a read of {source.nbytes:,} bytes is too large")
                wire.send_kv(connection, source, asked.order)
        except KvdError as error:
            wire.send_message(connection, Failure.of(error))
