"""Other models and parallelism on real engines: a pull, a push and a store hit, each way."""

from functools import partial

import pytest

from kvd.cli.scratch import ScratchDaemon
from tests.support import eventually, holds_nothing
from tests.with_vllm.routers import pull, push
from tests.with_vllm.servers import random_prompt, same_answer
from tests.with_vllm.tiny_models import tiny_engine, write_model

LENGTH, WHOLE_BLOCKS = 330, 320  # in blocks of 16, 32 or 64


def wide(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.wide)


def store_hit(daemon, first, second, prompt):
    first.complete(prompt, max_tokens=1)
    eventually(lambda: first.holds_no_block() and holds_nothing(daemon))
    return second.complete(prompt)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("kind", "one", "other"),
    [
        pytest.param("llama", {"tp": 2}, {}, id="TP 2 and 1"),
        pytest.param("mla", {}, {}, id="MLA"),
        pytest.param("sliding", {}, {}, id="sliding window"),
        pytest.param("mamba", {}, {}, id="Mamba"),
        wide("llama", {"pp": 2}, {"tp": 2}, id="PP 2 and TP 2"),
        wide("llama", {"arguments": "--data-parallel-size 2"}, {}, id="DP 2 and 1"),
        wide("mla", {"tp": 2}, {}, id="MLA, TP 2 and 1"),
        wide("sliding", {"pp": 2}, {"tp": 2}, id="sliding window, PP 2 and TP 2"),
        wide("mamba", {"tp": 2}, {"tp": 2}, id="Mamba, TP 2"),
    ],
)
def test_each_engine_gives_the_others_own_answer_without_recomputing(stack, tmp_path, kind, one, other):
    daemon, model = stack.enter_context(ScratchDaemon()), write_model(kind, tmp_path)
    engines = [
        stack.enter_context(
            tiny_engine(daemon, model, "kv_both", "fail", extra={"host_ip": "127.0.0.1"}, **each)
        )
        for each in (one, other)
    ]
    for engine in engines:
        engine.wait_until_up()
    moves = pull, partial(push, daemon.status().peer), partial(store_hit, daemon)
    for first, second in (engines, engines[::-1]):
        for move, rest in zip(moves, (1, 1, LENGTH - WHOLE_BLOCKS), strict=True):
            prompt, computed = random_prompt(LENGTH), second.prompt_tokens("local_compute")
            answer = move(first, second, prompt)
            assert second.prompt_tokens("local_compute") - computed <= rest, move
            assert same_answer(answer, first.complete(prompt, cache_salt="computed afresh")), move
    # The control: these models do depend on their first block.
    assert not same_answer(answer, first.complete(random_prompt(16) + prompt[16:]))
    assert not any(counted.failed for counted in daemon.status().operations.values())
    eventually(lambda: holds_nothing(daemon) and all(engine.holds_no_block() for engine in engines))
