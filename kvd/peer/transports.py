"""How the bytes of a slice get from one end of a lane to the other."""

import os
from collections.abc import Callable
from typing import ClassVar, Protocol

from kvd.memory.plan import End, Order
from kvd.peer.messages import TransportName
from kvd.peer.wire import Wire
from kvd.protocol.errors import ConfigError

UCX_DEFAULTS = {
    "UCX_LOG_LEVEL": "error",  # or it warns of each run of a READ that broke off
    "UCX_TCP_TX_SEG_SIZE": "128k",  # over TCP, a READ in UCX's 8k segments takes twice as long
    "UCX_TCP_RX_SEG_SIZE": "128k",
}


class Transport(Protocol):
    """One for each end of each lane, used by that lane's thread. An OSError ends the lane."""

    most_lanes: ClassVar[int]
    slice_bytes: ClassVar[tuple[int, int]]  # the least and the most
    reads_in_flight: ClassVar[int]

    def __init__(self, wire: Wire, timeout: float) -> None: ...

    def idle(self) -> None:
        """At the sender, between slices. It may wait until the next read arrives."""

    def send(self, source: End, order: Order, require_lease: Callable[[], None]) -> None:
        """However this ends, nothing reads the source afterwards. A KvdError refuses the slice."""

    def receive(self, target: End) -> bytes | None:
        """Fill the target, or return the refusal. However this ends, nothing writes to it afterwards."""

    def close(self) -> None: ...


class Tcp:
    """The lane carries the bytes itself."""

    most_lanes: ClassVar = 64
    slice_bytes: ClassVar = 4 << 20, 16 << 20
    reads_in_flight: ClassVar = 2  # so that the sender has its next read before it has finished the last

    def __init__(self, wire: Wire, timeout: float) -> None:
        self._wire = wire

    def idle(self) -> None:
        pass

    def send(self, source: End, order: Order, require_lease: Callable[[], None]) -> None:
        self._wire.send_kv(source, order)

    def receive(self, target: End) -> bytes | None:
        return self._wire.receive(target)

    def close(self) -> None:
        pass


def transport_named(name: TransportName) -> type[Transport]:
    """Raises ConfigError if it cannot work here."""
    if name == "tcp":
        return Tcp
    for setting in UCX_DEFAULTS.items():
        os.environ.setdefault(*setting)
    try:
        from kvd.peer.nixl import Nixl

        Nixl.try_out()
    except ImportError as error:
        raise ConfigError(f'peer.transport is "nixl", which needs the package nixl-cu12: {error}') from None
    except OSError as error:
        raise ConfigError(f'peer.transport is "nixl", but its UCX back end does not start: {error}') from None
    return Nixl
