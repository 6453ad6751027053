import asyncio

import pytest

from kvd import AbortedError, AsyncClient, TicketError
from tests.support import ALL, BIG, LAYOUT, eventually, fill, holds, offered


def test_a_hand_off_between_async_clients(daemon, far, device):
    async def main():
        async with AsyncClient(daemon.runtime_dir) as one, AsyncClient(far.runtime_dir) as other:
            sender, receiver = [
                await client.allocate(LAYOUT, model="m", device=device) for client in (one, other)
            ]
            for block in range(8):
                fill(sender, [block], str(block))
            tickets = await asyncio.gather(*(sender.offer([block]) for block in range(8)))
            await asyncio.gather(*(receiver.pull(ticket, [9 + n]) for n, ticket in enumerate(tickets)))
            await asyncio.gather(*map(sender.finished, tickets))
            assert all(holds(receiver, [9 + block], str(block)) for block in range(8))
            with pytest.raises(TicketError):
                await receiver.pull(tickets[0], [1])
            sender.abort(ticket := await one.offer([sender.handle], [1]))
            with pytest.raises(AbortedError):
                await one.finished(ticket)

    asyncio.run(main())


def test_a_push_between_async_clients(daemon, far, device):
    async def main():
        async with AsyncClient(daemon.runtime_dir) as one, AsyncClient(far.runtime_dir) as other:
            sender, receiver = [
                await side.allocate(LAYOUT, model="m", device=device) for side in (one, other)
            ]
            fill(sender, [1, 2], "a")
            ticket = await receiver.expect([4, 3])
            push = sender.push(ticket, [1], total=2)
            sender.advance(ticket, [2])
            await asyncio.gather(push, sender.freed(ticket), receiver.finished(ticket))
            assert holds(receiver, [4, 3], "a")
            receiver.abort(ticket := await receiver.expect([5]))
            with pytest.raises(AbortedError):
                await receiver.finished(ticket)

    asyncio.run(main())


def test_the_store_through_an_async_client(daemon, device):
    async def main():
        async with AsyncClient(daemon.runtime_dir) as client:
            cache, keys = await client.allocate(LAYOUT, model="async", device=device), [b"a", b"b"]
            fill(cache, [1, 2], "a")
            assert await cache.save(keys, [1, 2]) == await cache.lookup(keys) == 2
            await cache.load(keys, [5, 4])
            assert holds(cache, [5, 4], "a")
            assert await client.reset(model="async") == 2
            assert await cache.lookup(keys) == 0

    asyncio.run(main())


def test_a_cancelled_pull_stays_until_nothing_writes_its_blocks(allocate, relayed, device):
    nodes = relayed()
    ticket = offered(allocate(nodes.sender, BIG), ALL)
    nodes.relay.stop_after(4 << 20)

    async def main():
        async with AsyncClient(nodes.receiver.runtime_dir) as client:
            cache = await client.allocate(BIG, model="m", device=device)
            pull = asyncio.create_task(cache.pull(ticket, ALL))
            await asyncio.to_thread(eventually, lambda: nodes.relay.stopped)
            pull.cancel()
            assert not (await asyncio.wait([pull], timeout=0.3))[0]
            nodes.relay.resume()
            with pytest.raises(asyncio.CancelledError):
                await pull
            assert not nodes.receiver.status().caches[0].filling_blocks

    asyncio.run(main())


def test_a_cancelled_offer_is_withdrawn(daemon, device):
    async def main():
        async with AsyncClient(daemon.runtime_dir) as client:
            offer = asyncio.create_task((await client.allocate(LAYOUT, model="m", device=device)).offer([1]))
            await asyncio.sleep(0)
            offer.cancel()
            with pytest.raises(asyncio.CancelledError):
                await offer
            assert daemon.status().offers == 0

    asyncio.run(main())
