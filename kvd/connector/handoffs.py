"""Hand-offs, as the scheduler sees them: it offers prefilled blocks, and plans the loads of arrivals."""

from collections import OrderedDict, deque
from dataclasses import dataclass
from typing import Any

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.request import Request, RequestStatus

from kvd.client.sync import Client
from kvd.connector.batch import HandoffLoad
from kvd.connector.identity import prompt_digest
from kvd.protocol.errors import KvdError, TicketError
from kvd.protocol.ticket import Ticket, parse_ticket

log = init_logger("vllm.kvd")

TICKET = "kvd_ticket"  # its key in kv_transfer_params
_SPENT_TICKETS = 256  # remembered, for samples that arrive after the first one's load
_ANSWERED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


@dataclass
class _Arrival:
    """A request whose prompt was prefilled elsewhere, until its one load has ended."""

    ticket: Ticket | None  # None if malformed: the load then fails, and the engine's policy decides
    repeats: bool = False  # another request came with this ticket first, as samples of one prompt do
    first_block: int = 0


class Handoffs:
    def __init__(self, config: VllmConfig, block_size: int, client: Client) -> None:
        self._client = client
        self._block_size = block_size
        self._produces = config.kv_transfer_config.is_kv_producer
        self._consumes = config.kv_transfer_config.is_kv_consumer
        self._arrivals: dict[str, _Arrival] = {}
        self._tickets_in_use: set[Ticket] = set()
        self._spent_tickets: OrderedDict[Ticket, None] = OrderedDict()
        self._returned: deque[str] = deque()  # appended to by the client's thread
        self.handles: list[str] = []

    def admit(self, request: Request) -> None:
        params = _params(request)
        if not params.get("do_remote_prefill"):
            return
        try:
            ticket = parse_ticket(params.get(TICKET))
        except TicketError as error:
            log.warning("kvd cannot use %s of request %r: %r", TICKET, request.request_id, error)
            self._arrivals[request.request_id] = _Arrival(None)
        else:
            repeats = ticket in self._tickets_in_use or ticket in self._spent_tickets
            self._arrivals[request.request_id] = _Arrival(ticket, repeats)
            if not repeats:
                self._tickets_in_use.add(ticket)
                self._client.hold(ticket.as_dict())
        if not self._consumes:
            self.settle(request.request_id)

    def expects(self, request: Request) -> bool:
        return request.request_id in self._arrivals

    def tokens_to_load(self, request: Request, computed: int) -> int | None:
        """None: ask again later."""
        arrival = self._arrivals[request.request_id]
        if arrival.repeats:  # what the first one loads, this one will find in the prefix cache
            return None if arrival.ticket in self._tickets_in_use else 0
        arrival.first_block = computed // self._block_size
        return max(0, int(request.num_prompt_tokens) - computed)

    def allocated(self, request: Request, block_ids: list[int], granted: int) -> HandoffLoad | None:
        arrival = self._arrivals[request.request_id]
        if not granted:
            self.settle(request.request_id)
            return None
        missing = block_ids[arrival.first_block : self._prompt_blocks(request)]
        ticket = arrival.ticket and arrival.ticket.as_dict()
        digest = prompt_digest(request)
        return HandoffLoad(request.request_id, missing, request.priority, ticket, arrival.first_block, digest)

    def settle(self, request_id: str) -> None:
        """The request needs its ticket no more, however that came about: the sender gets its blocks back."""
        arrival = self._arrivals.pop(request_id, None)
        if arrival and arrival.ticket and not arrival.repeats:
            self._tickets_in_use.remove(arrival.ticket)
            self._client.release(arrival.ticket.as_dict())
            self._spent_tickets[arrival.ticket] = None
            if len(self._spent_tickets) > _SPENT_TICKETS:
                self._spent_tickets.popitem(last=False)

    def take_returned(self) -> list[str]:
        return [self._returned.popleft() for _ in range(len(self._returned))]

    def finish(self, request: Request, block_ids: list[int]) -> dict[str, Any] | None:
        """The params for the decode engine, if the request's blocks are now on offer."""
        request_id = request.request_id
        self.settle(request_id)
        if not (self._produces and _params(request).get("do_remote_decode") and request.status in _ANSWERED):
            return None
        if request.num_computed_tokens < request.num_prompt_tokens:
            return None
        try:
            blocks = block_ids[: self._prompt_blocks(request)]
            ticket = self._client.offer(self.handles, blocks, prompt=prompt_digest(request))
        except KvdError as error:
            log.warning("kvd cannot offer the KV of request %r: %s", request_id, error)
            return None
        self._client.finished(ticket).add_done_callback(lambda _: self._returned.append(request_id))
        return {"do_remote_prefill": True, "do_remote_decode": False, TICKET: ticket}

    def _prompt_blocks(self, request: Request) -> int:
        return -(-int(request.num_prompt_tokens) // self._block_size)


def _params(request: Request) -> dict[str, Any]:
    params = request.kv_transfer_params
    return params if isinstance(params, dict) else {}
