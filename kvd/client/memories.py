"""A client's caches: their memory, and its adoption by each daemon."""

import secrets
from concurrent.futures import wait
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from kvd.client.calls import Call
from kvd.client.channel import Channel
from kvd.memory.arena import Arena
from kvd.memory.devices import arena_type
from kvd.protocol.errors import DaemonDeadError, KvdError
from kvd.protocol.layout import require_int
from kvd.protocol.messages import Adopt, Create, Expect, Free, Load, Pull
from kvd.protocol.paths import Sockets
from kvd.protocol.spec import CacheSpec

if TYPE_CHECKING:
    import torch


class Memory:
    """A cache's memory, as its worker sees it."""

    def __init__(self, spec: CacheSpec, arena: Arena) -> None:
        self.spec = spec
        self.arena = arena
        self.handle = secrets.token_hex(16)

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
        self.channel = Channel(sockets, patience, self._adoptions)

    def make_arena(self, nbytes: int, device: str) -> Arena:
        require_int("nbytes", nbytes, least=1)
        kind, channel = arena_type(device), self.channel
        channel.require_other_thread()
        channel.tried.wait()
        if channel.ready:
            with suppress(DaemonDeadError):
                return kind(channel.submit(Call(Create(next(channel.ids), nbytes, device))).end.result())
        return kind.create(nbytes)

    def allocate(self, spec: CacheSpec, device: str, arena: Arena | None) -> Memory:
        self.channel.require_other_thread()
        memory = Memory(spec, arena or self.make_arena(spec.layout.nbytes, device))
        spec.layout.require_room(memory.arena.nbytes)
        with self.channel.lock:  # so that it is adopted once, even if a daemon attaches just now
            self.by_handle[memory.handle] = memory
            adopted = self.channel.submit(self._adoption(memory)).end
        try:
            adopted.result()
        except DaemonDeadError:
            pass  # the next daemon adopts it
        except KvdError:
            with self.channel.lock:
                self.by_handle.pop(memory.handle, None)
            raise
        return memory

    def free(self, arena: Arena) -> None:
        """Close every cache in this arena."""
        channel = self.channel
        channel.require_other_thread()
        with channel.lock:
            handles = {handle for handle, memory in self.by_handle.items() if memory.arena is arena}
            for handle in handles:
                del self.by_handle[handle]
        if not handles:
            return
        channel.abort_and_wait(
            lambda call: isinstance(call.request, Pull | Expect | Load) and call.request.handle in handles
        )
        # Its offers stand, so what the worker writes from now on must not reach them.
        arena.detach()
        freed = [channel.submit(Call(Free(next(channel.ids), handle))).end for handle in handles]
        if channel.ready:
            wait(freed)

    def _adoptions(self) -> list[Call]:
        return [self._adoption(memory) for memory in self.by_handle.values()]

    def _adoption(self, memory: Memory) -> Call:
        arena = memory.arena
        return Call(Adopt(next(self.channel.ids), memory.handle, arena.device, memory.spec), fd=arena.fd)
