"""Pushes, as the scheduler plans them: for each step, the pages that it completes.

Their blocks are pinned from then on. A preemption calls a push off, since the blocks that it pins may be the
very ones that its request needs to go on.
"""

import itertools
from collections import Counter, OrderedDict
from concurrent.futures import Future
from dataclasses import dataclass, field

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from kvd.client.sync import Client
from kvd.connector.batch import Chunk, PushStart, labels_of
from kvd.connector.cache import EngineCache
from kvd.connector.groups import Keeps
from kvd.connector.keys import prompt_digest
from kvd.connector.support import rewrites_its_kv
from kvd.protocol.ticket import Meeting, TicketDict

_REMEMBERED = 1024  # meetings, since the samples of one prompt all come with the same


@dataclass
class _Push:
    number: int
    request: Request
    tickets: list[TicketDict]
    unsent: list[range]  # pages
    started: bool = False
    ranks_out: int = 0
    freed: Future[None] = field(default_factory=Future)


class Pushes:
    def __init__(self, config: VllmConfig, cache: EngineCache, client: Client) -> None:
        self._cache = cache
        self._client = client
        self._by_chunks = not rewrites_its_kv(config)
        self._numbers = itertools.count()
        self._by_request: dict[str, _Push] = {}
        self._at_ranks: dict[int, _Push] = {}
        self._repeats: dict[str, list[TicketDict]] = {}
        self._seen: OrderedDict[Meeting, None] = OrderedDict()
        self._called_off: list[int] = []

    def admit(self, request: Request, meetings: tuple[Meeting, ...]) -> None:
        tickets = [meeting.as_dict() for meeting in meetings]
        if meetings[0] in self._seen:
            self._repeats[request.request_id] = tickets
            return
        self._seen[meetings[0]] = None
        if len(self._seen) > _REMEMBERED:
            self._seen.popitem(last=False)
        pages = [self._cache.needed(section, request.num_prompt_tokens) for section in self._cache.sections]
        self._by_request[request.request_id] = _Push(next(self._numbers), request, tickets, pages)

    def plan(self, step: SchedulerOutput) -> tuple[list[Chunk], list[int]]:
        """This step's chunks, and the pushes that the ranks are to give up."""
        for id in step.preempted_req_ids or ():
            if (push := self._by_request.get(id)) and push.started and any(push.unsent):
                self._called_off.append(self._by_request.pop(id).number)
        chunks = [
            chunk
            for id, tokens in step.num_scheduled_tokens.items()
            if id in self._by_request and (chunk := self._chunk(self._by_request[id], tokens))
        ]
        called_off, self._called_off = self._called_off, []
        return chunks, called_off

    def reported(self, freed: Counter[int]) -> None:
        for number, ranks in freed.items():
            push = self._at_ranks[number]
            push.ranks_out += ranks
            if push.ranks_out == len(self._cache.ranks):
                self._at_ranks.pop(number).freed.set_result(None)

    def finish(self, request: Request, answered: bool) -> list[TicketDict]:
        """The tickets of its push, for a router that waits for the reply after all."""
        if not (push := self._by_request.pop(request.request_id, None)):
            return self._repeats.pop(request.request_id, [])
        if answered:
            return push.tickets
        if push.started:
            self._called_off.append(push.number)
        else:  # the decode engine would wait for it
            for ticket in push.tickets:
                self._client.release(ticket)
        return []

    def _chunk(self, push: _Push, scheduled: int) -> Chunk | None:
        cache, request = self._cache, push.request
        computed = request.num_computed_tokens + scheduled
        last = computed >= request.num_prompt_tokens
        if push.freed.done() or not (last or self._by_chunks) or (push.started and not any(push.unsent)):
            return None
        start = None
        if not push.started:
            totals, digest = list(map(len, push.unsent)), prompt_digest(request, request.num_prompt_tokens)
            start = PushStart(labels_of(request), push.tickets, totals, digest)
            push.started, self._at_ranks[push.number] = True, push
        tables, ids = cache.tables(request), []
        for number, (section, unsent) in enumerate(zip(cache.sections, push.unsent, strict=True)):
            # A window or a state is not final before the end.
            whole = computed // section.page_tokens if cache.keeps(section) is Keeps.EVERY_TOKEN else 0
            pages = unsent if last else range(unsent.start, max(unsent.start, whole))
            push.unsent[number] = unsent[len(pages) :]
            ids.append(cache.page_ids(section, tables, pages))
            cache.pin(cache.blocks(section, tables, pages), until=push.freed)
        return Chunk(push.number, ids, start)
