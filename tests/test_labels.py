"""Resets of images and adapters, quotas, and the feed of changes."""

import asyncio
import random
import resource
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from kvd.cli.scratch import ScratchDaemon
from kvd.cli.show import show_status
from kvd.daemon.config import load_config
from kvd.daemon.metrics import render
from kvd.protocol import limits
from kvd.protocol.errors import ConfigError
from kvd.store import ram
from kvd.store.catalog import Catalog
from kvd.store.labels import Adapter
from tests.in_process import BLOCK, SLOT, Node, on_a_loop, salted, soon
from tests.support import keys_of, save

FORMAT_1 = Path(__file__).parent / "data/store-format-1"
OLD, NEW = Adapter("sql", b"old"), Adapter("sql", b"new")


@pytest.mark.parametrize("tier", ["ram", "disk"])
@on_a_loop
async def test_labels_outlast_a_restart_and_so_does_what_they_dropped(tmp_path, tier):
    async with Node(disk=tmp_path if tier == "disk" else None) as node:
        await node.save("text", 5)
        await node.save("picture", 7, images_from=3)
        await node.save("tuned", 4, adapter=OLD)
        await node.save("tuned", 4, model="other", adapter=OLD)
        await node.save("chat", 2, adapter=Adapter("chat", b"old"))
        if tier == "disk":
            await node.store.reset("ram", None)
        await node.restart()
        assert await node.store.reset(None, None, only_images=True) == 4
        assert await node.store.load_adapter("m", OLD) == 0
        assert await node.store.load_adapter("m", NEW) == 4
        assert await node.save("tuned", 4, adapter=OLD) == 0
        for _ in range(2):
            assert [node.held(story) for story in ("text", "picture", "tuned", "chat")] == [5, 3, 0, 2]
            assert node.held("tuned", "other") == 4
            assert await node.loads("picture", 3)
            await node.restart()
            node.check()
        assert await node.save("tuned", 4, adapter=NEW) == 4


@on_a_loop
async def test_a_read_ahead_keeps_the_labels(tmp_path):
    async with Node(disk=tmp_path) as node:
        await node.save("picture", 7, images_from=3)
        await node.store.reset("ram", None)
        await node.store.reserve(node.spec().stored, keys_of("picture", 7), lambda _: None, 0)
        assert await node.store.reset("ram", "m", only_images=True) == 4
        assert (node.tier().blocks, node.tier("disk").blocks) == (3, 7)


@pytest.mark.parametrize("blocks", [256, 8])
@on_a_loop
async def test_a_reset_holds_at_every_stage_of_a_save(tmp_path, blocks):
    async with Node(blocks, tmp_path) as node:
        for n, pause in enumerate([0, 0, 0.0002, 0.0005, 0.001, 0.002, 0.004, 0.008] * 2):
            origin = {"images_from": 2} if n < 8 else {"adapter": Adapter("sql", b"%d" % (n - 1))}
            saving = asyncio.create_task(node.saving(f"s{n}", 20, **origin))
            await asyncio.sleep(pause)
            if n < 8:
                await node.store.reset(None, None, only_images=True)
            else:
                await node.store.load_adapter("m", Adapter("sql", b"%d" % n))
            await saving
            await node.written()
            assert node.held(f"s{n}") == (2 if n < 8 else 0)
        await node.restart()
        assert not any(node.held(f"s{n}") > (2 if n < 8 else 0) for n in range(16))
        node.check()


@on_a_loop
async def test_reserved_blocks_miss_at_once_and_give_their_room_back_later():
    async with Node() as node:
        await node.save("picture", 6, images_from=1)
        reserving = asyncio.create_task(node.store.reserve(node.spec().stored, keys_of("picture", 4), id, 60))
        await asyncio.sleep(0)
        assert await node.store.reset(None, None, only_images=True) == 5
        assert (node.held("picture"), node.tier().blocks) == (1, 4)
        assert await node.save("picture", 3, images_from=1) == 3
        reserving.cancel()
        await soon(lambda: node.tier().blocks == 3)
        assert await node.loads("picture", 3)


@on_a_loop
async def test_blocks_from_before_labels_count_as_images(tmp_path):
    shutil.copytree(FORMAT_1, tmp_path / "store")
    async with Node(disk=tmp_path) as node:
        assert node.held("kept") == 3
        await node.save("kept", 5)
        assert await node.store.reset("disk", None, only_images=True) == 5


@on_a_loop
async def test_a_pool_in_ram_from_before_labels_is_taken_over(monkeypatch):
    slots, offset = 87_381, 4 << 20  # its blocks begin where labels would still lie
    assert ram._data_offset(slots) > offset
    async with Node(slots) as node:
        with monkeypatch.context() as earlier:
            earlier.setattr(ram, "_FORMAT", b"kvd-ram1")
            earlier.setattr(ram, "_data_offset", lambda *_: offset)
            await node.save("a", 5)
            await soon(lambda: node.keeper.kept)
        for story in "bc":
            await node.restart()
            await node.save(story, 5)
            assert await node.loads("a", 5)


def test_format_1_opens_whole_on_a_full_disk_and_is_upgraded_later(tmp_path):
    index = Path(shutil.copy(FORMAT_1 / "index.sqlite", tmp_path))
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    for most, format in ((2000, 1), (usual[0], 2)):  # the first cuts the migration's log short
        resource.setrlimit(resource.RLIMIT_FSIZE, (most, usual[1]))
        try:
            with closing(Catalog(index)) as catalog:
                rows = [row for rows in catalog.rows(catalog.pools()[0][0]) for row in rows]
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        assert [row[1] for row in rows] == keys_of("kept", 3)
        with closing(sqlite3.connect(index)) as database:
            assert database.execute("PRAGMA user_version").fetchone() == (format,)


@on_a_loop
async def test_a_tenant_at_its_quota_evicts_only_its_own_blocks(tmp_path):
    acme = {"salt_sha256": salted("acme").hex(), "memory": 12 * BLOCK}
    each = {"memory": 6 * BLOCK, "disk": 9 * SLOT}
    async with Node(24, tmp_path, tenants={"acme": acme}, each_tenant=each) as node:
        await node.save("unsalted", 6)
        await node.save("acme", 12, tenant=salted("acme"))
        await node.store.reset("disk", None)
        for n in range(8):
            assert await node.save(f"flood{n}", 4, model=f"m{n % 2}", tenant=salted("greedy")) == 4
        assert (node.held("unsalted"), node.held("acme")) == (6, 12)
        assert await node.loads("flood7", 4, "m1")
        for _ in range(2):
            assert [(quota.name, quota.bytes // BLOCK) for quota in node.tier().quotas] == [
                ("acme", 12),
                ("*", 6),
            ]
            assert node.tier("disk").blocks == 9
            await node.restart()
        assert await node.save("long", 30, tenant=salted("greedy")) == 9
        acme["memory"] = 5 * BLOCK
        await node.restart()
        assert (node.held("unsalted"), node.held("acme"), node.tier().quotas[0].evicted) == (6, 5, 7)


@on_a_loop
async def test_quotas_and_the_feed_stay_true_under_any_traffic(tmp_path):
    chance, told = random.Random(1), {}
    quotas = {
        "models": {"m": {"memory": 20 * BLOCK, "disk": 30 * SLOT}},
        "each_tenant": {"memory": 14 * BLOCK},
    }
    async with Node(32, tmp_path, **quotas) as node:

        def act():
            story, model = chance.randrange(12), chance.choice("mn")
            if (roll := chance.random()) < 0.1:
                return node.store.reset(chance.choice([None, "ram"]), model, only_images=roll < 0.08)
            if roll < 0.35:
                return node.store.reserve(node.spec(model).stored, keys_of(story, 16), id, 0.001)
            return node.saving(
                str(story), chance.randint(1, 16), model, tenant=b"%d" % (story % 3), images_from=story
            )

        with node.store.watch() as watch:
            for _ in range(60):
                await asyncio.gather(*[act() for _ in range(4)])
                assert all(
                    quota.bytes <= quota.limit for name in ("ram", "disk") for quota in node.tier(name).quotas
                )
            await node.written()
            for change in watch.take():
                held = told.setdefault((change.tier, change.model), set())
                if change.kind == "stored":
                    assert change.parent is None or change.parent in held
                    held.update(change.keys)
                else:
                    held.difference_update(change.keys or set(held))
        for tier in node.store._tiers.all:
            for identity, pool in tier.pools.items():
                assert told.get((tier.name, identity), set()) == set(pool.keys_in(pool.held()))
        for model in "mn":
            for story in map(str, range(12)):
                assert await node.loads(story, count, model) if (count := node.held(story, model)) else True
        await node.store.reset(None, None)
        await soon(lambda: not any(q.bytes for name in ("ram", "disk") for q in node.tier(name).quotas))


@on_a_loop
async def test_a_watcher_hears_of_its_model_and_is_told_when_it_fell_behind(monkeypatch):
    monkeypatch.setattr(limits, "KEYS_PER_WATCH", 10)
    async with Node() as node:
        await node.save("a", 2)
        with node.store.watch(node.identity()) as watch:
            await node.save("a", 9, model="other")
            await node.save("a", 4)
            node.store.retell(watch, node.identity(), keys_of("a", 9))
            stored, retold = await watch.next()
            assert (stored.parent, stored.keys, stored.depths) == (b"a/1", [b"a/2", b"a/3"], [2, 3])
            assert (retold.parent, retold.keys) == (None, keys_of("a", 4))
            await node.save("b", 6)
            await node.save("c", 6)
            assert [change.kind for change in watch.take()] == ["lost"]


def test_a_daemon_keeps_and_shows_its_quotas(allocate, stack, capsys):
    daemon, salt = ScratchDaemon(), salted("acme").hex()
    with daemon.config.open("a") as config:
        print(f"[quotas.models.m]\nmemory = {5 * BLOCK}", file=config)
        print(f'[quotas.tenants.acme]\nsalt_sha256 = "{salt}"\nmemory = "1MiB"', file=config)
    assert save(allocate(stack.enter_context(daemon)), "a", 9) == 5
    show_status(status := daemon.status())
    shown, metrics = capsys.readouterr().out, render(status, healthy=True).decode()
    assert "tenant acme" in shown
    assert f'kvd_quota_used_bytes{{kind="model",name="m",tier="ram"}} {5.0 * BLOCK}' in metrics
    assert salt[:8] not in shown + metrics + repr(status)


@pytest.mark.parametrize(
    "line",
    ["models.m = 3", "each_tenant.memory = true", "tenants.a.disk = 1", 'tenants.a.salt_sha256 = "hush"'],
)
def test_a_mistaken_quota_is_named(tmp_path, line):
    (tmp_path / "kvd.toml").write_text(f"[quotas]\n{line}")
    with pytest.raises(ConfigError, match=rf"quotas.{line.partition('.')[0]}: .*; write sizes"):
        load_config(tmp_path / "kvd.toml")
