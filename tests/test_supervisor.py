import asyncio

from kvd.daemon.supervisor import Supervisor


def test_an_actor_is_restarted_until_it_has_crashed_too_often():
    starts = {"once": 0, "always": 0}

    async def crash(name):
        starts[name] += 1
        if name == "always" or starts[name] == 1:
            raise ValueError(name)
        await asyncio.Event().wait()

    async def main():
        fatal = asyncio.get_running_loop().create_future()
        supervisor = Supervisor(fatal.set_result)
        for name in starts:
            supervisor.start(name, lambda name=name: crash(name))
        assert await fatal == "kvd's always actor keeps crashing: ValueError('always')"
        await supervisor.stop()

    asyncio.run(main())
    assert starts == {"once": 2, "always": 5}


def test_an_actor_that_awaits_something_cancelled_is_restarted_too():
    async def main():
        cancelled, restarted = asyncio.Future(), asyncio.Event()
        cancelled.cancel()

        async def actor():
            if not supervisor.crashes["actor"]:
                await cancelled
            restarted.set()
            await asyncio.Event().wait()

        supervisor = Supervisor(print)
        supervisor.start("actor", actor)
        await asyncio.wait_for(restarted.wait(), 20)
        await supervisor.stop()
        assert supervisor.crashes == {"actor": 1}

    asyncio.run(main())
