"""What `Client` and `AsyncClient` share: each call as a request, whose outcome is a future."""

import os
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from msgspec.structs import replace

from kvd.client import probe
from kvd.client.arguments import (
    Labels,
    PullOptions,
    checked_count,
    checked_digest,
    checked_labels,
    checked_priority,
    checked_timeout,
)
from kvd.client.calls import Call, failed, new_future
from kvd.client.dispatch import Dispatch
from kvd.client.issued import Issued, Name
from kvd.client.memories import Memories
from kvd.client.storing import StoreCalls
from kvd.memory.blocks import pack_blocks
from kvd.protocol import messages as m
from kvd.protocol.errors import DaemonDeadError, KvdError, TicketError
from kvd.protocol.groups import parse_group_ticket
from kvd.protocol.paths import Sockets
from kvd.protocol.ticket import Meeting, Ticket, TicketDict, attachment_of, parse_ticket

if TYPE_CHECKING:
    from kvd.client.member import Member


RuntimeDir = str | os.PathLike[str] | None
_PROFILE_SECONDS = 30


class Core:
    def __init__(self, runtime_dir: RuntimeDir, wait: float) -> None:
        self.memories = Memories(Sockets(runtime_dir), wait)
        self.channel = self.memories.channel
        self._dispatch = Dispatch(self.memories)
        self.store = StoreCalls(self.memories, self._dispatch)
        self._issued = Issued()
        self._holds: dict[Ticket | Meeting, Future[None]] = {}
        self._members: WeakSet[Member] = WeakSet()

    def offer(
        self, handles: Sequence[str], block_ids: Sequence[int], prompt: bytes, labels: Labels
    ) -> tuple[Future[TicketDict], Future[None]]:
        """The ticket, and the end of the offer."""
        id, blocks, digest = next(self.channel.ids), pack_blocks(block_ids), checked_digest(prompt)
        early = self._dispatch.on_gpu(*handles)
        request = m.Offer(
            id, list(handles), blocks, digest, tell_parked=True, early=early, **checked_labels(labels)
        )
        return self._issue(request, lambda ticket: ticket, None)

    def expect(
        self, handle: str, block_ids: Sequence[int], options: PullOptions
    ) -> tuple[Future[TicketDict], Future[None]]:
        """The ticket, and the end of the push."""
        here = Meeting(secrets.token_hex(16))
        request = self._receiving(handle, here, block_ids, options, next(self.channel.ids))
        assert isinstance(request, m.Expect)
        request = replace(request, early=self._dispatch.on_gpu(handle))
        return self._issue(request, lambda _: self.meeting(here.transfer_id), handle)

    def meeting(self, transfer_id: str) -> Meeting:
        if not (welcome := self.channel.welcome):
            raise DaemonDeadError("no daemon has answered this client yet")
        return _parse_meeting({"transfer_id": transfer_id, "boot": welcome.boot, "peer": welcome.peer})

    def pull(
        self, handle: str, ticket: TicketDict, block_ids: Sequence[int], options: PullOptions
    ) -> Future[None]:
        return self._dispatch.transfer(
            lambda id: self._receiving(handle, parse_ticket(ticket), block_ids, options, id)
        )

    def push(
        self,
        handle: str,
        ticket: TicketDict,
        block_ids: Sequence[int],
        layers: int | None,
        total: int | None,
        prompt: bytes,
        labels: Labels,
    ) -> Future[None]:
        try:
            meeting, blocks = _parse_meeting(ticket), pack_blocks(block_ids)
            request = m.Push(
                id=next(self.channel.ids),
                handle=handle,
                ticket=meeting,
                total=checked_count("total", total) or len(block_ids),
                blocks=blocks,
                layers=checked_count("layers", layers),
                prompt=checked_digest(prompt),
                tell_parked=True,
                **checked_labels(labels),
            )
            call = Call(request)
        except KvdError as error:
            return failed(error)
        self._issued.add((meeting, handle), call)
        return self._dispatch.after_kernels(call).end

    def advance(self, handle: str, ticket: TicketDict, block_ids: Sequence[int], layers: int | None) -> None:
        blocks, layers = pack_blocks(block_ids), checked_count("layers", layers)
        if call := self._issued.sending((_parse_meeting(ticket), handle)):
            self._dispatch.advance(call, blocks, layers)

    def finished(self, ticket: TicketDict, handle: str | None = None) -> Future[None]:
        try:
            return self._issued.finished(_name(parse_ticket(ticket), handle))
        except TicketError as error:
            return failed(error)

    def freed(self, ticket: TicketDict, handle: str | None = None) -> Future[None]:
        try:
            return self._issued.freed(_name(parse_ticket(ticket), handle))
        except TicketError as error:
            return failed(error)

    def hold(self, ticket: TicketDict) -> None:
        for parsed in _with_attachment(ticket):
            self._hold(parsed)

    def unhold(self, ticket: TicketDict) -> None:
        for parsed in _with_attachment(ticket):
            if hold := self._holds.get(parsed):
                self.channel.abort(hold)

    def release(self, ticket: TicketDict) -> None:
        self.unhold(ticket)
        for parsed in _with_attachment(ticket):
            self._release(parsed)

    def _hold(self, parsed: Ticket | Meeting) -> None:
        with self.channel.lock:
            if parsed not in self._holds:
                future = self._holds[parsed] = self._dispatch.submit(
                    lambda id: m.Hold(id, parsed) if isinstance(parsed, Ticket) else m.HoldPush(id, parsed),
                    self._dispatch.now,
                )
                future.add_done_callback(lambda _: self._drop_hold(parsed))

    def _release(self, parsed: Ticket | Meeting) -> None:
        self._dispatch.submit(
            lambda id: m.Release(id, parsed) if isinstance(parsed, Ticket) else m.ReleasePush(id, parsed),
            self._dispatch.in_turn,
        )

    def join(self, ticket: TicketDict, rank: int, timeout: float) -> "Member":
        from kvd.client.member import Member  # which imports torch

        group = parse_group_ticket(ticket)
        member = Member(self._sockets_when_ready(), group, rank, timeout)
        with self.channel.lock:
            self._members.add(member)
        return member

    def start_profile(self) -> None:
        probe.start_profile(self._sockets_when_ready(), _PROFILE_SECONDS)

    def stop_profile(self) -> bytes:
        return probe.stop_profile(self._sockets_when_ready(), _PROFILE_SECONDS)

    def _sockets_when_ready(self) -> Sockets:
        self.memories.require_other_thread()
        self.channel.require_ready()
        return self.channel.sockets

    def abort(self, transfer: Future[Any] | TicketDict, handle: str | None = None) -> None:
        self._dispatch.abort(transfer if isinstance(transfer, Future) else self.finished(transfer, handle))
        if attachment := attachment_of(transfer):
            self._dispatch.abort(self.finished(attachment))

    def close(self, keep_offers: bool) -> None:
        self.memories.require_other_thread()
        with self.channel.lock:
            members = list(self._members)
        for member in members:
            member.close()
        self.memories.ordering.drain()
        if not keep_offers:
            self.channel.abort_and_wait(lambda call: call.borrows)
        with ExitStack() as closing:  # all of it, even if a GPU is lost
            closing.callback(self.channel.close)
            closing.callback(self.memories.ordering.close)
            for memory in list(self.memories.by_handle.values()):
                closing.callback(self.memories.free, memory.arena)

    @staticmethod
    def _receiving(
        handle: str, ticket: Ticket | Meeting, block_ids: Sequence[int], options: PullOptions, id: int
    ) -> m.Pull | m.Expect:
        labels = checked_labels(options, others=PullOptions.__optional_keys__)
        order = (
            pack_blocks(block_ids),
            checked_count("start", options.get("start")) or 0,
            checked_digest(options.get("prompt", b"")),
            checked_priority(options.get("priority", 0)),
        )
        if isinstance(ticket, Ticket):
            return m.Pull(id, handle, ticket, *order, **labels)
        return m.Expect(id, handle, ticket, *order, checked_timeout(options.get("timeout")), **labels)

    def _issue(
        self, request: m.Offer | m.Expect, ticket_of: Callable[[Any], Ticket | Meeting], handle: str | None
    ) -> tuple[Future[TicketDict], Future[None]]:
        """Its caller waits for the ticket, so it leaves before a GPU's kernels end, and an Advance after."""

        def answered(answer: Future[Any]) -> None:
            if error := answer.exception():
                issued.set_exception(error)
                return
            ticket = ticket_of(answer.result())
            self._issued.add(_name(ticket, handle), call)
            issued.set_result(ticket.as_dict())

        self.memories.require_other_thread()
        call = Call(request)
        issued = new_future()  # not `call.answer`, which wakes its waiters before `finished` knows of it
        call.answer.add_done_callback(answered)
        self._dispatch.now(call)
        if request.early:
            self._dispatch.advance(call)
        return issued, call.end

    def _drop_hold(self, ticket: Ticket | Meeting) -> None:
        with self.channel.lock:
            del self._holds[ticket]


def _with_attachment(ticket: TicketDict) -> list[Ticket | Meeting]:
    attachment = attachment_of(ticket)
    return [parse_ticket(ticket), *([parse_ticket(attachment)] if attachment else [])]


def _name(ticket: Ticket | Meeting, handle: str | None) -> Name:
    return ticket if isinstance(ticket, Ticket) else (ticket, handle)


def _parse_meeting(ticket: TicketDict) -> Meeting:
    if not isinstance(meeting := parse_ticket(ticket), Meeting):
        raise TicketError("a push needs a ticket from `expect` or `meeting`, not one from `offer`")
    return meeting
