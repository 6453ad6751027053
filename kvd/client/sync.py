"""The client for threads. All of its calls are thread-safe."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, Self, Unpack

from kvd.client.base import BACKGROUND, BaseCache, BaseClient, CacheOptions
from kvd.client.core import RuntimeDir
from kvd.memory.arena import Arena
from kvd.protocol.layout import Layout
from kvd.protocol.messages import TierName
from kvd.protocol.ticket import TicketDict


class Cache(BaseCache):
    def offer(self, block_ids: Sequence[int], *, prompt: bytes = b"") -> TicketDict:
        """A ticket for one pull of these blocks. Leave them unchanged until `finished` is done.

        `prompt` is a digest of what the blocks hold; a pull must give the same one.
        """
        return self._core.offer([self.handle], block_ids, prompt)[0].result()

    def finished(self, ticket: TicketDict) -> Future[None]:
        """Done when the offered blocks are free again. It fails if they were not pulled."""
        return self._core.finished(ticket)

    def pull(
        self,
        ticket: TicketDict,
        block_ids: Sequence[int],
        *,
        start: int = 0,
        prompt: bytes = b"",
        priority: int = 0,
    ) -> Future[None]:
        """Fill these blocks with the ticket's, less its first `start`. Lower priorities go first."""
        return self._core.pull(self._memory, ticket, block_ids, start, prompt, priority)

    def save(
        self, keys: Sequence[bytes], block_ids: Sequence[int], *, priority: int = BACKGROUND
    ) -> Future[int]:
        """Store blocks, one key each, in prefix order. The result is how many leading keys are now held."""
        return self._core.save([self.handle], keys, block_ids, priority)

    def lookup(self, keys: Sequence[bytes]) -> int:
        """How many leading keys the store holds, in any tier."""
        return self._core.lookup(self.handle, keys).result()

    def load(self, keys: Sequence[bytes], block_ids: Sequence[int], *, priority: int = 0) -> Future[None]:
        """Fill the blocks from the store. Fails unless it holds every key."""
        return self._core.load(self.handle, keys, block_ids, priority)

    def abort(self, transfer: Future[Any] | TicketDict) -> None:
        """Give up a transfer, or withdraw an offer. The blocks are free once its future is done."""
        self._core.abort(transfer)

    def close(self) -> None:
        """Abort the cache's pulls and loads, and stop sharing it. Its offers and saves go on."""
        self._core.free(self._memory)


class Client(BaseClient):
    def __init__(self, runtime_dir: RuntimeDir = None, *, wait: float = 10) -> None:
        super().__init__(runtime_dir, wait=wait)
        self._core.channel.tried.wait()

    def allocate(self, layout: Layout, **options: Unpack[CacheOptions]) -> Cache:
        """A zeroed cache. With no daemon running it is made here, and the daemon adopts it later."""
        return Cache(self._core, self._core.allocate(layout, **options))

    def make_arena(self, nbytes: int, *, device: str = "cpu") -> Arena:
        """Zeroed memory for a later `allocate`."""
        return self._core.make_arena(nbytes, device)

    def offer(self, handles: Sequence[str], block_ids: Sequence[int], *, prompt: bytes = b"") -> TicketDict:
        """As `Cache.offer`, for the same blocks of several ranks' caches: the ticket has a shard for each."""
        return self._core.offer(handles, block_ids, prompt)[0].result()

    def finished(self, ticket: TicketDict) -> Future[None]:
        return self._core.finished(ticket)

    def save(
        self,
        handles: Sequence[str],
        keys: Sequence[bytes],
        block_ids: Sequence[int],
        *,
        priority: int = BACKGROUND,
    ) -> Future[int]:
        """As `Cache.save`, for caches that each hold some of the model's heads."""
        return self._core.save(handles, keys, block_ids, priority)

    def reset(self, *, tier: TierName | None = None, model: str | None = None) -> Future[int]:
        """Empty the store, or one tier or model of it. The result is the number of blocks dropped."""
        return self._core.reset(tier, model)

    def abort(self, transfer: Future[Any] | TicketDict) -> None:
        self._core.abort(transfer)

    def close(self, *, keep_offers: bool = False) -> None:
        """Offers of other clients' caches are withdrawn, unless you know that nothing will write to them."""
        self._core.close(keep_offers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
