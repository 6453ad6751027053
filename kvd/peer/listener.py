"""The end of peering that is dialled: answers control links, and serves lanes."""

import asyncio
import hmac
import socket
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Protocol

import structlog
import zmq
from zmq.auth.thread import ThreadAuthenticator

from kvd.memory.plan import End
from kvd.memory.source import Source
from kvd.peer import wire
from kvd.peer.lanes import Lane, serve_slices
from kvd.peer.messages import (
    UNANSWERED,
    AwaitProgress,
    CallOff,
    ClaimOffer,
    Collect,
    Decline,
    Finish,
    Hello,
    PeerRequest,
    Post,
    PushRequest,
    Renew,
    Reply,
)
from kvd.peer.settings import PeerSettings
from kvd.protocol import limits
from kvd.protocol.address import Address
from kvd.protocol.claims import Claim, Grant, Read
from kvd.protocol.codec import Decoder, encode, id_of
from kvd.protocol.errors import CapacityError, ConfigError, Failure, HandshakeError, KvdError, TicketError
from kvd.protocol.mailbox import Mailbox
from kvd.protocol.messages import VERSION, require_same_version

log = structlog.get_logger()
_decode_request = Decoder[PeerRequest](PeerRequest)
_MOST_HANDSHAKES = 256
_LONGEST_WAIT_SECONDS = 10


class LocalOffers(Source, Protocol):
    boot: str

    def grant(self, claim: Claim) -> Grant: ...

    def extend(self, secret: str, token: str | None) -> float: ...

    def reading(self, read: Read) -> AbstractContextManager[End]: ...


class Listener:
    def __init__(self, context: zmq.SyncContext, settings: PeerSettings, offers: LocalOffers) -> None:
        self._settings = settings
        self._offers = offers
        self._handshakes: dict[asyncio.Task[None], None] = {}  # the oldest first
        self._waits: set[asyncio.Task[None]] = set()
        self.lanes: set[Lane] = set()
        with ExitStack() as opened:
            authenticator = ThreadAuthenticator(context)
            authenticator.configure_curve_callback(credentials_provider=self)
            authenticator.start()
            opened.callback(authenticator.stop)
            router = opened.enter_context(settings.control_socket(context, zmq.ROUTER, settings.listen))
            self._lane_port = opened.enter_context(_bind(router, settings.listen))
            self._control = Mailbox(router)
            self._opened = opened.pop_all()

    def callback(self, _domain: str, client_key: bytes) -> bool:
        """Asked by pyzmq's authenticator whether a client may connect."""
        return hmac.compare_digest(client_key, self._settings.key.curve_public)

    async def answer_links(self) -> None:
        await self._control.serve(self._take_request)

    async def accept_lanes(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            connection, origin = await loop.sock_accept(self._lane_port)
            if len(self._handshakes) >= _MOST_HANDSHAKES:
                oldest = next(iter(self._handshakes))  # so that silent strangers cannot keep peers out
                del self._handshakes[oldest]
                oldest.cancel()
            handshake = asyncio.create_task(self._admit(connection, origin[0]))
            self._handshakes[handshake] = None
            handshake.add_done_callback(lambda task: self._handshakes.pop(task, None))

    def close(self) -> None:
        self._opened.close()
        for task in (*self._handshakes, *self._waits):
            task.cancel()
        for lane in self.lanes:
            lane.cut()
            lane.join()

    def _take_request(self, peer: bytes, data: bytes) -> None:
        try:
            request = _decode_request(data)
            if not isinstance(request, PushRequest):
                self._reply(peer, self._answer(request))
            elif len(self._waits) < limits.MEETINGS:
                self._waits.add(task := asyncio.create_task(self._answer_later(peer, request)))
                task.add_done_callback(self._waits.discard)
            else:
                raise CapacityError(f"{limits.MEETINGS:,} requests of peers are waiting already")
        except KvdError as error:
            self._reply(peer, Reply(id_of(data) or UNANSWERED, failure=Failure.of(error)))

    def _reply(self, peer: bytes, reply: Reply) -> None:
        if reply.id != UNANSWERED:
            self._control.send(encode(reply), to=peer)

    async def _answer_later(self, peer: bytes, request: PushRequest) -> None:
        offers, reply = self._offers, partial(Reply, request.id)
        try:
            match request:
                case AwaitProgress(_, token, seen, seconds):
                    answer = reply(progress=await offers.progress(token, seen, _bounded(seconds)))
                case Post(_, transfer_id, ticket, seat):
                    await offers.post(transfer_id, ticket, seat)
                    answer = reply()
                case Collect(_, transfer_id, seconds):
                    answer = reply(ticket=await offers.collect(transfer_id, _bounded(seconds)))
                case CallOff(_, transfer_id, reason):
                    answer = reply(ticket=await offers.call_off(transfer_id, reason))
        except KvdError as error:
            answer = reply(failure=Failure.of(error))
        self._reply(peer, answer)

    def _answer(self, request: PeerRequest) -> Reply:
        match request:
            case Hello():
                require_same_version(sender=VERSION, receiver=request.version)
                if request.boot not in ("", self._offers.boot):
                    raise TicketError(
                        f"the ticket is from an earlier boot of the daemon at {self._settings.advertise}"
                    )
                return Reply(request.id, boot=self._offers.boot)
            case ClaimOffer():
                return Reply(request.id, grant=self._offers.grant(request.claim))
            case Renew():
                return Reply(request.id, lease=self._offers.extend(request.secret, request.token))
            case Finish():
                self._offers.finish(request.token, request.pulled)
            case Decline():
                self._offers.decline(request.secret, request.reason)
        return Reply(request.id)

    async def _admit(self, connection: socket.socket, origin: str) -> None:
        with ExitStack() as refusal:
            refusal.callback(connection.close)
            try:
                async with asyncio.timeout(self._settings.timeout):
                    await wire.authenticate(connection, self._settings.key, self._offers.boot, dialling=False)
                if len(self.lanes) >= limits.INBOUND_LANES:
                    raise HandshakeError(f"{limits.INBOUND_LANES} lanes are open already")
                wire.hand_to_thread(connection, self._settings.timeout, dialling=False)
            except (OSError, HandshakeError) as error:
                log.warning("lane refused", origin=origin, cause=repr(error))
                return
            refusal.pop_all()
        work = partial(serve_slices, self._offers.reading)
        self.lanes.add(Lane(connection, work, on_end=lambda lane, _: self.lanes.discard(lane)))


def _bounded(seconds: float) -> float:
    return max(0, min(_LONGEST_WAIT_SECONDS, seconds))


def _bind(router: zmq.SyncSocket, listen: Address) -> socket.socket:
    address = listen
    try:
        router.bind(f"tcp://{listen}")
        address = listen.lanes
        family = socket.AF_INET6 if listen.is_ipv6 else socket.AF_INET
        port = socket.create_server(address, family=family, dualstack_ipv6=listen.host == "::")
    except (OSError, zmq.ZMQError) as error:
        raise ConfigError(
            f"cannot listen on {address}: {error.strerror}; peer.listen needs its port and the next"
        ) from None
    port.setblocking(False)
    return port
