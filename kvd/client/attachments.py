"""Dicts that travel with a hand-off. Each is offered from a short-lived cache of its own, so it has KV's
lanes, lease and parking.

An offer's ticket carries the dict's. A push's ticket does not go from the sender to the receiver, so there
the dict's ticket is itself pushed, to a meeting whose id follows from the first.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypedDict

from kvd.client.arguments import PullOptions, checked_digest, require_known
from kvd.client.core import Core
from kvd.client.memories import Memory
from kvd.client.sleep import STAYS_AWAKE
from kvd.protocol import limits
from kvd.protocol.codec import encode
from kvd.protocol.errors import InvalidRequestError, TicketError
from kvd.protocol.layout import Layout
from kvd.protocol.ticket import Meeting, Ticket, TicketDict, attachment_of, parse_ticket

if TYPE_CHECKING:
    from kvd.client.parcel import Parcel

_BLOCK_BYTES = 64 << 10
_MODEL = "kvd attachment"


class AttachmentOptions(TypedDict, total=False):
    prompt: bytes
    device: str  # for tensors that were on a GPU; by default the current one
    rank: int  # where several workers take it
    ranks: int
    timeout: float  # seconds to wait for a push's; by default a lease


def attaching(
    core: Core, ticket: TicketDict, values: Mapping[str, Any], prompt: bytes
) -> Callable[[], TicketDict]:
    """Call it on the caller's thread. What it returns does the waiting, on any."""
    from kvd.client.parcel import Parcel  # which imports torch

    handoff = parse_ticket(ticket)
    if attachment_of(ticket):
        raise InvalidRequestError("the ticket has an attachment already")
    parcel, bond = Parcel(values, limits.ATTACHMENT_BYTES), _bond(handoff, prompt)

    def attach() -> TicketDict:
        with _holding(core, parcel) as (handle, blocks):
            offered = core.offer([handle], blocks, bond, {})[0].result()
        if isinstance(handoff, Ticket):
            return {**ticket, "attachment": offered}
        with _holding(core, Parcel(offered, _BLOCK_BYTES)) as (handle, blocks):
            pushed = core.push(handle, _side_meeting(handoff), blocks, None, None, bond, {})
        pushed.add_done_callback(lambda end: core.abort(offered) if end.exception() else None)
        return ticket

    return attach


def receiving(core: Core, ticket: TicketDict, options: AttachmentOptions) -> Callable[[], dict[str, Any]]:
    """As `attaching`."""
    from kvd.client.parcel import gpu_named, read_parcel

    require_known(options, AttachmentOptions.__annotations__)
    handoff, gpu = parse_ticket(ticket), gpu_named(options.get("device"))
    pull = PullOptions(prompt=_bond(handoff, options.get("prompt", b"")))
    if "timeout" in options:
        pull["timeout"] = options["timeout"]

    def fetch(source: TicketDict, blocks: int) -> dict[str, Any]:
        with _cache(core, blocks, options.get("rank", 0), options.get("ranks", 1)) as memory:
            core.pull(memory.handle, source, range(blocks), pull).result()
            return read_parcel(memory.arena, gpu)

    def receive() -> dict[str, Any]:
        offered = fetch(_side_meeting(handoff), 1) if isinstance(handoff, Meeting) else attachment_of(ticket)
        if not offered:
            raise TicketError("the ticket has no attachment")
        parsed = parse_ticket(offered)
        if not (isinstance(parsed, Ticket) and 0 < parsed.blocks * _BLOCK_BYTES <= limits.ATTACHMENT_BYTES):
            raise TicketError("malformed ticket: its attachment is not one that `attach` made")
        return fetch(offered, parsed.blocks)

    return receive


def _bond(handoff: Ticket | Meeting, prompt: bytes) -> bytes:
    """In the place of a prompt's digest, so that the dict cannot be moved to another hand-off."""
    name = handoff.shards[0].secret if isinstance(handoff, Ticket) else handoff.transfer_id
    return hashlib.sha256(encode((name, checked_digest(prompt)))).digest()


def _side_meeting(meeting: Meeting) -> TicketDict:
    return meeting.as_dict() | {
        "transfer_id": hashlib.sha256(encode((_MODEL, meeting.transfer_id))).hexdigest()
    }


@contextmanager
def _cache(core: Core, blocks: int, rank: int = 0, ranks: int = 1) -> Iterator[Memory]:
    layout = Layout(1, blocks, 1, 1, _BLOCK_BYTES // 2, "uint8")
    memory = core.memories.allocate(
        layout, {"model": _MODEL, "rank": rank, "ranks": ranks, "total_heads": 1, "tag": STAYS_AWAKE}
    )
    try:
        yield memory
    finally:
        core.memories.free(memory.arena)


@contextmanager
def _holding(core: Core, parcel: "Parcel") -> Iterator[tuple[str, range]]:
    blocks = -(-parcel.nbytes // _BLOCK_BYTES)
    with _cache(core, blocks) as memory:
        parcel.write(memory.arena)
        yield memory.handle, range(blocks)
