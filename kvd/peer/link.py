"""One daemon's connection to one boot of another: the `Source` of remote pulls.

A link lives and dies whole. When its control socket or any lane fails, all that is under way on it fails,
and the next pull dials afresh.
"""

import asyncio
import hmac
import itertools
import math
import secrets
import time
from collections.abc import Callable
from functools import partial

import zmq
from zmq.utils.monitor import parse_monitor_message

from kvd.memory.queue import SliceQueue
from kvd.memory.source import Part, reads
from kvd.peer import opening
from kvd.peer.lanes import Lane, Slice, fetch_slices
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
    require_same_records,
)
from kvd.peer.seals import seal_for
from kvd.peer.settings import PeerSettings, prepare_control
from kvd.peer.wire import Wire
from kvd.protocol.address import Address
from kvd.protocol.claims import Claim, Grant, Progress
from kvd.protocol.codec import Decoder, encode
from kvd.protocol.errors import Failure, HandshakeError, InvalidRequestError, KvdError, TransferError
from kvd.protocol.loans import Loan
from kvd.protocol.mailbox import Mailbox
from kvd.protocol.messages import VERSION
from kvd.protocol.spec import Seat
from kvd.protocol.ticket import Ticket

_decode_reply = Decoder[Reply](Reply)
_UNREACHABLE = zmq.EVENT_CLOSED | zmq.EVENT_CONNECT_RETRIED
_REFUSED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)


class Link:
    def __init__(
        self,
        context: zmq.SyncContext,
        settings: PeerSettings,
        address: Address,
        introduction: opening.Introduction,
    ) -> None:
        self.address = address
        self.key = introduction.key
        self.last_used = time.monotonic()
        self.boot = ""  # known once it is open
        self.names: set[Address] = set()  # for it, that tickets have used and peer.allow has let pass
        self.failure: KvdError | None = None
        self._settings = settings
        self._ids = itertools.count(UNANSWERED + 1)
        self._waiting: dict[int, asyncio.Future[Reply | None]] = {}
        self._claims: set[str] = set()
        self._queue: SliceQueue[Slice] = SliceQueue()
        self._lanes: list[Lane] = []
        dealer = context.socket(zmq.DEALER)
        prepare_control(dealer, address, self.key)
        dealer.curve_serverkey = introduction.curve_server
        self._monitor = Mailbox(dealer.get_monitor_socket(_UNREACHABLE | _REFUSED | zmq.EVENT_DISCONNECTED))
        self._stop_monitor = dealer.disable_monitor
        dealer.connect(f"tcp://{address}")
        self._control = Mailbox(dealer)
        self._tasks = [
            asyncio.create_task(self._control.serve(self._take_reply)),
            asyncio.create_task(self._monitor.serve(self._take_event)),
        ]

    @property
    def idle(self) -> bool:
        return not self._waiting and not self._claims

    async def open(self, boot: str | None) -> None:
        settings = self._settings
        try:
            await self._greet(boot or "")
            async with asyncio.timeout(settings.timeout):
                for _ in range(min(settings.lanes, settings.transport.most_lanes)):
                    await self._open_lane()
        except KvdError as error:
            self.close(error)
        except OSError as error:
            self.close(TransferError(f"cannot open a lane to {self.address.lanes}: {error!r}"))
        except asyncio.CancelledError:
            self.close(TransferError(f"dialling {self.address} was given up"))
            raise
        if self.failure:
            self._cut_lanes()  # those opened after the failure
            raise self.failure

    def close(self, error: KvdError) -> None:
        if self.failure:
            return
        self.failure = error
        self._queue.close(error)
        self._cut_lanes()
        for task in self._tasks:
            task.cancel()
        for reply in self._waiting.values():
            if not reply.done():
                reply.set_result(None)
        self._stop_monitor()
        self._monitor.close()
        self._control.close()

    def join(self) -> None:
        for lane in self._lanes:
            lane.join()

    async def claim(self, claim: Claim) -> Grant:
        self._claims.add(claim.token)
        if not (grant := (await self._ask(lambda id: ClaimOffer(id, claim))).grant):
            raise TransferError(f"the peer at {self.address} neither granted nor refused a claim")
        return grant

    async def fetch(self, parts: list[Part], priority: int) -> None:
        share = sum(part.target.nbytes for part in parts) // (2 * len(self._lanes))
        least, most = self._settings.transport.slice_bytes
        await self._queue.run(reads(parts, min(max(share, least), most)), priority)

    def finish(self, token: str, pulled: bool) -> None:
        self._claims.discard(token)
        self._send(Finish(UNANSWERED, token, pulled))

    async def renew(self, secret: str, token: str | None) -> float:
        return (await self._ask(lambda id: Renew(id, secret, token))).lease

    def decline(self, secret: str, reason: Failure | None) -> None:
        self._send(Decline(UNANSWERED, secret, reason))

    async def progress(self, token: str, seen: list[Progress], seconds: float) -> list[Progress]:
        return (await self._ask(lambda id: AwaitProgress(id, token, seen, self._briefly(seconds)))).progress

    async def post(self, transfer_id: str, ticket: Ticket, seat: Seat) -> None:
        await self._ask(lambda id: Post(id, transfer_id, ticket, seat))

    async def collect(self, transfer_id: str, seconds: float) -> Ticket | None:
        return (await self._ask(lambda id: Collect(id, transfer_id, self._briefly(seconds)))).ticket

    async def call_off(self, transfer_id: str, reason: Failure) -> Ticket | None:
        return (await self._ask(lambda id: CallOff(id, transfer_id, reason))).ticket

    async def borrow(self, identity: str, keys: list[bytes]) -> Loan | None:
        return (await self._ask(lambda id: Borrow(id, identity, keys, self._briefly(math.inf)))).loan

    def _briefly(self, seconds: float) -> float:
        """A peer that waits any longer to answer could not be told from a dead one."""
        return min(seconds, self._settings.timeout / 4)

    def _send(self, request: PeerRequest) -> None:
        self.last_used = time.monotonic()
        if not self.failure:
            self._control.send(encode(request))

    async def _ask(self, request: Callable[[int], PeerRequest]) -> Reply:
        id, timeout = next(self._ids), self._settings.timeout
        reply = None
        self._waiting[id] = asyncio.get_running_loop().create_future()
        try:
            self._send(request(id))
            if not self.failure:
                async with asyncio.timeout(timeout):
                    reply = await self._waiting[id]
        except TimeoutError:
            self.close(TransferError(f"the peer at {self.address} did not answer within {timeout:g} s"))
        finally:
            del self._waiting[id]
        if reply is None:
            assert self.failure
            raise self.failure
        if reply.failure:
            raise reply.failure.error()
        return reply

    def _take_reply(self, _: bytes, data: bytes) -> None:
        try:
            reply = _decode_reply(data)
        except InvalidRequestError as error:
            self.close(TransferError(f"the peer at {self.address} sent a {error}"))
            return
        if (waiter := self._waiting.get(reply.id)) and not waiter.done():
            waiter.set_result(reply)

    def _take_event(self, what: bytes, where: bytes) -> None:
        """ZMQ would redial in silence, and leave requests to their time-out."""
        event = parse_monitor_message([what, where])["event"]
        if event & _REFUSED:
            self.close(HandshakeError(f"{self.address} is not a kvd with this cluster key"))
        elif event & _UNREACHABLE:
            self.close(TransferError(f"cannot connect to the peer at {self.address}"))
        else:
            self.close(TransferError(f"the peer at {self.address} closed the connection"))

    async def _greet(self, boot: str) -> None:
        terms, challenge = self._settings.terms, secrets.token_bytes(32)
        greeting = await self._ask(lambda id: Hello(id, VERSION, boot, terms, challenge, RECORD_FORMAT))
        if not hmac.compare_digest(greeting.proof, self.key.prove(challenge)):
            raise HandshakeError(f"{self.address} is not a kvd with this cluster key")
        require_same_records(sender=greeting.record_format, receiver=RECORD_FORMAT)
        self.boot = boot or greeting.boot

    async def _open_lane(self) -> None:
        lane_pass = (await self._ask(OpenLane)).lane_pass
        if not lane_pass or self._settings.terms.encrypt != all(lane_pass.keys):
            raise HandshakeError(f"{self.address} gave a lane other than peer.encrypt asks for")
        connection = await opening.enter(self.address, lane_pass, self._settings.timeout)
        wire = Wire(connection, *map(seal_for, lane_pass.keys))
        work = partial(fetch_slices, self._queue, str(self.address))
        self._lanes.append(Lane(wire, self._settings, work, self._lane_ended))

    def _lane_ended(self, _: Lane, error: Exception | None) -> None:
        if isinstance(error, KvdError):
            self.close(error)
        elif error:
            self.close(TransferError(f"a lane to {self.address} failed: {error}"))

    def _cut_lanes(self) -> None:
        for lane in self._lanes:
            lane.cut()
