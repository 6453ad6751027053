"""Every shape of engine, on vLLM's real cache specs and scheduler. Run once for each vLLM version."""

import pytest
import torch

from tests.with_vllm.routers import legs
from tests.with_vllm.simulated import ANSWERED, FAILED, prompt_of
from tests.with_vllm.stand_in import BLOCK, WINDOW

WINDOWS, STATES = ("window", "full", "window"), ("state", "full", "state")
PLAIN = {"backend": "FLASH_ATTN"}  # whose pages can be cut
SHAPES = {  # what both engines are, then the first, then the second
    "replicated heads": ({}, {"tp": 4}, {"tp": 1}),
    "to replicated heads": ({}, {"tp": 2}, {"tp": 4}),
    "from stages": ({}, {"pp": 2, "tp": 2}, {}),
    "between stages": ({}, {"pp": 2}, {"pp": 3, "tp": 2}),
    "token-major": ({}, {"order": "LBNHC"}, {"order": "BLHNC", "tp": 2}),
    "scattered pages": ({}, {"order": "LHBNC"}, {"order": "BHLNC"}),
    "fp8": ({"dtype": torch.uint8}, {"order": "BLNHC"}, {"tp": 2}),
    "larger blocks": (PLAIN, {}, {"block_size": 64, "order": "LBNHC"}),
    "smaller blocks": (PLAIN, {"block_size": 32, "tp": 2}, {}),
    "kernel blocks": (PLAIN, {"block_size": 32, "page_size": 16}, {"block_size": 32}),
    "a window": ({"kinds": ("window",) * 3}, {}, {"tp": 2}),
    "windows": ({"kinds": WINDOWS}, {"tp": 2}, {"pp": 3}),
    "chunks": ({"kinds": ("chunked", "full", "chunked")}, {}, {}),
    "states": ({"kinds": STATES, "tp": 2}, {"pp": 2}, {}),
    "states and kernel blocks": ({"kinds": STATES, "block_size": 32, "page_size": 16} | PLAIN, {}, {}),
}


def hand_off(prefill, decode, prompt, daemon, how):
    if how == "pull":
        return decode.outcome(decode.add(prompt, prefill.prefill(prompt), max_tokens=1))
    to_prefill, to_decode = legs(daemon)
    request = decode.add(prompt, **to_decode)
    decode.step()
    prefill.run(prefill.add(prompt, **to_prefill))
    return decode.outcome(request)


def computed(engine, prompt):
    status, tokens = engine.outcome(engine.add(prompt, max_tokens=1))
    assert status == ANSWERED
    engine.settle()
    return tokens


@pytest.mark.parametrize("shape", SHAPES)
def test_a_hand_off_and_a_store_hit(engine, daemon, shape):
    both, *own = SHAPES[shape]
    first, second = (engine(policy="fail", store=True, **both | each) for each in own)
    # Around the end of a block, and where a window's first token is a block's last.
    for length in (1, 2, 4 * BLOCK, 4 * BLOCK + 1, 5 * BLOCK + WINDOW - 1, 200):
        for how in ("pull", "push"):
            assert hand_off(first, second, prompt_of(length), daemon, how) == (ANSWERED, 1)
    first.settle()  # or its saves so far might leave no room for the next
    prompt = prompt_of(3 * 64 + 5)
    assert (computed(first, prompt), computed(second, prompt)) == (len(prompt), 5)
    for how in ("pull", "push"):  # the decoder has a part already
        assert hand_off(first, second, prompt + prompt_of(40), daemon, how) == (ANSWERED, 1)


@pytest.mark.parametrize("how", ["pull", "push"])
def test_states_go_across_without_prefix_caching(engine, daemon, how):
    prefill, decode = (engine(policy="fail", kinds=STATES, prefix_caching=False, store=True) for _ in "pd")
    assert hand_off(prefill, decode, prompt_of(150), daemon, how) == (ANSWERED, 1)


@pytest.mark.parametrize("kinds", [WINDOWS, STATES])
def test_a_hybrid_hits_only_where_its_windows_and_states_were_saved(engine, kinds):
    first, prompt = engine(kinds=kinds, store=True), prompt_of(10 * BLOCK + 3)
    turn = first.run(first.add(prompt, max_tokens=40))
    first.settle()
    assert computed(engine(kinds=kinds, store=True), [*turn.all_token_ids, 1, 2]) == 205 - 12 * BLOCK
    assert computed(engine(kinds=kinds, store=True), prompt[: 4 * BLOCK] + prompt_of(9)) == 4 * BLOCK + 9


@pytest.mark.parametrize("how", ["pull", "push"])
def test_ranks_on_two_daemons(engine, shared_daemons, how):
    prefill = engine(daemon=shared_daemons, tp=2, pp=2, store=True)
    decode = engine(policy="fail", daemon=shared_daemons[::-1], tp=2, store=True)
    assert hand_off(prefill, decode, prompt_of(150), shared_daemons[0], how) == (ANSWERED, 1)


@pytest.mark.parametrize(
    ("both", "other"),
    [
        ({}, {"block_size": 32}),
        ({"kinds": STATES}, {"tp": 2}),
        ({"kinds": WINDOWS} | PLAIN, {"block_size": 32}),
        ({}, {"kinds": WINDOWS}),
    ],
    ids=[
        "packed pages of another size",
        "states of another parallelism",
        "windows of another size",
        "groups",
    ],
)
def test_what_cannot_be_converted_is_refused(engine, daemon, both, other):
    prefill, decode = engine(store=True, **both), engine(policy="fail", store=True, **both | other)
    params = prefill.prefill(prompt := prompt_of(100))
    assert decode.outcome(decode.add(prompt, params)) == (FAILED, 0)
    assert computed(decode, prompt) == 100
    if isinstance(params["kvd_ticket"], dict):
        prefill.scheduler.connector._client.release(params["kvd_ticket"])


def test_a_prefill_engine_has_its_blocks_back_while_the_decoder_is_slow(engine, start_node):
    node = start_node()
    prefill, decode, prompt = (
        engine(daemon=node, kinds=WINDOWS),
        engine(policy="fail", daemon=node, kinds=WINDOWS),
        prompt_of(200),
    )
    params = prefill.prefill(prompt)
    prefill.settle()
    for _ in range(3):  # enough to write over every block
        computed(prefill, prompt_of(250))
    assert decode.outcome(decode.add(prompt, params, max_tokens=1)) == (ANSWERED, 1)


def test_a_hybrid_leaves_out_the_last_token_of_every_form_of_the_prompt(engine):
    prefill = engine(kinds=STATES)
    mixed = {"prompt_embeds": torch.zeros(40, 8), "prompt_is_token_ids": [True] * 40}
    request = prefill.add(prompt_of(40), {"do_remote_decode": True}, **mixed)
    assert {len(getattr(request, name)) for name in ("prompt_token_ids", *mixed)} == {39}
    prefill.abort(request)


def test_streamed_input_is_not_handed_off(engine, daemon):
    prefill, before = engine(kinds=STATES), daemon.status().operations["push"].submitted
    request = prefill.add(prompt_of(40), **legs(daemon)[0], resumable=True)
    prefill.step(3)
    assert (request.num_prompt_tokens, daemon.status().operations["push"].submitted) == (40, before)
    prefill.abort(request)
