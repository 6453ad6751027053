"""Lanes: long-lived TCP connections, each with a thread at either end."""

import asyncio
import os
import socket
import threading
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, suppress
from functools import partial

from kvd.memory.plan import End
from kvd.memory.queue import Job, SliceQueue
from kvd.memory.staging import own_stage
from kvd.peer.messages import LaneRead
from kvd.peer.settings import PeerSettings
from kvd.peer.transports import Transport
from kvd.peer.wire import Wire
from kvd.protocol.claims import Read
from kvd.protocol.codec import Decoder
from kvd.protocol.errors import Failure, InvalidRequestError, KvdError, TransferError

Slice = tuple[Read, End]
Reading = Callable[[Read], AbstractContextManager[End]]

_decode_read = Decoder[LaneRead](LaneRead)
_decode_failure = Decoder[Failure](Failure)


class Lane:
    """Runs `work` on a thread, then reports on the loop what ended it. Only the loop closes the socket."""

    def __init__(
        self,
        wire: Wire,
        settings: PeerSettings,
        work: Callable[[Wire, Transport], None],
        on_end: Callable[["Lane", Exception | None], None],
    ) -> None:
        loop = asyncio.get_running_loop()
        self._connection = connection = wire.connection

        def ended(error: Exception | None) -> None:
            connection.close()
            on_end(self, error)

        def run() -> None:
            wake_without_preempting()
            try:
                with closing(own_stage()), closing(settings.transport(wire, settings.timeout)) as transport:
                    work(wire, transport)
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


def wake_without_preempting() -> None:
    """Or a lane that wakes takes the core from one that holds the GIL. A sandbox's refusal only slows."""
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def fetch_slices(queue: SliceQueue[Slice], peer: str, wire: Wire, transport: Transport) -> None:
    """The receiving end."""
    asked: deque[tuple[Job[Slice], Slice]] = deque()

    def ask() -> bool:
        if work := queue.take(wait=not asked):
            asked.append(work)
            read, target = work[1]
            wire.send_message(LaneRead(read, target.order))
        return work is not None

    def take() -> None:
        job, (_, target) = asked[0]
        refusal = transport.receive(target)
        failure = None if refusal is None else _decode_failure(refusal).error()
        asked.popleft()
        queue.done(job, failure)

    try:
        while True:  # in calls, so that an idle lane refers to no arena
            while len(asked) < transport.reads_in_flight and ask():
                pass
            if not asked:
                return
            take()
    except Exception as cause:
        why = "it stalled for longer than peer.timeout" if isinstance(cause, BlockingIOError) else cause
        error = TransferError(f"a lane to {peer} failed: {why}")
        for job, _ in asked:
            queue.done(job, error)
        raise error from None


def serve_slices(reading: Reading, wire: Wire, transport: Transport) -> None:
    """The sending end. A refused read fails its own pull, and the lane goes on."""
    while request := wire.receive():
        try:
            _serve(reading, _decode_read(request), transport)
        except KvdError as error:
            wire.send_message(Failure.of(error))
        transport.idle()


def _serve(reading: Reading, asked: LaneRead, transport: Transport) -> None:
    with reading(asked.read) as source:
        if source.nbytes > max(*transport.slice_bytes, source.page_bytes):
            raise InvalidRequestError(f"a read of {source.nbytes:,} bytes is too large")
        transport.send(source, asked.order, partial(_require_lease, reading, asked.read))


def _require_lease(reading: Reading, read: Read) -> None:
    with reading(read):
        pass
