"""The first token of a hand-off's second leg, with `KvdConnector` and with vLLM's `NixlConnector`."""

import itertools
import json
import os
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from kvd import Client
from kvd.cli.scratch import ScratchDaemon, free_port_pair
from kvd.cli.show import table
from tests.benchmarks.report import console, ms
from tests.support import eventually, holds_nothing
from tests.with_vllm.servers import Engine, random_prompt, same_answer

LENGTHS, TURNS, ROUNDS = (200, 2830), 4, 3
ANSWER = 2
SMALL = ["--kv-cache-memory-bytes=256M", "--gpu-memory-utilization=0.1", "--max-model-len=4096"]
# A prompt is computed once, and comes from the prefill engine's prefix cache after that.
FORGETFUL = [*SMALL, "--no-enable-prefix-caching"]


class Way(NamedTuple):
    name: str
    prefill: Engine
    decode: Engine
    placement: dict  # for each thread that is placed, its cores and its scheduling policy


def first_tokens():
    prompts, times = [random_prompt(length) for length in LENGTHS], defaultdict(list)
    with ExitStack() as started:
        daemon = started.enter_context(ScratchDaemon())
        client, ways = started.enter_context(Client(daemon.runtime_dir)), _start(started, daemon)
        with _alone(ways[0]):
            expected = [ways[0].prefill.complete(prompt, max_tokens=ANSWER) for prompt in prompts]
        for turn, way in itertools.product(range(1 + TURNS), ways):
            with _alone(way):
                for prompt, answer in list(zip(prompts, expected, strict=True)) * (ROUNDS if turn else 1):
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
    ways = [Way("KvdConnector", prefill, decode, {})]
    for threads, nixl_decode in zip((0, 4), nixl_decodes, strict=True):
        for how, placement in _placements(nixl_prefill, nixl_decode).items():
            ways.append(Way(f"NixlConnector, {threads} threads, {how}", nixl_prefill, nixl_decode, placement))
    for engine in engines:
        engine.freeze()
    return ways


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


def _placements(*engines):
    """On a CPU, `NixlConnector` pins its worker to one core, and NIXL's threads poll without a pause.

    Unpinned, and with those threads at idle priority, it is as on a machine with cores to spare for them.
    """

    def seconds_by_thread():
        processes = (process for engine in engines for process in engine.children())
        threads = (thread for process in processes for thread in process.threads())
        return {thread.id: thread.user_time + thread.system_time for thread in threads}

    time.sleep(2)  # until vLLM's own polling has stopped
    before = seconds_by_thread()
    time.sleep(1)
    polls = {id: seconds > before.get(id, 0) + 0.03 for id, seconds in seconds_by_thread().items()}
    assert any(polls.values())
    cores = os.sched_getaffinity(0)
    return {
        "as it comes": {id: (os.sched_getaffinity(id), os.SCHED_OTHER) for id in polls},
        "given room": {id: (cores, os.SCHED_IDLE if polls[id] else os.SCHED_OTHER) for id in polls},
    }


@contextmanager
def _alone(way):
    for thread, (cores, policy) in way.placement.items():
        os.sched_setaffinity(thread, cores)
        os.sched_setscheduler(thread, policy, os.sched_param(0))
    way.prefill.thaw()
    way.decode.thaw()
    yield
    way.prefill.freeze()
    way.decode.freeze()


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
