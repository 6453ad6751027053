"""Pushes and the routers' protocols, against vLLM's real scheduler. Run once for each vLLM version."""

import msgspec
import pytest
import zmq

from kvd.cli.scratch import ScratchDaemon, free_port_pair
from kvd.connector import arrivals, pushes
from tests.support import eventually
from tests.with_vllm.routers import legs, router_address
from tests.with_vllm.simulated import ANSWERED, FAILED, prompt_of
from tests.with_vllm.stand_in import BLOCK, LAYERS


def landed(engine):
    return [bool(engine.ranks[0].tensors[name].any()) for name in LAYERS]


@pytest.mark.parametrize("first", ["prefill", "decode"])
@pytest.mark.parametrize("router", ["vllm-router", "llm-d"])
def test_either_leg_may_come_first(engine, daemon, far, first, router):
    prefill, decode, prompt = engine("kv_producer"), engine("kv_consumer", "fail", daemon=far), prompt_of(200)
    to_prefill, to_decode = legs(daemon, router)
    if first == "decode":
        request = decode.add(prompt, **to_decode)
        decode.step(3)
    prefill.run(prefill.add(prompt, **to_prefill))
    if first == "prefill":
        request = decode.add(prompt, **to_decode)
    assert decode.outcome(request) == (ANSWERED, 1)
    assert decode.loads == [request.request_id]


def test_a_sidecar_that_waits_for_the_reply_gets_the_push_too(engine, daemon, far):
    prefill, decode, prompt = engine(), engine(policy="fail", daemon=far), prompt_of(70)
    leg = prefill.run(prefill.add(prompt, **legs(daemon, "llm-d")[0]))
    assert decode.outcome(decode.add(prompt, prefill.params[leg.request_id], max_tokens=1)) == (ANSWERED, 1)


def test_each_layer_lands_before_the_next_is_computed(engine, daemon):
    prefill, decode, prompt, seen = engine(), engine(policy="fail"), prompt_of(50), []
    to_prefill, to_decode = legs(daemon)
    request = decode.add(prompt, **to_decode)
    decode.step()
    prefill.after_layer = lambda name: seen.append(
        eventually(lambda: landed(decode)[LAYERS.index(name)] and landed(decode))
    )
    prefill.run(prefill.add(prompt, **to_prefill))
    assert seen == [[True, False, False], [True, True, False], [True, True, True]]
    assert decode.outcome(request) == (ANSWERED, 1)


@pytest.mark.parametrize("hooks", [True, False], ids=["layer hooks", "CUDA graphs"])
def test_a_chunk_lands_before_the_next_is_computed(engine, daemon, hooks):
    prefill, decode, prompt = engine(hooks=hooks), engine(policy="fail"), prompt_of(200)
    to_prefill, to_decode = legs(daemon)
    request, leg = decode.add(prompt, **to_decode), prefill.add(prompt, **to_prefill)
    decode.step()
    prefill.step()
    eventually(lambda: all(landed(decode)))
    decode.step(3)
    assert not decode.received
    prefill.run(leg)
    assert decode.outcome(request) == (ANSWERED, 1)


def test_a_preemption_calls_a_push_off_and_frees_its_blocks(engine, daemon):
    prefill, decode, prompt = engine(prefix_caching=False, blocks=18), engine(), prompt_of(250)
    to_prefill, to_decode = legs(daemon)
    request, leg = decode.add(prompt, **to_decode), prefill.add(prompt, **to_prefill)
    prefill.step()
    prefill.preempt(leg)
    assert prefill.run(leg).status == ANSWERED
    assert decode.outcome(request) == (ANSWERED, 250)


def test_a_second_request_with_its_id_adds_nothing_to_a_push(engine, daemon, monkeypatch):
    monkeypatch.setattr(pushes, "_REMEMBERED", 0)
    prefill, decode, prompt = engine(), engine(policy="fail"), prompt_of(190)
    to_prefill, to_decode = legs(daemon)
    leg = prefill.add(prompt, **to_prefill)
    prefill.step()
    prefill.scheduler.running.remove(leg)  # as if it got no turn for a while
    prefill.run(prefill.add(prompt_of(90), **to_prefill))
    prefill.scheduler.running.append(leg)
    prefill.run(leg)
    assert decode.outcome(decode.add(prompt, **to_decode)) == (ANSWERED, 1)


@pytest.mark.parametrize("held", [0, 1, 3, 4])
def test_only_the_missing_blocks_are_pushed(engine, daemon, held):
    prefill, decode, prompt = engine(), engine(policy="fail"), prompt_of(4 * BLOCK + 5)
    decode.run(decode.add(prompt[: held * BLOCK + 1], max_tokens=1))
    before, (to_prefill, to_decode) = daemon.status().operations["expect"].bytes, legs(daemon)
    prefill.run(prefill.add(prompt, **to_prefill))
    assert decode.outcome(decode.add(prompt, **to_decode)) == (ANSWERED, 1)
    block_bytes = decode.shape.cache_config(0).kv_cache_tensors[0].size // decode.shape.blocks
    assert daemon.status().operations["expect"].bytes - before == (5 - held) * block_bytes


@pytest.mark.parametrize("steps", [0, 1, 2])
@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_an_abort_on_either_side_reaches_the_other_at_once(engine, daemon, far, side, steps):
    prefill, decode, prompt = engine(tp=2), engine(daemon=far), prompt_of(250)
    to_prefill, to_decode = legs(daemon)
    leg, request = prefill.add(prompt, **to_prefill), decode.add(prompt, **to_decode)
    prefill.step(steps)
    decode.step(steps)
    if side == "prefill":
        prefill.abort(leg)
        prefill.step()
        assert decode.outcome(request) == (ANSWERED, 250)
    else:
        decode.abort(request)
        decode.settle()
        assert prefill.outcome(leg) == (ANSWERED, 250)


def test_a_step_that_fails_pushes_nothing_unwritten(engine, daemon):
    prefill, decode, prompt = engine(), engine(policy="fail"), prompt_of(50)
    to_prefill, to_decode = legs(daemon)
    request, leg = decode.add(prompt, **to_decode), prefill.add(prompt, **to_prefill)
    decode.step()
    prefill.after_layer = lambda name: 1 / 0
    with pytest.raises(ZeroDivisionError):
        prefill.step()
    prefill.after_layer = lambda name: None
    prefill.step()  # with asynchronous scheduling, one more may be queued already
    assert decode.outcome(request) == (FAILED, 0)
    prefill.abort(leg)


def test_a_push_that_never_comes_is_given_up(engine, daemon):
    decode = engine(extra={"recv_abort_timeout": 0.3})
    assert decode.outcome(decode.add(prompt_of(40), **legs(daemon)[1])) == (ANSWERED, 40)


def test_an_id_pairs_the_legs_but_the_prompts_must_match(engine, daemon):
    prefill, decode, (to_prefill, to_decode) = engine(), engine(policy="fail"), legs(daemon)
    prefill.run(prefill.add(prompt_of(40), **to_prefill))
    assert decode.outcome(decode.add(prompt_of(40), **to_decode)) == (FAILED, 0)


def test_samples_of_one_prompt_share_one_push(engine, daemon):
    prefill, decode, prompt = engine(), engine(policy="fail"), prompt_of(2 * BLOCK + 3)
    to_prefill, to_decode = legs(daemon)
    samples = [decode.add(prompt, **to_decode) for _ in range(3)]
    for leg in [prefill.add(prompt, **to_prefill) for _ in range(3)]:
        prefill.run(leg)
    assert [decode.outcome(sample) for sample in samples] == [(ANSWERED, 1), (ANSWERED, 3), (ANSWERED, 3)]


def test_a_sample_on_another_decode_engine_leaves_the_push_to_the_first(engine, daemon):
    prefill, first, second, prompt = engine(), engine(policy="fail"), engine(), prompt_of(40)
    to_prefill, to_decode = legs(daemon)
    request, expected = first.add(prompt, **to_decode), daemon.status().operations["expect"].submitted
    first.step_until(lambda: daemon.status().operations["expect"].submitted > expected)
    assert second.outcome(second.add(prompt, **to_decode)) == (ANSWERED, 40)
    prefill.run(prefill.add(prompt, **to_prefill))
    assert first.outcome(request) == (ANSWERED, 1)


@pytest.mark.parametrize(
    ("id", "params", "message"),
    [
        ("___prefill_addr_10.0.0.1:8000___decode_addr_x", {}, "form host:IP,handshake:PORT,notify:PORT"),
        ("___prefill_addr_host:a", {}, "___decode_addr_ADDRESS"),
        ("___prefill_addr_host:a b,handshake:1,notify:2___decode_addr_", {}, "write HOST:PORT"),
        ("___prefill_addr_host:elsewhere,handshake:0,notify:0___decode_addr_", {}, "need a [peer] table"),
        ("", {}, "remote_host and remote_handshake_port"),
        ("", {"remote_host": 5, "remote_port": 1}, "Expected `str | null`, got `int` - at `$.remote_host`"),
        ("", {"remote_host": "127.0.0.1", "remote_port": 99999}, "from 1 to 65534"),
        ("", {"remote_host": "127.0.0.1", "remote_port": 1, "transfer_id": "a\x1b"}, "printable ASCII"),
    ],
)
def test_a_malformed_address_or_id_fails_its_request_and_names_the_form(
    engine, monkeypatch, id, params, message
):
    warnings, decode = [], engine(policy="fail")
    monkeypatch.setattr(arrivals.log, "warning", lambda text, *values: warnings.append(text % values))
    params = {"do_remote_prefill": True, "transfer_id": "tx"} | params
    assert decode.outcome(decode.add(prompt_of(20), params, id=id)) == (FAILED, 0)
    assert message in warnings[0]
    assert decode.run(decode.add(prompt_of(20))).status == ANSWERED


@pytest.mark.parametrize("host", [None, "127.0.0.1", "[::1]"], ids=["no peers", "IPv4", "IPv6"])
def test_an_engine_registers_an_address_that_a_decoder_can_use(engine, stack, start_node, host):
    nodes = (
        [start_node(listen=f"{host}:{free_port_pair()}") for _ in "pd"]
        if host
        else [stack.enter_context(ScratchDaemon())] * 2
    )
    discovery = stack.enter_context(stack.enter_context(zmq.Context()).socket(zmq.ROUTER))
    discovery.linger, discovery.rcvtimeo = 0, 20_000
    port = discovery.bind_to_random_port("tcp://127.0.0.1")
    extra = {"proxy_ip": "127.0.0.1", "proxy_ping_port": str(port), "http_port": 8100, "host_ip": "127.0.0.1"}
    prefill = engine("kv_producer", daemon=nodes[0], extra=extra, tp=2)
    decode, prompt = engine(policy="fail", daemon=nodes[1], extra={"host_ip": "127.0.0.1"}), prompt_of(40)
    assert msgspec.msgpack.decode(discovery.recv_multipart()[1]) == {
        "type": "P",
        "http_address": "127.0.0.1:8100",
        "zmq_address": router_address(nodes[0]),
        "dp_size": 1,
        "tp_size": 2,
        "transfer_mode": "WRITE",
    }
    to_prefill, to_decode = legs(nodes[0])
    prefill.run(prefill.add(prompt, **to_prefill))
    assert decode.outcome(decode.add(prompt, **to_decode)) == (ANSWERED, 1)
    prefill.settle()


def test_llm_d_names_the_pod_of_the_data_parallel_rank(engine, daemon):
    prefill, decode, prompt = engine(), engine(policy="fail"), prompt_of(40)
    to_prefill, to_decode = legs(daemon, "llm-d")
    pods = {"remote_hosts": ["not this pod", "127.0.0.1"], "remote_dp_size_local": 2, "remote_dp_rank": 3}
    to_decode["params"] |= pods | {"remote_host": "not this pod"}
    prefill.run(prefill.add(prompt, **to_prefill))
    assert decode.outcome(decode.add(prompt, **to_decode)) == (ANSWERED, 1)
