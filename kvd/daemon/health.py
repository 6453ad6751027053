"""The deep health check: a copy through every mover, and a question to every actor and every GPU in use.

Every actor must be running. Those behind the runtime directory's sockets must also take a message that comes
the way a client's does, so a socket file that was deleted is a fault too.
"""

import asyncio
import secrets
import socket
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import zmq

from kvd.daemon.supervisor import Supervisor
from kvd.memory.devices import check_devices
from kvd.memory.movers import Movers
from kvd.protocol import limits
from kvd.protocol.errors import TransferError
from kvd.protocol.mailbox import Handler
from kvd.protocol.status import Histogram

_BEFORE_ANY_TRANSFER = -(2**64)  # a priority
_COPY_BYTES = 4096
_GATHER_SECONDS = 0.002  # that a mover waits for the others, so that each takes one copy
_REST_SECONDS = 0.05  # between two questions to the same part, however many probes there are
_GIVE_UP_SECONDS = 30  # on one question, so that the next probe asks anew
_LAG_TICK_SECONDS = 0.1

_Ask = Callable[[], Awaitable[None]]


class Health:
    def __init__(
        self, context: zmq.SyncContext, supervisor: Supervisor, movers: Movers, threads: int
    ) -> None:
        self._context = context
        self._supervisor = supervisor
        self._movers, self._threads = movers, threads
        self._asks: dict[str, _Ask] = {}  # by actor
        self._asked: dict[str, asyncio.Task[str | None]] = {}  # by part; probes share an open question
        self._rested = 0.0
        self._driver = ThreadPoolExecutor(1, "gpu-check")  # a driver that hangs takes this thread alone
        self._knocks: dict[bytes, asyncio.Event] = {}  # by routing id

    def ask_by_connecting(self, actor: str, path: Path) -> None:
        self._asks[actor] = partial(_be_greeted, path)

    def ask_by_knocking(self, actor: str, path: Path, handle: Handler) -> Handler:
        """Returns what the actor must handle its messages with."""

        def take(sender: bytes, data: bytes) -> None:
            if knock := self._knocks.get(sender):
                knock.set()
            else:
                handle(sender, data)

        self._asks[actor] = partial(self._knock, path)
        return take

    async def find_fault(self, seconds: float) -> str | None:
        """One line that names each part that failed or stayed silent, if any did."""
        parts: dict[str, _Ask] = {"a mover": self._copy_through_movers, "a GPU": self._check_gpus}
        parts |= {f"the {name} actor": partial(self._ask_actor, name) for name in self._supervisor.crashes}
        rest = self._rested - time.monotonic()
        for part, ask in parts.items():
            if part not in self._asked or self._asked[part].done():
                self._asked[part] = asyncio.create_task(self._fault_of(part, ask, rest))
        asked = self._asked.copy()
        await asyncio.wait(asked.values(), timeout=seconds)
        faults = (
            task.result() if task.done() else f"{part} did not answer within {seconds:.3g} s"
            for part, task in asked.items()
        )
        return "; ".join(filter(None, faults)) or None

    def close(self) -> None:
        for task in self._asked.values():
            task.cancel()
        self._driver.shutdown(wait=False, cancel_futures=True)

    async def _fault_of(self, part: str, ask: _Ask, rest: float) -> str | None:
        await asyncio.sleep(max(0, rest))
        self._rested = time.monotonic() + _REST_SECONDS
        try:
            async with asyncio.timeout(_GIVE_UP_SECONDS):
                await ask()
        except TimeoutError:
            return f"{part} did not answer within {_GIVE_UP_SECONDS} s"
        except Exception as error:
            return f"{part} failed its check: {error!r}"
        return None

    async def _ask_actor(self, name: str) -> None:
        await self._supervisor.running(name)
        if ask := self._asks.get(name):
            await ask()

    async def _knock(self, path: Path) -> None:
        path.stat()  # noqa: ASYNC240 (in RAM; and ZMQ would wait in silence for a missing file)
        token = secrets.token_hex(16).encode()
        heard = self._knocks[token] = asyncio.Event()
        try:
            with self._context.socket(zmq.DEALER) as dealer:
                dealer.linger, dealer.routing_id = 0, token
                dealer.connect(f"ipc://{path}")
                dealer.send(b"", zmq.NOBLOCK)
                await heard.wait()
        finally:
            del self._knocks[token]

    async def _check_gpus(self) -> None:
        await asyncio.get_running_loop().run_in_executor(self._driver, check_devices)

    async def _copy_through_movers(self) -> None:
        """Through each of them, since one that is stuck holds its transfer for ever."""
        source, seen = np.frombuffer(secrets.token_bytes(_COPY_BYTES), np.uint8), set()

        def move(others: threading.Barrier) -> None:
            if not np.array_equal(source.copy(), source):
                raise TransferError("a copy differs from its source")
            seen.add(threading.get_ident())
            with suppress(threading.BrokenBarrierError):
                others.wait(_GATHER_SECONDS)

        while True:
            moves = [partial(move, threading.Barrier(self._threads))] * self._threads
            await self._movers.run(iter(moves), _BEFORE_ANY_TRANSFER)
            if len(seen) >= self._threads:
                return
            await asyncio.sleep(10 * _GATHER_SECONDS)


async def _be_greeted(path: Path) -> None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK) as connection:
        connection.connect(str(path))
        await asyncio.get_running_loop().sock_recv(connection, limits.SMALL_MESSAGE_BYTES)


async def watch_loop(lag: Histogram) -> None:
    """The actor that measures how late the loop wakes it."""
    while True:
        due = time.monotonic() + _LAG_TICK_SECONDS
        await asyncio.sleep(_LAG_TICK_SECONDS)
        lag.observe(max(0, time.monotonic() - due))
