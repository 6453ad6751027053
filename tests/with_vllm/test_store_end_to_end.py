"""What one real engine computed, the next one finds: in RAM, and on disk after the daemon has died too."""

import signal

import pytest

from kvd.cli.scratch import ScratchDaemon
from tests.support import eventually, holds_nothing
from tests.with_vllm.servers import BLOCK_SIZE, Engine, random_prompt, same_answer


@pytest.mark.timeout(1200)
def test_a_prompt_outlives_its_engine_and_then_the_daemon(stack, tmp_path):
    daemon = stack.enter_context(
        ScratchDaemon(store={"memory": "1GiB", "disk": "2GiB", "disk_dir": str(tmp_path)})
    )
    first, second = (stack.enter_context(Engine(daemon, policy="fail", PYTHONHASHSEED=seed)) for seed in "12")
    prompts = {tier: random_prompt(length) for tier, length in (("ram", 4100), ("disk", 700))}
    expected = {tier: first.wait_until_up().complete(prompt) for tier, prompt in prompts.items()}
    first.kill()
    second.wait_until_up()

    for tier, prompt in prompts.items():
        computed = second.prompt_tokens("local_compute")
        assert same_answer(second.complete(prompt), expected[tier])
        assert second.prompt_tokens("local_compute") - computed == len(prompt) % BLOCK_SIZE
        assert daemon.status().store.tiers[tier].hits == len(prompt) // BLOCK_SIZE
        eventually(
            lambda: holds_nothing(daemon) and second.holds_no_block() and not daemon.status().store.unwritten
        )
        daemon.stop(signal.SIGKILL)
        daemon.start()
        eventually(lambda: daemon.status().clients == 2 and daemon.status().caches)

    computed = second.prompt_tokens("local_compute")
    second.complete(prompts["disk"], cache_salt="another tenant")
    assert second.prompt_tokens("local_compute") - computed == 700
