"""Pushes, on a rank: tells the daemon of each layer as it is computed."""

import sys
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from vllm.logger import init_logger

from kvd.client.sync import Cache
from kvd.connector.batch import Batch, Chunk, PushStart
from kvd.protocol.errors import AbortedError
from kvd.protocol.ticket import TicketDict

log = init_logger("vllm.kvd")


class Pushing:
    def __init__(self, caches: dict[int, Cache], layers: dict[int, list[str]]) -> None:
        """Both are by section. Layers that are not named travel at the end of their step."""
        self._caches = caches
        self._places = {
            name: (section, index) for section, names in layers.items() for index, name in enumerate(names)
        }
        self._tickets: dict[int, list[TicketDict]] = {}  # of the pushes under way; not of those refused here
        self._freed: dict[int, list[Future[None]]] = {}
        self._in_this_step: dict[int, list[TicketDict]] = {}  # by section
        self._layers_done: Counter[int] = Counter()

    def begin_step(self, batch: Batch) -> None:
        self._leave_step(Cache.abort)  # what is left is of a step that failed
        for push in batch.called_off:
            if push in self._tickets:
                self._abort(push)
        for chunk in batch.chunks:
            if chunk.start:
                self._start(chunk.push, chunk.start)
            if chunk.push in self._tickets:
                self._begin_chunk(chunk)

    def layer_done(self, name: str) -> None:
        """vLLM does not call this for Mamba layers, nor under CUDA graphs. They wait for the step's end."""
        if not self._in_this_step or name not in self._places:
            return
        section, index = self._places[name]
        if index == self._layers_done[section]:
            self._layers_done[section] += 1
            for ticket in self._in_this_step.get(section, ()):
                self._caches[section].advance(ticket, layers=index + 1)

    def end_step(self) -> None:
        if not sys.exception():  # vLLM also calls its hooks on the way out of a step that failed
            self._leave_step(Cache.advance)

    def take_freed(self) -> list[int]:
        freed = [push for push, sections in self._freed.items() if all(map(Future.done, sections))]
        for push in freed:
            del self._freed[push]
            self._tickets.pop(push, None)
        return freed

    def _abort(self, push: int) -> None:
        for section, cache in self._caches.items():
            cache.abort(self._tickets[push][section])

    def _begin_chunk(self, chunk: Chunk) -> None:
        for section, cache in self._caches.items():
            if pages := chunk.pages[section]:
                ticket = self._tickets[chunk.push][section]
                cache.advance(ticket, pages, layers=0)
                self._in_this_step.setdefault(section, []).append(ticket)

    def _leave_step(self, how: Callable[[Cache, TicketDict], None]) -> None:
        for section, tickets in self._in_this_step.items():
            for ticket in tickets:
                how(self._caches[section], ticket)
        self._in_this_step.clear()
        self._layers_done.clear()

    def _start(self, push: int, start: PushStart) -> None:
        self._freed[push] = []
        # A push goes by its ticket, so this one's pages would be taken for the other's.
        if not all(cache.finished(start.tickets[section]).done() for section, cache in self._caches.items()):
            log.warning("kvd cannot push request %r: its transfer id is in use", start.labels["request_id"])
            return
        self._tickets[push] = start.tickets
        for section, cache in self._caches.items():
            ticket, total = start.tickets[section], start.totals[section]
            end = cache.push(ticket, [], total=total, prompt=start.prompt, **start.labels)
            end.add_done_callback(partial(_warn_of_failure, start.labels["request_id"]))
            self._freed[push].append(cache.freed(ticket))


def _warn_of_failure(request_id: str, push: Future[None]) -> None:
    if (error := push.exception()) and not isinstance(error, AbortedError):
        log.warning("kvd could not push the KV of request %r: %r", request_id, error)
