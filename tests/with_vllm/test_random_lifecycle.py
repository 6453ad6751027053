"""Two engines on vLLM's real scheduler, through random orders of everything that can happen to a request.

The stand-in model checks all KV that it reads, and vLLM asserts that it knows each request whose load ends.
The daemon keeps real time, so no draw may depend on how far a request has got.
"""

import os
import signal
import time
from collections import Counter
from dataclasses import dataclass, field

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from vllm.v1.request import RequestStatus

from kvd.cli.scratch import ScratchDaemon
from tests.support import eventually, holds_nothing
from tests.with_vllm.routers import legs_at
from tests.with_vllm.simulated import ANSWERED, FAILED, SimulatedEngine, prompt_of

ABORTED = RequestStatus.FINISHED_ABORTED
EXAMPLES = int(os.environ.get("EXAMPLES", 0))  # new ones, in place of the few that are always the same
BRIEF = 0.2  # seconds: a lease, and the wait for a push, where they are to run out
MOST_CALLS = 24  # in one example: far more than the engines have room for
KINDS = [("full",) * 3, ("window", "full", "window"), ("state", "full", "state")]
sides = st.sampled_from(["prefill", "decode"])
picks = st.integers(0, 7)
shapes = st.fixed_dictionaries(
    {
        "tp": st.sampled_from([1, 2]),
        "blocks": st.sampled_from([13, 32]),  # for each group. The longest request takes 11.
        "store": st.sampled_from([True, False]),
    }
)


@dataclass
class Call:
    """What an API caller asked for, and the requests that it has become: one for each sample."""

    how: str
    prompt: list
    max_tokens: int
    samples: int
    spoilt: bool  # its decode leg has another prompt
    requests: dict = field(default_factory=lambda: {"prefill": [], "decode": []})


class Engines(RuleBasedStateMachine):
    """No lease or wait runs out, so all must come back without them, and an undisturbed hand-off succeed."""

    push_timeout = 3600

    def __init__(self, model, daemon, seen):
        super().__init__()
        self.model, self.daemon, self.seen = model, daemon, seen
        self.engines, self.stem = {}, prompt_of(100)
        self.calls, self.prefilling, self.unsent = [], [], []

    @initialize(kinds=st.sampled_from(KINDS), both=st.tuples(shapes, shapes), fails=st.booleans())
    def start(self, kinds, both, fails):
        self.policies = {"prefill": "recompute", "decode": "fail" if fails else "recompute"}
        for (side, policy), shape in zip(self.policies.items(), both, strict=True):
            self.engines[side] = SimulatedEngine(
                self.model,
                self.daemon,
                policy=policy,
                kinds=kinds,
                tp=both[0]["tp"] if "state" in kinds else shape["tp"],
                blocks=shape["blocks"] * len(set(kinds)),
                store=shape["store"],
                extra={"recv_abort_timeout": self.push_timeout, "host_ip": "127.0.0.1"},
            )

    @rule(
        how=st.sampled_from(["pull", "push", "prefill", "decode"]),
        shared=st.sampled_from([100, 64, 47, 16, 0]),
        own=st.lists(st.integers(0, 1), min_size=1, max_size=2),
        repeats=st.sampled_from([15, 8, 1]),
        max_tokens=st.sampled_from([1, 3, 40]),
        samples=st.sampled_from([1, 1, 1, 2]),
        spoilt=st.sampled_from([False] * 5 + [True]),
    )
    def call(self, how, shared, own, repeats, max_tokens, samples, spoilt):
        """A hand-off, or a plain request to one of the engines."""
        if len(self.calls) == MOST_CALLS:
            return
        self.calls.append(call := Call(how, self.stem[:shared] + own * repeats, max_tokens, samples, spoilt))
        if how == "pull":
            self.prefilling.append(call)
            self._send(call, "prefill", {"params": {"do_remote_decode": True}}, samples=1)
        elif how == "push":
            self.unsent += zip((call, call), self.engines, legs_at(peer=None), strict=True)
        else:
            self._send(call, how, {}, samples)

    @rule(pick=picks)
    def deliver(self, pick):
        if self.unsent:
            call, side, leg = self.unsent.pop(pick % len(self.unsent))
            self._send(call, side, leg, call.samples)

    @rule(order=st.lists(sides, min_size=1, max_size=8))
    def step(self, order):
        for side in order:
            self.engines[side].step()
        for call in [call for call in self.prefilling if call.requests["prefill"][0].is_finished()]:
            self.prefilling.remove(call)
            if params := self.engines["prefill"].params.get(call.requests["prefill"][0].request_id):
                self.unsent.append((call, "decode", {"params": params}))

    @rule(steps=st.integers(1, 6))
    def go_on(self, steps):
        """As a router and two engines do when nothing is in their way."""
        for _ in range(steps):
            self.deliver(0)
            self.step(self.engines)

    @rule(side=sides, pick=picks)
    def abort(self, side, pick):
        engine = self.engines[side]
        if live := [request for request in engine.scheduler.requests.values() if not request.is_finished()]:
            engine.abort(live[pick % len(live)])

    @rule(side=sides, pick=picks)
    def preempt(self, side, pick):
        if running := self.engines[side].scheduler.running:
            self.engines[side].preempt(running[pick % len(running)])

    @rule(side=sides)
    def reset_prefix_cache(self, side):
        self.engines[side].scheduler.reset_prefix_cache()

    @invariant()
    def no_load_ends_twice(self):
        for engine in self.engines.values():
            assert Counter(engine.received) <= Counter(engine.loads)

    def teardown(self):
        try:
            if self.engines:
                eventually(lambda: self.go_on(10) or not self._has_work(), seconds=90)
                for engine in self.engines.values():
                    engine.settle()
                eventually(lambda: holds_nothing(self.daemon))
                for call in self.calls:
                    self._judge(call)
        finally:
            for engine in self.engines.values():
                engine.shutdown()

    def _send(self, call, side, leg, samples):
        prompt = list(call.prompt)
        prompt[0] += call.spoilt and side == "decode"
        options = leg | {"max_tokens": 1 if leg and side == "prefill" else call.max_tokens}
        call.requests[side] += [self.engines[side].add(prompt, **options) for _ in range(samples)]

    def _has_work(self):
        return self.unsent or any(engine.scheduler.has_requests() for engine in self.engines.values())

    def _judge(self, call):
        for side, requests in call.requests.items():
            for request in requests:
                may_fail = self.policies[side] == "fail" and not self._must_succeed(call)
                assert request.status in (ANSWERED, ABORTED) or (may_fail and request.status == FAILED)
                self.seen["abort"] += request.status == ABORTED
                self.seen["preemption"] += request.num_preemptions
                self.seen["store hit"] += call.how == side and request.request_id in self.engines[side].loads
        if call.how in ("pull", "push") and call.requests["decode"]:
            first = call.requests["decode"][0]
            if first.status != ABORTED and not first.num_preemptions:
                handed_off = self.engines["decode"].computed[first.request_id] == call.max_tokens
                assert handed_off or not self._must_succeed(call)
                self.seen[call.how if handed_off else "failed hand-off"] += 1

    def _must_succeed(self, call):
        senders = call.requests["prefill"]
        return not (call.spoilt or any(leg.status == ABORTED or leg.num_preemptions for leg in senders))


class TroubledEngines(Engines):
    """Leases and waits run out, and the daemon is killed. Each may happen once, as it takes a while."""

    push_timeout = BRIEF

    def __init__(self, model, daemon, seen):
        super().__init__(model, daemon, seen)
        self.killed = self.paused = False

    @rule()
    def pause(self):
        if not self.paused and self._has_work():
            self.paused = True
            self.seen["time-out"] += 1
            time.sleep(1.5 * BRIEF)

    @rule()
    def kill_daemon(self):
        if not self.killed and self._has_work():
            self.killed = True
            self.seen["restart"] += 1
            self.daemon.stop(signal.SIGKILL)

    @rule()
    def start_daemon(self):
        if self.daemon.process.poll() is not None:
            self.daemon.start()

    def teardown(self):
        self.start_daemon()
        super().teardown()

    def _must_succeed(self, call):
        return False


@pytest.mark.parametrize(
    ("machine", "lease", "examples", "expected"),
    [
        (Engines, 3600, 25, {"pull", "push", "failed hand-off", "store hit", "abort", "preemption"}),
        (TroubledEngines, BRIEF, 8, {"pull", "push", "failed hand-off", "time-out", "restart"}),
    ],
    ids=["in good time", "with time-outs and restarts"],
)
def test_every_request_ends_once_on_the_right_kv_and_every_block_comes_back(
    model, machine, lease, examples, expected
):
    seen = Counter()
    with ScratchDaemon(handoff={"lease": lease, "park_after": BRIEF / 2}) as daemon:
        run_state_machine_as_test(
            lambda: machine(model, daemon, seen),
            settings=settings(
                max_examples=EXAMPLES or examples,
                stateful_step_count=80,
                derandomize=not EXAMPLES,
                database=None,
                deadline=None,
                phases=[Phase.generate],  # a failure that hangs on timing cannot be shrunk
                suppress_health_check=list(HealthCheck),
            ),
        )
        assert "Traceback" not in daemon.log.read_text()
    print(dict(seen))
    assert expected <= set(+seen)
