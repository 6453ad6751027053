"""Other models and parallelism, each through one hand-off between real engines."""

from contextlib import ExitStack

import pytest

from kvd.cli.scratch import ScratchDaemon
from tests.support import eventually, holds_nothing
from tests.with_vllm.servers import SMOL, Engine, Router, random_prompt, same_answer

GPT2 = "distilbert/distilgpt2"


def wide(*values):
    return pytest.param(*values, marks=pytest.mark.wide)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("model", "prefill_tp", "decode_tp", "arguments"),
    [(GPT2, 2, 2, []), wide(GPT2, 2, 1, []), wide(GPT2, 1, 2, []), wide(SMOL, 1, 1, ["--block-size", "128"])],
)
def test_a_hand_off_gives_the_prefillers_own_answer(model, prefill_tp, decode_tp, arguments):
    with ExitStack() as stack:
        daemon = stack.enter_context(ScratchDaemon())
        prefill, decode = (
            stack.enter_context(Engine(daemon, policy="fail", model=model, tp=tp, arguments=arguments))
            for tp in (prefill_tp, decode_tp)
        )
        router = stack.enter_context(Router(prefill.wait_until_up(), decode.wait_until_up())).wait_until_up()
        prompt = random_prompt(300)
        assert same_answer(router.complete(prompt), prefill.complete(prompt, cache_salt="computed afresh"))
        assert decode.prompt_tokens("local_compute") <= 1
        assert daemon.status().operations["pull"].completed == decode_tp
        eventually(lambda: holds_nothing(daemon) and prefill.holds_no_block())
