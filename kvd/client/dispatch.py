"""Sends each call when it may go: at once for the host, and for a GPU after its caller's kernels."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from kvd.client.calls import Call, failed
from kvd.client.memories import Memories
from kvd.memory.arena import Wait
from kvd.protocol.errors import AsleepError, KvdError
from kvd.protocol.messages import Advance, Request

_Fences = list[Callable[[], Wait | None]]


class Dispatch:
    def __init__(self, memories: Memories) -> None:
        self._by_handle = memories.by_handle
        self._channel = memories.channel
        self._ordering = memories.ordering

    def on_gpu(self, *handles: str) -> bool:
        """Whether any of them is this client's cache on a GPU. Others' caches are theirs to order."""
        return bool(self._fences(handles))

    def submit(self, request: Callable[[int], Request], send: Callable[[Call], Call]) -> Future[Any]:
        """`request` makes one with the given id. A bad argument fails through the future."""
        try:
            return send(Call(request(next(self._channel.ids)))).end
        except KvdError as error:
            return failed(error)

    def transfer(self, request: Callable[[int], Request]) -> Future[Any]:
        return self.submit(request, self.after_kernels)

    def now(self, call: Call) -> Call:
        """For a call that touches no block, or none before its `advance`."""
        own = [memory for handle in call.handles if (memory := self._by_handle.get(handle))]
        call.borrows = call.reads and len(own) < len(call.handles)
        call.fills_gpu = call.writes and not all(memory.arena.on_host for memory in own)
        return self._channel.submit(
            call, lambda: AsleepError.of_cache() if any(memory.asleep for memory in own) else None
        )

    def after_kernels(self, call: Call) -> Call:
        if not (fences := self._fences(call.handles)):
            return self.now(call)
        self._ordering.submit(fences, partial(self.now, call), call.finish)
        return call

    def in_turn(self, call: Call) -> Call:
        """For a call that must not pass those before it."""
        self._ordering.submit([], partial(self.now, call), call.finish)
        return call

    def advance(self, call: Call, blocks: bytes = b"", layers: int | None = None) -> None:
        def fail(error: KvdError) -> None:
            call.cause = call.cause or error
            self.abort(call.end)

        def send() -> None:
            if not call.cause:  # it would vouch for an earlier layer too
                self._channel.amend(call, Advance(call.request.id, blocks, layers))

        if fences := self._fences(call.handles):
            self._ordering.submit(fences, send, fail)
        else:
            send()

    def abort(self, future: Future[Any]) -> None:
        self._ordering.submit([], partial(self._channel.abort, future), lambda _: None)

    def _fences(self, handles: tuple[str, ...]) -> _Fences:
        arenas = {memory.arena for handle in handles if (memory := self._by_handle.get(handle))}
        return [arena.fence for arena in arenas if not arena.on_host]
