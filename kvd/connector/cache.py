"""An engine's KV cache as its scheduler sees it: from tokens to pages, and pins on blocks."""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

from kvd.connector.batch import RankHandle, Section
from kvd.connector.groups import Keeps, read_groups

Block = Any  # vLLM's KVCacheBlock
Tables = list[list[Block]]  # for each group, a request's blocks by position


class EngineCache:
    manager: KVCacheManager  # set while the engine starts, as are the ranks

    def __init__(self, config: VllmConfig, cache_config: KVCacheConfig, daemon: str) -> None:
        self.groups = read_groups(cache_config)
        self.block_size: int = resolve_kv_cache_block_sizes(cache_config, config)[0]
        self.keeps_every_token = all(group.keeps is Keeps.EVERY_TOKEN for group in self.groups)
        self._must_fill_blocks: bool = cache_config.needs_kv_cache_zeroing
        self._daemon = daemon
        self._pins = 0
        self._unpinned: deque[list[Block]] = deque()  # appended to by the client's thread

    def set_ranks(self, ranks: list[RankHandle]) -> None:
        self.ranks = ranks
        self.on_one_daemon = all(rank.daemon == self._daemon for rank in ranks)
        found = {number: section for rank in ranks for number, (section, _) in rank.caches.items()}
        self.sections = [found[number] for number in range(len(found))]
        self.handles = [[rank.caches[n][1] for rank in ranks if n in rank.caches] for n in range(len(found))]

    def keeps(self, section: Section) -> Keeps:
        return self.groups[section.group].keeps

    def tables(self, request: Request) -> Tables:
        return list(self.manager.get_blocks(request.request_id).blocks)

    def needed(self, section: Section, tokens: int, held: int = 0) -> range:
        """The pages, by position, that an engine lacks to go on after `tokens` if it has `held` of them."""
        size = self.groups[section.group].block_size
        skipped = self.manager.coordinator.single_type_managers[section.group].get_num_skipped_tokens(tokens)
        # vLLM does not zero a block that is being loaded, and there another group may have left NaNs.
        stop = tokens + -tokens % size if self._must_fill_blocks else tokens
        start = max(skipped, held) // size * size
        return range(start // section.page_tokens, -(-stop // section.page_tokens))

    def blocks(self, section: Section, tables: Tables, pages: range) -> list[Block]:
        each = self.groups[section.group].block_size // section.page_tokens
        return tables[section.group][pages.start // each : -(-pages.stop // each)] if pages else []

    def page_ids(self, section: Section, tables: Tables, pages: range) -> list[int]:
        each, table = self.groups[section.group].block_size // section.page_tokens, tables[section.group]
        if each == 1:
            return [block.block_id for block in table[pages.start : pages.stop]]
        return [table[page // each].block_id * each + page % each for page in pages]

    @property
    def has_pins(self) -> bool:
        return bool(self._pins)

    def pin(self, blocks: Iterable[Block], until: Future[Any]) -> None:
        """Neither preemption nor the request's end can let pinned blocks be overwritten."""
        pinned = list(blocks)
        self.manager.block_pool.touch(pinned)
        self._pins += 1
        until.add_done_callback(lambda _: self._unpinned.append(pinned))

    def unpin(self) -> None:
        while self._unpinned:
            self.manager.block_pool.free_blocks(reversed(self._unpinned.popleft()))
            self._pins -= 1
