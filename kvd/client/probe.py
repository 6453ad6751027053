"""Single questions to the daemon, with no session. Imports neither numpy nor torch."""

import socket
from pathlib import Path
from typing import TypeVar

import zmq

from kvd.protocol.codec import Decoder, encode
from kvd.protocol.errors import DaemonDeadError
from kvd.protocol.messages import HEALTHY, GetStatus, Heartbeat, Message, Pulse
from kvd.protocol.paths import Sockets
from kvd.protocol.status import Status

T = TypeVar("T")


def check_health(sockets: Sockets, timeout: float) -> None:
    if (status := ask(sockets.health, Heartbeat(), Pulse, timeout).status) != HEALTHY:
        raise DaemonDeadError(status)


def get_status(sockets: Sockets, timeout: float) -> Status:
    return ask(sockets.health, GetStatus(), Status, timeout)


def ask(path: Path, question: Message, answer_type: type[T], timeout: float) -> T:
    # ZMQ hides why it cannot connect, and would keep trying until the time is up.
    with socket.socket(socket.AF_UNIX) as plain:
        plain.settimeout(timeout)
        try:
            plain.connect(str(path))
        except OSError as error:
            raise DaemonDeadError(f"cannot reach kvd in {path.parent}: {error.strerror or error}") from None
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger = 0
        dealer.connect(f"ipc://{path}")
        dealer.send(encode(question))
        if not dealer.poll(int(timeout * 1000)):
            raise DaemonDeadError(f"kvd in {path.parent} did not answer within {timeout:g} s")
        return Decoder[T](answer_type)(dealer.recv())
