"""vLLM's connector interface. vLLM makes one instance for the scheduler and one for each rank."""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
)
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from kvd.client.sync import Client
from kvd.connector.allocation import ArenaAllocator
from kvd.connector.batch import Batch, HandoffLoad, RankHandle, StoreLoad, this_node
from kvd.connector.handoffs import Handoffs
from kvd.connector.options import prefixes_can_be_reused, read_options, require_supported
from kvd.connector.prefixes import Prefixes
from kvd.connector.worker import WorkerSide
from kvd.protocol.errors import ConfigError


class KvdConnector(KVConnectorBase_V1):
    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        require_supported(vllm_config, kv_cache_config)
        options = read_options(vllm_config)
        self._client = Client(options.runtime_dir, wait=0)  # an engine never waits for an absent daemon
        if role == KVConnectorRole.SCHEDULER:
            block_size, _ = resolve_kv_cache_block_sizes(kv_cache_config, vllm_config)
            stores = options.store and prefixes_can_be_reused(vllm_config, kv_cache_config)
            self._handoffs = Handoffs(vllm_config, block_size, self._client)
            self._prefixes = Prefixes(vllm_config, block_size, self._client, options, enabled=stores)
            self._loads: list[HandoffLoad | StoreLoad] = []
        else:
            self._worker = WorkerSide(vllm_config, kv_cache_config, options, self._client)

    @property
    def has_unordered_loads(self) -> bool:
        """In every role, since producers load from the store."""
        return True

    def shutdown(self) -> None:
        self._client.close(keep_offers=True)  # hand-offs outlive the engine

    # In the scheduler

    def set_xfer_handshake_metadata(self, metadata: dict[int, RankHandle]) -> None:
        if any(rank.node != this_node() for rank in metadata.values()):
            raise ConfigError("KvdConnector does not support an engine whose ranks are on several nodes")
        self._prefixes.ranks = [metadata[rank] for rank in sorted(metadata)]
        self._handoffs.handles = [rank.handle for rank in self._prefixes.ranks]

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._prefixes.bind(kv_cache_manager)

    def on_new_request(self, request: Request) -> None:
        self._handoffs.admit(request)
        self._prefixes.admit(request, look_up=not self._handoffs.expects(request))

    def may_load_async(self, request: Request) -> bool:
        return self._handoffs.expects(request) or self._prefixes.may_hit(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        source = self._handoffs if self._handoffs.expects(request) else self._prefixes
        tokens = source.tokens_to_load(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        load: HandoffLoad | StoreLoad | None = None
        if self._handoffs.expects(request):
            load = self._handoffs.allocated(request, blocks.get_block_ids()[0], num_external_tokens)
        from_store = self._prefixes.allocated(request, 0 if load else num_external_tokens)
        if load := load or from_store:
            self._loads.append(load)

    def get_external_cache_hit_sources(self, request: Request, num_external_tokens: int) -> dict[Any, int]:
        source = CacheHitSource.P2P if self._handoffs.expects(request) else CacheHitSource.HOST
        return {source: num_external_tokens} if num_external_tokens else {}

    def build_connector_meta(self, scheduler_output: object) -> Batch:
        self._prefixes.step()
        loads, self._loads = self._loads, []
        return Batch(loads, self._handoffs.take_returned())

    def has_pending_push_work(self) -> bool:
        """Keeps an idle engine stepping until the blocks under saves are unpinned."""
        return self._prefixes.saving

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        for request_id in connector_output.finished_recving or ():
            self._handoffs.settle(request_id)
            self._prefixes.loaded(request_id)

    def request_finished(self, request: Request, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        self._prefixes.finish(request)
        params = self._handoffs.finish(request, block_ids)
        return params is not None, params

    def reset_cache(self) -> bool:
        self._prefixes.reset()
        return True

    # In each rank

    def get_mem_pool_context(self) -> ArenaAllocator:
        return self._worker.allocator

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._worker.register(kv_caches)

    def get_handshake_metadata(self) -> RankHandle:
        return self._worker.handle()

    def start_load_kv(self, forward_context: object, **kwargs: Any) -> None:
        self._worker.start(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._worker.results(finished_req_ids)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only after its whole load."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: object, **kwargs: Any
    ) -> None:
        """The daemon reads straight from the cache, when the scheduler asks it to."""

    def wait_for_save(self) -> None:
        """No step waits for a save."""
