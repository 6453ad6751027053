"""A rank's side: keeps its KV cache in an arena, and asks the daemon for each step's loads."""

from concurrent.futures import Future

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.distributed.parallel_state import get_pp_group
from vllm.logger import init_logger
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvd.client.calls import failed
from kvd.client.sync import Cache, Client
from kvd.connector.allocation import ArenaAllocator
from kvd.connector.batch import Batch, HandoffLoad, RankHandle, StoreLoad
from kvd.connector.identity import weights_identity
from kvd.connector.options import Options
from kvd.connector.pushing import Pushing
from kvd.connector.sections import rank_sections
from kvd.connector.support import rewrites_its_kv
from kvd.protocol.errors import AbortedError, ConfigError, TicketError

log = init_logger("vllm.kvd")


class WorkerSide:
    handle: RankHandle  # these two from `register` on
    pushing: Pushing

    def __init__(
        self, config: VllmConfig, cache_config: KVCacheConfig, options: Options, client: Client
    ) -> None:
        self._config = config
        self._cache_config = cache_config
        self._options = options
        self._client = client
        self._weights = options.weights_id or weights_identity(config.model_config)
        self._caches: dict[int, Cache] = {}  # by section
        self._loads: dict[str, list[Future[None]]] = {}
        stages = config.parallel_config.pipeline_parallel_size
        self.drafts = rewrites_its_kv(config) and (stages == 1 or get_pp_group().is_last_rank)
        self.allocator = ArenaAllocator(client, cache_config.kv_cache_tensors[0].size, config.cache_config)

    def register(self, tensors: dict[str, torch.Tensor]) -> None:
        if not (arena := self.allocator.arena):
            raise ConfigError("this version of vLLM did not let kvd allocate its KV cache")
        own = list(rank_sections(self._config, self._cache_config, tensors, arena, self._weights))
        self._caches = {part.number: self._client.allocate(part.layout, **part.options) for part in own}
        handles = {part.number: (part.section, self._caches[part.number].handle) for part in own}
        self.handle = RankHandle(handles, self._weights, self._options.daemon)
        # With micro-batches, a layer's hook is called when only a part of the step has passed it.
        by_layer = not (rewrites_its_kv(self._config) or self._config.parallel_config.use_ubatching)
        self.pushing = Pushing(self._caches, {part.number: part.layers for part in own} if by_layer else {})
        if not self._client.attached:
            log.warning("kvd is not running: requests are computed here until it is")

    def start_loads(self, batch: Batch) -> None:
        for load in batch.loads:
            self._loads[load.request_id] = [self._start(load, section) for section in self._caches]

    def results(self, finished_requests: set[str]) -> KVConnectorTransferResults:
        """An aborted load is reported too, once nothing writes to its blocks: vLLM frees them then."""
        results = KVConnectorTransferResults()
        for request_id, parts in list(self._loads.items()):
            ended = [part for part in parts if part.done()]
            errors = [error for part in ended if (error := part.exception())]
            if len(ended) == len(parts):
                del self._loads[request_id]
                results.finished_recving.add(request_id)
                if errors:
                    results.failed_recving.add(request_id)
                    cause = min(errors, key=lambda error: isinstance(error, AbortedError))
                    log.warning("kvd could not load the KV of request %r: %r", request_id, cause)
            elif errors or request_id in finished_requests:
                for part in parts:
                    self._client.abort(part)
        return results

    def _start(self, load: HandoffLoad | StoreLoad, section: int) -> Future[None]:
        cache, pages = self._caches[section], load.pages[section]
        if isinstance(load, StoreLoad):
            return cache.load(load.keys[section], pages, priority=load.priority, **load.labels)
        if not load.tickets:
            return failed(TicketError("its kv_transfer_params are malformed"))
        return cache.pull(
            load.tickets[section],
            pages,
            start=load.starts[section],
            prompt=load.prompt,
            priority=load.priority,
            timeout=self._options.recv_abort_timeout,
            **load.labels,
        )
