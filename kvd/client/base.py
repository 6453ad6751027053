"""The calls that never wait, and so are the same for `Client` and `AsyncClient`."""

import secrets
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kvd.client.core import Core, RuntimeDir
from kvd.client.memories import Memory
from kvd.client.storing import Reservation
from kvd.client.watch import Watch
from kvd.protocol import limits
from kvd.protocol.layout import Layout, require_int
from kvd.protocol.status import Counters
from kvd.protocol.ticket import TicketDict

if TYPE_CHECKING:
    import torch


class BaseClient:
    def __init__(self, runtime_dir: RuntimeDir = None, *, wait: float = 10) -> None:
        """While no daemon answers, a call waits `wait` seconds for one, then fails with DaemonDeadError."""
        self._core = Core(runtime_dir, wait)

    @property
    def attached(self) -> bool:
        """Whether a daemon has this client's caches, and answers."""
        return self._core.channel.ready

    @property
    def is_sleeping(self) -> bool:
        """Whether any of this client's caches is asleep."""
        return any(memory.asleep for memory in list(self._core.memories.by_handle.values()))

    def take_counters(self) -> dict[str, Counters]:
        """By operation, this client's transfers since the last call. Empty if none began or ended."""
        with self._core.channel.lock:
            return self._core.channel.tally.take()

    def meeting(self, transfer_id: str) -> TicketDict:
        """A ticket for a push that meets at this daemon. Senders `push` to it, and receivers `pull` it."""
        return self._core.meeting(transfer_id).as_dict()

    @staticmethod
    def new_group(size: int, *, max_bytes: int = 64 << 20) -> TicketDict:
        """A secret ticket, with which `size` workers of one node `join` for dicts of up to `max_bytes`."""
        require_int("size", size, least=1, most=limits.GROUP_RANKS)
        require_int("max_bytes", max_bytes, least=64, most=limits.GROUP_BYTES)
        return {"secret": secrets.token_hex(16), "size": size, "max_bytes": max_bytes}

    def hold(self, ticket: TicketDict) -> None:
        """Renew the ticket's lease until it is pulled or released, or this process ends."""
        self._core.hold(ticket)

    def unhold(self, ticket: TicketDict) -> None:
        """Stop renewing the lease, and leave the ticket good for others."""
        self._core.unhold(ticket)

    def release(self, ticket: TicketDict) -> None:
        """Tell the other side that this one will not come, so that it has its blocks back at once."""
        self._core.release(ticket)

    def reserve(self, handle: str, keys: Sequence[bytes], *, leading: bool = True) -> Reservation:
        """As `Cache.reserve`, for the model of the cache with this handle."""
        return self._core.store.reserve(handle, keys, leading)

    def watch(self, handle: str) -> Watch:
        """The changes to the store's blocks for the model of the cache with this handle, from now on."""
        return Watch(self._core.channel, handle)


class BaseCache:
    def __init__(self, core: Core, memory: Memory) -> None:
        self._core = core
        self._memory = memory

    @property
    def layout(self) -> Layout:
        return self._memory.spec.layout

    @property
    def layers(self) -> "list[torch.Tensor]":
        """For each layer, a tensor [blocks, heads, block_size, 2 * head_size] over the shared memory."""
        return self._memory.layers

    @property
    def handle(self) -> str:
        """A secret that lets another client of this daemon offer the cache's blocks."""
        return self._memory.handle

    def advance(
        self, ticket: TicketDict, block_ids: Sequence[int] = (), *, layers: int | None = None
    ) -> None:
        """More of a push is computed: the first `layers` (by default all) of its last chunk.

        `block_ids` begin the next chunk. A mistake here fails the push.
        """
        self._core.advance(self.handle, ticket, block_ids, layers)

    def reserve(self, keys: Sequence[bytes], *, leading: bool = True) -> Reservation:
        """A lookup whose hits cannot be evicted before they are loaded.

        With `leading=False` any key may hit, and the answer has a byte for each: 1 if it is held.
        """
        return self._core.store.reserve(self.handle, keys, leading)
