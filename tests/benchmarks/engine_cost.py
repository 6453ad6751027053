"""What the connector costs an engine whose prompts are all new: lookups miss, and every block is saved."""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from kvd.cli.scratch import ScratchDaemon
from kvd.cli.show import table
from tests.benchmarks.report import console, ms
from tests.benchmarks.timed_connector import HOOKS, TIMED, Stopwatches
from tests.support import eventually
from tests.with_vllm.servers import BLOCK_SIZE, Engine, random_prompt, same_answer
from tests.with_vllm.simulated import SimulatedEngine, prompt_of, write_model

BATCH, PROMPT, ANSWER, WARM_UP, PAIRS = 8, 120, 12, 3, 24
GPU_PROMPT, GPU_ANSWER, GPU_STEP_SECONDS, GPU_STEPS = 1024, 256, 0.010, 512
ONE_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}  # for scheduler and worker, as on one GPU
SMALL_STORE = {"memory": "96MiB"}  # so that it is full and evicts, as after a while it always does


def throughput():
    """Of a real engine with the connector and one without, which take turns on the same prompts."""
    with ScratchDaemon(store=SMALL_STORE) as daemon:
        stopwatches, process = Stopwatches(daemon), psutil.Process(daemon.process.pid)
        with Engine(**ONE_PROCESS) as plain, Engine(daemon, transfer=TIMED, **ONE_PROCESS) as connected:
            engines = [plain.wait_until_up(), connected.wait_until_up()]
            _take_turns(engines, daemon, WARM_UP)
            stopwatches.take()
            steps, busy = connected.metric("iteration_tokens_total_count"), sum(process.cpu_times())
            without, beside = _take_turns(engines, daemon, PAIRS)
            steps = connected.metric("iteration_tokens_total_count") - steps
            busy, hooks = sum(process.cpu_times()) - busy, stopwatches.take().sum(axis=1)
            assert not connected.prompt_tokens("external_kv_transfer")
        ram = daemon.status().store.tiers["ram"]
    lost, seconds = 1 - without / beside, beside.sum()
    shown = table("real vLLM", "", "")
    for name, times in (("without the connector", without), ("with it", beside)):
        low, median, high = statistics.quantiles(BATCH * (PROMPT + ANSWER) / times)
        shown.add_row(name, f"{median:.1f} tokens/s", f"quartiles {low:.1f} to {high:.1f}")
    low, median, high = statistics.quantiles(lost)
    shown.add_row("lost in a pair, median", f"{median:.2%}", f"quartiles {low:.2%} to {high:.2%}")
    error = lost.std(ddof=1) / PAIRS**0.5
    shown.add_row("lost in a pair, mean", f"{lost.mean():.2%}", f"standard error {error:.2%}")
    for role, spent in zip(("scheduler", "worker"), hooks, strict=True):
        shown.add_row(f"the {role}'s hooks", f"{spent / steps * 1e6:.0f} µs a step", f"{spent / seconds:.3%}")
    shown.add_row("the daemon", f"{busy / steps * 1e6:.0f} µs a step", f"{busy / seconds:.3%} of a core")
    console.print(shown, f"SmolLM2-135M in float32; {PAIRS} pairs of rounds; steps of {ms(seconds / steps)}.")
    # The figures count only if every block was saved.
    computed = (WARM_UP + PAIRS) * BATCH * ((PROMPT + ANSWER - 1) // BLOCK_SIZE)
    assert ram.blocks + ram.evicted >= computed and not ram.dropped, (ram, computed)


def _take_turns(engines, daemon, pairs):
    times = {engine: [] for engine in engines}
    for pair in range(pairs):
        prompts, answers = [random_prompt(PROMPT) for _ in range(BATCH)], []
        for engine in engines if pair % 2 else engines[::-1]:
            for each in engines:
                each.thaw() if each is engine else each.freeze()
            start = time.perf_counter()
            answers.append(engine.complete(prompts, max_tokens=ANSWER, ignore_eos=True))
            eventually(lambda: not daemon.status().requests)  # the last saves count too
            times[engine].append(time.perf_counter() - start)
        assert same_answer(*answers)
    for engine in engines:
        engine.thaw()
    return map(np.array, times.values())


class _WaitsForAGpu(SimulatedEngine):
    """As under CUDA graphs, which call no layer's hook."""

    def _work_of(self, planned):
        requests = [self.scheduler.requests[id] for id in planned.num_scheduled_tokens]
        return None, {each.request_id: [] if each.is_prefill_chunk else [1] for each in requests}

    def _forward(self, rank, runs):
        time.sleep(GPU_STEP_SECONDS)


def hooks():
    """Their time beside a GPU's steps, on vLLM's real scheduler. As one request ends, the next arrives."""
    shown = table("batch", "requests a step", "scheduler", "worker", "of a step", "the dearest hooks")
    with tempfile.TemporaryDirectory() as directory, ScratchDaemon(store=SMALL_STORE) as daemon:
        model, stopwatches = write_model(Path(directory)), Stopwatches(daemon)
        for batch in (1, 64, 256):
            micros = _hook_seconds(model, daemon, stopwatches, batch) / GPU_STEPS * 1e6
            dearest = sorted(zip(micros.sum(axis=0), HOOKS, strict=True), reverse=True)[:4]
            shown.add_row(
                str(batch),
                f"{batch / GPU_ANSWER:.3f}",
                *(f"{role:.0f} µs" for role in micros.sum(axis=1)),
                f"{micros.sum() / 1e6 / GPU_STEP_SECONDS:.2%}",
                ", ".join(f"{name} {spent:.0f}" for spent, name in dearest),
            )
        assert daemon.status().store.tiers["ram"].evicted
    console.print(shown, f"Prompts of {GPU_PROMPT:,} tokens, answers of {GPU_ANSWER}, steps of 10 ms.")


def _hook_seconds(model, daemon, stopwatches, batch):
    sizes = {"blocks": 32768, "longest": 2048, "step_tokens": 8192, "step_requests": 512}
    engine = _WaitsForAGpu(model, daemon, store=True, extra={"transfer": TIMED}, **sizes)
    for step in range(GPU_ANSWER + GPU_STEPS):
        if step == GPU_ANSWER:  # the batch has filled
            stopwatches.take()
        if not step % (GPU_ANSWER // batch):
            engine.add(prompt_of(GPU_PROMPT), max_tokens=GPU_ANSWER)
        if engine.scheduler.has_requests():
            engine.step()
    seconds = stopwatches.take()
    assert 0.9 * (batch - 1) <= len(engine.scheduler.running) <= 1.1 * batch
    engine.shutdown()
    return seconds
