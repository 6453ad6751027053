"""The calls that never wait, and so are the same for `Client` and `AsyncClient`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NotRequired, TypedDict

from kvd.client.core import Core, Memory, Reservation, RuntimeDir
from kvd.memory.arena import Arena
from kvd.protocol.layout import Layout
from kvd.protocol.ticket import TicketDict

if TYPE_CHECKING:
    import torch

BACKGROUND = 2**31  # the priority of saves: nobody waits for one


class CacheOptions(TypedDict):
    """The keyword arguments of `allocate`."""

    model: str  # caches exchange blocks only if this and `fingerprint` are equal
    fingerprint: NotRequired[Mapping[str, str]]
    label: NotRequired[str]  # names the model in `kvd status` and `kvd reset`
    device: NotRequired[str]
    rank: NotRequired[int]  # in tensor parallelism
    ranks: NotRequired[int]
    total_heads: NotRequired[int]  # of the model, where ranks replicate heads
    arena: NotRequired[Arena]  # from `make_arena`, for a caller that needs memory before it knows the layout


class BaseClient:
    def __init__(self, runtime_dir: RuntimeDir = None, *, wait: float = 10) -> None:
        """While no daemon answers, a call waits `wait` seconds for one, then fails with DaemonDeadError."""
        self._core = Core(runtime_dir, wait)

    @property
    def attached(self) -> bool:
        """Whether a daemon has this client's caches, and answers."""
        return self._core.channel.ready

    def hold(self, ticket: TicketDict) -> None:
        """Renew the ticket's lease until it is pulled or released, or this process ends."""
        self._core.hold(ticket)

    def release(self, ticket: TicketDict) -> None:
        """Tell the sender that no pull will come, so that it has its blocks back at once."""
        self._core.release(ticket)

    def reserve(self, handle: str, keys: Sequence[bytes]) -> Reservation:
        """As `Cache.reserve`, for the model of the cache with this handle."""
        return self._core.reserve(handle, keys)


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

    def reserve(self, keys: Sequence[bytes]) -> Reservation:
        """A lookup whose hits cannot be evicted before they are loaded."""
        return self._core.reserve(self.handle, keys)
