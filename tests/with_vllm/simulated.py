"""An engine made of vLLM's real scheduler, allocator and output aggregator, and a real daemon.

The model is a stand-in, from `stand_in.py`.
"""

import itertools
import json
import pickle
import random
import time
from types import SimpleNamespace
from unittest.mock import patch

import torch
from vllm import SamplingParams
from vllm.config import (
    CacheConfig,
    DeviceConfig,
    KVEventsConfig,
    KVTransferConfig,
    ModelConfig,
    ParallelConfig,
    SchedulerConfig,
    VllmConfig,
)
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash, resolve_kv_cache_block_sizes
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache

from kvd.connector.sections import layers_by_kind
from tests.support import eventually
from tests.with_vllm.stand_in import HEAD_SIZE, HEADS, LAYERS, VLLM_0_32, Shape, prefix_values

ANSWERED, FAILED = RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_ERROR
_suffixes = itertools.count()
init_none_hash(sha256)


def prompt_of(length):
    return [random.randrange(1000) for _ in range(length)]


def write_model(directory, weights=b"weights", **changes):
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 2 * HEADS * HEAD_SIZE,
        "num_attention_heads": 2 * HEADS,
        "num_key_value_heads": HEADS,
        "num_hidden_layers": len(LAYERS),
        "intermediate_size": 64,
        "vocab_size": 1000,
    }
    directory.mkdir(exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config | changes))
    (directory / "model.bin").write_bytes(weights)
    return directory


def vllm_config(
    model, runtime_dir, role="kv_both", policy="fail", shape=None, transfer=(), events=False, **extra
):
    shape = shape or Shape()
    config = VllmConfig(
        model_config=ModelConfig(
            str(model), dtype="float32", skip_tokenizer_init=True, max_model_len=shape.longest
        ),
        scheduler_config=SchedulerConfig(
            max_num_seqs=shape.step_requests,
            max_num_batched_tokens=shape.step_tokens,
            max_model_len=shape.longest,
            is_encoder_decoder=False,
            async_scheduling=False,
        ),
        cache_config=CacheConfig(block_size=shape.block_size, enable_prefix_caching=True),
        parallel_config=ParallelConfig(
            tensor_parallel_size=shape.tp, pipeline_parallel_size=shape.pp, distributed_executor_backend="mp"
        ),
        kv_events_config=KVEventsConfig(enable_kv_cache_events=True, publisher="null") if events else None,
        device_config=DeviceConfig("cpu"),
        kv_transfer_config=KVTransferConfig(
            kv_role=role,
            kv_load_failure_policy=policy,
            kv_connector_extra_config={"runtime_dir": str(runtime_dir), **extra},
            **{"kv_connector": "KvdConnector", "kv_connector_module_path": "kvd.connector"} | dict(transfer),
        ),
    )
    config.cache_config.num_gpu_blocks = shape.blocks
    config.cache_config.enable_prefix_caching = shape.prefix_caching
    if "state" in shape.kinds:
        config.cache_config.mamba_cache_mode = "align" if shape.prefix_caching else "none"
    attention = SimpleNamespace(get_attn_backend=lambda: SimpleNamespace(get_name=lambda: shape.backend))
    config.compilation_config.static_forward_context.update(dict.fromkeys(LAYERS, attention))
    return config


class SimulatedEngine:
    def __init__(
        self,
        model,
        daemon,
        role="kv_both",
        policy="recompute",
        *,
        store=False,
        started=None,
        extra=(),
        **shape,
    ):
        """`daemon` may be a list, over which the ranks are spread. The scheduler has the first."""
        self.shape = shape = Shape(**shape)
        configs = [
            vllm_config(model, each.runtime_dir, role, policy, shape, store=store, **dict(extra))
            for each in (daemon if isinstance(daemon, list) else [daemon])
        ]
        places = list(itertools.product(range(shape.pp), range(shape.tp)))
        self.ranks = [self._rank(config, *place) for place, config in zip(places, itertools.cycle(configs))]
        caches = shape.cache_config(stage=0)
        block_size, self._hashed = resolve_kv_cache_block_sizes(caches, configs[0])
        with patch("psutil.Process.create_time", return_value=started or time.time()):
            self.scheduler = Scheduler(
                configs[0], caches, StructuredOutputManager(configs[0]), block_size=block_size
            )
        connector = self.scheduler.connector
        connector.set_xfer_handshake_metadata_pp_aware(
            {
                place: rank.connector.get_handshake_metadata()
                for place, rank in zip(places, self.ranks, strict=True)
            }
        )
        self.aggregator = KVOutputAggregator.from_connector(connector, len(places))
        self.pool = self.scheduler.kv_cache_manager.block_pool
        self.free_at_start = self.pool.get_num_free_blocks()
        self.computed = {}  # tokens that the model ran, by request
        self.params = {}  # kv_transfer_params in the answer, by request
        self.loads, self.received = [], []
        self.after_layer = lambda name: None
        self.events = []
        self.scheduler.kv_event_publisher = SimpleNamespace(
            publish=lambda batch: self.events.extend(batch.events)
        )

    def _rank(self, config, stage, rank):
        shape, caches = self.shape, self.shape.cache_config(stage)
        connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, caches)
        with connector.get_mem_pool_context():
            tensors = allocate_kv_cache(
                caches, torch.device("cpu"), KVCacheLayout[shape.order], shape.page_sizes
            )
        stages = [layers_by_kind(shape.cache_config(each)) for each in range(shape.pp)]
        with (
            patch("kvd.connector.sections.get_tensor_model_parallel_rank", return_value=rank),
            patch("kvd.connector.sections.of_all_stages", return_value=stages),
        ):
            connector.register_kv_caches(tensors)
        return SimpleNamespace(connector=connector, tensors=tensors, number=rank)

    def add(self, prompt, params=None, max_tokens=3, prompt_logprobs=None, id="", **options):
        sampling = SamplingParams(
            max_tokens=max_tokens, prompt_logprobs=prompt_logprobs, extra_args={"kv_transfer_params": params}
        )
        hasher = get_request_block_hasher(self._hashed, sha256)
        # As in vLLM, each engine gives the caller's id a suffix of its own.
        request = Request(
            f"cmpl-{id}-{next(_suffixes)}", prompt, sampling, None, block_hasher=hasher, **options
        )
        self.computed[request.request_id] = 0
        self.scheduler.add_request(request)
        return request

    def abort(self, request):
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    def preempt(self, request):
        self.scheduler.running.remove(request)
        self.scheduler._preempt_request(request, time.monotonic())

    def prefill(self, prompt, **options):
        request = self.run(self.add(prompt, {"do_remote_decode": True}, max_tokens=1, **options))
        return self.params[request.request_id]

    def run(self, request):
        self.step_until(request.is_finished)
        return request

    def outcome(self, request):
        return self.run(request).status, self.computed[request.request_id]

    def step_until(self, condition):
        eventually(lambda: condition() or self.step(repeat=5, unless=condition))

    def settle(self):
        """Every request has left the scheduler, and every block is back."""
        self.step_until(lambda: not self.scheduler.has_requests())
        assert self.pool.get_num_free_blocks() == self.free_at_start
        assert sorted(self.received) == sorted(self.loads)

    def step(self, repeat=1, unless=lambda: False):
        for _ in range(repeat):
            if not unless():
                self._step()

    def _step(self):
        planned = self.scheduler.schedule()
        self.loads += [load.request_id for load in planned.kv_connector_metadata.loads]
        runs, sampled = self._work_of(planned)
        output = self.aggregator.aggregate(
            [self._execute(rank, planned, runs, sampled) for rank in self.ranks]
        )
        self.received += output.kv_connector_output.finished_recving or ()
        for outputs in self.scheduler.update_from_output(planned, output).values():
            for answer in outputs.outputs:
                self.params[answer.request_id] = json.loads(json.dumps(answer.kv_transfer_params))

    def _work_of(self, planned):
        """What each layer is to run, and the tokens that come out."""
        runs, sampled = [], {}
        for id, count in planned.num_scheduled_tokens.items():
            request = self.scheduler.requests[id]
            self.computed[id] += count
            values = prefix_values(request)
            runs.append((values, count, self.scheduler.kv_cache_manager.get_block_ids(id)))
            sampled[id] = [int(values[-1]) % 1000] if len(values) == request.num_tokens else []
        return runs, sampled

    def _forward(self, rank, runs):
        for name in sorted(rank.tensors) if runs else ():
            for run in runs:
                self.shape.run_layer(name, rank.tensors[name], rank.number, *run)
            if self.shape.has_hook(name):
                rank.connector.save_kv_layer(name, rank.tensors[name], None)
            self.after_layer(name)

    def _execute(self, rank, planned, runs, sampled):
        """In the order of vLLM's model runners."""
        connector = rank.connector
        connector.bind_connector_metadata(pickle.loads(pickle.dumps(planned.kv_connector_metadata)))
        try:
            self._forward(rank, runs)
        finally:
            connector.start_load_kv(None)
            connector.wait_for_save()
        results = connector.get_transfer_results(planned.finished_req_ids)
        connector.get_kv_connector_stats()
        report = pickle.loads(pickle.dumps(connector.build_connector_worker_meta()))
        connector.clear_connector_metadata()
        return ModelRunnerOutput(
            req_ids=list(sampled),
            **{"req_id_to_index": {id: n for n, id in enumerate(sampled)}} if VLLM_0_32 else {},
            sampled_token_ids=list(sampled.values()),
            kv_connector_output=KVConnectorOutput(
                finished_recving=results.finished_recving,
                failed_recving=results.failed_recving,
                kv_connector_worker_meta=report,
            ),
        )

    def shutdown(self):
        for connector in (self.scheduler.connector, *(rank.connector for rank in self.ranks)):
            connector.shutdown()
