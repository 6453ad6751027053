"""The listener's second port: lets in the lanes that have a pass, and serves them."""

import asyncio
import secrets
import socket
from contextlib import ExitStack
from functools import partial

import structlog

from kvd.peer import opening
from kvd.peer.keys import ClusterKey
from kvd.peer.lanes import Lane, Reading, serve_slices
from kvd.peer.messages import PASSWORD_BYTES, LanePass
from kvd.peer.seals import KEY_BYTES, seal_for
from kvd.peer.settings import PeerSettings
from kvd.peer.wire import Wire
from kvd.protocol import limits
from kvd.protocol.errors import CapacityError, HandshakeError

log = structlog.get_logger()
_MOST_HANDSHAKES = 256


class LanePort:
    def __init__(
        self, port: socket.socket, settings: PeerSettings, reading: Reading, curve_server: bytes
    ) -> None:
        self._port = port
        self._settings = settings
        self._reading = reading
        self._curve_server = curve_server
        self._handshakes: dict[asyncio.Task[None], None] = {}  # the oldest first
        self._passes: dict[bytes, tuple[LanePass, str]] = {}  # by password, with a cluster key's name
        self.lanes: dict[Lane, str] = {}  # each with the name of its link's cluster key

    def issue_pass(self, key: ClusterKey) -> LanePass:
        if len(self.lanes) + len(self._passes) >= limits.INBOUND_LANES:
            raise CapacityError(f"{limits.INBOUND_LANES} lanes are open already")
        random = secrets.token_bytes
        keys = (random(KEY_BYTES), random(KEY_BYTES)) if self._settings.terms.encrypt else (None, None)
        issued = LanePass(random(PASSWORD_BYTES), random(PASSWORD_BYTES), keys)
        self._passes[issued.password] = issued, key.name
        asyncio.get_running_loop().call_later(self._settings.timeout, self._passes.pop, issued.password, None)
        return issued

    async def accept(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            connection, origin = await loop.sock_accept(self._port)
            if len(self._handshakes) >= _MOST_HANDSHAKES:
                oldest = next(iter(self._handshakes))  # so that silent strangers cannot keep peers out
                del self._handshakes[oldest]
                oldest.cancel()
            handshake = asyncio.create_task(self._admit(connection, origin[0]))
            self._handshakes[handshake] = None
            handshake.add_done_callback(lambda task: self._handshakes.pop(task, None))

    def cut_retired(self) -> None:
        for lane, key_name in self.lanes.items():
            if key_name not in self._settings.keys.by_name:
                lane.cut()

    def close(self) -> None:
        for task in self._handshakes:
            task.cancel()
        for lane in self.lanes:
            lane.cut()
            lane.join()

    async def _admit(self, connection: socket.socket, origin: str) -> None:
        settings, send = self._settings, partial(asyncio.get_running_loop().sock_sendall, connection)
        with ExitStack() as no_lane:
            no_lane.callback(connection.close)
            try:
                async with asyncio.timeout(settings.timeout):
                    verb, word = opening.OPENING.unpack(
                        await opening.receive(connection, opening.OPENING.size)
                    )
                    if verb == opening.ASK:
                        await send(opening.answer(word, settings.keys, self._curve_server))
                        return
                    if verb != opening.ENTER or word not in self._passes:
                        raise HandshakeError("it has no pass")
                    lane_pass, key_name = self._passes.pop(word)
                    await send(lane_pass.response)
                if key_name not in settings.keys.by_name:
                    raise HandshakeError(f"the cluster key {key_name} has been retired")
                opening.hand_to_thread(connection, settings.timeout, dialling=False)
            except (OSError, HandshakeError) as error:
                log.warning("lane refused", origin=origin, cause=repr(error))
                return
            no_lane.pop_all()
        wire = Wire(connection, *map(seal_for, reversed(lane_pass.keys)))
        self.lanes[Lane(wire, settings, partial(serve_slices, self._reading), self._ended)] = key_name

    def _ended(self, lane: Lane, _: Exception | None) -> None:
        del self.lanes[lane]
