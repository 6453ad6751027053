"""The connector's use of the store, against vLLM's real scheduler. Run once for each vLLM version."""

import signal
import time

import pytest
from vllm.distributed.kv_events import BlockRemoved
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import init_none_hash
from vllm.v1.request import Request

from kvd import Client
from kvd.cli.scratch import ScratchDaemon
from kvd.connector import lookups
from kvd.connector.keys import block_keys
from tests.support import eventually
from tests.with_vllm.simulated import ANSWERED, FAILED, prompt_of, write_model
from tests.with_vllm.stand_in import BLOCK, Shape


@pytest.fixture
def engine(engine):
    return lambda **options: engine(**{"store": True} | options)


def computed(engine, prompt, **options):
    """The prompt tokens that the engine had to run. Its model checks all the others."""
    request = engine.run(engine.add(prompt, max_tokens=1, **options))
    engine.settle()
    assert request.status == ANSWERED
    return engine.computed[request.request_id]


@pytest.mark.parametrize(
    ("length", "rest"), [(5, 5), (BLOCK, BLOCK), (4 * BLOCK, BLOCK), (12 * BLOCK + 3, 3)]
)
def test_another_engine_computes_only_the_last_block(engine, length, rest):
    prompt = prompt_of(length)
    assert computed(engine(), prompt) == length
    assert computed(engine(), prompt) == rest


def test_the_next_turn_hits_the_answer_too_whatever_the_parallelism(engine):
    first = engine(tp=2, order="LBNHC")
    turn = first.run(first.add(prompt_of(20), max_tokens=50))
    first.settle()
    assert computed(engine(), [*turn.all_token_ids, *prompt_of(10)]) == 80 - 4 * BLOCK


def test_a_prompt_is_saved_before_its_answer_is_complete(engine):
    first, prompt = engine(), prompt_of(50)
    request = first.add(prompt, max_tokens=200)
    first.step_until(
        lambda: request.num_output_tokens >= 2 and not first.scheduler.connector.has_pending_push_work()
    )
    assert computed(engine(), prompt) == 2
    first.abort(request)


def test_only_what_the_engine_lacks_is_loaded(engine, daemon):
    one, other, prompt = engine(), engine(), prompt_of(5 * BLOCK + 1)
    computed(other, prompt[: 2 * BLOCK + 1])
    computed(one, prompt)
    before = daemon.status().operations
    assert computed(other, prompt) == 1
    after = daemon.status().operations
    assert after["load"].bytes - before["load"].bytes == 3 * 3 * 2 * BLOCK * 64 * 4
    assert after["save"].bytes == before["save"].bytes


def test_a_prefill_engine_hits_and_then_hands_off(engine):
    prompt, prefill, decode = prompt_of(4 * BLOCK + 5), engine(), engine(policy="fail", store=False)
    computed(engine(), prompt)
    assert computed(decode, prompt, params=prefill.prefill(prompt)) == 1
    assert list(prefill.computed.values()) == [5]


def test_a_failed_hand_off_is_not_saved(engine):
    decode, prompt = engine(policy="fail"), prompt_of(50)
    assert decode.run(decode.add(prompt, {"do_remote_prefill": True})).status == FAILED
    decode.settle()
    assert computed(engine(), prompt) == 50


def test_a_failed_hand_off_is_followed_by_no_second_load(engine):
    decode, prompt = engine(blocks=12), prompt_of(6 * BLOCK + 2)  # the pool holds it once, but not twice
    computed(engine(), prompt)
    assert computed(decode, prompt, params={"do_remote_prefill": True}) == len(prompt)


def test_a_salt_separates_tenants(engine):
    prompt = prompt_of(50)
    salts = ["ours", "theirs", None, "ours"]
    assert [computed(engine(), prompt, cache_salt=salt) for salt in salts] == [50, 50, 50, 2]


def test_other_weights_or_config_at_the_same_path_miss(engine, tmp_path):
    prompt, changes = prompt_of(50), [{}, {"weights": b"replaced"}, {"rope_theta": 5e5}, {}]
    engines = (engine(model=write_model(tmp_path, **change)) for change in changes)
    assert [computed(made, prompt) for made in engines] == [50, 50, 50, 2]


def test_an_adapter_replaced_at_the_same_path_misses(engine, tmp_path):
    prompt, adapter = prompt_of(50), LoRARequest("tuned", 1, str(tmp_path))

    def started_after(weights):
        (tmp_path / "adapter_model.safetensors").write_bytes(weights)
        made = engine()
        time.sleep(0.02)
        return made

    runs = [computed(started_after(weights), prompt, lora_request=adapter) for weights in (b"1", b"1", b"2")]
    assert runs == [50, 2, 50]
    assert computed(started_after(b"1"), prompt, lora_request=adapter) == 50  # its blocks were retired
    running = started_after(b"1")
    (tmp_path / "adapter_model.safetensors").write_bytes(b"2")  # it may have loaded either
    assert computed(running, prompt, lora_request=adapter) == 50
    assert computed(engine(), prompt) == 50


def test_an_adapter_swapped_through_a_link_above_it_misses(engine, tmp_path):
    for version in "12":
        (tmp_path / version / "a").mkdir(parents=True)
        (tmp_path / version / "a/adapter_model.bin").write_text(version)
    (tmp_path / "current").symlink_to("1")
    prompt, adapter, running = prompt_of(50), LoRARequest("a", 1, f"{tmp_path}/current/a"), engine()
    time.sleep(0.02)
    (tmp_path / "current").unlink()
    (tmp_path / "current").symlink_to("2")
    computed(running, prompt, lora_request=adapter)  # with either version
    assert computed(engine(), prompt, lora_request=adapter) == 50
    assert computed(running, prompt, lora_request=LoRARequest("b", 2, "~nobody at all/a")) == 50


def test_weights_replaced_while_an_engine_starts_are_not_shared(engine, tmp_path):
    prompt, started = prompt_of(50), time.time() - 1
    computed(engine(model=write_model(tmp_path), started=started), prompt)
    assert computed(engine(model=tmp_path), prompt) == 50


def test_vllm_can_reset_its_own_cache_under_a_save_and_then_hits_the_store(engine):
    only, prompt = engine(), prompt_of(50)
    only.run(only.add(prompt, max_tokens=1))
    assert only.scheduler.reset_prefix_cache(reset_running_requests=True)
    assert computed(only, prompt) == 2
    only.run(only.add([*prompt, *prompt], max_tokens=1))
    assert only.scheduler.reset_prefix_cache(reset_connector=True)
    assert computed(only, prompt) == 50


def test_a_stalled_save_leaves_the_engine_half_of_its_blocks(engine):
    with ScratchDaemon() as slow:
        only = engine(daemon=slow, blocks=16)
        request = only.add(prompt_of(200), max_tokens=2)
        only.step_until(lambda: request.num_output_tokens)
        slow.process.send_signal(signal.SIGSTOP)
        assert only.run(only.add(prompt_of(100))).status == ANSWERED
        slow.process.send_signal(signal.SIGCONT)
        only.settle()


def test_a_deep_queue_is_looked_up_ahead_and_within_a_bound(engine, monkeypatch):
    monkeypatch.setattr(lookups, "_AHEAD", 4)
    monkeypatch.setattr(lookups, "_MOST", 8)
    prompts = [prompt_of(BLOCK + 1) for _ in range(40)]
    with ScratchDaemon() as slow:
        first, second = engine(daemon=slow), engine(daemon=slow)
        for prompt in prompts:
            computed(first, prompt)
        slow.process.send_signal(signal.SIGSTOP)
        requests = [second.add(prompt, max_tokens=1) for prompt in prompts]
        second.step(3)
        slow.process.send_signal(signal.SIGCONT)
        eventually(lambda: slow.status().requests == 8)
        assert [second.outcome(request) for request in requests] == [(ANSWERED, 1)] * 40
        second.settle()


def test_keys_do_not_depend_on_the_hash_seed_or_the_version(engine, monkeypatch):
    prompt = prompt_of(50)
    computed(engine(), prompt)
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    init_none_hash(sha256)
    other = engine()
    assert computed(other, prompt) == 2
    for salt, key in (("s", "ce2df7284ff2cb1a"), (None, "a57bcda8f25ce94d")):
        other.abort(request := other.add(list(range(2 * BLOCK)), cache_salt=salt))
        assert block_keys(request, BLOCK, b"", [], 2)[1].hex()[:16] == key


def test_vllms_reset_drops_this_model_only(engine, tmp_path):
    prompt, resetting, other_model = prompt_of(50), engine(), write_model(tmp_path, weights=b"another")
    computed(resetting, prompt)
    computed(engine(model=other_model), prompt)
    assert resetting.scheduler.reset_prefix_cache(reset_connector=True)
    assert computed(resetting, prompt) == 50
    assert computed(engine(model=other_model), prompt) == 2


@pytest.mark.parametrize("policy", ["fail", "recompute"])
def test_a_load_that_fails_is_not_tried_again(engine, daemon, policy):
    prompt, second = prompt_of(50), engine(policy=policy)
    computed(engine(), prompt)
    request = second.add(prompt, max_tokens=1)
    (reservation,) = second.scheduler.connector._prefixes._lookups._asked[request.request_id].reservations
    eventually(reservation.found.done)
    with Client(daemon.runtime_dir) as client:
        client.reset().result()
    outcome = second.run(request).status, second.computed[request.request_id]
    assert outcome == ((FAILED, 0) if policy == "fail" else (ANSWERED, 50))


def test_blocks_under_a_delayed_save_are_not_overwritten_and_no_step_waits(engine):
    with ScratchDaemon() as slow:
        first, prompt = engine(daemon=slow, blocks=16), prompt_of(50)
        request = first.add(prompt, max_tokens=150)
        first.step_until(lambda: request.num_output_tokens)
        slow.process.send_signal(signal.SIGSTOP)
        first.step(2)
        first.preempt(request)
        first.abort(request)
        for _ in range(4):  # enough to reuse every block that is free
            assert first.run(first.add(prompt_of(150))).status == ANSWERED
        slow.process.send_signal(signal.SIGCONT)
        first.settle()
        assert computed(engine(daemon=slow), prompt) == 2


def held(engine, medium):
    """What a router would believe: for each block's hash, its parent's and its tokens."""
    blocks = {}
    for event in (event for event in engine.events if getattr(event, "medium", None) == medium):
        for n, block in enumerate(event.block_hashes):
            if isinstance(event, BlockRemoved):
                del blocks[block]
            else:
                parent = [event.parent_block_hash, *event.block_hashes][n]
                blocks[block] = (
                    parent,
                    list(event.token_ids[n * BLOCK : (n + 1) * BLOCK]),
                    event.extra_keys[n],
                )
    return blocks


def test_events_tell_a_router_what_each_tier_holds(engine, stack, tmp_path):
    room = 4 * Shape(blocks=1).cache_config(0).kv_cache_tensors[0].size
    node = stack.enter_context(
        ScratchDaemon(store={"memory": room, "disk": "1GiB", "disk_dir": str(tmp_path)})
    )
    first, second = (engine(daemon=node, extra={"events": True}) for _ in range(2))
    computed(first, prompt := prompt_of(4 * BLOCK + 1), cache_salt="s")
    first.step_until(lambda: held(first, "STORAGE"))
    assert len(expected := held(first, "GPU")) == 4  # as vLLM itself reports them
    assert held(first, "CPU") == held(first, "STORAGE") == expected
    assert computed(second, prompt, cache_salt="s") == 1
    assert held(second, "CPU") == expected

    computed(second, prompt_of(4 * BLOCK + 1))  # which takes all of the RAM
    first.step_until(lambda: not held(first, "CPU"))
    assert held(first, "STORAGE") == expected
    node.stop(signal.SIGKILL)
    first.step_until(lambda: not held(first, "STORAGE"))
    assert held(first, "GPU") == expected


def test_a_multimodal_reset_keeps_what_comes_before_the_image(engine, daemon, monkeypatch):
    monkeypatch.setattr(Request, "has_encoder_inputs", False)  # the stand-in has no encoder to schedule
    image = {
        "mm_features": [MultiModalFeatureSpec(None, "image", "digest", PlaceholderRange(2 * BLOCK + 3, 4))]
    }
    text, pictured = prompt_of(4 * BLOCK + 1), prompt_of(4 * BLOCK + 1)
    assert (computed(engine(), text), computed(engine(), pictured, **image)) == (65, 65)
    with Client(daemon.runtime_dir) as client:
        client.reset_multimodal().result()
    assert (computed(engine(), text), computed(engine(), pictured, **image)) == (1, 2 * BLOCK + 1)


def test_a_tenant_over_its_quota_evicts_only_its_own(engine, stack):
    quota = 4 * Shape(blocks=1).cache_config(0).kv_cache_tensors[0].size
    node = stack.enter_context(ScratchDaemon(**{"quotas.each_tenant": {"memory": quota}}))
    saver, prompts = engine(daemon=node), [prompt_of(4 * BLOCK + 1) for _ in range(3)]
    asked = list(zip(prompts, ("modest", "greedy", "greedy"), strict=True))
    for prompt, salt in asked:
        computed(saver, prompt, cache_salt=salt)
    assert [computed(engine(daemon=node), prompt, cache_salt=salt) for prompt, salt in asked[:2]] == [1, 65]
