"""The decode side of hand-offs, in the scheduler: requests whose prompts are prefilled elsewhere."""

from collections import OrderedDict
from dataclasses import dataclass

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.request import Request

from kvd.client.sync import Client
from kvd.connector.batch import HandoffLoad, labels_of
from kvd.connector.cache import EngineCache
from kvd.connector.keys import prompt_digest
from kvd.connector.options import Options
from kvd.connector.params import Tickets, decoders_tickets, params_of
from kvd.protocol.errors import TicketError
from kvd.protocol.ticket import Meeting

log = init_logger("vllm.kvd")

_SPENT_TICKETS = 256  # remembered, for samples that arrive after the first one's load


@dataclass
class _Arrival:
    """Until its one load has ended."""

    tickets: Tickets  # none if malformed: the load then fails, and the engine's policy decides
    repeats: bool = False  # another request came with these tickets first, as samples of one prompt do
    held: int = 0  # tokens
    loading: bool = False


class Arrivals:
    def __init__(self, config: VllmConfig, options: Options, cache: EngineCache, client: Client) -> None:
        self._client = client
        self._cache = cache
        self._options = options
        self._consumes = config.kv_transfer_config.is_kv_consumer
        self._arrivals: dict[str, _Arrival] = {}
        self._in_use: set[Tickets] = set()
        self._spent: OrderedDict[Tickets, None] = OrderedDict()

    def admit(self, request: Request) -> None:
        if not params_of(request).get("do_remote_prefill"):
            return
        try:
            tickets = decoders_tickets(request, len(self._cache.sections), self._options.host)
        except TicketError as error:
            log.warning("kvd cannot load the KV of request %r: %r", request.request_id, error)
            tickets = ()
        repeats = tickets in self._in_use or tickets in self._spent
        self._arrivals[request.request_id] = _Arrival(tickets, repeats)
        if tickets and not repeats:
            self._in_use.add(tickets)
            for ticket in tickets:
                self._client.hold(ticket.as_dict())
        if not self._consumes:
            self.settle(request.request_id)

    def expects(self, request: Request) -> bool:
        return request.request_id in self._arrivals

    def tokens_to_load(self, request: Request, computed: int) -> int | None:
        """None: ask again later."""
        arrival = self._arrivals[request.request_id]
        if arrival.repeats:  # what the first one loads, this one will find in the prefix cache
            return None if arrival.tickets in self._in_use else 0
        arrival.held = computed
        return max(0, self._handed_off(request) - computed)

    def allocated(self, request: Request, granted: int) -> HandoffLoad | None:
        arrival, cache, tokens = self._arrivals[request.request_id], self._cache, self._handed_off(request)
        if not granted:
            self.settle(request.request_id)
            return None
        tables, arrival.loading = cache.tables(request), True
        missing = {section: cache.needed(section, tokens, arrival.held) for section in cache.sections}
        return HandoffLoad(
            request.request_id,
            labels_of(request),
            request.priority,
            pages=[cache.page_ids(section, tables, missing[section]) for section in cache.sections],
            tickets=[ticket.as_dict() for ticket in arrival.tickets] or None,
            starts=[
                missing[section].start - cache.needed(section, tokens).start for section in cache.sections
            ],
            prompt=prompt_digest(request, tokens),
        )

    def settle(self, request_id: str) -> None:
        """The request needs its tickets no more, however that came about: the sender gets its blocks back."""
        arrival = self._arrivals.pop(request_id, None)
        if arrival and arrival.tickets and not arrival.repeats:
            self._in_use.remove(arrival.tickets)
            for ticket in arrival.tickets:
                # A load that fails calls its push off itself, unless the push is another engine's.
                expected = arrival.loading and isinstance(ticket, Meeting)
                (self._client.unhold if expected else self._client.release)(ticket.as_dict())
            self._spent[arrival.tickets] = None
            if len(self._spent) > _SPENT_TICKETS:
                self._spent.popitem(last=False)

    def _handed_off(self, request: Request) -> int:
        """This engine runs the last token for its logits. A state or window must be as it was before that."""
        return int(request.num_prompt_tokens) - (not self._cache.keeps_every_token)
