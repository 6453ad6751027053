"""Lookups in the store, made while their requests wait for their turn. Hits stay reserved until loaded."""

import time
from collections.abc import Callable
from concurrent.futures import wait
from typing import NamedTuple

from kvd.client.storing import Reservation
from kvd.client.sync import Client
from kvd.connector.cache import EngineCache
from kvd.connector.groups import Keeps
from kvd.connector.keys import Keys

_AHEAD = 256  # requests at the front of the queue. One behind them is looked up early only as they leave.
_MOST = 2 * _AHEAD  # while none answers, vLLM goes on to ask about its whole queue
_PATIENCE_SECONDS = 0.002  # a lookup in RAM answers within this, which spares its request a whole step
_LONGEST_SECONDS = 10  # then the disk is taken to hang, and the request is computed


class _Lookup(NamedTuple):
    reservations: list[Reservation]  # one for each section
    asked_at: float

    @property
    def lapsed(self) -> bool:
        return any(each.ended and not each.found.exception() for each in self.reservations)


class Lookups:
    def __init__(self, cache: EngineCache, client: Client, on_asking: Callable[[Keys], None]) -> None:
        self._cache = cache
        self._client = client
        self._on_asking = on_asking
        self._unasked: dict[str, Keys] = {}  # in the order of their arrival
        self._asked: dict[str, _Lookup] = {}

    def enqueue(self, keys: Keys) -> None:
        self._unasked[keys.request.request_id] = keys
        self.look_ahead()

    def look_ahead(self) -> None:
        while self._unasked and len(self._asked) < _AHEAD:
            self._ask(next(iter(self._unasked.values())))

    def hit(self, keys: Keys, held: int, usable: int, *, patient: bool) -> int | None:
        """The tokens, from `held` to `usable`, that the engine would have after a load. None: ask again."""
        lookup = self._asked.get(keys.request.request_id)
        if not lookup and len(self._asked) >= _MOST:
            return None
        if not lookup or lookup.lapsed:
            lookup = self._ask(keys)
        waited, answers = time.monotonic() - lookup.asked_at, [each.found for each in lookup.reservations]
        if patient:
            wait(answers, _PATIENCE_SECONDS - waited)
        if not all(answer.done() for answer in answers):
            return None if waited < _LONGEST_SECONDS else held
        if any(answer.exception() for answer in answers):
            return held
        return self._longest_hit([answer.result() for answer in answers], held, usable)

    def release(self, request_id: str) -> None:
        self._unasked.pop(request_id, None)
        if lookup := self._asked.pop(request_id, None):
            for reservation in lookup.reservations:
                reservation.release()

    def _ask(self, keys: Keys) -> _Lookup:
        cache, request, reservations = self._cache, keys.request, []
        self.release(request.request_id)
        tokens = min(request.num_tokens, keys.most_tokens)
        for section, handles in zip(cache.sections, cache.handles, strict=True):
            wanted = keys.of(section, range(tokens // section.page_tokens))
            leading = cache.keeps(section) is Keeps.EVERY_TOKEN
            reservations.append(self._client.reserve(handles[0], wanted, leading=leading))
        lookup = self._asked[request.request_id] = _Lookup(reservations, time.monotonic())
        self._on_asking(keys)
        return lookup

    def _longest_hit(self, answers: list[int | bytes], held: int, usable: int) -> int:
        """The most tokens after which every section could go on with what its lookup found."""
        cache, flagged = self._cache, []
        for section, found in zip(cache.sections, answers, strict=True):
            if isinstance(found, int):
                usable = min(usable, found * section.key_tokens // cache.block_size * cache.block_size)
            else:
                flagged.append((section, found))
        for tokens in range(usable, held, -cache.block_size):
            lacking = ((cache.needed(section, tokens, held), flags) for section, flags in flagged)
            if all(sum(flags[pages.start : pages.stop]) == len(pages) for pages, flags in lacking):
                return tokens
        return held
