"""The prefix store in RAM, through real daemons."""

import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from msgspec.structs import replace

from kvd import CapacityError, DaemonDeadError, InvalidRequestError, TransferError
from tests.service_manager import ManagedDaemon
from tests.support import (
    ALL,
    BIG,
    LAYOUT,
    eventually,
    fill,
    holds,
    holds_nothing,
    keys_of,
    loads,
    ranks_of,
    save,
    untouched,
)


def ram(daemon):
    return daemon.status().store.tiers["ram"]


@pytest.mark.parametrize("layout", [LAYOUT, BIG, LAYOUT.in_order("LBNHC")])
def test_what_one_worker_saves_another_loads_with_no_config(allocate, request, layout):
    story, saver, loader = (
        request.node.name,
        allocate(layout=layout),
        allocate(layout=replace(layout, strides=None)),
    )
    assert loader.lookup(keys_of(story, 9)) == 0
    assert save(saver, story, 6) == 6
    saver.client.close()
    assert loader.lookup(keys_of(story, 9)) == 6
    assert loader.lookup(keys_of(story, 9)[1:]) == 5
    assert loader.lookup([b"other", *keys_of(story, 9)]) == 0
    assert loads(loader, story, 6)
    assert untouched(loader, range(58))


def test_a_save_copies_only_what_is_new_even_when_many_come_at_once(allocate, start_store):
    daemon = start_store(64, BIG)
    cache = allocate(daemon, BIG)
    fill(cache, range(20), "a")
    saves = [cache.save(keys_of("a", count), range(count)) for count in (10, 10, 20, 15, 20)]
    assert [each.result() for each in saves] == [10, 10, 20, 15, 20]
    assert daemon.status().operations["save"].bytes == ram(daemon).bytes == 20 * BIG.block_bytes
    assert loads(cache, "a", 20)


@pytest.mark.parametrize(("saving", "loading"), [(2, 1), (1, 4), (8, 2)])
def test_the_store_does_not_depend_on_parallelism_and_holds_each_head_once(
    allocate, start_store, saving, loading
):
    daemon = start_store(8)
    savers, keys = ranks_of(allocate, daemon, saving), keys_of("a", 2)
    for rank, cache in enumerate(savers):
        fill(cache, [4, 2], "a", first_head=rank * 4 // saving)
    allocate(daemon).client.save([cache.handle for cache in savers], keys, [4, 2]).result()
    assert ram(daemon).bytes == 2 * LAYOUT.block_bytes
    for rank, cache in enumerate(ranks_of(allocate, daemon, loading)):
        cache.load(keys, [1, 8]).result()
        assert holds(cache, [1, 8], "a", first_head=rank * 4 // loading)


def test_one_rank_of_two_cannot_save(allocate, daemon):
    with pytest.raises(InvalidRequestError, match="needs all 4 heads"):
        ranks_of(allocate, daemon, 2)[0].save([b"half"], [0]).result()


@pytest.mark.parametrize(
    "other",
    [{"model": "other"}, {"fingerprint": {"revision": "2"}}, {"layout": replace(LAYOUT, dtype="float16")}],
)
def test_the_same_keys_under_another_meaning_miss(allocate, other):
    save(allocate(), "meaning", 2)
    stranger = allocate(**other)
    assert stranger.lookup(keys_of("meaning", 2)) == 0
    with pytest.raises(TransferError, match="does not hold key 0"):
        stranger.load(keys_of("meaning", 2), [0, 1]).result()


def test_keys_of_any_length_are_told_apart(allocate):
    cache, keys = allocate(), [b"k", b"k\0", b"k" * 32, b"k" * 33, b"k" * 5000, b"k" * 5001]
    fill(cache, range(6), "a")
    cache.save(keys, range(6)).result()
    cache.load(keys, range(10, 16)).result()
    assert holds(cache, range(10, 16), "a")


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        (["text"], InvalidRequestError, "bytes values"),
        (b"k", InvalidRequestError, "bytes values"),
        ([b""], InvalidRequestError, "empty"),
        ([b"a", b"b"], InvalidRequestError, "2 keys for 1 blocks"),
        ([b"a"] * 65_537, CapacityError, "limit is 65,536"),
    ],
)
def test_bad_keys_are_named(allocate, keys, error, message):
    cache = allocate()
    for call in (cache.save, cache.load):
        with pytest.raises(error, match=message):
            call(keys, [0]).result()


def test_a_load_is_whole_or_fails_before_it_writes(allocate):
    cache = allocate()
    save(cache, "short", 2)
    with pytest.raises(TransferError, match="does not hold key 2 of these 3"):
        cache.load(keys_of("short", 3), [10, 11, 12]).result()
    assert untouched(cache, [10, 11, 12])


def test_eviction_takes_tails_and_keeps_within_the_size(allocate, start_store):
    daemon = start_store(10)
    cache = allocate(daemon)
    assert [save(cache, story, 6) for story in "ab"] == [6, 6]
    assert [cache.lookup(keys_of(story, 6)) for story in "ab"] == [4, 6]
    assert loads(cache, "a", 4)
    assert save(cache, "long", 12) == 10
    assert (ram(daemon).blocks, ram(daemon).evicted, ram(daemon).dropped) == (10, 12, 2)
    assert loads(cache, "long", 10)


def test_models_of_different_sizes_share_one_budget(allocate, start_store):
    small_layout, daemon = replace(BIG, layers=2), start_store(16, BIG)
    big, small = allocate(daemon, BIG), allocate(daemon, small_layout, model="small")
    for round in range(3):
        assert save(big, f"big{round}", 16) == 16
        assert loads(big, f"big{round}", 16)
        assert save(small, f"small{round}", 64) == 64
        assert loads(small, f"small{round}", 64)
        assert big.lookup(keys_of(f"big{round}", 16)) == 0
    files = [
        fd for fd in Path(f"/proc/{daemon.process.pid}/fd").iterdir() if "kvd-store" in str(fd.resolve())
    ]
    assert 16 << 20 <= sum(file.stat().st_blocks * 512 for file in files) <= 17 << 20


def test_a_flood_between_lookup_and_load_gives_an_error_or_if_reserved_the_promised_blocks(
    allocate, start_store
):
    daemon = start_store(8)
    cache = allocate(daemon)
    save(cache, "looked up", 4)
    save(cache, "reserved", 4)
    assert cache.lookup(keys_of("looked up", 4)) == 4
    with cache.reserve(keys_of("reserved", 6)) as reservation:
        assert reservation.found.result() == 4
        assert [save(cache, f"flood{n}", 8) for n in range(5)] == [4] * 5
        assert loads(cache, "reserved", 4)
    with pytest.raises(TransferError, match="does not hold"):
        loads(cache, "looked up", 4)
    eventually(lambda: holds_nothing(daemon))
    assert save(cache, "all of it", 8) == 8


def test_a_reservation_ends_with_its_lease_or_its_client(allocate, start_store):
    for lease in (0.5, 3600):
        daemon = start_store(4, lease=lease)
        cache, other = allocate(daemon), allocate(daemon)
        save(cache, "a", 4)
        reservation = other.reserve(keys_of("a", 4))
        assert reservation.found.result() == 4
        if lease > 1:
            other.client.close()
        eventually(lambda: reservation.ended and holds_nothing(daemon))  # noqa: B023
        assert save(cache, "b", 4) == 4


def test_a_store_that_is_off_holds_nothing(allocate, start_store):
    cache = allocate(start_store(0))
    assert save(cache, "a", 2) == cache.lookup(keys_of("a", 2)) == 0


def test_an_aborted_save_leaves_the_original_bytes_or_nothing(allocate, start_store):
    cache = allocate(start_store(128, BIG), BIG)
    fill(cache, ALL, "a")
    saving = cache.save(keys_of("a", 64), ALL)
    cache.abort(saving)
    saving.exception()
    fill(cache, ALL, "overwritten")
    assert loads(cache, "a", cache.lookup(keys_of("a", 64)))
    assert save(cache, "a", 64) == 64


def test_a_save_outlives_its_worker(allocate, worker, start_store):
    daemon = start_store(64, BIG)
    with worker(daemon, BIG) as saver:
        os.kill(saver.call("start_save", "a", 64), signal.SIGKILL)
    cache = allocate(daemon, BIG)
    eventually(lambda: cache.lookup(keys_of("a", 64)) == 64)
    assert loads(cache, "a", 64)


def test_a_save_outlives_its_closed_cache(allocate, device):
    reader = allocate()
    for round in range(50):
        cache = reader.client.allocate(LAYOUT, model="m", device=device)
        saving = cache.save([b"closed %d" % round], [0])
        cache.close()
        assert saving.result() == 1


def test_reset_by_model_spares_the_others(allocate, start_store):
    daemon = start_store(16)
    one, other = allocate(daemon, model="digest", label="llama"), allocate(daemon)
    for name in ("digest", "llama"):
        save(one, "a", 3)
        save(other, "a", 2)
        assert one.client.reset(model=name).result() == 3
        assert [cache.lookup(keys_of("a", 3)) for cache in (one, other)] == [0, 2]
    with pytest.raises(InvalidRequestError, match="'gpu'"):
        one.client.reset(tier="gpu").result()
    assert one.client.reset().result() == 2
    assert ram(daemon).bytes == 0


def test_the_least_used_model_makes_way_for_the_65th(allocate, start_store):
    client = allocate(start_store(100)).client
    caches = [client.allocate(LAYOUT, model=str(n)) for n in range(65)]
    assert all(save(cache, "a", 1) for cache in caches)
    assert [cache.lookup(keys_of("a", 1)) for cache in caches] == [0] + [1] * 64


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_ram_survives_a_restart_under_a_service_manager(allocate, start_store, how):
    daemon = start_store(12, kind=ManagedDaemon)
    cache, forgotten = allocate(daemon), allocate(daemon, model="reset")
    save(forgotten, "a", 2)
    save(cache, "a", 6)
    save(cache, "b", 4)
    cache.client.reset(model="reset").result()
    daemon.stop(how)
    daemon.start()
    assert loads(cache, "a", 6)
    assert loads(cache, "b", 4)
    assert forgotten.lookup(keys_of("a", 2)) == 0
    assert len(daemon.stored()) == 1
    assert save(cache, "c", 12) == 12  # so every recovered block could be evicted
    assert loads(cache, "c", 12)


def test_kills_in_the_middle_of_saves_leave_only_whole_blocks(allocate, start_store):
    layout = replace(BIG, layers=2)
    daemon, stop = start_store(64, layout, kind=ManagedDaemon), threading.Event()
    saver, checker, stories = allocate(daemon, layout, wait=0.1), allocate(daemon, layout), []

    def churn():
        fill(saver, ALL, "all")
        for round in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            stories.append(round)
            with suppress(DaemonDeadError):
                saver.save(keys_of(round, 24), range(round % 40, round % 40 + 24)).result()

    checked = 0
    for _ in range(6):
        with ThreadPoolExecutor() as pool:
            stop.clear()
            churning, before = pool.submit(churn), len(stories)
            eventually(lambda before=before: len(stories) > before + 50)
            daemon.stop(signal.SIGKILL)
            stop.set()
            churning.result()
        daemon.start()
        for round in set(stories):
            count = checker.lookup(keys_of(round, 24))
            checker.load(keys_of(round, count), range(count)).result()
            assert holds(checker, range(count), "all", start=round % 40)
            checked += count
        eventually(lambda: saver.client.attached)
    assert checked >= 6 * 40


def test_a_changed_size_empties_ram_and_lets_the_old_memory_go(allocate, start_store):
    daemon = start_store(12, kind=ManagedDaemon)
    cache = allocate(daemon)
    save(cache, "a", 6)
    daemon.stop()
    daemon.config.write_text('store.memory = "1MiB"')
    daemon.start()
    assert cache.lookup(keys_of("a", 6)) == 0
    assert not daemon.stored()
