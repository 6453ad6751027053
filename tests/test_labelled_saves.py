"""Tenants, adapters, images and the store's changes, through the client and a real daemon."""

import asyncio
import hashlib
import signal

import pytest
from click.testing import CliRunner

from kvd import AsyncClient, Client, InvalidRequestError
from kvd.cli import main
from kvd.cli.scratch import ScratchDaemon
from tests.support import LAYOUT, eventually, fill, keys_of, loads

OLD, NEW = ("sql", b"old"), ("sql", b"new")


def save(cache, story, count, **options):
    fill(cache, range(count), story)
    return cache.save(keys_of(story, count), range(count), **options).result()


def held(cache, *stories):
    return [cache.lookup(keys_of(story, 9)) for story in stories]


def heard(watch, count):
    changes = []
    eventually(lambda: changes.extend(watch.take()) or len(changes) >= count)
    return [(change.kind, change.keys) for change in changes]


def test_resets_take_only_images_and_replaced_adapters(allocate, start_store):
    node = start_store(64)
    cache = allocate(node)
    save(cache, "text", 2, images_from=None)
    save(cache, "picture", 5, images_from=3)
    save(cache, "unsaid", 1)
    save(cache, "tuned", 4, adapter=OLD, images_from=None)
    assert cache.client.reset_multimodal(model="other").result() == 0
    assert cache.client.reset_multimodal().result() == 3
    assert cache.client.load_adapter("m", *OLD).result() == 0
    assert held(cache, "text", "picture", "unsaid", "tuned") == [2, 3, 0, 4]
    assert cache.client.load_adapter("m", *NEW).result() == 4
    assert [save(cache, "tuned", 4, adapter=adapter) for adapter in (OLD, NEW)] == [0, 4]
    assert loads(cache, "picture", 3)

    async def again():
        async with AsyncClient(node.runtime_dir) as client:
            await client.save([cache.handle], keys_of("b", 3), range(3), adapter=("b", b"1"), images_from=2)
            return await client.load_adapter("m", *OLD), await client.reset_multimodal(tier="ram")

    assert asyncio.run(again()) == (4, 1)


def test_the_commands(allocate, start_store):
    node = start_store(64)
    cache = allocate(node)
    save(cache, "tuned", 5, adapter=OLD, images_from=3)

    def run(*arguments):
        return CliRunner().invoke(main, [*arguments, "--runtime-dir", str(node.runtime_dir)]).output

    assert run("reset-multimodal") == "Dropped 2 blocks.\n"
    assert "DIGEST" in run("load-adapter", "sql", "not hex", "--model", "m")
    assert run("load-adapter", "sql", b"old".hex(), "--model", "m").startswith("Nothing to drop")
    assert run("load-adapter", "sql", b"new".hex(), "--model", "m") == "Dropped 3 blocks.\n"


def test_a_salt_names_the_tenant_of_a_quota(allocate, stack):
    quotas = {
        "tenants.acme.salt_sha256": hashlib.sha256(b"pepper").hexdigest(),
        "tenants.acme.memory": 2 * LAYOUT.block_bytes,
    }
    cache = allocate(stack.enter_context(ScratchDaemon(store={"memory": "1MiB"}, quotas=quotas)))
    assert [save(cache, f"{salt}", 5, salt=salt) for salt in ("pepper", "other", None)] == [2, 5, 5]
    for options in ({"salt": b"x"}, {"adapter": "sql"}, {"adapter": ("sql", b"")}, {"images_from": -1}):
        with pytest.raises(InvalidRequestError, match=next(iter(options))):
            save(cache, "bad", 1, **options)


def test_a_watch_follows_its_model_across_a_restart(allocate, start_store, stack):
    node = start_store(4)
    cache, scheduler = allocate(node), stack.enter_context(Client(node.runtime_dir))
    with scheduler.watch(cache.handle) as watch:
        eventually(lambda: watch.running)
        save(cache, "a", 3, images_from=2)
        assert heard(watch, 1) == [("stored", keys_of("a", 3))]
        save(allocate(node, model="other"), "x", 1)
        scheduler.reset_multimodal().result()
        watch.retell(keys_of("a", 3))
        scheduler.reset().result()
        assert heard(watch, 3) == [("evicted", [b"a/2"]), ("stored", keys_of("a", 2)), ("cleared", [])]
        node.stop(signal.SIGKILL)
        assert heard(watch, 1) == [("lost", [])]
        node.start()
        eventually(lambda: not watch.take() and watch.running)
        save(cache, "b", 1)
        assert heard(watch, 1) == [("stored", [b"b/0"])]
    eventually(lambda: not node.status().requests)


def test_a_watch_that_nobody_takes_from_is_bounded(allocate, start_store, monkeypatch):
    monkeypatch.setattr("kvd.protocol.limits.KEYS_PER_WATCH", 2)
    cache = allocate(start_store(8))
    with cache.client.watch(cache.handle) as watch:
        eventually(lambda: watch.running)
        save(cache, "a", 3)
        assert heard(watch, 1) == [("lost", [])]
