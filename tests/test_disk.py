"""The disk tier, through real daemons."""

import random
import resource
import shutil
import signal
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace

from kvd import DaemonDeadError, TransferError
from tests.support import ALL, BIG, LAYOUT, eventually, fill, holds, keys_of, loads, ranks_of, save

SLOT = 4096  # a block of LAYOUT on disk


@pytest.fixture
def start(start_store, tmp_path):
    def make(blocks=16, layout=LAYOUT, disk="256MiB"):
        return start_store(blocks, layout, disk=disk, disk_dir=str(tmp_path))

    return make


def disk(daemon):
    return daemon.status().store.tiers["disk"]


def written(daemon):
    eventually(lambda: not daemon.status().store.unwritten)


def restart(daemon, how=signal.SIGTERM):
    daemon.stop(how)
    daemon.start()
    eventually(lambda: not daemon.status().store.recovering)


def blocks_file(tmp_path):
    (path,) = tmp_path.glob("store/*.blocks")
    return path


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_saves_outlast_the_daemon_in_private_files(allocate, start, tmp_path, how):
    daemon = start(64, BIG)
    cache = allocate(daemon, BIG)
    save(cache, "a", 40)
    if how == signal.SIGKILL:
        written(daemon)
    restart(daemon, how)
    assert cache.lookup(keys_of("a", 50)) == disk(daemon).hits == 40
    assert loads(cache, "a", 40)
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in tmp_path.rglob("*"))


def test_what_ram_has_evicted_or_cannot_hold_comes_from_disk(allocate, start):
    daemon = start(4)
    cache, stories = allocate(daemon), {"a": 3, "b": 4, "longer than RAM": 30, "c": 2}
    for story, count in stories.items():
        assert save(cache, story, count) == count
    written(daemon)
    for story, count in stories.items():
        assert loads(cache, story, count)
        with cache.reserve(keys_of(story, count)) as reservation:
            assert reservation.found.result() == count
            assert loads(cache, story, count)
    for rank, half in enumerate(ranks_of(allocate, daemon, 2)):
        half.load(keys_of("b", 4), range(4)).result()
        assert holds(half, range(4), "b", first_head=2 * rank)


def test_a_lookup_reads_ahead_into_ram(allocate, start):
    daemon = start()
    cache = allocate(daemon)
    save(cache, "a", 8)
    restart(daemon)
    assert cache.lookup(keys_of("a", 8)) == 8
    eventually(lambda: daemon.status().store.tiers["ram"].blocks == 8)


def test_a_reservation_reads_ahead_into_ram(allocate, start):
    daemon = start()
    cache = allocate(daemon)
    save(cache, "a", 8)
    restart(daemon)
    with cache.reserve(keys_of("a", 8)) as reservation:
        assert reservation.found.result() == 8
        assert cache.client.reset(tier="disk").result() == 8
        assert loads(cache, "a", 8)


def test_the_disk_keeps_within_its_size_also_when_that_is_lowered(allocate, start, tmp_path):
    daemon = start(8, BIG, disk="33MiB")
    caches = [allocate(daemon, BIG), allocate(daemon, replace(BIG, layers=4), model="other")]

    def used():
        return sum(path.stat().st_blocks * 512 for path in tmp_path.glob("store/*.blocks"))

    for round in range(12):
        save(caches[round % 3 == 0], f"story{round}", 8)
        written(daemon)
        assert used() <= 33 << 20
    assert disk(daemon).evicted
    daemon.config.write_text(daemon.config.read_text().replace("33MiB", "9MiB"))
    restart(daemon)
    assert 0 < used() <= 9 << 20
    for round in range(12):
        cache = caches[round % 3 == 0]
        assert loads(cache, f"story{round}", cache.lookup(keys_of(f"story{round}", 8)))


def flip_a_bit(data):
    data[2 * SLOT + 100] ^= 1


def swap_two_blocks(data):
    data[2 * SLOT : 4 * SLOT] = data[3 * SLOT : 4 * SLOT] + data[2 * SLOT : 3 * SLOT]


def cut_short(data):
    del data[2 * SLOT + 9 :]


@pytest.mark.parametrize("reserved", [True, False])
@pytest.mark.parametrize(("damage", "count"), [(flip_a_bit, 1), (swap_two_blocks, 2), (cut_short, 3)])
def test_a_damaged_block_is_a_counted_miss(allocate, start, tmp_path, damage, count, reserved):
    daemon = start()
    cache, keys = allocate(daemon), keys_of("a", 5)
    save(cache, "a", 5)
    daemon.stop()
    damage(data := bytearray(blocks_file(tmp_path).read_bytes()))
    blocks_file(tmp_path).write_bytes(data)
    daemon.start()
    if reserved:
        with cache.reserve(keys) as reservation:
            assert reservation.found.result() == 2
    else:
        with pytest.raises(TransferError, match=r"damaged|does not hold"):
            loads(cache, "a", 5)
    assert (cache.lookup(keys), disk(daemon).damaged) == (2, count)
    assert loads(cache, "a", 2)
    save(cache, "a", 5)
    restart(daemon)
    assert loads(cache, "a", 5)


def test_an_index_older_than_its_blocks_gives_no_wrong_byte(allocate, start, tmp_path):
    """As after a power cut: slots were written again, but their rows were not."""
    daemon = start(disk=5 * SLOT)
    cache, index = allocate(daemon), tmp_path / "store/index.sqlite"
    save(cache, "old", 4)
    daemon.stop()
    old_index = index.read_bytes()
    daemon.start()
    save(cache, "new", 4)
    daemon.stop()
    index.write_bytes(old_index)
    daemon.start()
    assert cache.reserve(keys_of("old", 4)).found.result() == 0
    assert disk(daemon).damaged == 4


@pytest.mark.parametrize("seed", range(8))
def test_a_damaged_index_costs_only_hits(allocate, start, tmp_path, seed):
    daemon, chance = start(64), random.Random(seed)
    cache, index = allocate(daemon), tmp_path / "store/index.sqlite"
    save(cache, "a", 60)
    daemon.stop()
    data = bytearray(index.read_bytes())
    for place in chance.sample([n for n, byte in enumerate(data) if byte and n >= 64], 2**seed):
        data[place] = chance.randrange(256)
    index.write_bytes(data)
    daemon.start()
    assert loads(cache, "a", cache.reserve(keys_of("a", 60)).found.result())
    assert save(cache, "b", 4) == 4
    assert daemon.stop() == 0


def test_a_full_disk_drops_saves_counts_them_and_recovers(allocate, start):
    daemon = start(64, BIG)
    cache = allocate(daemon, BIG)
    save(cache, "a", 4)
    written(daemon)
    unlimited = resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (6 << 20, unlimited[1]))
    assert save(cache, "b", 8) == 8
    written(daemon)
    assert disk(daemon).dropped == 8
    assert loads(cache, "b", 8)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, unlimited)
    save(cache, "c", 8)
    restart(daemon)
    assert [cache.lookup(keys_of(story, 8)) for story in "abc"] == [4, 0, 8]
    assert loads(cache, "c", 8)


def test_a_damaged_schema_empties_the_tier(allocate, start, tmp_path):
    daemon, index = start(), tmp_path / "store/index.sqlite"
    cache = allocate(daemon)
    save(cache, "a", 3)
    daemon.stop()
    index.write_bytes(index.read_bytes().replace(b"parent", b"pbrent"))
    daemon.start()
    assert cache.lookup(keys_of("a", 3)) == 0
    save(cache, "a", 3)
    restart(daemon)
    assert loads(cache, "a", 3)


def test_nothing_from_before_a_reset_hits_after_it(allocate, start, tmp_path):
    daemon = start(256, BIG)
    cache, resetter = allocate(daemon, BIG), allocate(daemon).client
    fill(cache, ALL, "a")
    for round in range(4):
        saves = [cache.save(keys_of(f"{round}/{n}", 64), ALL) for n in range(3)]
        cache.lookup([])  # they are under way now
        if round % 2:
            saves[0].result()  # and this one is being written behind
        resetter.reset().result()
        for each in saves:
            each.result()
        written(daemon)
        assert not any(cache.lookup(keys_of(f"{round}/{n}", 64)) for n in range(3))
    eventually(lambda: not any(tier.bytes for tier in daemon.status().store.tiers.values()))
    restart(daemon, signal.SIGKILL)
    assert disk(daemon).blocks == 0
    assert not list(tmp_path.glob("store/*.blocks"))


def test_reset_by_tier(allocate, start):
    daemon = start()
    cache = allocate(daemon)
    for first, second in (("ram", "disk"), ("disk", "ram")):
        save(cache, "a", 3)
        written(daemon)
        assert cache.client.reset(tier=first).result() == 3
        assert loads(cache, "a", 3)
        assert cache.client.reset(tier=second).result() == 3
        assert cache.lookup(keys_of("a", 3)) == 0


def test_a_directory_in_use_or_of_a_later_format_is_refused_and_left_alone(allocate, start, tmp_path):
    daemon = start()
    save(allocate(daemon), "a", 3)
    with pytest.raises(DaemonDeadError, match="another kvd is using"):
        start()
    daemon.stop()
    with closing(sqlite3.connect(tmp_path / "store/index.sqlite")) as index:
        index.execute("PRAGMA user_version = 3")
    before = blocks_file(tmp_path).read_bytes()
    with pytest.raises(DaemonDeadError, match="has store format 3, and this kvd reads format 2"):
        start()
    assert blocks_file(tmp_path).read_bytes() == before


def test_a_store_of_format_1_opens_whole(allocate, start, tmp_path):
    """The fixture was written by `save(cache, "kept", 3)`, and must never be written again."""
    shutil.copytree(Path(__file__).parent / "data/store-format-1", tmp_path / "store")
    assert loads(allocate(start()), "kept", 3)
