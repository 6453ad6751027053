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

LENGTHS, TURNS, ROUNDS, ANSWER = (200, 2830), 5, 3, 2
# As on one GPU, the worker is in the scheduler's process. With one thread, no kernel waits for a second core.
ARGUMENTS = ["--max-model-len=4096", "--max-num-batched-tokens=512", "--max-num-seqs=8"]
ENVIRONMENT = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": "1"}


class Way(NamedTuple):
    name: str
    prefill: Engine
    decode: Engine


def first_tokens():
    with ExitStack() as started:
        daemon = started.enter_context(ScratchDaemon())
        ways = _start(started, daemon)
        _show(ways, _take_turns(ways, _warm(ways), daemon))


def _start(started, daemon):
    engines = [
        started.enter_context(_engine(daemon, "kv_producer")),
        started.enter_context(_engine(daemon, "kv_consumer")),
        started.enter_context(_nixl_engine("kv_producer", threads=0)),
        started.enter_context(_nixl_engine("kv_consumer", threads=0)),
        started.enter_context(_nixl_engine("kv_consumer", threads=4)),
    ]
    for engine in engines[::-1]:
        engine.wait_until_up()
        engine.freeze()
    prefill, decode, nixl_prefill, nixl_decode, nixl_decode_with_threads = engines
    for engine in (nixl_prefill, nixl_decode, nixl_decode_with_threads):
        _give_room(engine)
    return [
        Way("KvdConnector", prefill, decode),
        Way("NixlConnector, num_threads 0", nixl_prefill, nixl_decode),
        Way("NixlConnector, num_threads 4", nixl_prefill, nixl_decode_with_threads),
    ]


def _engine(daemon, role, **options):
    """A prompt is computed once, and then is in the prefill engine's prefix cache. The other has none."""
    arguments = ARGUMENTS + ["--no-enable-prefix-caching"] * (role == "kv_consumer")
    return Engine(daemon, role, "fail", arguments=arguments, **ENVIRONMENT, **options)


def _nixl_engine(role, threads):
    return _engine(
        None,
        role,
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


def _give_room(engine):
    """On a CPU, `NixlConnector` pins its worker to one core, and NIXL's threads poll without a pause.

    Unpinned, and with those threads at idle priority, it is as on a machine with cores to spare for them.
    """

    def seconds_by_thread():
        threads = (thread for process in engine.children() for thread in process.threads())
        return {thread.id: thread.user_time + thread.system_time for thread in threads}

    with _thawed(engine):
        before = seconds_by_thread()
        time.sleep(2)
        for thread, seconds in seconds_by_thread().items():
            os.sched_setaffinity(thread, os.sched_getaffinity(0))
            if seconds > before.get(thread, 0) + 0.1:
                os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))


@contextmanager
def _thawed(*engines):
    for engine in engines:
        engine.thaw()
    yield
    for engine in engines:
        engine.freeze()


def _warm(ways):
    """Each prefill engine computes the prompts. Returns them, with the answers of one engine alone."""
    prompts = [random_prompt(length) for length in LENGTHS]
    for way in ways:
        with _thawed(way.prefill, way.decode):
            cases = [(prompt, way.prefill.complete(prompt, max_tokens=ANSWER)) for prompt in prompts]
            for case in cases * 2:
                _second_leg(way, *case)
    return cases


def _take_turns(ways, cases, daemon):
    times = defaultdict(list)
    with Client(daemon.runtime_dir) as client:
        for way in ways * TURNS:
            with _thawed(way.prefill, way.decode):
                for prompt, expected in cases * ROUNDS:
                    client.reset().result()  # so that the prefill engine saves the prompt, as a new one
                    times[way.name, len(prompt)].append(_second_leg(way, prompt, expected))
                    eventually(lambda: holds_nothing(daemon))
    return times


def _second_leg(way, prompt, expected):
    """The seconds to its first token, and of those, the ones that it waited for its KV by vLLM's count."""
    decode, arrivals, logprobs = way.decode, [], defaultdict(list)
    computed, waited = decode.prompt_tokens("local_compute"), decode.metric("request_queue_time_seconds_sum")
    params = way.prefill.prefill(prompt)
    start = time.perf_counter()
    with decode.post(prompt, stream=True, max_tokens=ANSWER, kv_transfer_params=params) as response:
        for line in response.iter_lines(chunk_size=None):
            if line.startswith(b"data: {"):
                arrivals.append(time.perf_counter())
                for field, values in json.loads(line[6:])["choices"][0]["logprobs"].items():
                    logprobs[field] += values
    assert same_answer({"choices": [{"logprobs": logprobs}]}, expected)
    assert decode.prompt_tokens("local_compute") - computed <= 1
    return arrivals[0] - start, decode.metric("request_queue_time_seconds_sum") - waited


def _show(ways, times):
    shown = table("connector", "tokens", "first token", "quartiles", "waiting for KV")
    for length, way in itertools.product(LENGTHS, ways):
        first_tokens, waits = zip(*times[way.name, length], strict=True)
        low, median, high = statistics.quantiles(first_tokens)
        shown.add_row(
            way.name, f"{length:,}", ms(median), f"{ms(low)} to {ms(high)}", ms(statistics.median(waits))
        )
    console.print(shown, f"SmolLM2-135M in float32; medians of {TURNS * ROUNDS}.")
