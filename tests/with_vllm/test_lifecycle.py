"""The connector against vLLM's real scheduler. `make test-vllm` runs this file once for each vLLM version."""

import os
import signal
import time

import pytest
import vllm
from vllm.config import CacheConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.lora.request import LoRARequest

from kvd.cli.scratch import ScratchDaemon
from kvd.connector import KvdConnector
from kvd.connector.allocation import require_room_for_daemon
from kvd.connector.support import require_supported
from kvd.protocol.errors import ConfigError
from tests.support import eventually
from tests.with_vllm.simulated import (
    ANSWERED,
    FAILED,
    prompt_of,
    vllm_config,
    write_model,
)
from tests.with_vllm.stand_in import BLOCK, VLLM_0_32, Shape


def test_the_version_is_the_one_that_was_asked_for():
    assert vllm.__version__.startswith(os.environ.get("EXPECTED_VLLM", "0.32"))


@pytest.mark.parametrize("length", [1, BLOCK - 1, BLOCK, 3 * BLOCK, 200])
def test_the_decoder_computes_only_the_last_prompt_token(engine, length):
    prefill, decode, prompt = engine("kv_producer"), engine("kv_consumer", "fail"), prompt_of(length)
    params = prefill.prefill(prompt)
    assert prefill.pool.get_num_free_blocks() < prefill.free_at_start
    request = decode.run(decode.add(prompt, params, max_tokens=3))
    assert (request.status, decode.computed[request.request_id]) == (ANSWERED, 3)
    assert decode.received == [request.request_id]


@pytest.mark.parametrize(("sending", "receiving"), [(2, 2), (1, 2), (2, 1)])
def test_tensor_parallel_ranks_each_get_their_heads(engine, sending, receiving):
    prefill, decode, prompt = engine(tp=sending), engine(tp=receiving, order="LBNHC"), prompt_of(70)
    params = prefill.prefill(prompt)
    assert len(params["kvd_ticket"]["shards"]) == sending
    request = decode.run(decode.add(prompt, params, max_tokens=1))
    assert decode.computed[request.request_id] == 1


@pytest.mark.parametrize("held", [0, 1, 3, 4])
def test_only_the_missing_blocks_are_pulled(engine, daemon, held):
    prefill, decode, prompt = engine(), engine(), prompt_of(4 * BLOCK + 5)
    decode.run(decode.add(prompt[: held * BLOCK + 1], max_tokens=1))
    before = daemon.status().operations["pull"].bytes
    request = decode.run(decode.add(prompt, prefill.prefill(prompt), max_tokens=1))
    assert decode.computed[request.request_id] == 1
    block_bytes = Shape(blocks=1).cache_config(0).kv_cache_tensors[0].size
    assert daemon.status().operations["pull"].bytes - before == (5 - held) * block_bytes


BAD_PARAMS = {
    "no ticket, as when the decode leg comes first": lambda good: {"do_remote_prefill": True},
    "another connector's": lambda good: {
        "do_remote_prefill": True,
        "remote_block_ids": [1],
        "remote_port": 1,
    },
    "a string": lambda good: good | {"kvd_ticket": "\x1b[2J"},
    "mistyped": lambda good: good | {"kvd_ticket": good["kvd_ticket"] | {"blocks": "3"}},
    "no shards": lambda good: good | {"kvd_ticket": good["kvd_ticket"] | {"shards": []}},
    "a guess": lambda good: (
        good
        | {
            "kvd_ticket": good["kvd_ticket"]
            | {"shards": [good["kvd_ticket"]["shards"][0] | {"secret": "0" * 32}]}
        }
    ),
}


@pytest.mark.parametrize("policy", ["fail", "recompute"])
def test_bad_params_cost_their_own_request_only(engine, policy):
    prefill, decode, prompt = engine(), engine(policy=policy, tp=2), prompt_of(40)
    good = prefill.prefill(prompt)
    bad = [decode.add(prompt_of(40), spoil(good), max_tokens=1) for spoil in BAD_PARAMS.values()]
    request = decode.run(decode.add(prompt, good, max_tokens=1))
    assert (request.status, decode.computed[request.request_id]) == (ANSWERED, 1)
    for request in bad:
        outcome = decode.run(request).status, decode.computed[request.request_id]
        assert outcome == ((FAILED, 0) if policy == "fail" else (ANSWERED, 40))


@pytest.mark.parametrize("change", ["last token", "salt", "adapter"])
def test_a_ticket_is_bound_to_its_prompt(engine, change):
    prefill, decode, prompt = engine(), engine(policy="fail"), prompt_of(40)
    params = prefill.prefill(prompt)
    options = {"salt": {"cache_salt": "other"}, "adapter": {"lora_request": LoRARequest("a", 1, "/a")}}
    asked = [*prompt[:-1], prompt[-1] + 1] if change == "last token" else prompt
    assert decode.run(decode.add(asked, params, **options.get(change, {}))).status == FAILED


@pytest.mark.parametrize(
    ("change", "status"),
    [({}, ANSWERED), ({"weights": b"tuned"}, FAILED), ({"rope_theta": 5e5}, FAILED)],
    ids=["a copy elsewhere", "other weights", "other RoPE"],
)
def test_engines_must_run_the_same_model(engine, tmp_path, change, status):
    prefill, prompt = engine(), prompt_of(40)
    decode = engine(policy="fail", model=write_model(tmp_path, **change))
    assert decode.run(decode.add(prompt, prefill.prefill(prompt))).status == status


@pytest.mark.parametrize("steps", [0, 1, 2])
def test_an_abort_at_any_stage_frees_both_engines(engine, steps):
    prefill, decode, prompt = engine(), engine(tp=2), prompt_of(100)
    request = decode.add(prompt, prefill.prefill(prompt), max_tokens=50)
    decode.step(steps)
    decode.abort(request)
    decode.settle()
    prefill.settle()


def test_an_aborted_prefill_offers_nothing(engine, daemon):
    prefill, before = engine(), daemon.status().operations["offer"].submitted
    request = prefill.add(prompt_of(200), {"do_remote_decode": True}, max_tokens=1)
    prefill.step()
    prefill.abort(request)
    assert prefill.pool.get_num_free_blocks() == prefill.free_at_start
    assert daemon.status().operations["offer"].submitted == before


def test_a_thousand_requests_dropped_at_each_stage_leave_the_whole_pool(engine):
    prefill, decode = engine(), engine()
    for steps in (0, 1, 2):  # before admission, after allocation, and around the end of the load
        for _ in range(250):
            prompts = [prompt_of(5) for _ in range(4)]
            legs = [prefill.add(prompt, {"do_remote_decode": True}, max_tokens=1) for prompt in prompts]
            prefill.run(legs[-1])
            requests = [
                decode.add(p, prefill.params[leg.request_id]) for p, leg in zip(prompts, legs, strict=True)
            ]
            decode.step(steps)
            for request in requests:
                decode.abort(request)
    decode.settle()
    prefill.settle()
    assert len(prefill.params) == 3000


def test_a_request_that_reads_no_cache_gives_its_ticket_back(engine):
    prefill, decode, prompt = engine(), engine(), prompt_of(40)
    request = decode.add(prompt, prefill.prefill(prompt), max_tokens=1, prompt_logprobs=1)
    assert decode.computed[decode.run(request).request_id] == 40


def test_samples_of_one_prompt_share_its_load(engine):
    prefill, decode, prompt = engine(), engine(policy="fail"), prompt_of(2 * BLOCK + 3)
    params = prefill.prefill(prompt)
    samples = [decode.add(prompt, params, max_tokens=1) for _ in range(3)]
    assert [decode.run(sample).status for sample in samples] == [ANSWERED] * 3
    assert [decode.computed[sample.request_id] for sample in samples] == [1, 3, 3]
    assert decode.run(decode.add(prompt, params)).status == ANSWERED  # one that comes late


def test_an_engine_keeps_to_its_role(engine):
    assert engine("kv_consumer").prefill(prompt_of(20)) is None
    prefill, producer, prompt = engine(), engine("kv_producer"), prompt_of(20)
    request = producer.run(producer.add(prompt, prefill.prefill(prompt), max_tokens=1))
    assert producer.computed[request.request_id] == 20


def test_a_queued_request_keeps_its_offer_past_the_lease(engine):
    with ScratchDaemon(handoff={"lease": 1}) as brief:
        prefill, decode = engine(daemon=brief), engine(policy="fail", daemon=brief)
        prompt = prompt_of(40)
        request = decode.add(prompt, prefill.prefill(prompt), max_tokens=1)
        prefill.prefill(prompt_of(40))  # nobody comes for this one
        time.sleep(3)
        assert brief.status().offers == 1
        assert decode.run(request).status == ANSWERED
        prefill.settle()


def test_engines_start_before_the_daemon_and_outlive_it(engine):
    with ScratchDaemon() as own:
        own.stop()
        prefill, decode, prompt = engine(daemon=own), engine(daemon=own), prompt_of(40)
        assert prefill.prefill(prompt) is None
        own.start()
        params = eventually(lambda: prefill.prefill(prompt))
        own.stop(signal.SIGKILL)
        prefill.settle()
        request = decode.run(decode.add(prompt, params, max_tokens=1))
        assert (request.status, decode.computed[request.request_id]) == (ANSWERED, 40)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"runtime": "x"}, r"unknown field `runtime`.*runtime_dir"),
        ({"handshake_port": 6301}, r"leave handshake_port out.*peer\.listen"),
        ({"proxy_ip": "127.0.0.1"}, "needs proxy_ping_port"),
        ({"proxy_ip": "127.0.0.1", "proxy_ping_port": "1", "http_port": "2"}, "kv_producer or kv_consumer"),
        ({"transfer": {"kv_port": 1}}, r"kv_port.*peer\.listen"),
        ({"transfer": {"kv_buffer_device": "xpu"}}, "kv_buffer_device"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_at_start(model, daemon, settings, message):
    with pytest.raises(ConfigError, match=message):
        KvdConnector(
            vllm_config(model, daemon.runtime_dir, **settings),
            KVConnectorRole.WORKER,
            Shape().cache_config(0),
        )


def test_an_unknown_kind_of_cache_is_refused_at_start(model, daemon):
    with pytest.raises(ConfigError, match="CrossAttention"):
        KvdConnector(
            vllm_config(model, daemon.runtime_dir),
            KVConnectorRole.WORKER,
            Shape(kinds=("cross",) * 3).cache_config(0),
        )


def test_sleep_is_followed_on_0_36_and_refused_before(engine, model, daemon):
    config = vllm_config(model, daemon.runtime_dir)
    config.model_config.enable_sleep_mode = True
    if VLLM_0_32:
        with pytest.raises(ConfigError, match="sleep mode"):
            require_supported(config)
        return
    require_supported(config)
    assert config.kv_transfer_config.kv_cache_access().name == "LEGACY_IPC"
    prefill, decode, prompt = engine(store=True), engine(policy="fail"), prompt_of(40)
    params, (rank,) = prefill.prefill(prompt), prefill.ranks
    for _ in range(2):  # vLLM may say it twice
        rank.connector.unregister_kv_caches()
    assert decode.outcome(decode.add(prompt, params, max_tokens=1)) == (ANSWERED, 1)  # from RAM
    prefill.settle()
    assert prefill.scheduler.reset_prefix_cache()
    for _ in range(2):
        rank.connector.restore_kv_caches()
    assert not any(tensor.any() for tensor in rank.tensors.values())
    prompt = prompt_of(40)
    assert decode.outcome(decode.add(prompt, prefill.prefill(prompt), max_tokens=1)) == (ANSWERED, 1)


def test_an_engine_must_leave_room_for_the_daemons_context():
    require_room_for_daemon(CacheConfig(gpu_memory_utilization=0.92), 80 << 30, 600 << 20)
    with pytest.raises(ConfigError, match=r"600 MiB of the GPU's 24 GiB.* from 0\.99 to 0\.97"):
        require_room_for_daemon(CacheConfig(gpu_memory_utilization=0.99), 24 << 30, 600 << 20)
