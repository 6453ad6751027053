"""Single questions to the daemon, with no session. Imports neither numpy nor torch."""

import socket
from pathlib import Path
from typing import TypeVar

import zmq

from kvd.protocol.codec import Decoder, encode
from kvd.protocol.errors import DaemonDeadError, InvalidRequestError
from kvd.protocol.inspection import Explain, Profile, StartProfile, StopProfile, Story
from kvd.protocol.limits import LABEL_CHARACTERS
from kvd.protocol.messages import HEALTHY, GetStatus, Heartbeat, Message, Pulse
from kvd.protocol.paths import Sockets
from kvd.protocol.status import Status

T = TypeVar("T")


def check_health(sockets: Sockets, timeout: float) -> None:
    """Raises DaemonDeadError, with the cause, unless every actor and mover of the daemon answers."""
    probe = Heartbeat(probe=0.8 * timeout)  # the rest is for the answer that names the silent ones
    if (status := ask(sockets.health, probe, Pulse, timeout).status) != HEALTHY:
        raise DaemonDeadError(status)


def get_status(sockets: Sockets, timeout: float) -> Status:
    return ask(sockets.health, GetStatus(), Status, timeout)


def explain(sockets: Sockets, part: str, timeout: float) -> Story:
    """The recent transfers whose request id contains `part`, or whose trace id it is."""
    if not part:
        raise InvalidRequestError("the request id is empty")
    question = Explain(part[-LABEL_CHARACTERS:].encode(errors="replace").decode())
    return ask(sockets.health, question, Story, timeout)


def start_profile(sockets: Sockets, timeout: float) -> None:
    _ask_profiler(sockets, StartProfile(), timeout)


def stop_profile(sockets: Sockets, timeout: float) -> bytes:
    """The trace since `start_profile`, as JSON that Perfetto and chrome://tracing open."""
    return _ask_profiler(sockets, StopProfile(), timeout)


def _ask_profiler(sockets: Sockets, question: Message, timeout: float) -> bytes:
    profile = ask(sockets.health, question, Profile, timeout)
    if profile.failure:
        raise profile.failure.error()
    return profile.trace


def ask(path: Path, question: Message, answer_type: type[T], timeout: float) -> T:
    # ZMQ hides why it cannot connect, and would keep trying until the time is up.
    with socket.socket(socket.AF_UNIX) as plain:
        plain.settimeout(timeout)
        try:
            plain.connect(str(path))
        except OSError as error:
            hint = "; only the daemon's user and group may" if isinstance(error, PermissionError) else ""
            cause = f"{error.strerror or error}{hint}"
            raise DaemonDeadError(f"cannot reach kvd in {path.parent}: {cause}") from None
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger = 0
        dealer.connect(f"ipc://{path}")
        dealer.send(encode(question))
        if not dealer.poll(int(timeout * 1000)):
            raise DaemonDeadError(f"kvd in {path.parent} did not answer within {timeout:g} s")
        return Decoder[T](answer_type)(dealer.recv())
