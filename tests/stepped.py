"""A loop, a clock and threads that move only when a test says so, which makes every order repeatable."""

import asyncio
from concurrent.futures import Executor, Future
from functools import partial

from kvd.memory.movers import copy


class SteppedLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__()
        self.now = 0
        self.chores = []
        self._waiting = []

    def time(self):
        return self.now

    def turn(self):
        self.stop()
        self.run_forever()

    def settle(self):
        self.turn()
        while self._ready:
            self.turn()

    async def pause(self):
        """Until the test takes this step."""
        self._waiting.append(step := self.create_future())
        await step

    def paused(self):
        self._waiting = [step for step in self._waiting if not step.done()]
        return self._waiting

    def steps(self, threads=("moves", "chores")):
        """All that such threads could do next."""
        moves = [partial(step.set_result, None) for step in self.paused() if "moves" in threads]
        return moves + [chores.step for chores in self.chores if chores.queue and "chores" in threads]

    def exhaust(self, *threads, which=0):
        """The other threads stand still meanwhile."""
        self.settle()
        while steps := self.steps(threads):
            steps[which]()
            self.settle()

    def run_until(self, ended):
        for _ in range(100):
            self.exhaust("moves", "chores")
            if ended():
                return
            self.now += 1
        raise AssertionError("some work has no end")


class SteppedChores(Executor):
    def __init__(self, loop, *_):
        self.queue = []
        loop.chores.append(self)

    def submit(self, work, *arguments):
        self.queue.append((future := Future(), partial(work, *arguments)))
        return future

    def step(self):
        future, work = self.queue.pop(0)
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    def shutdown(self):
        while self.queue:
            self.step()


class SteppedMovers:
    def __init__(self, loop, *_):
        self._loop = loop

    async def copy(self, pairs, priority):
        """In two halves, so that an abort can leave it half done."""
        for source, target in pairs:
            count = len(source.blocks)
            halves = (0, count // 2), (count // 2, count)
            await self.run(
                [partial(copy, source.part(*half), target.part(*half)) for half in halves], priority
            )

    async def run(self, moves, priority):
        for move in moves:
            await self._loop.pause()
            move()

    def close(self):
        pass
