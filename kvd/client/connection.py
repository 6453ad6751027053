"""A client's sockets to one boot of the daemon."""

import os
import socket
from contextlib import ExitStack, closing, suppress

import zmq

from kvd.client.calls import Call
from kvd.client.probe import ask
from kvd.client.process import PeerProcess
from kvd.protocol import limits
from kvd.protocol.codec import Decoder, encode
from kvd.protocol.errors import DaemonDeadError
from kvd.protocol.messages import (
    HEALTHY,
    VERSION,
    Amendment,
    AreYouReady,
    Goodbye,
    Heartbeat,
    MemoryRequest,
    Pulse,
    Ready,
    Result,
    Subscribe,
    Welcome,
    require_same_version,
)
from kvd.protocol.paths import Sockets

_HANDSHAKE_SECONDS = 2.0
_decode_greeting = Decoder[Welcome | Goodbye](Welcome | Goodbye)
_decode_from_memory = Decoder[Result | Goodbye](Result | Goodbye)
_decode_pulse = Decoder[Pulse](Pulse)
_decode_results = Decoder[list[Result]](list[Result])


class Connection:
    """Any thread may send, one at a time. Only one thread may receive."""

    def __init__(self, context: zmq.SyncContext, sockets: Sockets) -> None:
        ready = ask(sockets.data, AreYouReady(), Ready, _HANDSHAKE_SECONDS)
        require_same_version(daemon=ready.version, client=VERSION)
        self.max_requests = ready.max_requests
        self.cut_off = False  # the daemon went without a goodbye
        self._last_words = "kvd's process has ended"
        with ExitStack() as opened:
            self.memory = opened.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            self.welcome = be_welcomed(self.memory, sockets, ready.boot)
            self.daemon = opened.enter_context(closing(PeerProcess(self.memory)))
            token = self.welcome.token
            self.input, self.output, self.health = dealers = [
                opened.enter_context(context.socket(zmq.DEALER)) for _ in range(3)
            ]
            for dealer, path in zip(dealers, (sockets.input, sockets.output, sockets.health), strict=True):
                # No marks: the limit on unfinished requests bounds the queues, and a send never waits.
                dealer.linger, dealer.sndhwm, dealer.rcvhwm, dealer.routing_id = 0, 0, 0, token
                dealer.connect(f"ipc://{path}")
            self.output.send(encode(Subscribe()))
            if not self.output.poll(int(_HANDSHAKE_SECONDS * 1000)):
                raise DaemonDeadError(f"kvd in {sockets.directory} stopped answering while attaching")
            self.close = opened.pop_all().close

    def send(self, call: Call) -> None:
        if isinstance(call.request, MemoryRequest):
            fds = [] if call.fd is None else [call.fd]
            with suppress(ConnectionError):  # the receiving thread will see the socket close
                socket.send_fds(self.memory, [call.data], fds, socket.MSG_NOSIGNAL)
        else:
            self.input.send(call.data)
            while call.advances:
                self.input.send(encode(call.advances.pop(0)))

    def amend(self, amendment: Amendment) -> None:
        self.input.send(encode(amendment))

    def send_heartbeat(self) -> None:
        self.health.send(encode(Heartbeat()))

    def receive_pulse(self) -> None:
        if (status := _decode_pulse(self.health.recv()).status) != HEALTHY:
            self._last_words = status  # in case it is killed before its goodbye

    def receive_results(self) -> list[Result]:
        return _decode_results(self.output.recv())

    def receive_memory(self) -> tuple[Result, int | None]:
        """A result and its descriptor. Raises DaemonDeadError once the daemon has let go of this client."""
        try:
            result, fds = receive_memory(self.memory, 1)
        except EOFError:
            self.cut_off = True
            raise DaemonDeadError(self._last_words) from None
        return result, fds[0] if fds else None


def be_welcomed(memory: socket.socket, sockets: Sockets, boot: str | None = None) -> Welcome:
    try:
        memory.settimeout(_HANDSHAKE_SECONDS)
        memory.connect(str(sockets.memory))
        data = memory.recv(limits.SMALL_MESSAGE_BYTES)
    except OSError as error:
        raise DaemonDeadError(f"cannot attach to kvd in {sockets.directory}: {error}") from None
    greeting = _decode_greeting(data) if data else None
    if isinstance(greeting, Goodbye):
        raise greeting.failure.error()
    if greeting is None or boot not in (None, greeting.boot):
        raise DaemonDeadError(f"kvd in {sockets.directory} stopped while attaching")
    return greeting


def receive_memory(memory: socket.socket, most_fds: int) -> tuple[Result, list[int]]:
    """Raises DaemonDeadError for a goodbye, and EOFError if the daemon went without one."""
    try:
        data, fds, _, _ = socket.recv_fds(memory, limits.SMALL_MESSAGE_BYTES, most_fds)
    except ConnectionResetError:  # it left a request unread. Its goodbye, if any, comes after this error.
        return receive_memory(memory, most_fds)
    if not data:
        raise EOFError
    for fd in fds:
        os.set_inheritable(fd, False)
    message = _decode_from_memory(data)
    if isinstance(message, Goodbye):
        raise DaemonDeadError(message.failure.message)
    return message, fds
