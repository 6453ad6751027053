"""The runtime directory and the sockets in it."""

import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import zmq

from kvd.protocol import limits
from kvd.protocol.errors import ConfigError
from kvd.protocol.mailbox import Mailbox
from kvd.protocol.paths import Sockets

_MAILBOX = 256  # messages that wait from each client; past that, its own socket queues them
_MAILBOX_BYTES = 256 << 20  # that they may take, if all are of the largest size


@contextmanager
def own_directory(sockets: Sockets) -> Iterator[None]:
    """The lock dies with its process, so whoever gets it knows that any socket file there is stale."""
    directory = sockets.directory
    os.umask(0o007)  # connecting to a socket takes write permission: the daemon's user and group only
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)
        lock = (directory / "kvd.lock").open("a")
    except OSError as error:
        raise ConfigError(f"cannot use {directory} as the runtime directory: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"another kvd is serving {directory}") from None
        _unlink(sockets)
        try:
            yield
        finally:
            _unlink(sockets)


def _unlink(sockets: Sockets) -> None:
    for path in sockets.all:
        path.unlink(missing_ok=True)


def bind_router(
    context: zmq.SyncContext, path: Path, *, largest: int = limits.SMALL_MESSAGE_BYTES, results: bool = False
) -> Mailbox:
    router = context.socket(zmq.ROUTER)
    router.linger, router.maxmsgsize, router.sndhwm = 0, largest, _MAILBOX
    router.rcvhwm = min(_MAILBOX, _MAILBOX_BYTES // largest)
    if results:
        router.router_mandatory = True  # raise rather than drop one
        # An offer has two results, and ZMQ frees room in steps of half its mark.
        router.sndhwm = 4 * limits.REQUESTS_PER_CLIENT
    router.bind(f"ipc://{path}")
    return Mailbox(router)


def bind_memory_socket(path: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(str(path))
    listener.listen(limits.CLIENTS)
    listener.setblocking(False)
    return listener
