"""vLLM's KV events for the store, so that a router learns what it holds.

Only the daemon knows what is stored and evicted, and only an engine knows the hashes and tokens that routers
go by. So each engine reports on the blocks that it has itself asked for or saved.
"""

import time
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import numpy as np
from vllm.distributed.kv_events import MEDIUM_CPU, MEDIUM_STORAGE, BlockRemoved, BlockStored, KVCacheEvent
from vllm.v1.core.kv_cache_utils import (
    generate_block_hash_extra_keys,
    maybe_convert_block_hash,
    to_event_extra_keys,
)

from kvd.client.sync import Client
from kvd.connector.cache import EngineCache
from kvd.connector.keys import Keys

_MEDIA = {"ram": MEDIUM_CPU, "disk": MEDIUM_STORAGE}
_MOST_BLOCKS = 1 << 17  # the least recently used is reported as removed
_LINGER_SECONDS = 0.5


@dataclass(slots=True)
class _Block:
    hash: Any
    parent: Any
    tokens: bytes
    extra_keys: Any
    adapter: Any


class Events:
    def __init__(self, cache: EngineCache, client: Client) -> None:
        self._cache = cache
        self._watch = client.watch(cache.handles[0][0])
        self._known: OrderedDict[bytes, _Block] = OrderedDict()  # by the block's last key
        self._reported: dict[str, set[bytes]] = {tier: set() for tier in _MEDIA}
        self._events: list[KVCacheEvent] = []
        self._noted_at = -_LINGER_SECONDS

    @property
    def expected(self) -> bool:
        """vLLM publishes events only when it steps, so it must go on for a while after a save."""
        return time.monotonic() - self._noted_at < _LINGER_SECONDS

    def note(self, keys: Keys) -> None:
        request, size, section = keys.request, self._cache.block_size, self._cache.sections[0]
        blocks = min(len(request.block_hashes), min(request.num_tokens, keys.most_tokens) // size)
        own, each = keys.of(section, range(blocks * size // section.page_tokens)), size // section.key_tokens
        hashes = [None, *map(maybe_convert_block_hash, request.block_hashes[:blocks])]
        for number, key in enumerate(own[each - 1 :: each]):
            if key not in self._known:
                start, stop = number * size, (number + 1) * size
                tokens = np.asarray(request.all_token_ids[start:stop], np.int32).tobytes()
                extras, _ = generate_block_hash_extra_keys(request, start, stop, 0)
                self._known[key] = _Block(
                    hashes[number + 1], hashes[number], tokens, extras, request.lora_request
                )
        for key in reversed(own[each - 1 :: each]):  # so that a block is forgotten before its parent
            self._known.move_to_end(key)
        while len(self._known) > _MOST_BLOCKS:
            oldest = next(iter(self._known))
            for tier in _MEDIA:
                self._remove(tier, [oldest])
            del self._known[oldest]
        self._watch.retell(own)  # another engine may have saved them
        self._noted_at = time.monotonic()

    def take(self) -> list[KVCacheEvent]:
        """Never AllBlocksCleared, which names no medium and so would cover the engine's own cache."""
        for change in self._watch.take():
            if change.kind == "stored":
                self._store(change.tier, change.keys)
            elif change.kind == "evicted":
                self._remove(change.tier, change.keys)
            else:
                for tier in [change.tier] if change.kind == "cleared" else _MEDIA:
                    self._remove(tier, list(self._reported[tier]))
        events, self._events = self._events, []
        return events

    def _store(self, tier: str, keys: list[bytes]) -> None:
        reported, runs = self._reported[tier], list[list[_Block]]()
        for key in keys:
            if key not in reported and (block := self._known.get(key)):
                reported.add(key)
                if not runs or runs[-1][-1].hash != block.parent:
                    runs.append([])
                runs[-1].append(block)
        for run in runs:
            adapter = run[0].adapter
            self._events.append(
                BlockStored(
                    block_hashes=[block.hash for block in run],
                    parent_block_hash=run[0].parent,
                    token_ids=np.frombuffer(b"".join(block.tokens for block in run), np.int32).tolist(),
                    block_size=self._cache.block_size,
                    lora_id=adapter and adapter.adapter_id,
                    medium=_MEDIA[tier],
                    lora_name=adapter and adapter.name,
                    extra_keys=to_event_extra_keys([block.extra_keys for block in run]),
                    group_idx=0,
                )
            )

    def _remove(self, tier: str, keys: list[bytes]) -> None:
        if gone := [key for key in keys if key in self._reported[tier]]:
            self._reported[tier].difference_update(gone)
            self._events.append(
                BlockRemoved([self._known[key].hash for key in gone], _MEDIA[tier], group_idx=0)
            )
