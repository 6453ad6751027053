"""Real engines under load while their daemons are killed. Only `make soak` runs this file."""

import random
import secrets
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest

from kvd.cli.scratch import ScratchDaemon, loopback_peer
from tests.support import eventually, holds_nothing
from tests.with_vllm.routers import pull, push
from tests.with_vllm.servers import same_answer
from tests.with_vllm.tiny_models import tiny_engine, write_model

# Whose daemon is killed, and during what. The near engine shares its daemon with the prefill engine.
KILLS = [("near", "pull"), ("far", "pull"), ("near", "expect"), ("far", "expect"), ("near", "load")]
TRIES = 6  # for each, since a transfer may end between the look at it and the kill


class Load:
    """Callers that each ask again as soon as they have the right answer."""

    def __init__(self, expected):
        self.expected = expected
        self.answered = Counter()
        self.callers = []
        self._over = threading.Event()

    @contextmanager
    def running(self, ways):
        with ThreadPoolExecutor(len(ways)) as pool:
            self.callers = [pool.submit(self._call, name, way) for name, way in ways.items()]
            try:
                yield
            finally:
                self._over.set()
        self.check()

    def check(self):
        for caller in self.callers:
            if caller.done():
                caller.result()

    def _call(self, name, way):
        while not self._over.is_set():
            prompt, expected = random.choice(self.expected)
            answer = way(prompt, cache_salt=secrets.token_hex())  # which makes it new to every cache
            assert same_answer(answer, expected), name
            self.answered[name] += 1


def kill_during(operation, daemon, engine, load):
    """Whether the engine lost such a transfer. It counts only those that it sent, so none after the kill."""
    deadline = time.monotonic() + 60
    failed = engine.metric("kvd_transfer_failed_total", operation=operation)
    while not daemon.status().operations[operation].under_way:  # no pause: some last milliseconds
        load.check()
        assert time.monotonic() < deadline
    daemon.stop(signal.SIGKILL)
    before = load.answered.copy()
    eventually(lambda: load.check() or min((load.answered - before)[name] for name in before), seconds=120)
    return engine.metric("kvd_transfer_failed_total", operation=operation) > failed


def moves_bytes_again(daemon, operations):
    counted = daemon.status().operations
    return all(counted[operation].completed and counted[operation].bytes for operation in operations)


@pytest.mark.timeout(1800)
def test_every_request_gets_the_right_answer_through_five_kills(stack, tmp_path, key_file):
    model = write_model("fat", tmp_path)
    here, there = (
        stack.enter_context(
            ScratchDaemon(peer=loopback_peer(key_file), handoff={"lease": 10}, store={"memory": "512MiB"})
        )
        for _ in "ab"
    )
    options = {"extra": {"recv_abort_timeout": 10}, "OMP_NUM_THREADS": "1"}
    started = [stack.enter_context(tiny_engine(at, model, **options)) for at in (None, here, here, there)]
    plain, prefill, near, far = (engine.wait_until_up() for engine in started)
    logged_at_start = {each: len(each.log.read_text()) for each in (here, there, prefill, near, far)}

    chance = random.Random(0)  # fixed, or two tokens would now and then be too close to call
    prompts = [[chance.randrange(1000) for _ in range(length)] for length in range(200, 600, 17)]
    load = Load([(prompt, plain.complete(prompt)) for prompt in prompts])
    # The control: one wrong block shows.
    assert not same_answer(plain.complete(prompts[0][:32] + prompts[-1][32:]), load.expected[-1][1])

    def store_hit(prompt, **fields):
        prefill.complete(prompt, max_tokens=1, **fields)
        return near.complete(prompt, **fields)

    peer = here.status().peer
    ways = {
        "near pull": partial(pull, prefill, near),
        "far pull": partial(pull, prefill, far),
        "near push": partial(push, peer, prefill, near),
        "far push": partial(push, peer, prefill, far),
        "store hit": store_hit,
    }
    places, kills = {"near": (here, near), "far": (there, far)}, 0

    def all_transfers_work():
        load.check()
        return (
            len(load.answered) == len(ways)
            and moves_bytes_again(here, ("pull", "expect", "save", "load"))
            and moves_bytes_again(there, ("pull", "expect"))
        )

    with load.running(ways):
        eventually(all_transfers_work, seconds=120)
        for place, operation in KILLS:
            daemon, engine = places[place]
            for _ in range(TRIES):
                hit, kills = kill_during(operation, daemon, engine, load), kills + 1
                daemon.start()
                eventually(all_transfers_work, seconds=120)
                if hit:
                    break
            assert hit, f"no kill met a {operation}"
    print(f"{kills} kills; right answers: {dict(load.answered)}")
    eventually(lambda: all(map(holds_nothing, (here, there))), seconds=45)
    eventually(lambda: all(engine.holds_no_block() for engine in (prefill, near, far)))
    for each, length in logged_at_start.items():
        assert "Traceback" not in (log := each.log.read_text()[length:]), log[log.find("Traceback") :][:4000]
