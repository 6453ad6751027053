"""What one thread of a worker does. It has blocks of its own, strewn among those of the others."""

import time
from concurrent.futures import wait
from contextlib import contextmanager

from kvd import KvdError
from tests.soak.engine import MOST_TOKENS, STEP, TOKENS_PER_KEY, keys_of, kv

PATIENCE_SECONDS = 60  # far beyond every lease, time-out and freeze
_STORED_STORIES = 1000  # more than both tiers hold; the first few are the popular ones
_ABORTS = 0.03


class Transfers:
    def __init__(self, client, ranks, blocks, chance, tell, ledger, counts):
        self._client, self._ranks, self._blocks, self._chance = client, ranks, blocks, chance
        self._tell, self._ledger, self._counts = tell, ledger, counts
        self._handles = [rank.cache.handle for rank in ranks]
        self._block_size = ranks[0].cache.layout.block_size
        self._abortive = False

    def ask(self):
        """Begin a transfer. If it is a hand-off, some worker, maybe this one, answers it."""
        chance = self._chance
        begin = chance.choices([self.offer, self.push, self.expect, self.save, self.load], [8, 2, 2, 1, 7])[0]
        stored = begin in (self.save, self.load)
        story = int(_STORED_STORIES ** chance.random()) if stored else chance.getrandbits(40)
        most = chance.choices([STEP, 8 * STEP, MOST_TOKENS], [50, 49, 1])[0]
        tokens = STEP * chance.randint(1, most // STEP)
        self.answer(begin.__name__, story, tokens, not stored and chance.random() < _ABORTS)

    def answer(self, name, story, tokens, abortive, *ticket):
        """In an abortive hand-off, either side may give up at any time."""
        self._counts["busy"], self._abortive = 1, abortive
        try:
            getattr(self, name)(story, tokens, *ticket)
        except KvdError as error:
            self._count_failure(error)
        self._counts["busy"] = 0

    def offer(self, story, tokens):
        with self._lent(tokens, kv(story, tokens)) as blocks:
            ticket = self._client.offer(self._handles, blocks)
            self._tell("pull", story, tokens, self._abortive, ticket)
            finished = self._client.finished(ticket)
            self._await([self._client.freed(ticket)], abort=[finished])
            self._counts["parked"] += not finished.done()
        self._await([finished])[0].result()

    def expect(self, story, tokens):
        if len(self._ranks) > 1:
            ticket = self._client.meeting(f"story-{story}")
            self._tell("push", story, tokens, self._abortive, ticket)
            self.pull(story, tokens, ticket)
            return
        with self._lent(tokens) as blocks:
            ticket = (cache := self._ranks[0].cache).expect(blocks)
            self._tell("push", story, tokens, self._abortive, ticket)
            self._receive("pushes", [cache.finished(ticket)], blocks, kv(story, tokens))

    def pull(self, story, tokens, ticket):
        chance = self._chance
        if self._abortive and chance.random() < 0.2:
            self._client.release(ticket)
            return
        if held := chance.random() < 0.05:  # long enough for the sender's blocks to move to RAM
            self._client.hold(ticket)
            time.sleep(chance.uniform(0, 0.2))
        start = chance.randrange(tokens // self._block_size) if chance.random() < 0.2 else 0
        values = kv(story, tokens)[start * self._block_size :]
        with self._lent(len(values)) as blocks:
            priority = chance.randrange(3)
            pulls = [rank.cache.pull(ticket, blocks, start=start, priority=priority) for rank in self._ranks]
            try:
                self._receive("pushes" if "transfer_id" in ticket else "pulls", pulls, blocks, values)
            except KvdError:
                if held:  # a pull that never started leaves the ticket good, and the hold would keep it so
                    self._client.release(ticket)
                raise

    def push(self, story, tokens, ticket=None):
        if not ticket:
            ticket = self._client.meeting(f"story-{story}")
            self._tell("pull", story, tokens, self._abortive, ticket)
        caches, values = [rank.cache for rank in self._ranks], kv(story, tokens)
        with self._lent(tokens) as blocks:
            pushes = [cache.push(ticket, [], total=len(blocks)) for cache in caches]
            gives_up = self._abortive and self._chance.random() < 0.3
            middle = self._chance.choice([0, 0, self._chance.randrange(len(blocks))])
            for start, stop in ((0, middle), (middle, len(blocks)))[not middle : 2 - gives_up]:
                chunk = values[start * self._block_size : stop * self._block_size]
                self._compute(ticket, blocks[start:stop], chunk)
            for push in pushes if gives_up else ():
                self._client.abort(push)
            self._await([cache.freed(ticket) for cache in caches], abort=pushes)
            self._counts["parked"] += not any(push.done() for push in pushes)
        for push in self._await(pushes):
            push.result()

    def save(self, story, tokens):
        values, self._abortive = kv(story, tokens), self._chance.random() < _ABORTS
        with self._lent(tokens, values) as blocks:
            saves = [self._client.save(self._handles, keys_of(story, tokens), blocks)]
            self._await(saves, abort=saves)[0].result()
        self._count("saves", values.nbytes)

    def load(self, story, tokens):
        with self._client.reserve(self._handles[0], keys_of(story, tokens)) as reservation:
            held = self._await([reservation.found])[0].result() * TOKENS_PER_KEY // STEP * STEP
            if not held:
                self.save(story, tokens)
                return
            self._abortive = self._chance.random() < _ABORTS
            with self._lent(held) as blocks:
                loads = [rank.cache.load(keys_of(story, held), blocks) for rank in self._ranks]
                self._receive("loads", loads, blocks, kv(story, held))

    def _compute(self, ticket, chunk, values):
        """Each layer is written only just before it is announced, so a read that comes early is wrong."""
        slow = self._chance.random() < 0.2
        for rank in self._ranks:
            for layer in range(rank.cache.layout.layers):
                if slow:
                    time.sleep(0.02)
                rank.write(chunk, values, layer)
                rank.cache.advance(ticket, () if layer else chunk, layers=layer + 1)

    def _receive(self, kind, futures, blocks, values):
        for rank, future in zip(self._ranks, self._await(futures, abort=futures), strict=True):
            if not future.exception():
                rank.require(blocks, values)
                self._count(kind, values.nbytes // len(self._ranks))
        for future in futures:
            future.result()

    def _await(self, futures, abort=()):
        if abort and self._abortive and wait(futures, self._chance.expovariate(200)).not_done:
            self._client.abort(self._chance.choice(abort))
        assert not wait(futures, PATIENCE_SECONDS).not_done, "a request has no end"
        return futures

    @contextmanager
    def _lent(self, tokens, values=None):
        blocks = self._chance.sample(self._blocks, tokens // self._block_size)
        for rank in self._ranks:
            rank.require_untouched(blocks)
            if values is not None:
                rank.write(blocks, values)
        try:
            yield blocks
        finally:
            for rank in self._ranks:
                rank.take_back(blocks)

    def _count(self, kind, nbytes):
        """A transfer is one request that moved bytes, so each rank's counts."""
        self._counts[kind] += 1
        self._counts["bytes"] += nbytes

    def _count_failure(self, error):
        assert type(error) is not KvdError, error  # the daemon met a bug
        if self._abortive:
            self._counts["aborted"] += 1
        else:
            self._counts["failed"] += 1
            self._ledger.note_failure(error)
