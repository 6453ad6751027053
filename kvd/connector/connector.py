"""vLLM's connector interface. vLLM makes one instance for the scheduler and one for each rank."""

from collections import Counter
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_events import KVCacheEvent
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from kvd.client.sync import Client
from kvd.connector.allocation import ArenaAllocator
from kvd.connector.arrivals import Arrivals
from kvd.connector.batch import Batch, HandoffLoad, RankHandle, Report, StoreLoad
from kvd.connector.cache import EngineCache
from kvd.connector.departures import Departures
from kvd.connector.discovery import Registration
from kvd.connector.groups import read_groups
from kvd.connector.options import read_options
from kvd.connector.prefixes import Prefixes
from kvd.connector.stats import TransferMetrics, TransferStats
from kvd.connector.support import prefixes_can_be_reused, require_supported
from kvd.connector.worker import WorkerSide


class KvdConnector(KVConnectorBase_V1, SupportsHMA):
    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        require_supported(vllm_config)
        self._groups = tuple(range(len(read_groups(kv_cache_config))))
        options = read_options(vllm_config)
        client = self._client = Client(options.runtime_dir, wait=0)  # an engine never waits for a daemon
        if role == KVConnectorRole.SCHEDULER:
            stores = options.store and prefixes_can_be_reused(vllm_config, kv_cache_config)
            cache = self._cache = EngineCache(vllm_config, kv_cache_config, options.daemon)
            self._arrivals = Arrivals(vllm_config, options, cache, client)
            self._departures = Departures(vllm_config, options, cache, client)
            self._prefixes = Prefixes(vllm_config, options, cache, client, enabled=stores)
            self._registration = Registration(vllm_config, options, client)
            self._loads: list[HandoffLoad | StoreLoad] = []
        else:
            self._worker = WorkerSide(vllm_config, kv_cache_config, options, client)

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: object) -> object:
        """Only vLLM 0.36 asks. This answer turns off its extensible cache, which cannot live in an arena."""
        from vllm.config.kv_transfer import KVCacheAccess

        return KVCacheAccess.LEGACY_IPC

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str | None:
        """Only a wish. With heads outermost, resharding and the store copy long runs."""
        return None if vllm_config.model_config is None or vllm_config.model_config.use_mla else "LBHNC"

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> TransferStats:
        return TransferStats(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any, **options: Any) -> TransferMetrics:
        return TransferMetrics(*arguments, **options)

    def get_kv_connector_stats(self) -> TransferStats | None:
        counters = self._client.take_counters()
        return TransferStats.of(counters) if counters else None

    @property
    def has_unordered_loads(self) -> bool:
        """In every role, since producers load from the store."""
        return True

    def shutdown(self) -> None:
        if self.role == KVConnectorRole.SCHEDULER:
            self._registration.close()
        self._client.close(keep_offers=True)  # hand-offs outlive the engine

    # In the scheduler

    def set_xfer_handshake_metadata(self, metadata: dict[Any, RankHandle]) -> None:
        self._cache.set_ranks([metadata[rank] for rank in sorted(metadata)])
        self._prefixes.start()

    set_xfer_handshake_metadata_pp_aware = set_xfer_handshake_metadata

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._cache.manager = kv_cache_manager
        self._prefixes.follow_resets()

    def on_new_request(self, request: Request) -> None:
        self._arrivals.admit(request)
        self._departures.admit(request)
        self._prefixes.admit(request, look_up=not self._arrivals.expects(request))

    def may_load_async(self, request: Request) -> bool:
        return self._arrivals.expects(request) or self._prefixes.may_hit(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        source = self._arrivals if self._arrivals.expects(request) else self._prefixes
        tokens = source.tokens_to_load(request, num_computed_tokens)
        return tokens, bool(tokens)

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        return self._groups

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        load: HandoffLoad | StoreLoad | None
        if self._arrivals.expects(request):
            load = self._arrivals.allocated(request, num_external_tokens)
            self._prefixes.allocated(request, 0)  # it saves the request, whoever loads it
        else:
            load = self._prefixes.allocated(request, num_external_tokens)
        if load:
            self._loads.append(load)

    def get_external_cache_hit_sources(self, request: Request, num_external_tokens: int) -> dict[Any, int]:
        source = CacheHitSource.P2P if self._arrivals.expects(request) else CacheHitSource.HOST
        return {source: num_external_tokens} if num_external_tokens else {}

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Batch:
        self._prefixes.step()
        self._cache.unpin()
        loads, self._loads = self._loads, []
        return Batch(loads, *self._departures.pushes.plan(scheduler_output))

    def has_pending_push_work(self) -> bool:
        """Keeps an idle engine stepping until the blocks under saves, offers and pushes are unpinned."""
        return self._cache.has_pins or bool(self._prefixes.events and self._prefixes.events.expected)

    def take_events(self) -> list[KVCacheEvent]:
        return self._prefixes.events.take() if self._prefixes.events else []

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        for request_id in connector_output.finished_recving or ():
            self._arrivals.settle(request_id)
            self._prefixes.loaded(request_id)
        if report := connector_output.kv_connector_worker_meta:
            self._departures.pushes.reported(report.freed)

    def request_finished_all_groups(
        self, request: Request, block_ids: object
    ) -> tuple[bool, dict[str, Any] | None]:
        """vLLM may free the request at once: blocks that are still needed are pinned."""
        self._prefixes.finish(request)
        self._arrivals.settle(request.request_id)
        return False, self._departures.finish(request)

    def reset_cache(self) -> bool:
        self._prefixes.reset()
        return True

    # In each rank

    def get_mem_pool_context(self) -> ArenaAllocator:
        return self._worker.allocator

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._worker.register(kv_caches)

    def unregister_kv_caches(self) -> None:
        """vLLM is going to sleep, and at either of its levels discards the KV."""
        self._client.sleep(level=2)

    def restore_kv_caches(self) -> None:
        self._client.wake()

    def get_handshake_metadata(self) -> RankHandle:
        return self._worker.handle

    def bind_connector_metadata(self, connector_metadata: Batch) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._worker.pushing.begin_step(connector_metadata)

    def start_load_kv(self, forward_context: object, **kwargs: Any) -> None:
        self._worker.start_loads(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only after its whole load."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: object, **kwargs: Any
    ) -> None:
        self._worker.pushing.layer_done(layer_name)

    def wait_for_save(self) -> None:
        self._worker.pushing.end_step()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        if not self._worker.drafts:  # if another stage does, vLLM may leave `wait_for_save` out here
            self._worker.pushing.end_step()
        return self._worker.results(finished_req_ids)

    def build_connector_worker_meta(self) -> Report | None:
        return Report(Counter(freed)) if (freed := self._worker.pushing.take_freed()) else None
