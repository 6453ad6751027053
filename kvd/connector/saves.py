"""Saves to the store, as the scheduler makes them: in the background, with their blocks pinned."""

from collections import deque
from concurrent.futures import Future, wait
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.logger import init_logger

from kvd.client.sync import Client
from kvd.connector.cache import Block, EngineCache, Tables
from kvd.connector.keys import Keys
from kvd.protocol.errors import AsleepError, DaemonDeadError

log = init_logger("vllm.kvd")

_PINNED_SHARE = 0.5  # of vLLM's blocks, so that a stalled save leaves the engine room. Saves are cut to it.


class _Save(NamedTuple):
    due: int  # the step
    keys: Keys
    section: int
    pages: range
    page_ids: list[int]
    blocks: list[Block]
    ended: Future[None]


class Saves:
    def __init__(self, config: VllmConfig, cache: EngineCache, client: Client) -> None:
        self._cache = cache
        self._client = client
        self._steps_in_flight: int = config.max_concurrent_batches
        self._step = 0
        self._waiting: deque[_Save] = deque()
        self._sent: dict[Future[int], _Save] = {}
        self._dropped = 0

    def save(self, keys: Keys, tokens: int, saved: int) -> int:
        """Save the request's first `tokens`, if that adds to the `saved` ones. Returns the new count."""
        cache, request, size = self._cache, keys.request, self._cache.block_size
        if (tokens := min(tokens, keys.most_tokens) // size * size) <= saved:
            return saved
        if cache.keeps_every_token:
            tokens = self._as_far_as_there_is_room(tables := cache.tables(request), tokens)
            if tokens > saved:
                self._plan(keys, tables, tokens, due=self._step)
                self._send_due()
            return max(tokens, saved)
        # Windows and states have left the request by now, but vLLM's own prefix cache may have them: at its
        # end, and where it parts from another. They may be that one's, and not written for a step or two.
        for end in sorted({min(request.shared_prefix_boundary // size * size, tokens), tokens}):
            tables, hit, _ = cache.manager.coordinator.find_longest_cache_hit(request.block_hashes, end)
            if hit > saved and not hit % size and self._as_far_as_there_is_room(tables, hit) == hit:
                self._plan(keys, tables, saved := hit, due=self._step + 1 + self._steps_in_flight)
        return saved

    def step(self) -> None:
        self._step += 1
        self._send_due()
        self._collect()

    def flush(self, seconds: float) -> None:
        """Give up the saves that were not sent, and wait for the others."""
        while self._waiting:
            self._waiting.popleft().ended.set_result(None)
        wait(self._sent, seconds)
        self._collect()

    def _as_far_as_there_is_room(self, tables: Tables, tokens: int) -> int:
        room = int(_PINNED_SHARE * self._cache.manager.block_pool.num_gpu_blocks)
        under_saves = [save.blocks for save in (*self._waiting, *self._sent.values())]
        if sum(map(len, (*tables, *under_saves))) <= room:
            return tokens
        pinned = {block.block_id for blocks in under_saves for block in blocks}
        room, size = room - len(pinned), self._cache.block_size
        for start in range(0, tokens, size):
            for table, group in zip(tables, self._cache.groups, strict=True):
                blocks = table[start // group.block_size : (start + size) // group.block_size]
                room -= sum(not (block.is_null or block.block_id in pinned) for block in blocks)
            if room < 0:
                self._note_dropped((tokens - start) // size)
                return start
        return tokens

    def _plan(self, keys: Keys, tables: Tables, tokens: int, due: int) -> None:
        cache = self._cache
        for number, section in enumerate(cache.sections):
            blocks = cache.blocks(section, tables, pages := cache.needed(section, tokens))
            if blocks and not any(block.is_null for block in blocks):
                page_ids = cache.page_ids(section, tables, pages)
                self._waiting.append(save := _Save(due, keys, number, pages, page_ids, blocks, Future()))
                cache.pin(blocks, until=save.ended)

    def _send_due(self) -> None:
        while self._waiting and self._waiting[0].due <= self._step:
            save = self._waiting.popleft()
            section, handles = self._cache.sections[save.section], self._cache.handles[save.section]
            keys, origin = save.keys.of(section, save.pages), save.keys.origin(section, save.pages)
            self._sent[self._client.save(handles, keys, save.page_ids, **origin)] = save

    def _collect(self) -> None:
        for sent in [sent for sent in self._sent if sent.done()]:
            self._sent.pop(sent).ended.set_result(None)
            if (error := sent.exception()) and not isinstance(error, DaemonDeadError | AsleepError):
                log.warning("kvd could not save a prefix: %r", error)

    def _note_dropped(self, blocks: int) -> None:
        before, self._dropped = self._dropped, self._dropped + blocks
        if self._dropped.bit_length() > before.bit_length():  # each time that the count has doubled
            log.warning("%d blocks so far were not saved to kvd, as too many were under saves", self._dropped)
