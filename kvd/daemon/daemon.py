"""Puts the daemon together, runs it, and takes it apart in a safe order."""

import asyncio
import gc
import os
import resource
import secrets
import signal
import time
from contextlib import AsyncExitStack
from functools import partial
from importlib.metadata import version

import structlog
import uvloop
import zmq

from kvd.daemon import doors, runtime
from kvd.daemon.config import Config
from kvd.daemon.journal import Journal
from kvd.daemon.peering import peer_settings
from kvd.daemon.requests import Requests
from kvd.daemon.sessions import Sessions
from kvd.daemon.storage import open_store
from kvd.daemon.supervisor import Supervisor
from kvd.handoff.receiver import Receiver
from kvd.handoff.sender import Sender
from kvd.memory.caches import Caches
from kvd.memory.movers import Movers
from kvd.memory.source import Source
from kvd.peer.dialler import Dialler
from kvd.peer.listener import Listener
from kvd.peer.settings import PeerSettings
from kvd.protocol import limits
from kvd.protocol.address import Address
from kvd.protocol.errors import DaemonDeadError, TicketError
from kvd.protocol.messages import HEALTHY, VERSION, AreYouReady, Heartbeat, Pulse, Ready
from kvd.protocol.paths import Sockets
from kvd.protocol.status import PeerStatus, Status
from kvd.protocol.ticket import Shard

log = structlog.get_logger()
_HEAD_START_SECONDS = 0.25  # for the store's recovery. A large one goes on while requests are served.
_FLUSH_SECONDS = 20  # at a stop, for saves that have not reached the disk
_STOPPED = "kvd was stopped"


def serve(config: Config) -> None:
    """Run until SIGTERM or SIGINT. Raises DaemonDeadError if the daemon failed instead."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    sockets = Sockets(config.runtime_dir)
    peering = peer_settings(config.peer) if config.peer else None

    async def run() -> str:
        async with AsyncExitStack() as parts:
            parts.enter_context(runtime.own_directory(sockets))
            daemon = Daemon(config, sockets, peering, parts)
            return await daemon.run()

    if (why := uvloop.run(run())) != _STOPPED:
        raise DaemonDeadError(why)


class Daemon:
    def __init__(
        self, config: Config, sockets: Sockets, peering: PeerSettings | None, parts: AsyncExitStack
    ) -> None:
        """What is added to `parts` is closed in the reverse order."""
        self._boot = secrets.token_hex(16)
        self._version = version("kvd-daemon")
        self._started = time.monotonic()
        self._sockets = sockets
        self._address = str(peering.advertise) if peering else None
        self._ending: asyncio.Future[str] = asyncio.get_running_loop().create_future()

        context = zmq.Context()
        context.set(zmq.MAX_SOCKETS, 8 * limits.PEERS)
        parts.callback(context.destroy, linger=0)
        movers = Movers(config.handoff.movers)
        parts.callback(movers.close)
        self._caches = Caches()
        self._sender = Sender(self._boot, self._address, config.handoff.lease, movers)
        self._store = open_store(config.store, movers)
        parts.push_async_callback(self._store.close, _FLUSH_SECONDS)
        receiver = Receiver(self._source_of, config.handoff.lease)
        self._journal = Journal()
        self._requests = Requests(
            self._caches, self._sender, receiver, self._store, self._journal, config.handoff.lease
        )
        self._supervisor = Supervisor(on_fatal=self._end)
        self._supervisor.start("leases", self._sender.end_leases)
        parts.push_async_callback(self._supervisor.stop)

        self._peers: tuple[Listener, Dialler] | None = None
        if peering:
            listener = Listener(context, peering, self._sender)
            self._peers = listener, Dialler(context, peering)
            self._supervisor.start("peer links", listener.answer_links)
            self._supervisor.start("peer lanes", listener.accept_lanes)
        self._open = partial(self._open_doors, context, parts)

    async def run(self) -> str:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._end, _STOPPED)
        recovery = asyncio.create_task(self._recover())
        await asyncio.wait([recovery], timeout=_HEAD_START_SECONDS)
        self._sessions = self._open()
        gc.freeze()  # full collections would otherwise walk every imported module, between two requests
        log.info("serving", runtime_dir=str(self._sockets.directory), peer=self._address, boot=self._boot)
        why = await self._ending
        log.info("stopping", cause=why)
        recovery.cancel()
        await self._supervisor.stop(but="health")  # which tells why, to the last
        for end in self._peers or ():
            end.close()  # first, so that no stalled peer delays the rest
        await self._sessions.close(why)
        return why

    async def _recover(self) -> None:
        try:
            await self._store.recover()
        except Exception as error:
            log.exception("cannot recover the store")
            self._end(f"kvd cannot recover its store: {error}")

    def _open_doors(self, context: zmq.SyncContext, parts: AsyncExitStack) -> Sessions:
        sockets, bind, start = self._sockets, partial(runtime.bind_router, context), self._supervisor.start
        memory = parts.enter_context(runtime.bind_memory_socket(sockets.memory))
        requests, output = (
            bind(sockets.input, largest=limits.MESSAGE_BYTES),
            bind(sockets.output, results=True),
        )
        sessions = Sessions(memory, output, self._boot, self._caches, self._requests)
        start("memory", sessions.accept)
        start("input", partial(requests.serve, partial(doors.take_request, sessions, self._requests)))
        start("output", partial(output.serve, partial(doors.take_subscription, sessions)))
        for name, mailbox in (("health", bind(sockets.health)), ("data", bind(sockets.data))):
            start(name, partial(mailbox.serve, partial(doors.answer_question, mailbox, self._answer)))
        return sessions

    def _end(self, why: str) -> None:
        if not self._ending.done():
            self._ending.set_result(why)

    async def _source_of(self, shard: Shard) -> Source:
        if shard.boot == self._boot:
            return self._sender
        if shard.peer is None or not self._peers:
            raise TicketError(
                "the ticket is from an earlier boot of this daemon, or from another daemon: "
                "to pull between daemons, both need a [peer] table"
            )
        return await self._peers[1].link_to(Address.parse(shard.peer), shard.boot)

    def _answer(self, question: doors.Question) -> Ready | Pulse | Status:
        match question:
            case AreYouReady():
                return Ready(
                    VERSION, self._boot, limits.REQUESTS_PER_CLIENT, limits.BLOCKS_PER_REQUEST, tracing=False
                )
            case Heartbeat():
                return Pulse(self._ending.result() if self._ending.done() else HEALTHY)
        return self._status()

    def _status(self) -> Status:
        peer = None
        if self._peers and self._address:
            listener, dialler = self._peers
            peer = PeerStatus(self._address, dialler.linked(), len(listener.lanes))
        sessions = self._sessions.by_token.values()
        return Status(
            version=self._version,
            boot=self._boot,
            pid=os.getpid(),
            uptime=round(time.monotonic() - self._started, 3),
            clients=len(sessions),
            caches=self._caches.status(),
            offers=len(self._sender.offered),
            claims=len(self._sender.claims),
            requests=sum(session.requests for session in sessions),
            operations=self._journal.counters,
            store=self._store.status(),
            peer=peer,
        )
