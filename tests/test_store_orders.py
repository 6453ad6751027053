"""The store under random orders of requests, of its threads' steps, and of faults."""

from contextlib import closing

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from kvd.protocol.errors import TransferError
from kvd.store.cutoffs import now
from tests.store_world import LEASE, SPECS, World

models = st.sampled_from(["small", "small", "large"])
# A key is its prefix. As with a sliding window, a request may leave out the first.
prefixes = st.builds(
    lambda path, start, stop: [path[: n + 1] for n in range(stop)][min(start, stop - 1) :],
    st.sampled_from([b"aaaaaa", b"aaibbb", b"iiiiii", b"bbbbib", b"ciiiii"]),
    st.sampled_from([0, 0, 0, 0, 1, 2]),
    st.sampled_from([6, 6, 4, 3, 1]),
)
restarts = st.sampled_from(["kill", "stop", "reboot"])
# How far things go before the next event: to the end, as far as one kind of thread can take them, some turns
# of the loop, or some chosen steps of threads.
paces = st.one_of(
    st.sampled_from(["end", "chores", "chores", "moves"]),
    st.integers(0, 3),
    st.lists(st.integers(0, 3), max_size=8),
)


class StoreOrders(RuleBasedStateMachine):
    world = None

    @initialize(
        ram=st.sampled_from([4, 8, 14]),
        disk=st.sampled_from([0, 6, 6, 16]),
        peers=st.booleans(),
        saved=st.lists(prefixes, max_size=3),
    )
    def start(self, ram, disk, peers, saved):
        self.world = World(ram, disk, peers)
        self.world.finish()
        self.save("small", saved, None, "end")

    @rule(pace=paces)
    def go_on(self, pace):
        loop = self.world.loop
        if pace == "end":
            self.world.finish()
            self.is_at_rest()
        elif isinstance(pace, str):
            loop.exhaust(pace)
        elif isinstance(pace, int):
            for _ in range(pace):
                loop.turn()
        else:
            for choice in pace:
                loop.settle()
                if steps := loop.steps():
                    steps[choice % len(steps)]()

    def begin(self, request, pace):
        self.world.begin(request)
        self.go_on(pace)

    @rule(
        model=models,
        saved=st.lists(prefixes, min_size=1, max_size=3),
        tenant=st.sampled_from([None, None, b"t"]),
        pace=paces,
    )
    def save(self, model, saved, tenant, pace):
        for keys in saved:
            self.begin(self.world.save(model, keys, tenant), pace)

    @rule(
        request=st.sampled_from([World.load, World.look_up, World.lend]),
        model=models,
        keys=prefixes,
        pace=paces,
    )
    def read(self, request, model, keys, pace):
        self.begin(request(self.world, model, keys), pace)

    @rule(model=models, keys=prefixes, leading=st.sampled_from([True, True, False]), pace=paces)
    def reserve(self, model, keys, leading, pace):
        self.begin(self.world.reserve(model, keys, leading), pace)

    @rule(
        tier=st.sampled_from([None, None, "ram", "disk"]),
        model=st.none() | models,
        only_images=st.booleans(),
        pace=paces,
    )
    def reset(self, tier, model, only_images, pace):
        self.begin(self.world.reset(tier, model, only_images), pace)

    @rule(blocks=st.integers(1, 4), pace=paces)
    def park_an_offer(self, blocks, pace):
        self.begin(self.world.park(blocks), pace)

    @rule(model=models, keys=prefixes)
    def save_on_a_peer(self, model, keys):
        self.world.on_peer |= {(model, key): (self.world.compute(model, key), now()) for key in keys}

    @precondition(lambda self: self.world.requests)
    @rule(which=st.integers(0, 3), pace=paces)
    def abort(self, which, pace):
        self.world.loop.turn()
        self.world.requests[which % len(self.world.requests)].cancel()
        self.go_on(pace)

    @precondition(lambda self: self.world.loop.paused())
    @rule(which=st.integers(0, 3))
    def fail_a_step(self, which):
        self.world.excuses += 1
        paused = self.world.loop.paused()
        paused[which % len(paused)].set_exception(InjectedError())

    @rule(model=models, keys=prefixes, steps=st.integers(0, 8), only_images=st.booleans(), how=restarts)
    def reset_within_a_save_and_restart(self, model, keys, steps, only_images, how):
        """Chance alone would seldom put these three together."""
        self.save(model, [keys], None, [0] * steps)
        self.reset(None, None, only_images, "chores")
        self.restart(how, "end")

    @rule(request=st.sampled_from([World.load, World.lend]), model=models, keys=prefixes)
    def flood_during_a_read(self, request, model, keys):
        self.save(model, [keys], None, "end")
        self.read(request, model, keys, "chores")
        self.save(model, [[b"%d/%d" % (n, k) for k in range(7)] for n in range(2)], None, "chores")
        self.world.loop.exhaust("moves", "chores", which=-1)  # the latest first

    @rule(offset=st.integers(0, 16).map(lambda slot: slot * 4096))
    def damage_the_disk(self, offset):
        self.world.damage(offset)

    @rule()
    def end_leases(self):
        self.world.loop.now += LEASE

    @rule(how=restarts, pace=paces)
    def restart(self, how, pace):
        self.world.restart(how)
        self.go_on(pace)

    @invariant()
    def no_request_has_gone_wrong(self):
        for task in [task for task in (self.world.recovery, *self.world.requests) if task.done()]:
            if not task.cancelled() and not _is_injected(task.exception()):
                task.result()
        self.world.requests = [task for task in self.world.requests if not task.done()]
        assert not [log for log in self.world.logs if "exc_info" in log and not _is_injected(log["exc_info"])]

    @invariant()
    def all_that_can_be_found_is_right_and_fits(self):
        for tier in self.world.store._tiers.all:
            status = tier.status()
            assert all(quota.bytes <= quota.limit for quota in status.quotas) or self.is_recovering
            for pool in tier.pools.values():
                for key in {key for _, key in self.world.computed.values()}:
                    if (block := _block_of(pool, key)) is not None:
                        self.world.require_right(pool.model.name, [key], [block], self.world.void)

    @property
    def is_recovering(self):
        return not self.world.recovery.done()

    def is_at_rest(self):
        for tier in self.world.store._tiers.all:
            for pool in tier.pools.values():
                pool.check()
                assert not (pool.users or pool.filling or pool.doomed)
            held = sum(pool.blocks * pool.slot_bytes for pool in tier.pools.values())
            assert held == tier.status().bytes <= tier.capacity

    def teardown(self):
        if not self.world:
            return
        try:
            self.go_on("end")
            self.no_request_has_gone_wrong()
            self.all_that_can_be_found_is_right_and_fits()
            self.begin(self.world.save("small", keys := [b"1", b"2", b"3", b"4"], None), "end")
            assert all(self.world.store.holds(SPECS["small"].stored.identity, keys)), "its room is lost"
            self.begin(self.world.reset(None, None, False), "end")
            assert not any(tier._budget.quotas.used for tier in self.world.store._tiers.all)
        finally:
            self.world.close()


def test_a_reset_does_not_overtake_a_save_that_waits():
    for turns in range(24):
        with closing(World(8, 0, peers=False)) as world:
            world.begin(world.save("small", [b"i"], None))
            world.finish()
            world.begin(world.reset(None, None, only_images=True))
            world.begin(world.save("small", [b"a"], None))
            world.loop.settle()
            for _ in range(turns):
                for step in world.loop.steps(["chores"]):
                    step()
                world.loop.turn()
            world.begin(world.reset(None, None, only_images=False))
            world.finish()
            assert world.store.holds(SPECS["small"].stored.identity, [b"a"]) == [False]


def test_a_reset_reaches_a_block_on_disk_that_is_evicted_but_not_yet_overwritten():
    with closing(World(4, 1, peers=False)) as world:
        world.begin(world.save("small", [b"i"], None))
        world.finish()
        world.begin(world.save("small", [b"a"], None))
        world.loop.settle()
        while world.store.status().tiers["disk"].blocks:
            world.loop.steps()[0]()
            world.loop.settle()
        world.begin(world.reset(None, None, only_images=True))
        world.loop.exhaust("chores")
        assert world.void
        world.restart("kill")
        world.finish()
        assert world.store.holds(SPECS["small"].stored.identity, [b"i"]) == [False]


def test_a_reset_waits_for_what_an_earlier_one_has_yet_to_erase():
    with closing(World(4, 1, peers=False)) as world:
        world.begin(world.save("small", [b"a"], None))
        world.finish()
        for _ in range(2):
            world.begin(world.reset(None, None, only_images=False))
        _, of_the_disk = world.loop.chores
        world.loop.settle()
        while of_the_disk.queue:
            of_the_disk.step()
            world.loop.settle()
        assert not any(reset.done() for reset in world.requests[-2:])


class InjectedError(TransferError):
    pass


def _is_injected(error):
    if isinstance(error, ExceptionGroup):
        return all(map(_is_injected, error.exceptions))
    return isinstance(error, InjectedError)


def _block_of(pool, key):
    for slot in pool.match([key]):
        if hasattr(pool, "block"):
            return pool.block(slot)
        if pool.read(slot, key, block := np.zeros(pool.block_bytes, np.uint8).data):
            return block
    return None


TestStoreOrders = StoreOrders.TestCase
TestStoreOrders.settings = settings(
    deadline=None, derandomize=True, max_examples=60, suppress_health_check=list(HealthCheck)
)
