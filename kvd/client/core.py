"""What `Client` and `AsyncClient` share. Only making and closing caches waits; the rest gives futures."""

import os
import secrets
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

from kvd.client.arguments import checked_digest, checked_keys, checked_priority
from kvd.client.calls import Call, failed, new_future
from kvd.client.channel import Channel
from kvd.memory.arena import Arena
from kvd.memory.blocks import pack_blocks
from kvd.memory.devices import arena_type
from kvd.protocol import limits
from kvd.protocol.errors import DaemonDeadError, InvalidRequestError, KvdError, TicketError
from kvd.protocol.layout import Layout, require_int
from kvd.protocol.messages import (
    Adopt,
    Create,
    Free,
    Hold,
    Load,
    Lookup,
    Offer,
    Pull,
    Release,
    Request,
    Reserve,
    Reset,
    Save,
    TierName,
)
from kvd.protocol.paths import Sockets
from kvd.protocol.spec import CacheSpec
from kvd.protocol.ticket import Ticket, TicketDict

if TYPE_CHECKING:
    import torch

RuntimeDir = str | os.PathLike[str] | None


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


class Reservation:
    """Hits that the store keeps until they are released, or a lease has passed."""

    def __init__(self, channel: Channel, call: Call) -> None:
        self._channel = channel
        self._end = call.end
        self.found: Future[int] = call.answer  # how many leading keys are held

    @property
    def ended(self) -> bool:
        return self._end.done()

    def release(self) -> None:
        self._channel.abort(self._end)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class Core:
    def __init__(self, runtime_dir: RuntimeDir, wait: float) -> None:
        self._memories: dict[str, Memory] = {}
        self._offers: dict[Ticket, Future[None]] = {}
        self._ended_offers: OrderedDict[Ticket, BaseException | None] = OrderedDict()
        self._holds: dict[Ticket, Future[None]] = {}
        self.channel = Channel(Sockets(runtime_dir), wait, self._adoptions)

    def make_arena(self, nbytes: int, device: str) -> Arena:
        require_int("nbytes", nbytes, least=1)
        kind, channel = arena_type(device), self.channel
        channel.require_other_thread()
        channel.tried.wait()
        if channel.ready:
            with suppress(DaemonDeadError):
                return kind(channel.submit(Call(Create(next(channel.ids), nbytes, device))).end.result())
        return kind.create(nbytes)

    def allocate(
        self,
        layout: Layout,
        *,
        model: str,
        device: str = "cpu",
        fingerprint: Mapping[str, str] | None = None,
        rank: int = 0,
        ranks: int = 1,
        total_heads: int | None = None,
        arena: Arena | None = None,
        label: str = "",
    ) -> Memory:
        self.channel.require_other_thread()
        fields = dict(fingerprint or {})
        if not all(isinstance(text, str) for text in (model, label, *fields, *fields.values())):
            raise InvalidRequestError("model must be a string, and fingerprint a mapping of strings")
        spec = CacheSpec(layout, model, fields, rank, ranks, total_heads or layout.heads * ranks, label)
        memory = Memory(spec, arena or self.make_arena(layout.nbytes, device))
        layout.require_room(memory.arena.nbytes)
        with self.channel.lock:  # so that it is adopted once, even if a daemon attaches just now
            if any(other.arena is memory.arena for other in self._memories.values()):
                raise InvalidRequestError("the arena holds another cache already")
            self._memories[memory.handle] = memory
            adopted = self.channel.submit(self._adoption(memory)).end
        try:
            adopted.result()
        except DaemonDeadError:
            pass  # the next daemon adopts it
        except KvdError:
            with self.channel.lock:
                self._memories.pop(memory.handle, None)
            raise
        return memory

    def offer(
        self, handles: Sequence[str], block_ids: Sequence[int], prompt: bytes
    ) -> tuple[Future[TicketDict], Future[None]]:
        """The ticket, and the end of the offer."""
        self.channel.require_other_thread()
        call = Call(
            Offer(next(self.channel.ids), list(handles), pack_blocks(block_ids), checked_digest(prompt))
        )
        ticket = new_future()  # not `call.answer`, which wakes its waiters before `finished` knows of it
        call.answer.add_done_callback(partial(self._offered, ticket, call.end))
        self._send(call)
        return ticket, call.end

    def finished(self, ticket: TicketDict) -> Future[None]:
        try:
            parsed = Ticket.parse(ticket)
        except TicketError as error:
            return failed(error)
        with self.channel.lock:
            if parsed in self._offers:
                return self._offers[parsed]
            unknown = TicketError("this client did not issue the ticket, or its offer ended long ago")
            outcome = self._ended_offers.get(parsed, unknown)
        future = new_future()
        future.set_exception(outcome) if outcome else future.set_result(None)
        return future

    def pull(
        self,
        memory: Memory,
        ticket: TicketDict,
        block_ids: Sequence[int],
        start: int,
        prompt: bytes,
        priority: int,
    ) -> Future[None]:
        def request(id: int) -> Pull:
            require_int("start", start, least=0)
            blocks = pack_blocks(block_ids)
            return Pull(
                id,
                memory.handle,
                Ticket.parse(ticket),
                blocks,
                start,
                checked_digest(prompt),
                checked_priority(priority),
            )

        return self._submit(request)

    def hold(self, ticket: TicketDict) -> None:
        parsed = Ticket.parse(ticket)
        with self.channel.lock:
            if parsed not in self._holds:
                future = self._holds[parsed] = self._submit(lambda id: Hold(id, parsed))
                future.add_done_callback(lambda _: self._drop_hold(parsed))

    def release(self, ticket: TicketDict) -> None:
        parsed = Ticket.parse(ticket)
        if hold := self._holds.get(parsed):
            self.channel.abort(hold)
        self._submit(lambda id: Release(id, parsed))

    def save(
        self, handles: Sequence[str], keys: Sequence[bytes], block_ids: Sequence[int], priority: int
    ) -> Future[int]:
        return self._submit(
            lambda id: Save(
                id, list(handles), checked_keys(keys), pack_blocks(block_ids), checked_priority(priority)
            )
        )

    def lookup(self, handle: str, keys: Sequence[bytes]) -> Future[int]:
        self.channel.require_other_thread()
        return self._submit(lambda id: Lookup(id, handle, checked_keys(keys)))

    def reserve(self, handle: str, keys: Sequence[bytes]) -> Reservation:
        return Reservation(
            self.channel, self._send(Call(Reserve(next(self.channel.ids), handle, checked_keys(keys))))
        )

    def load(
        self, handle: str, keys: Sequence[bytes], block_ids: Sequence[int], priority: int
    ) -> Future[None]:
        return self._submit(
            lambda id: Load(
                id, handle, checked_keys(keys), pack_blocks(block_ids), checked_priority(priority)
            )
        )

    def reset(self, tier: TierName | None, model: str | None) -> Future[int]:
        return self._submit(lambda id: Reset(id, tier, model))

    def abort(self, transfer: Future[Any] | TicketDict) -> None:
        self.channel.abort(transfer if isinstance(transfer, Future) else self.finished(transfer))

    def free(self, memory: Memory) -> None:
        self.channel.require_other_thread()
        with self.channel.lock:
            if not self._memories.pop(memory.handle, None):
                return
        self.channel.abort_and_wait(lambda call: getattr(call.request, "handle", None) == memory.handle)
        # Its offers stand, so what the worker writes from now on must not reach them.
        memory.arena.detach()
        freed = self._submit(lambda id: Free(id, memory.handle))
        if self.channel.ready:
            wait([freed])

    def close(self, keep_offers: bool) -> None:
        self.channel.require_other_thread()
        if not keep_offers:
            self.channel.abort_and_wait(lambda call: call.borrows)
        for memory in list(self._memories.values()):
            self.free(memory)
        self.channel.close()

    def _submit(self, request: Callable[[int], Request]) -> Future[Any]:
        try:
            return self._send(Call(request(next(self.channel.ids)))).end
        except KvdError as error:
            return failed(error)

    def _send(self, call: Call) -> Call:
        call.borrows = not self._memories.keys() >= set(getattr(call.request, "handles", ()))
        return self.channel.submit(call)

    def _adoptions(self) -> list[Call]:
        return [self._adoption(memory) for memory in self._memories.values()]

    def _adoption(self, memory: Memory) -> Call:
        arena = memory.arena
        return Call(Adopt(next(self.channel.ids), memory.handle, arena.device, memory.spec), fd=arena.fd)

    def _offered(self, ticket: Future[TicketDict], end: Future[None], answer: Future[Ticket]) -> None:
        if error := answer.exception():
            ticket.set_exception(error)
            return
        with self.channel.lock:
            self._offers[answer.result()] = end
        end.add_done_callback(partial(self._offer_ended, answer.result()))
        ticket.set_result(answer.result().as_dict())

    def _offer_ended(self, ticket: Ticket, end: Future[None]) -> None:
        with self.channel.lock:
            del self._offers[ticket]
            self._ended_offers[ticket] = end.exception()
            if len(self._ended_offers) > limits.REQUESTS_PER_CLIENT:
                self._ended_offers.popitem(last=False)

    def _drop_hold(self, ticket: Ticket) -> None:
        with self.channel.lock:
            del self._holds[ticket]
