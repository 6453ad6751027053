"""A rank's side: keeps its KV cache in an arena, and asks the daemon for each step's loads."""

from concurrent.futures import Future

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.distributed.parallel_state import get_tensor_model_parallel_rank
from vllm.logger import init_logger
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvd.client.sync import Cache, Client
from kvd.connector.allocation import ArenaAllocator, layout_of
from kvd.connector.batch import Batch, RankHandle, StoreLoad
from kvd.connector.identity import fingerprint, weights_identity
from kvd.connector.options import Options
from kvd.protocol.errors import ConfigError

log = init_logger("vllm.kvd")


class WorkerSide:
    cache: Cache  # from `register` on

    def __init__(
        self, config: VllmConfig, cache_config: KVCacheConfig, options: Options, client: Client
    ) -> None:
        self._config = config
        self._cache_config = cache_config
        self._client = client
        self._weights = options.weights_id or weights_identity(config.model_config)
        self._loads: dict[str, Future[None]] = {}
        self._returned: set[str] = set()
        self.allocator = ArenaAllocator(client, cache_config.kv_cache_tensors[0].size)

    def register(self, tensors: dict[str, torch.Tensor]) -> None:
        if not (arena := self.allocator.arena):
            raise ConfigError("this version of vLLM did not let kvd allocate its KV cache")
        # Layers that share another's KV are in `tensors` too, but not in the allocation.
        names = [name for tensor in self._cache_config.kv_cache_tensors for name in tensor.layers]
        model = self._config.model_config
        layers = [tensors[name] for name in names]
        layout = layout_of(layers, arena, self._cache_config.num_blocks, model.get_head_size())
        self.cache = self._client.allocate(
            layout,
            arena=arena,
            model=self._weights,
            label=model.model,
            fingerprint=fingerprint(self._config, names),
            rank=get_tensor_model_parallel_rank(),
            ranks=self._config.parallel_config.tensor_parallel_size,
            total_heads=1 if model.use_mla else model.get_total_num_kv_heads(),
        )
        if not self._client.attached:
            log.warning("kvd is not running: requests are computed here until it is")

    def handle(self) -> RankHandle:
        return RankHandle(self.cache.handle, self._weights)

    def start(self, batch: Batch) -> None:
        self._returned.update(batch.returned)
        for load in batch.loads:
            if isinstance(load, StoreLoad):
                future = self.cache.load(load.keys, load.block_ids, priority=load.priority)
            else:
                future = self.cache.pull(
                    load.ticket, load.block_ids, start=load.start, prompt=load.prompt, priority=load.priority
                )
            self._loads[load.request_id] = future

    def results(self, finished_requests: set[str]) -> KVConnectorTransferResults:
        """An aborted load is reported too, once nothing writes to its blocks: vLLM frees them then."""
        results = KVConnectorTransferResults(finished_sending=self._returned)
        self._returned = set()
        for request_id, load in list(self._loads.items()):
            if request_id in finished_requests:
                self.cache.abort(load)
            if not load.done():
                continue
            del self._loads[request_id]
            results.finished_recving.add(request_id)
            if error := load.exception():
                results.failed_recving.add(request_id)
                log.warning("kvd could not load the KV of request %r: %r", request_id, error)
        return results
