"""An engine made of vLLM's real scheduler, allocator and output aggregator, and a real daemon.

Only the model is a stand-in. It writes, for each token, a number that depends on the whole prefix, the layer
and the head, and at every step checks all the KV that the scheduler takes to be there.
"""

import itertools
import json
import pickle
import random
import time
import zlib
from types import SimpleNamespace
from unittest.mock import patch

import torch
import vllm
from vllm import SamplingParams
from vllm.config import (
    CacheConfig,
    DeviceConfig,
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
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache

from tests.support import eventually

BLOCK, HEADS, HEAD_SIZE = 16, 2, 32
LAYERS = ["layers.0", "layers.1", "layers.2"]
VLLM_0_32 = vllm.__version__.startswith("0.32")
ANSWERED, FAILED = RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_ERROR
_suffixes = itertools.count()
init_none_hash(sha256)


def prompt_of(length):
    return [random.randrange(1000) for _ in range(length)]


def write_model(directory, weights=b"weights", **changes):
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": HEADS * HEAD_SIZE,
        "num_attention_heads": HEADS,
        "num_key_value_heads": HEADS,
        "num_hidden_layers": len(LAYERS),
        "intermediate_size": 64,
        "vocab_size": 1000,
    }
    directory.mkdir(exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config | changes))
    (directory / "model.bin").write_bytes(weights)
    return directory


def vllm_config(model, runtime_dir, role, policy, tp, **extra):
    config = VllmConfig(
        model_config=ModelConfig(str(model), dtype="float32", skip_tokenizer_init=True, max_model_len=256),
        scheduler_config=SchedulerConfig(
            max_num_seqs=4,
            max_num_batched_tokens=96,
            max_model_len=256,
            is_encoder_decoder=False,
            async_scheduling=False,
        ),
        cache_config=CacheConfig(block_size=BLOCK, enable_prefix_caching=True),
        parallel_config=ParallelConfig(tensor_parallel_size=tp, distributed_executor_backend="mp"),
        device_config=DeviceConfig("cpu"),
        kv_transfer_config=KVTransferConfig(
            kv_connector="KvdConnector",
            kv_connector_module_path="kvd.connector",
            kv_role=role,
            kv_load_failure_policy=policy,
            kv_connector_extra_config={"runtime_dir": str(runtime_dir), **extra},
        ),
    )
    attention = SimpleNamespace(get_attn_backend=lambda: SimpleNamespace(get_name=lambda: "STAND_IN"))
    config.compilation_config.static_forward_context.update(dict.fromkeys(LAYERS, attention))
    return config


def cache_config(blocks, tp=1, **window):
    shape = {"block_size": BLOCK, "num_kv_heads": HEADS // tp, "head_size": HEAD_SIZE, "dtype": torch.float32}
    if not VLLM_0_32:
        spec = interface.AttentionSpec(**shape)
        manager = managers.SlidingWindowManager if window else managers.FullAttentionManager
        group = interface.KVCacheGroup(dict.fromkeys(LAYERS, spec), manager.config(**window), BLOCK)
    else:
        spec = (interface.SlidingWindowSpec if window else interface.FullAttentionSpec)(**shape, **window)
        group = interface.KVCacheGroupSpec(LAYERS, spec)
    page = spec.page_size_bytes
    tensor = interface.KVCacheTensor(len(LAYERS) * blocks * page, LAYERS, blocks * page, block_stride=page)
    return interface.KVCacheConfig(blocks, [tensor], [group])


class SimulatedEngine:
    def __init__(
        self,
        model,
        daemon,
        role="kv_both",
        policy="recompute",
        *,
        tp=1,
        blocks=48,
        order="LBHNC",
        store=False,
        started=None,
    ):
        config = vllm_config(model, daemon.runtime_dir, role, policy, tp, store=store)
        config.cache_config.num_gpu_blocks = blocks
        caches = cache_config(blocks, tp)
        self.ranks = [self._rank(config, caches, rank, order) for rank in range(tp)]
        with patch("psutil.Process.create_time", return_value=started or time.time()):
            self.scheduler = Scheduler(config, caches, StructuredOutputManager(config), block_size=BLOCK)
        connector = self.scheduler.connector
        connector.set_xfer_handshake_metadata_pp_aware(
            {(0, n): rank.connector.get_handshake_metadata() for n, rank in enumerate(self.ranks)}
        )
        self.aggregator = KVOutputAggregator.from_connector(connector, tp)
        self.pool = self.scheduler.kv_cache_manager.block_pool
        self.free_at_start = self.pool.get_num_free_blocks()
        self.computed = {}  # tokens that the model ran, by request
        self.params = {}  # kv_transfer_params in the answer, by request
        self.loads, self.completions = [], []

    @staticmethod
    def _rank(config, caches, rank, order):
        connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, caches)
        with connector.get_mem_pool_context():
            tensors = allocate_kv_cache(caches, torch.device("cpu"), KVCacheLayout[order])
        with patch("kvd.connector.worker.get_tensor_model_parallel_rank", return_value=rank):
            connector.register_kv_caches(tensors)
        heads = tensors[LAYERS[0]].shape[1]
        return SimpleNamespace(connector=connector, tensors=tensors, heads=torch.arange(heads) + rank * heads)

    def add(self, prompt, params=None, max_tokens=3, prompt_logprobs=None, **options):
        sampling = SamplingParams(
            max_tokens=max_tokens, prompt_logprobs=prompt_logprobs, extra_args={"kv_transfer_params": params}
        )
        hasher = get_request_block_hasher(BLOCK, sha256)
        # As in vLLM, each engine gives the caller's id a suffix of its own.
        request = Request(f"cmpl-{next(_suffixes)}", prompt, sampling, None, block_hasher=hasher, **options)
        self.computed[request.request_id] = 0
        self.scheduler.add_request(request)
        return request

    def abort(self, request):
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    def prefill(self, prompt, **options):
        request = self.run(self.add(prompt, {"do_remote_decode": True}, max_tokens=1, **options))
        return self.params[request.request_id]

    def run(self, request):
        self.step_until(request.is_finished)
        return request

    def step_until(self, condition):
        eventually(lambda: condition() or self.step(repeat=5, unless=condition))

    def settle(self):
        """Every request has left the scheduler, and every block is back."""
        self.step_until(lambda: not self.scheduler.has_requests())
        assert self.pool.get_num_free_blocks() == self.free_at_start
        sent, received = (
            [id for how, id in self.completions if how == kind] for kind in ("sent", "received")
        )
        assert len(sent) == len(set(sent))
        assert sorted(received) == sorted(self.loads)

    def step(self, repeat=1, unless=lambda: False):
        for _ in range(repeat):
            if not unless():
                self._step()

    def _step(self):
        planned = self.scheduler.schedule()
        self.loads += [load.request_id for load in planned.kv_connector_metadata.loads]
        sampled = {id: self._forward(id, count) for id, count in planned.num_scheduled_tokens.items()}
        output = self.aggregator.aggregate([self._rank_output(rank, planned, sampled) for rank in self.ranks])
        transfers = output.kv_connector_output
        self.completions += [("sent", id) for id in transfers.finished_sending or ()]
        self.completions += [("received", id) for id in transfers.finished_recving or ()]
        for outputs in self.scheduler.update_from_output(planned, output).values():
            for answer in outputs.outputs:
                self.params[answer.request_id] = json.loads(json.dumps(answer.kv_transfer_params))

    def _forward(self, request_id, count):
        request = self.scheduler.requests[request_id]
        self.computed[request_id] += count
        end = request.num_computed_tokens
        salt = zlib.crc32(f"{request.cache_salt}{request.lora_request}".encode())
        prefixes = itertools.accumulate(
            request.all_token_ids[:end], lambda h, t: (h * 31 + t) % 999_983, initial=salt
        )
        values, positions = torch.tensor(list(prefixes)[1:]), torch.arange(end)
        blocks = torch.tensor(self.scheduler.kv_cache_manager.get_block_ids(request_id)[0])[
            positions // BLOCK
        ]
        slots = positions % BLOCK
        for rank in self.ranks:
            for layer, pages in enumerate(rank.tensors.values()):
                rows = (values[:, None] * 8 + layer * HEADS + rank.heads).float()[..., None]
                pages[blocks[-count:], :, slots[-count:]] = rows[-count:]
                assert (pages[blocks, :, slots] == rows).all(), f"{request_id} runs on wrong KV"
        return [int(values[-1]) % 1000] if end == request.num_tokens else []

    @staticmethod
    def _rank_output(rank, planned, sampled):
        connector = rank.connector
        connector.bind_connector_metadata(pickle.loads(pickle.dumps(planned.kv_connector_metadata)))
        connector.start_load_kv(None)
        connector.wait_for_save()
        results = connector.get_transfer_results(planned.finished_req_ids)
        connector.clear_connector_metadata()
        return ModelRunnerOutput(
            req_ids=list(sampled),
            **{"req_id_to_index": {id: n for n, id in enumerate(sampled)}} if VLLM_0_32 else {},
            sampled_token_ids=list(sampled.values()),
            kv_connector_output=KVConnectorOutput(
                finished_sending=results.finished_sending,
                finished_recving=results.finished_recving,
                failed_recving=results.failed_recving,
            ),
        )

    def shutdown(self):
        for connector in (self.scheduler.connector, *(rank.connector for rank in self.ranks)):
            connector.shutdown()
