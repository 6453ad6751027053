"""A client's caches: their memory, and its adoption by each daemon."""

import secrets
import threading
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING

from kvd.client.arguments import CacheOptions, checked_spec
from kvd.client.calls import Call
from kvd.client.channel import Channel
from kvd.client.ordering import Ordering
from kvd.memory.arena import Arena
from kvd.memory.devices import arena_type, shared_name
from kvd.protocol.errors import AsleepError, DaemonDeadError, InvalidRequestError, KvdError
from kvd.protocol.layout import Layout, require_int
from kvd.protocol.messages import Adopt, Create, Free, Sleep
from kvd.protocol.paths import Sockets
from kvd.protocol.spec import CacheSpec

if TYPE_CHECKING:
    import torch


class Memory:
    """A cache's memory, as its worker sees it."""

    def __init__(self, spec: CacheSpec, arena: Arena, tag: str) -> None:
        self.spec = spec
        self.arena = arena
        self.handle = secrets.token_hex(16)
        self.tag = tag
        self.asleep = False  # from before its arena sleeps until a daemon may have it again

    @cached_property
    def layers(self) -> "list[torch.Tensor]":
        import torch

        layout, item = self.spec.layout, self.spec.layout.item_bytes
        elements = self.arena.tensor()[layout.offset : layout.nbytes].view(getattr(torch, layout.dtype))
        strides = [stride // item for stride in layout.byte_strides]
        return list(elements.as_strided((*layout.shape, layout.row_bytes // item), (*strides, 1)))


class Memories:
    """These calls wait for the daemon."""

    def __init__(self, sockets: Sockets, patience: float) -> None:
        self.by_handle: dict[str, Memory] = {}
        self.ordering = Ordering()
        self._changing = threading.RLock()  # a future's callback may run within a change
        self.channel = Channel(sockets, patience, self._reattachments)

    def require_other_thread(self) -> None:
        if self.channel.is_this_thread or self.ordering.is_this_thread:
            raise InvalidRequestError("a future's callback must not make a call that waits for the daemon")

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Caches are added, closed, put to sleep and woken by one thread at a time."""
        self.require_other_thread()
        with self._changing:
            yield

    def make_arena(self, nbytes: int, device: str) -> Arena:
        require_int("nbytes", nbytes, least=1)
        name, channel = shared_name(device), self.channel
        kind = arena_type(name)
        self.require_other_thread()
        channel.tried.wait()
        if channel.ready:
            with suppress(DaemonDeadError):
                fd = channel.submit(Call(Create(next(channel.ids), nbytes, name))).end.result()
                return kind(fd, nbytes, name)
        return kind.create(nbytes, name)

    def allocate(self, layout: Layout, options: CacheOptions) -> Memory:
        spec = checked_spec(layout, options)
        arena = options.get("arena") or self.make_arena(layout.nbytes, options.get("device", "cpu"))
        layout.require_room(arena.nbytes)
        memory = Memory(spec, arena, options.get("tag", "kv_cache"))
        with self.changing():
            if arena.asleep:
                raise AsleepError("the arena is asleep")
            if arena.fd < 0:
                raise InvalidRequestError("the arena is closed")
            try:
                self.share(memory)
            except KvdError:
                with self.channel.lock:
                    del self.by_handle[memory.handle]
                raise
        return memory

    def share(self, memory: Memory) -> None:
        """Have this daemon serve the cache, and all later ones. If it refuses, the cache counts as asleep."""
        try:
            with self.channel.lock:  # so that it is adopted once, even if a daemon attaches just now
                self.by_handle[memory.handle], memory.asleep = memory, False
                adopted = self.channel.submit(self._adoption(memory)).end
            adopted.result()
        except DaemonDeadError:
            pass  # the next daemon adopts it
        except KvdError:
            memory.asleep = True
            raise

    def free(self, arena: Arena) -> None:
        """Close every cache in this arena."""
        channel = self.channel
        with self.changing():
            self.ordering.drain()
            with channel.lock:
                handles = {handle for handle, memory in self.by_handle.items() if memory.arena is arena}
                for handle in handles:
                    del self.by_handle[handle]
            if not handles:
                return
            channel.abort_and_wait(lambda call: call.writes and not handles.isdisjoint(call.handles))
            try:
                arena.detach()  # its offers stand, so what the worker writes from now on must not reach them
            finally:
                freed = [channel.submit(Call(Free(next(channel.ids), handle))).end for handle in handles]
            if channel.ready:
                wait(freed)

    def _reattachments(self) -> list[Call]:
        calls = [self._adoption(memory) for memory in self.by_handle.values() if not memory.asleep]
        if asleep := [handle for handle, memory in self.by_handle.items() if memory.asleep]:
            calls.append(Call(Sleep(next(self.channel.ids), asleep)))
        return calls

    def _adoption(self, memory: Memory) -> Call:
        arena = memory.arena
        first = next(other for other in self.by_handle.values() if other.arena is arena)
        sibling = None if first is memory else first.handle
        request = Adopt(
            next(self.channel.ids), memory.handle, arena.device, memory.spec, arena.nbytes, sibling
        )
        return Call(request, fd=arena.fd)
