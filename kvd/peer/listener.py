"""The end of peering that is dialled: answers control links, and gives out passes for lanes."""

import asyncio
import socket
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, Protocol

import structlog
import zmq
from zmq.auth.thread import ThreadAuthenticator

from kvd.memory.plan import End
from kvd.memory.source import Source
from kvd.peer.keys import REREAD_SECONDS, ClusterKey
from kvd.peer.lane_port import LanePort
from kvd.peer.messages import (
    RECORD_FORMAT,
    UNANSWERED,
    AwaitProgress,
    Borrow,
    CallOff,
    ClaimOffer,
    Collect,
    Decline,
    Finish,
    Hello,
    OpenLane,
    PeerRequest,
    Post,
    Renew,
    Reply,
    SlowRequest,
    require_same_records,
)
from kvd.peer.settings import PeerSettings, prepare_control
from kvd.protocol import limits
from kvd.protocol.address import Address
from kvd.protocol.claims import Claim, Grant, Read
from kvd.protocol.codec import Decoder, encode, id_of
from kvd.protocol.errors import CapacityError, ConfigError, Failure, HandshakeError, KvdError, TicketError
from kvd.protocol.loans import Loan
from kvd.protocol.mailbox import Mailbox
from kvd.protocol.messages import VERSION, require_same_version
from kvd.protocol.status import PeerStatus

log = structlog.get_logger()
_decode_request = Decoder[PeerRequest](PeerRequest)
_LONGEST_WAIT_SECONDS = 10


class LocalOffers(Source, Protocol):
    boot: str

    def grant(self, claim: Claim) -> Grant: ...

    def extend(self, secret: str, token: str | None) -> float: ...

    def reading(self, read: Read) -> AbstractContextManager[End]: ...


class Lender(Protocol):
    async def lend(self, identity: str, keys: list[bytes], seconds: float) -> Loan | None: ...


class _Router(zmq.Socket[bytes]):
    """Notes whose message it read last, so that a retired key ends the links that are open too."""

    sender = b""  # the public CURVE key

    def recv(self, *_: Any, **__: Any) -> Any:
        frame = super().recv(copy=False)
        if not frame.more:
            self.sender = str(frame.get("User-Id")).encode()
        return frame.bytes


class Listener:
    def __init__(self, context: zmq.SyncContext, settings: PeerSettings, offers: LocalOffers) -> None:
        self._settings = settings
        self._offers = offers
        self.lender: Lender | None = None  # None: the store is not shared
        self._waits: set[asyncio.Task[None]] = set()
        with ExitStack() as opened:
            authenticator = ThreadAuthenticator(context)
            authenticator.configure_curve_callback(credentials_provider=self)
            authenticator.start()
            opened.callback(authenticator.stop)
            router = self._router = opened.enter_context(_Router(context, zmq.ROUTER))
            prepare_control(router, settings.listen, settings.keys.newest)
            router.curve_server = True
            port = opened.enter_context(_bind(router, settings.listen))
            self._lane_port = LanePort(port, settings, offers.reading, settings.keys.newest.curve_public)
            self._control = Mailbox(router)
            self._opened = opened.pop_all()

    def callback(self, _domain: str, client_key: bytes) -> bool:
        """Asked by pyzmq's authenticator whether a client may connect."""
        return self._settings.keys.with_public(client_key) is not None

    async def answer_links(self) -> None:
        await self._control.serve(self._take_request)

    async def accept_lanes(self) -> None:
        await self._lane_port.accept()

    async def watch_keys(self) -> None:
        """The actor that reads the key file again. Polling sees a file that is swapped behind a link too."""
        keys, complaint = self._settings.keys, ""
        while True:
            await asyncio.sleep(REREAD_SECONDS)
            try:
                if await asyncio.to_thread(keys.reread):
                    log.info("the cluster keys have changed", names=list(keys.by_name))
                    self._lane_port.cut_retired()
                complaint = ""
            except ConfigError as error:
                if complaint != str(error):
                    log.warning("keeping the cluster keys", cause=(complaint := str(error)))

    def status(self, links: list[str]) -> PeerStatus:
        settings, lanes = self._settings, self._lane_port.lanes
        return PeerStatus(
            address=str(settings.advertise),
            links=links,
            inbound_lanes=len(lanes),
            transport=settings.terms.transport,
            encrypted=settings.terms.encrypt,
            keys=list(settings.keys.by_name),
            keys_in_use=sorted(set(lanes.values())),
        )

    def close(self) -> None:
        self._opened.close()
        for task in self._waits:
            task.cancel()
        self._lane_port.close()

    def _take_request(self, peer: bytes, data: bytes) -> None:
        try:
            if not (key := self._settings.keys.with_public(self._router.sender)):
                raise HandshakeError(f"{self._settings.advertise} has retired the cluster key of this link")
            request = _decode_request(data)
            if not isinstance(request, SlowRequest):
                self._reply(peer, self._answer(request, key))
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

    async def _answer_later(self, peer: bytes, request: SlowRequest) -> None:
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
                case Borrow(_, identity, keys, seconds):
                    loan = await self.lender.lend(identity, keys, _bounded(seconds)) if self.lender else None
                    answer = reply(loan=loan)
        except KvdError as error:
            answer = reply(failure=Failure.of(error))
        self._reply(peer, answer)

    def _answer(self, request: PeerRequest, key: ClusterKey) -> Reply:
        match request:
            case Hello():
                require_same_version(sender=VERSION, receiver=request.version)
                self._settings.terms.require_of(request.terms)
                require_same_records(sender=RECORD_FORMAT, receiver=request.record_format)
                if request.boot not in ("", self._offers.boot):
                    raise TicketError(
                        f"the ticket is from an earlier boot of the daemon at {self._settings.advertise}"
                    )
                proof = key.prove(request.challenge)
                return Reply(request.id, boot=self._offers.boot, proof=proof, record_format=RECORD_FORMAT)
            case OpenLane():
                return Reply(request.id, lane_pass=self._lane_port.issue_pass(key))
            case ClaimOffer():
                return Reply(request.id, grant=self._offers.grant(request.claim))
            case Renew():
                return Reply(request.id, lease=self._offers.extend(request.secret, request.token))
            case Finish():
                self._offers.finish(request.token, request.pulled)
            case Decline():
                self._offers.decline(request.secret, request.reason)
        return Reply(request.id)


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
