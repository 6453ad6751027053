"""The first token of a hand-off's second leg, with `KvdConnector` and with vLLM's `NixlConnector`."""

import json
import os
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack
from typing import NamedTuple

from kvd import Client
from kvd.cli.scratch import ScratchDaemon, free_port_pair
from kvd.cli.show import table
from tests.benchmarks.report import console, ms
from tests.support import eventually, holds_nothing
from tests.with_vllm.servers import SPIN_SECONDS, Engine, random_prompt, same_answer

LENGTHS, TURNS, ROUNDS = (200, 2830), 4, 3
ANSWER = 2
SMALL = ["--kv-cache-memory-bytes", str(256 << 20), "--gpu-memory-utilization", "0.1", "--max-model-len", "4096"]
# A prompt is computed once, and comes from the prefill engine's prefix cache after that.
FORGETFUL = [*SMALL, "--no-enable-prefix-caching"]


class Way(NamedTuple):
    name: str
    prefill: Engine
    decode: Engine
    pinned: bool = False


def first_tokens():
    prompts, times = [random_prompt(length) for length in LENGTHS], defaultdict(list)
    with ExitStack() as started:
        daemon = started.enter_context(ScratchDaemon())
        client, ways = started.enter_context(Client(daemon.runtime_dir)), _start(started, daemon)
        expected = [ways[0].prefill.complete(prompt, max_tokens=ANSWER) for prompt in prompts]
        for turn in range(1 + TURNS):
            for way in ways:
                _place(way)
                time.sleep(SPIN_SECONDS)
                for prompt, answer in zip(prompts, expected, strict=True):
                    for _ in range(ROUNDS if turn else 1):
                        client.reset().result()  # so that the prefill engine saves the prompt, as a new one
                        times[way.name, len(prompt)].append(_second_leg(way, prompt, answer))
                        eventually(lambda: holds_nothing(daemon))
    shown = table("first token", *(f"{length:,} tokens" for length in LENGTHS))
    for way in ways:
        spreads = (statistics.quantiles(times[way.name, length][1:]) for length in LENGTHS)
        shown.add_row(way.name, *(f"{ms(median)} ({ms(low)} to {ms(high)})" for low, median, high in spreads))
    console.print(shown, f"SmolLM2-135M in float32. Medians of {TURNS * ROUNDS}, and their quartiles.")


def _start(started, daemon):
    engines = [
        started.enter_context(Engine(daemon, "kv_producer", "fail", arguments=SMALL)),
        started.enter_context(Engine(daemon, "kv_consumer", "fail", arguments=FORGETFUL)),
        started.enter_context(_nixl_engine("kv_producer", SMALL, threads=0)),
        started.enter_context(_nixl_engine("kv_consumer", FORGETFUL, threads=0)),
        started.enter_context(_nixl_engine("kv_consumer", FORGETFUL, threads=4)),
    ]
    prefill, decode, nixl_prefill, *nixl_decodes = (engine.wait_until_up() for engine in engines)
    return [Way("KvdConnector", prefill, decode)] + [
        Way(f"NixlConnector, {threads} threads{', pinned' * pinned}", nixl_prefill, nixl_decode, pinned)
        for threads, nixl_decode in zip((0, 4), nixl_decodes, strict=True)
        for pinned in (False, True)
    ]


def _nixl_engine(role, arguments, threads):
    return Engine(
        arguments=arguments,
        transfer={
            "kv_connector": "NixlConnector",
            "kv_role": role,
            "kv_buffer_device": "cpu",
            "kv_connector_extra_config": {"num_threads": threads},
        },
        UCX_NET_DEVICES="lo",
        VLLM_NIXL_SIDE_CHANNEL_HOST="127.0.0.1",
        VLLM_NIXL_SIDE_CHANNEL_PORT=str(free_port_pair()),
    )


def _place(way):
    """On a CPU, `NixlConnector` pins its worker's main thread to the last core. It gets its better way."""
    cores = os.sched_getaffinity(0)
    for process in (*way.prefill.children(), *way.decode.children()):
        for thread in process.threads():
            os.sched_setaffinity(thread.id, cores)
        if way.pinned and "Worker" in process.name():
            process.cpu_affinity([max(cores)])


def _second_leg(way, prompt, expected):
    computed, params = way.decode.prompt_tokens("local_compute"), way.prefill.prefill(prompt)
    start, arrivals, logprobs = time.perf_counter(), [], defaultdict(list)
    with way.decode.post(prompt, stream=True, max_tokens=ANSWER, kv_transfer_params=params) as response:
        for line in response.iter_lines(chunk_size=None):
            if line.startswith(b"data: {"):
                arrivals.append(time.perf_counter())
                for field, values in json.loads(line[6:])["choices"][0]["logprobs"].items():
                    logprobs[field] += values
    assert same_answer({"choices": [{"logprobs": logprobs}]}, expected)
    assert way.decode.prompt_tokens("local_compute") - computed <= 1
    return arrivals[0] - start
