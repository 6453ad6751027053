"""Publishes what this node holds, and finds the peers that hold a prefix.

It is all a hint. An answer may be stale, there may be none, and the store never waits for the server.
"""

import asyncio
import random
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from itertools import compress
from typing import Protocol

import numpy as np
import structlog
from numpy.typing import NDArray

from kvd.cluster.errands import Holder
from kvd.cluster.landmarks import are_landmarks, entry_name, to_ask
from kvd.cluster.server import ENTRY_SECONDS, FAILURES, NODE_SECONDS, Location, Server
from kvd.protocol.address import Address
from kvd.protocol.changes import Change
from kvd.protocol.status import DirectoryStatus

log = structlog.get_logger()

_TICK_SECONDS = 0.05  # changes are gathered for this long
_RENEW_SECONDS = NODE_SECONDS / 5
_RETRY_SECONDS = 1
_GOODBYE_SECONDS = 0.5
_BATCH = 128  # entries. The server does nothing else while it takes them.
_MOST_QUESTIONS = 256


class Watch(Protocol):
    def take(self) -> list[Change]: ...


class Holdings(Protocol):
    """The store."""

    recovered: asyncio.Event

    def watch(self) -> AbstractContextManager[Watch]: ...

    def holds(self, identity: str, keys: Sequence[bytes]) -> list[bool]: ...

    def scan(
        self, wanted: Callable[[NDArray[np.int64]], NDArray[np.bool_]]
    ) -> Iterator[tuple[str, list[bytes]]]: ...


class Directory:
    def __init__(self, location: Location, address: str, boot: str, patience: float) -> None:
        self.status = DirectoryStatus(str(location.address))
        self._server = Server(location)
        self._node = f"{address} {boot}"
        self._patience = patience
        self._id = ""
        self._renewed = 0.0
        self._slow = False  # then no lookup waits, until it has answered the publisher in time
        self._questions: set[asyncio.Task[list[Holder] | None]] = set()

    async def locate(self, identity: str, keys: Sequence[bytes], beyond: int = 0) -> list[Holder]:
        """The peers with the longest run of these keys, if that passes `beyond` of them. In random order."""
        if not (depths := to_ask(beyond, len(keys))):
            return []
        self.status.lookups += 1
        holders = None
        if not (self.status.fault or self._slow) and len(self._questions) < _MOST_QUESTIONS:
            # A late question is left to end by itself, since cancelling it would cost its connection.
            question = asyncio.create_task(self._ask([entry_name(identity, keys[n]) for n in depths], depths))
            self._questions.add(question)
            question.add_done_callback(self._questions.remove)
            await asyncio.wait([question], timeout=self._patience)
            holders = question.result() if question.done() else None
            self._slow |= holders is None
        self.status.unanswered += holders is None
        self.status.hits += bool(holders)
        return holders or []

    async def publish(self, store: Holdings) -> None:
        """An actor."""
        await store.recovered.wait()
        while True:
            try:
                await self._publish_afresh(store)
            except FAILURES as error:
                if self.status.fault != (fault := self._server.explain(error)):
                    log.warning("the directory is down", address=self.status.address, cause=fault)
                self.status.fault = fault
            await _pause(_RETRY_SECONDS * random.uniform(0.5, 1.5))  # not all nodes at once

    async def close(self) -> None:
        for question in self._questions:
            question.cancel()
        await asyncio.gather(*self._questions, return_exceptions=True)
        with suppress(*FAILURES):
            async with asyncio.timeout(_GOODBYE_SECONDS):
                await self._server.withdraw(self._id)
        with suppress(*FAILURES):
            await self._server.close()

    async def _ask(self, entries: list[bytes], depths: list[int]) -> list[Holder] | None:
        try:
            position, nodes = await self._server.find(entries, but=self._node)
        except FAILURES:
            return None
        holders = set()
        for node in nodes:
            with suppress(ValueError):
                address, boot = node.decode().split()
                holders.add(Holder(Address.parse(address), boot, depths[position] + 1))
        return random.sample(list(holders), len(holders))

    async def _publish_afresh(self, store: Holdings) -> None:
        """Under a new id, until the server forgets it or what was said under it cannot be put right."""
        await self._server.withdraw(self._id)
        self._id = secrets.token_urlsafe(6)
        await self._renew()
        await self._server.publish(self._id, [], [])  # it may refuse scripts
        if self.status.fault:
            log.info("the directory is up", address=self.status.address)
            self.status.fault = None
        scan: Iterator[tuple[str, list[bytes]]] = iter(())
        next_scan = 0.0
        with store.watch() as watch:
            while True:
                changes = watch.take()
                if any(change.kind in ("cleared", "lost") for change in changes):
                    await self._server.withdraw(self._id)
                    return
                if time.monotonic() >= next_scan:  # entries expire, so that dead nodes leave nothing behind
                    scan = store.scan(are_landmarks)
                    next_scan = time.monotonic() + ENTRY_SECONDS * random.uniform(0.4, 0.6)
                touched: defaultdict[str, set[bytes]] = defaultdict(set)
                for change in changes:
                    touched[change.model].update(
                        compress(change.keys, are_landmarks(np.array(change.depths)))
                    )
                if step := next(scan, None):
                    touched[step[0]].update(step[1])
                for identity, keys in touched.items():
                    await self._send(store, identity, list(keys))
                await self._stay_known()
                if self._slow:
                    await self._time_a_question()
                await _pause(_TICK_SECONDS)

    async def _time_a_question(self) -> None:
        began = time.monotonic()
        await self._server.find([], but=self._node)
        self._slow = time.monotonic() - began > self._patience

    async def _renew(self) -> bool:
        self._renewed = time.monotonic()
        return await self._server.renew(self._id, self._node)

    async def _stay_known(self) -> None:
        if time.monotonic() - self._renewed > _RENEW_SECONDS and not await self._renew():
            raise ConnectionError("it has forgotten this node")

    async def _send(self, store: Holdings, identity: str, keys: list[bytes]) -> None:
        """What is held now counts, not what happened: a block that left one tier may be in the other."""
        for start in range(0, len(keys), _BATCH):
            batch = keys[start : start + _BATCH]
            entries: dict[bool, list[bytes]] = {True: [], False: []}
            for key, held in zip(batch, store.holds(identity, batch), strict=True):
                entries[held].append(entry_name(identity, key))
            await self._server.publish(self._id, held=entries[True], gone=entries[False])
            self.status.published += len(batch)
            await self._stay_known()


async def _pause(seconds: float) -> None:
    """The client sends under `asyncio.wait_for`, which in Python 3.11 can swallow a cancellation."""
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError
    await asyncio.sleep(seconds)
