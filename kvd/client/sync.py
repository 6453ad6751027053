"""The client for threads. All of its calls are thread-safe."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Self, Unpack

from kvd.client.arguments import CacheOptions, Labels, PullOptions, SaveOptions
from kvd.client.attachments import AttachmentOptions, attaching, receiving
from kvd.client.base import BaseCache, BaseClient
from kvd.client.core import RuntimeDir
from kvd.client.group import GROUP_SECONDS, Group
from kvd.client.sleep import sleep, wake
from kvd.memory.arena import Arena
from kvd.protocol.layout import Layout
from kvd.protocol.messages import BACKGROUND, TierName
from kvd.protocol.ticket import TicketDict


class Cache(BaseCache):
    def offer(self, block_ids: Sequence[int], *, prompt: bytes = b"", **labels: Unpack[Labels]) -> TicketDict:
        """A ticket for one pull of these blocks. Leave them unchanged until `freed` or `finished` is done.

        `prompt` is a digest of what the blocks hold; a pull must give the same one.
        """
        return self._core.offer([self.handle], block_ids, prompt, labels)[0].result()

    def pull(
        self, ticket: TicketDict, block_ids: Sequence[int], **options: Unpack[PullOptions]
    ) -> Future[None]:
        """Fill these blocks with those of an offer, or with those that are pushed to a meeting."""
        return self._core.pull(self.handle, ticket, block_ids, options)

    def expect(self, block_ids: Sequence[int], **options: Unpack[PullOptions]) -> TicketDict:
        """A ticket for one push into these blocks. Leave them alone until `finished` is done."""
        return self._core.expect(self.handle, block_ids, options)[0].result()

    def push(
        self,
        ticket: TicketDict,
        block_ids: Sequence[int],
        *,
        layers: int | None = None,
        total: int | None = None,
        prompt: bytes = b"",
        **labels: Unpack[Labels],
    ) -> Future[None]:
        """Done when the bytes are in place at the receiver.

        If only the first `layers` are computed so far, or these are the first of `total` blocks, `advance`
        sends the rest.
        """
        return self._core.push(self.handle, ticket, block_ids, layers, total, prompt, labels)

    def finished(self, ticket: TicketDict) -> Future[None]:
        """The end of this cache's offer, expectation or push. It fails if the bytes did not arrive."""
        return self._core.finished(ticket, self.handle)

    def freed(self, ticket: TicketDict) -> Future[None]:
        """Done when the blocks are free again: at the end, or once they have been moved to RAM."""
        return self._core.freed(ticket, self.handle)

    def save(
        self,
        keys: Sequence[bytes],
        block_ids: Sequence[int],
        *,
        priority: int = BACKGROUND,
        **options: Unpack[SaveOptions],
    ) -> Future[int]:
        """Store blocks, one key each, in prefix order. The result is how many leading keys are now held."""
        return self._core.store.save([self.handle], keys, block_ids, priority, options)

    def lookup(self, keys: Sequence[bytes]) -> int:
        """How many leading keys the store holds, in any tier."""
        return self._core.store.lookup(self.handle, keys).result()

    def load(
        self, keys: Sequence[bytes], block_ids: Sequence[int], *, priority: int = 0, **labels: Unpack[Labels]
    ) -> Future[None]:
        """Fill the blocks from the store. Fails unless it holds every key."""
        return self._core.store.load(self.handle, keys, block_ids, priority, labels)

    def abort(self, transfer: Future[Any] | TicketDict) -> None:
        """Give up a transfer, or withdraw an offer. The blocks are free once its future is done."""
        self._core.abort(transfer, self.handle)

    def close(self) -> None:
        """Abort what fills the cache, and stop sharing its arena. Offers, whole pushes and saves go on."""
        self._core.memories.free(self._memory.arena)


class Client(BaseClient):
    def __init__(self, runtime_dir: RuntimeDir = None, *, wait: float = 10) -> None:
        super().__init__(runtime_dir, wait=wait)
        self._core.channel.tried.wait()

    def allocate(self, layout: Layout, **options: Unpack[CacheOptions]) -> Cache:
        """A zeroed cache. With no daemon running it is made here, and the daemon adopts it later."""
        return Cache(self._core, self._core.memories.allocate(layout, options))

    def make_arena(self, nbytes: int, *, device: str = "cpu") -> Arena:
        """Zeroed memory for a later `allocate`."""
        return self._core.memories.make_arena(nbytes, device)

    def sleep(self, level: int = 1) -> None:
        """Give up all caches' memory. Level 1 keeps their contents on the host, level 2 discards them.

        Their transfers end first, and their offers move to RAM or fail. Touch no tensor until `wake`.
        """
        sleep(self._core.memories, level)

    def wake(self, tags: Iterable[str] | None = None) -> None:
        """Bring back the caches with these tags (by default all), at the same addresses and handles."""
        wake(self._core.memories, tags)

    def offer(
        self,
        handles: Sequence[str],
        block_ids: Sequence[int],
        *,
        prompt: bytes = b"",
        **labels: Unpack[Labels],
    ) -> TicketDict:
        """As `Cache.offer`, for the same blocks of several ranks' caches: the ticket has a shard for each."""
        return self._core.offer(handles, block_ids, prompt, labels)[0].result()

    def finished(self, ticket: TicketDict) -> Future[None]:
        return self._core.finished(ticket)

    def freed(self, ticket: TicketDict) -> Future[None]:
        return self._core.freed(ticket)

    def save(
        self,
        handles: Sequence[str],
        keys: Sequence[bytes],
        block_ids: Sequence[int],
        *,
        priority: int = BACKGROUND,
        **options: Unpack[SaveOptions],
    ) -> Future[int]:
        """As `Cache.save`, for caches that each hold some of the model's layers and heads."""
        return self._core.store.save(handles, keys, block_ids, priority, options)

    def reset(self, *, tier: TierName | None = None, model: str | None = None) -> Future[int]:
        """Empty the store, or one tier or model of it. The result is the number of blocks dropped."""
        return self._core.store.reset(tier, model)

    def reset_multimodal(self, *, tier: TierName | None = None, model: str | None = None) -> Future[int]:
        """As `reset`, for the blocks that may depend on an image."""
        return self._core.store.reset_multimodal(tier, model)

    def load_adapter(self, model: str, name: str, digest: bytes) -> Future[int]:
        """Retire the blocks of other contents under this adapter's name. The result is their number."""
        return self._core.store.load_adapter(model, name, digest)

    def abort(self, transfer: Future[Any] | TicketDict) -> None:
        self._core.abort(transfer)

    def join(self, ticket: TicketDict, rank: int, *, timeout: float = GROUP_SECONDS) -> Group:
        """Take a place in the group of a ticket from `new_group`. Returns once all its ranks have."""
        return Group(self._core.join(ticket, rank, timeout))

    def attach(self, ticket: TicketDict, values: Mapping[str, Any], *, prompt: bytes = b"") -> TicketDict:
        """Send a copy of a dict of tensors and plain values with an offer or push. Hand on the result."""
        return attaching(self._core, ticket, values, prompt)()

    def attachment(self, ticket: TicketDict, **options: Unpack[AttachmentOptions]) -> dict[str, Any]:
        """The dict that the sender has attached. Each rank of the receiver may take it once."""
        return receiving(self._core, ticket, options)()

    def start_profile(self) -> None:
        """Have the daemon record its transfers, and what its threads do."""
        self._core.start_profile()

    def stop_profile(self) -> bytes:
        """The trace since `start_profile`, as JSON that Perfetto and chrome://tracing open."""
        return self._core.stop_profile()

    def close(self, *, keep_offers: bool = False) -> None:
        """Offers of other clients' caches are withdrawn, unless you know that nothing will write to them."""
        self._core.close(keep_offers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
