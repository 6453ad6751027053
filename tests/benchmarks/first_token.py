"""Real vLLM: the first token of a long prompt, cold and from what a killed engine left in the store."""

import signal
import statistics
import tempfile
import time

from kvd.cli.scratch import ScratchDaemon
from kvd.cli.show import table
from tests.benchmarks.report import console, ms
from tests.support import eventually
from tests.with_vllm.servers import Engine, random_prompt, same_answer

TOKENS, ROUNDS = 4016, 3  # half a block is left to compute


def first_tokens(daemon, prompts):
    with Engine(daemon, policy="fail").wait_until_up() as engine:
        engine.complete(random_prompt(300))
        times, answers = [], []
        for prompt in prompts:
            start = time.perf_counter()
            answers.append(engine.complete(prompt, max_tokens=1))
            times.append(time.perf_counter() - start)
            eventually(lambda: not daemon.status().requests and not daemon.status().store.unwritten)
        engine.kill()
    return statistics.median(times), answers


def main():
    prompts, shown = [random_prompt(TOKENS) for _ in range(ROUNDS)], table("first token", "time", "sooner")
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as directory,
        ScratchDaemon(store={"disk": "4GiB", "disk_dir": directory}) as daemon,
    ):
        cold, expected = first_tokens(daemon, prompts)
        shown.add_row("engine A, cold", ms(cold), "")
        for tier in ("ram", "disk"):
            warm, answers = first_tokens(daemon, prompts)
            assert all(map(same_answer, answers, expected))
            assert daemon.status().store.tiers[tier].hits == ROUNDS * (TOKENS // 32)
            shown.add_row(f"a new engine, from {tier}", ms(warm), f"{cold / warm:.0f}x")
            daemon.stop(signal.SIGKILL)
            daemon.start()
    console.print(shown, f"SmolLM2-135M in float32, {TOKENS:,} tokens, medians of {ROUNDS} prompts.")


if __name__ == "__main__":
    main()
