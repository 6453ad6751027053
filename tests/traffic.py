"""Made-up request streams of different characters, as lists of keys."""

import heapq
import itertools
import random


def _keys(name, count, start=0):
    return [f"{name}/{n}".encode() for n in range(start, start + count)]


def chat(requests, seed=0, pause=300):
    """Most conversations end after one turn; those that go on tend to go on further."""
    chance, due, names = random.Random(seed), [], itertools.count()
    for now in range(requests):
        if due and due[0][0] <= now:
            _, turn, keys = heapq.heappop(due)
            keys = keys + _keys(next(names), chance.randint(1, 4))
        else:
            turn, keys = 1, _keys("system", 2) + _keys(next(names), 1 + int(chance.expovariate(1 / 12)))
        if chance.random() < (0.25 if turn == 1 else 0.7):
            heapq.heappush(due, (now + pause * chance.lognormvariate(0, 0.8), turn + 1, keys))
        yield keys


def documents(requests, seed=0, library="doc"):
    """One-off questions about documents, a few of which are popular."""
    chance = random.Random(seed)
    chosen = chance.choices(range(2000), [1 / (1 + rank) ** 0.9 for rank in range(2000)], k=requests)
    for now, number in enumerate(chosen):
        yield _keys(f"{library}{number}", 4 + number % 29) + _keys(f"{library} question {now}", 1)


def agents(requests, seed=0):
    """Sessions of a fixed number of quick steps, which never return: LRU's best case."""
    chance, names = random.Random(seed), itertools.count()
    sessions = [[] for _ in range(40)]
    for _ in range(requests):
        session = chance.choice(sessions)
        if len(session) >= 30:
            session.clear()
        session += _keys(next(names), 3 if session else 12)
        yield list(session)


def shifting(requests, seed=0):
    """The popular documents change completely, four times."""
    return itertools.chain(*(documents(requests // 5, seed + n, f"era{n}-") for n in range(5)))
