"""Puts the daemon together, runs it, and takes it apart in a safe order."""

import asyncio
import faulthandler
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

from kvd.daemon import doors, runtime, systemd
from kvd.daemon.clustering import open_directory
from kvd.daemon.config import Config
from kvd.daemon.health import Health, watch_loop
from kvd.daemon.journal import Journal
from kvd.daemon.peering import peer_settings
from kvd.daemon.profiler import Profiler
from kvd.daemon.requests import Requests
from kvd.daemon.sessions import Sessions
from kvd.daemon.sharing import Sharing
from kvd.daemon.storage import open_store
from kvd.daemon.supervisor import Supervisor
from kvd.daemon.tracing import span_exporter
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
from kvd.protocol.inspection import Explain, StartProfile, StopProfile
from kvd.protocol.messages import HEALTHY, VERSION, AreYouReady, Heartbeat, Pulse, Ready
from kvd.protocol.paths import Sockets
from kvd.protocol.status import Histogram, Status
from kvd.protocol.ticket import Meeting, Shard

log = structlog.get_logger()
_HEAD_START_SECONDS = 0.25  # for the store's recovery. A large one goes on while requests are served.
_FLUSH_SECONDS = 20  # at a stop, for saves that have not reached the disk
_CLOSE_SECONDS = 10  # for the rest of a stop
_DRAIN_TICK_SECONDS = 0.05
_STOPPED = "kvd was stopped"
_DRAINING = "kvd is stopping, and takes no new transfers"


def serve(config: Config) -> None:
    """Run until SIGTERM or SIGINT. Raises DaemonDeadError if the daemon failed instead."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    faulthandler.enable()  # systemd's watchdog kills with SIGABRT: say where each thread was stuck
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
        self._config = config
        self._sockets = sockets
        self._address = str(peering.advertise) if peering else None
        self._ending: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._draining: asyncio.Task[None] | None = None
        self._opened = asyncio.Event()
        self._loop_lag = Histogram()

        context = zmq.Context()
        context.set(zmq.MAX_SOCKETS, 8 * limits.PEERS)
        parts.callback(context.destroy, linger=0)
        movers = self._movers = Movers(config.handoff.movers)
        parts.callback(movers.close)
        self._caches = Caches()
        self._store = open_store(config.store, config.quotas, movers)
        parts.push_async_callback(self._store.close, _FLUSH_SECONDS)
        lease, park_after = config.handoff.lease, config.handoff.park_after
        self._sender = Sender(self._boot, self._address, lease, movers, self._store, park_after)
        receiver = Receiver(self._source_of, lease)
        self._journal = Journal()
        if config.tracing:
            self._journal.observers.append(parts.enter_context(span_exporter(config.tracing.endpoint)))
        self._profiler = Profiler(self._journal)
        parts.callback(self._profiler.close)
        self._requests = Requests(self._caches, self._sender, receiver, self._store, self._journal, lease)
        self._supervisor = Supervisor(on_fatal=self._end)
        self._supervisor.start("leases", self._sender.end_leases)
        self._supervisor.start("loop lag", partial(watch_loop, self._loop_lag))
        parts.push_async_callback(self._supervisor.stop)
        self._health = Health(context, self._supervisor, movers, config.handoff.movers)
        parts.callback(self._health.close)

        self._peers: tuple[Listener, Dialler] | None = None
        if peering:
            listener = Listener(context, peering, self._sender)
            self._peers = listener, Dialler(context, peering)
            self._supervisor.start("peer links", listener.answer_links)
            self._supervisor.start("peer lanes", listener.accept_lanes)
            self._supervisor.start("key file", listener.watch_keys)
            self._supervisor.start("key rotation", self._peers[1].follow_keys)
        self._directory = config.cluster and open_directory(config.cluster, self._address, self._boot)
        self._sharing: Sharing | None = None
        if config.cluster and self._directory and self._peers:
            parts.push_async_callback(self._directory.close)
            self._supervisor.start("directory", partial(self._directory.publish, self._store))
            (listener, dialler), patience = self._peers, config.cluster.peer_patience
            listener.lender = self._sharing = Sharing(
                self._store.exchange, self._directory, dialler, self._sender, receiver, patience
            )
            parts.push_async_callback(self._sharing.close)
            self._store.share_with(self._sharing, sockets.directory)
        self._open = partial(self._open_doors, context, parts)

    async def run(self) -> str:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stop)
        recovery = asyncio.create_task(self._recover())
        await asyncio.wait([recovery], timeout=_HEAD_START_SECONDS)
        self._sessions = self._open()
        self._opened.set()
        gc.freeze()  # full collections would otherwise walk every imported module, between two requests
        log.info("serving", runtime_dir=str(self._sockets.directory), peer=self._address, boot=self._boot)
        await systemd.announce_ready()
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
        if self._config.http:
            from kvd.daemon.web import Web  # its libraries would slow every start

            web = Web(self._config.http.listen, self._find_fault, self._status)
            parts.callback(web.close)
            start("http", web.accept)
        memory = parts.enter_context(runtime.bind_memory_socket(sockets.memory))
        requests, output = (
            bind(sockets.input, largest=limits.MESSAGE_BYTES),
            bind(sockets.output, results=True),
        )
        health, data = bind(sockets.health), bind(sockets.data)
        sessions = Sessions(memory, output, self._boot, self._address, self._caches, self._requests)
        self._input = doors.Input(sessions, self._requests, self._journal)
        start("memory", sessions.accept)
        self._health.ask_by_connecting("memory", sockets.memory)
        for name, path, mailbox, handle in (
            ("input", sockets.input, requests, self._input.take),
            ("output", sockets.output, output, partial(doors.take_subscription, sessions)),
            ("health", sockets.health, health, doors.Questions(health, self._answer).take),
            ("data", sockets.data, data, doors.Questions(data, self._answer).take),
        ):
            start(name, partial(mailbox.serve, self._health.ask_by_knocking(name, path, handle)))
        if period := systemd.watchdog_period():
            start("watchdog", partial(systemd.feed_watchdog, period, self._health.find_fault))
        return sessions

    def _stop(self) -> None:
        """A second signal does not wait for the transfers."""
        if self._draining:
            self._end(_STOPPED)
        else:
            self._draining = asyncio.create_task(self._drain(self._config.service.drain))
            self._draining.add_done_callback(lambda _: self._end(_STOPPED))

    async def _drain(self, seconds: float) -> None:
        """Offers that nobody is reading are not waited for: their receivers may never come."""
        await self._opened.wait()
        self._input.refusal = DaemonDeadError(_DRAINING)
        deadline = time.monotonic() + seconds
        await systemd.announce_stopping(seconds + _FLUSH_SECONDS + _CLOSE_SECONDS)
        log.info("draining", transfers=self._moving(), seconds=seconds)
        while time.monotonic() < deadline:
            was_idle = not self._moving()
            await asyncio.sleep(_DRAIN_TICK_SECONDS)  # also lets the last results leave before the goodbyes
            if was_idle and not self._moving():
                return
        if abandoned := self._moving():
            log.warning("the time to drain is up", abandoned=abandoned)

    def _moving(self) -> int:
        return self._journal.moving + len(self._sender.claims)

    def _end(self, why: str) -> None:
        if not self._ending.done():
            self._ending.set_result(why)

    async def _source_of(self, shard: Shard | Meeting) -> Source:
        if shard.boot == self._boot or (shard.boot is None and shard.peer in (None, self._address)):
            return self._sender
        if shard.peer is None or not self._peers:
            raise TicketError(
                "the ticket is from an earlier boot of this daemon, or from another daemon: "
                "to pull between daemons, both need a [peer] table"
            )
        return await self._peers[1].link_to(Address.parse(shard.peer), shard.boot)

    def _answer(self, question: doors.Question) -> object:
        match question:
            case Heartbeat(probe=float(seconds)):
                return self._probe(seconds)
            case Heartbeat():  # healthy while draining, since clients must go on waiting for their results
                return Pulse(self._ending.result() if self._ending.done() else HEALTHY)
            case AreYouReady():
                tracing = self._config.tracing is not None
                return Ready(
                    VERSION, self._boot, limits.REQUESTS_PER_CLIENT, limits.BLOCKS_PER_REQUEST, tracing
                )
            case Explain():
                return self._journal.story(question.part)
            case StartProfile():
                return self._profiler.start()
            case StopProfile():
                return self._profiler.stop()
        return self._status()

    async def _probe(self, seconds: float) -> Pulse:
        return Pulse(await self._find_fault(seconds) or HEALTHY)

    async def _find_fault(self, seconds: float) -> str | None:
        if self._ending.done():
            return self._ending.result()
        return _DRAINING if self._draining else await self._health.find_fault(seconds)

    def _status(self) -> Status:
        peer = None
        if self._peers and self._address:
            listener, dialler = self._peers
            peer = listener.status(dialler.linked())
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
            latencies=self._journal.latencies,
            loop_lag=self._loop_lag,
            mover_queue=self._movers.depth,
            crashes=self._supervisor.crashes,
            draining=self._draining is not None,
            profiling=self._profiler.running,
            directory=self._directory.status if self._directory else None,
            sharing=self._sharing.status() if self._sharing else None,
        )
