"""What routers say in `kv_transfer_params` and request ids. All of it may come from an API caller."""

import re
from typing import Annotated, Any

import msgspec
from vllm.v1.request import Request

from kvd.protocol.address import Address
from kvd.protocol.errors import KvdError, TicketError
from kvd.protocol.ticket import Meeting, Ticket, TicketDict, parse_ticket

TICKET = "kvd_ticket"
Tickets = tuple[Ticket | Meeting, ...]  # one for each section

_TRANSFER_ID = re.compile(r"[!-~]{1,240}")
_IN_REQUEST_ID = re.compile(r"___prefill_addr_(.{0,400}?)___decode_addr_", re.DOTALL)
_MORIIO_ADDRESS = re.compile(r"host:\[?([^,\[\]]+)\]?,handshake:([0-9]{1,5}),notify:[0-9]{1,5}")
_NO_PORT = 0  # the prefill engine's daemon has no [peer] table


class _Sidecar(msgspec.Struct):
    """llm-d's names for the prefill engine's address. With several pods, the rank selects the host."""

    remote_host: str | None = None
    remote_handshake_port: int | str | None = None
    remote_port: int | str | None = None
    remote_hosts: list[str] | None = None
    remote_dp_rank: Annotated[int, msgspec.Meta(ge=0)] | None = None
    remote_dp_size_local: Annotated[int, msgspec.Meta(ge=0)] | None = None


def params_of(request: Request) -> dict[str, Any]:
    params = request.kv_transfer_params
    return params if isinstance(params, dict) else {}


def reply_with(tickets: list[TicketDict]) -> dict[str, Any]:
    return {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        TICKET: tickets if tickets[1:] else tickets[0],
    }


def moriio_address(peer: str | None, own_host: str) -> str:
    """How a router is told of a daemon. The lanes stand where MoRIIO has its port for notifications."""
    host, port = Address.parse(peer) if peer else (own_host, _NO_PORT)
    return f"host:{host},handshake:{port},notify:{port and port + 1}"


def decoders_tickets(request: Request, sections: int, own_host: str) -> Tickets:
    """Those of the prefill engine's reply. A router that does not wait for one names a meeting instead."""
    params = params_of(request)
    if TICKET not in params and "transfer_id" in params:
        return meetings(named_meeting(request, own_host) or _sidecars_meeting(params), sections)
    given = params.get(TICKET)
    given = given if isinstance(given, list) else [given]
    if len(given) != sections:
        raise TicketError(
            f"{TICKET} has {len(given)} tickets, but this engine's cache has {sections} sections"
        )
    return tuple(map(parse_ticket, given))


def transfer_id_of(params: dict[str, Any]) -> str:
    if not (isinstance(id := params.get("transfer_id"), str) and _TRANSFER_ID.fullmatch(id)):
        raise TicketError(
            "transfer_id must be a string of 1 to 240 printable ASCII characters, with no spaces"
        )
    return id


def named_meeting(request: Request, own_host: str) -> Meeting | None:
    """At the prefill address that vllm-router puts into both sides' request ids."""
    if "___prefill_addr_" not in request.request_id:
        return None
    found = _IN_REQUEST_ID.search(request.request_id[:1000])
    if not (address := found and _MORIIO_ADDRESS.fullmatch(found[1])):
        raise TicketError(
            "the request id must hold ___prefill_addr_ADDRESS___decode_addr_ADDRESS, "
            "each address of the form host:IP,handshake:PORT,notify:PORT"
        )
    transfer_id, host, port = transfer_id_of(params_of(request)), address[1], int(address[2])
    if port != _NO_PORT:
        return _meeting_at(transfer_id, host, port)
    if host != own_host:
        raise TicketError(
            f"the prefill engine is on {host!r}: between nodes, both daemons need a [peer] table"
        )
    return Meeting(transfer_id)


def meetings(meeting: Meeting, sections: int) -> tuple[Meeting, ...]:
    return tuple(Meeting(f"{meeting.transfer_id}/{n}", meeting.boot, meeting.peer) for n in range(sections))


def _sidecars_meeting(params: dict[str, Any]) -> Meeting:
    try:
        named = msgspec.convert(params, _Sidecar)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise TicketError(f"malformed kv_transfer_params: {error}") from None
    host, port = named.remote_host, named.remote_handshake_port or named.remote_port
    if named.remote_hosts and named.remote_dp_size_local:
        pod = (named.remote_dp_rank or 0) // named.remote_dp_size_local
        host = next(iter(named.remote_hosts[pod:]), None)
    if not (host and port):
        raise TicketError(
            "a transfer_id needs the prefill engine's address: as remote_host and remote_handshake_port, "
            "or in the request id as ___prefill_addr_host:IP,handshake:PORT,notify:PORT___decode_addr_"
        )
    return _meeting_at(transfer_id_of(params), host.strip("[]"), port)


def _meeting_at(transfer_id: str, host: str, port: int | str) -> Meeting:
    try:
        return Meeting(
            transfer_id, peer=str(Address.parse(f"[{host}]:{port}" if ":" in host else f"{host}:{port}"))
        )
    except KvdError as error:
        raise TicketError(f"the prefill engine's address is malformed: {error}") from None
