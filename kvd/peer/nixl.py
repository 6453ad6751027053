"""Slices over NIXL. The lane carries only the words around each READ:

1. The sender holds the slice's blocks, and says where they lie.
2. The receiver READs them, and says when it has.
3. The sender confirms that the lease stood all along, or refuses. Only then are the bytes delivered.

Each end of a lane has an agent of its own, and closes it before it lets go of a slice that went wrong. So no
READ outlasts its slice, though NIXL can cancel none. The sender's agent for host memory is in a `Deputy`.
"""

import select
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Annotated, ClassVar

import msgspec
import numpy as np

from kvd.memory.arena import Arena
from kvd.memory.movers import copy
from kvd.memory.plan import End, Order, runs
from kvd.peer.agent import Agent, Runs, gpu_of, touching
from kvd.peer.deputy import LARGEST_MESSAGE, Deputy
from kvd.peer.exposure import Exposure
from kvd.peer.wire import Wire
from kvd.protocol.codec import Decoder

_RELEASE_EVERY_MILLISECONDS = 500


class Location(msgspec.Struct, frozen=True, tag=True):
    addresses: bytes  # little-endian, 64 bits each
    length: Annotated[int, msgspec.Meta(ge=1)]
    gpu: int | None
    metadata: bytes | None  # of the sender's agent, when it has changed


class Done(msgspec.Struct, frozen=True, tag=True):
    """From the receiver: it has read. From the sender: the lease stood."""


class _Kind(msgspec.Struct):
    type: str | None = None


_decode_kind, _decode_location = Decoder[_Kind](_Kind), Decoder[Location](Location)


class Nixl:
    most_lanes: ClassVar = 1  # each would register the arenas anew
    slice_bytes: ClassVar = 64 << 20, 64 << 20
    reads_in_flight: ClassVar = 1

    def __init__(self, wire: Wire, timeout: float) -> None:
        self._wire = wire
        self._timeout = timeout
        self._agent: Agent | None = None
        self._deputy: Deputy | None = None
        self._exposure = Exposure(idle_seconds=timeout)
        self._lane = select.poll()
        self._lane.register(wire.connection, select.POLLIN)

    @staticmethod
    def try_out() -> None:
        with closing(Agent(serving=False)):
            pass

    def idle(self) -> None:
        while self._deputy:
            self._deputy.release_closed()
            if self._lane.poll(_RELEASE_EVERY_MILLISECONDS):
                return

    def send(self, source: End, order: Order, require_lease: Callable[[], None]) -> None:
        with self._exposure.of(source, order) as exposed:
            if exposed is not source:
                copy(source, exposed)
            with touching(exposed.arena), self._ending_access_on_error():
                self._await_read(exposed, order)
        require_lease()
        self._wire.send_message(Done())

    def receive(self, target: End) -> bytes | None:
        if _kind_of(message := self._next_message()) is None:
            return message
        with self._exposure.of(target, target.order) as exposed:
            with touching(exposed.arena), self._ending_access_on_error():
                self._read(_decode_location(message), exposed, target.order)
            self._wire.send_message(Done())
            if _kind_of(message := self._next_message()) != Done.__name__:
                return message
            if exposed is not target:
                copy(exposed, target)
        return None

    def close(self) -> None:
        self._end_access()
        self._exposure.close()

    def _await_read(self, source: End, order: Order) -> None:
        agent = self._server_of(source.arena)
        addresses, length, gpu = _registered(agent, source, order)
        self._wire.send_message(Location(addresses.astype("<i8").tobytes(), length, gpu, agent.news()))
        if not self._lane.poll(self._timeout * 1000):
            raise TimeoutError("the receiver stalled for longer than peer.timeout")
        if _kind_of(self._next_message()) != Done.__name__:
            raise ConnectionError("the receiver did not end its READ")

    def _server_of(self, arena: Arena) -> Agent | Deputy:
        if arena.on_host:
            self._deputy = self._deputy or Deputy(self._timeout)
            return self._deputy
        self._agent = self._agent or Agent(serving=True)  # a deputy's CUDA context would take GPU memory
        return self._agent

    def _read(self, location: Location, target: End, order: Order) -> None:
        agent = self._agent = self._agent or Agent(serving=False)
        local = _registered(agent, target, order)
        remote = Runs(np.frombuffer(location.addresses, "<i8"), location.length, location.gpu)
        if len(remote.addresses) * remote.length != len(local.addresses) * local.length:
            raise ConnectionError("the sender located a slice of another size")
        if location.metadata:
            agent.meet(location.metadata, on_host=location.gpu is None)
        deadline = time.monotonic() + self._timeout

        def keep_waiting() -> None:
            if self._lane.poll(0):  # the sender is silent during a READ
                raise ConnectionError("the lane was closed")
            if time.monotonic() > deadline:
                raise TimeoutError("a READ stalled for longer than peer.timeout")

        agent.read(local, remote, keep_waiting)

    def _next_message(self) -> bytes:
        return self._wire.receive(most=LARGEST_MESSAGE) or b""

    def _end_access(self) -> None:
        if self._deputy:
            self._deputy.close()
        if self._agent:
            self._agent.close()

    @contextmanager
    def _ending_access_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._end_access()
            raise ConnectionError(str(error)) from error


def _kind_of(message: bytes) -> str | None:
    """None for a refusal."""
    return _decode_kind(message).type


def _registered(agent: Agent | Deputy, end: End, order: Order) -> Runs:
    offsets, length = runs(end, order)
    if (np.diff(offsets) == length).all():
        offsets, length = offsets[:1], end.nbytes
    return Runs(offsets + agent.register(end.arena), length, gpu_of(end.arena))
