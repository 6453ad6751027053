"""The client for asyncio. Its calls mean what `Client`'s do."""

import asyncio
from collections.abc import Coroutine, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Self, TypeVar, Unpack

from kvd.client.arguments import CacheOptions, Labels, PullOptions, SaveOptions
from kvd.client.attachments import AttachmentOptions, attaching, receiving
from kvd.client.base import BaseCache, BaseClient
from kvd.client.core import Core
from kvd.client.group import GROUP_SECONDS, AsyncGroup
from kvd.client.sleep import sleep, wake
from kvd.memory.arena import Arena
from kvd.protocol.layout import Layout
from kvd.protocol.messages import BACKGROUND, TierName
from kvd.protocol.ticket import TicketDict

T = TypeVar("T")


def _event_of(future: Future[Any]) -> asyncio.Event:
    loop, done = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(done.set)

    future.add_done_callback(wake)
    return done


async def _result(future: Future[T]) -> T:
    await _event_of(future).wait()
    return future.result()


async def _result_or_abort(core: Core, future: Future[T], end: Future[Any] | None = None) -> T:
    """When cancelled, abort the request and stay until its blocks are free."""
    end = end or future
    try:
        return await _result(future)
    except asyncio.CancelledError:
        core.abort(end)
        ended = _event_of(end)
        while not ended.is_set():
            with suppress(asyncio.CancelledError):
                await ended.wait()
        raise


class AsyncCache(BaseCache):
    """To abort a transfer, cancel the task that awaits it."""

    async def offer(
        self, block_ids: Sequence[int], *, prompt: bytes = b"", **labels: Unpack[Labels]
    ) -> TicketDict:
        return await _result_or_abort(self._core, *self._core.offer([self.handle], block_ids, prompt, labels))

    async def pull(
        self, ticket: TicketDict, block_ids: Sequence[int], **options: Unpack[PullOptions]
    ) -> None:
        await _result_or_abort(self._core, self._core.pull(self.handle, ticket, block_ids, options))

    async def expect(self, block_ids: Sequence[int], **options: Unpack[PullOptions]) -> TicketDict:
        return await _result_or_abort(self._core, *self._core.expect(self.handle, block_ids, options))

    def push(
        self,
        ticket: TicketDict,
        block_ids: Sequence[int],
        *,
        layers: int | None = None,
        total: int | None = None,
        prompt: bytes = b"",
        **labels: Unpack[Labels],
    ) -> Coroutine[Any, Any, None]:
        """It starts at the call, not at the `await`, so that `advance` may come in between."""
        future = self._core.push(self.handle, ticket, block_ids, layers, total, prompt, labels)
        return _result_or_abort(self._core, future)

    async def finished(self, ticket: TicketDict) -> None:
        await _result(self._core.finished(ticket, self.handle))

    async def freed(self, ticket: TicketDict) -> None:
        await _result(self._core.freed(ticket, self.handle))

    async def save(
        self,
        keys: Sequence[bytes],
        block_ids: Sequence[int],
        *,
        priority: int = BACKGROUND,
        **options: Unpack[SaveOptions],
    ) -> int:
        future = self._core.store.save([self.handle], keys, block_ids, priority, options)
        return await _result_or_abort(self._core, future)

    async def lookup(self, keys: Sequence[bytes]) -> int:
        return await _result(self._core.store.lookup(self.handle, keys))

    async def load(
        self, keys: Sequence[bytes], block_ids: Sequence[int], *, priority: int = 0, **labels: Unpack[Labels]
    ) -> None:
        await _result_or_abort(
            self._core, self._core.store.load(self.handle, keys, block_ids, priority, labels)
        )

    def abort(self, ticket: TicketDict) -> None:
        self._core.abort(ticket, self.handle)

    async def close(self) -> None:
        await asyncio.to_thread(self._core.memories.free, self._memory.arena)


class AsyncClient(BaseClient):
    async def allocate(self, layout: Layout, **options: Unpack[CacheOptions]) -> AsyncCache:
        memory = await asyncio.to_thread(self._core.memories.allocate, layout, options)
        return AsyncCache(self._core, memory)

    async def make_arena(self, nbytes: int, *, device: str = "cpu") -> Arena:
        return await asyncio.to_thread(self._core.memories.make_arena, nbytes, device)

    async def sleep(self, level: int = 1) -> None:
        await asyncio.to_thread(sleep, self._core.memories, level)

    async def wake(self, tags: Iterable[str] | None = None) -> None:
        await asyncio.to_thread(wake, self._core.memories, tags)

    async def offer(
        self,
        handles: Sequence[str],
        block_ids: Sequence[int],
        *,
        prompt: bytes = b"",
        **labels: Unpack[Labels],
    ) -> TicketDict:
        return await _result_or_abort(self._core, *self._core.offer(handles, block_ids, prompt, labels))

    async def finished(self, ticket: TicketDict) -> None:
        await _result(self._core.finished(ticket))

    async def freed(self, ticket: TicketDict) -> None:
        await _result(self._core.freed(ticket))

    def abort(self, ticket: TicketDict) -> None:
        self._core.abort(ticket)

    async def save(
        self,
        handles: Sequence[str],
        keys: Sequence[bytes],
        block_ids: Sequence[int],
        *,
        priority: int = BACKGROUND,
        **options: Unpack[SaveOptions],
    ) -> int:
        return await _result_or_abort(
            self._core, self._core.store.save(handles, keys, block_ids, priority, options)
        )

    async def reset(self, *, tier: TierName | None = None, model: str | None = None) -> int:
        return await _result(self._core.store.reset(tier, model))

    async def reset_multimodal(self, *, tier: TierName | None = None, model: str | None = None) -> int:
        return await _result(self._core.store.reset_multimodal(tier, model))

    async def load_adapter(self, model: str, name: str, digest: bytes) -> int:
        return await _result(self._core.store.load_adapter(model, name, digest))

    async def join(self, ticket: TicketDict, rank: int, *, timeout: float = GROUP_SECONDS) -> AsyncGroup:  # noqa: ASYNC109
        return AsyncGroup(await asyncio.to_thread(self._core.join, ticket, rank, timeout))

    async def attach(
        self, ticket: TicketDict, values: Mapping[str, Any], *, prompt: bytes = b""
    ) -> TicketDict:
        return await asyncio.to_thread(attaching(self._core, ticket, values, prompt))

    async def attachment(self, ticket: TicketDict, **options: Unpack[AttachmentOptions]) -> dict[str, Any]:
        return await asyncio.to_thread(receiving(self._core, ticket, options))

    async def start_profile(self) -> None:
        await asyncio.to_thread(self._core.start_profile)

    async def stop_profile(self) -> bytes:
        return await asyncio.to_thread(self._core.stop_profile)

    async def close(self, *, keep_offers: bool = False) -> None:
        await asyncio.to_thread(self._core.close, keep_offers)

    async def __aenter__(self) -> Self:
        await asyncio.to_thread(self._core.channel.tried.wait)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
