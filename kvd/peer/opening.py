"""What is said on the lanes' port before any record. A connection either asks or enters.

*Asking* finds a cluster key that both ends have, and the listener's CURVE key, which lasts for its boot and
so may stem from a key that is retired. The answer is not trusted: on the control link, each end then proves
the cluster key. *Entering* trades the two halves of a pass that came over that link, and is good once.
"""

import asyncio
import hmac
import socket
import struct
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import NamedTuple

from zmq.utils import z85

from kvd.peer.keys import MOST_KEYS, NAME_BYTES, ClusterKey, Keyring
from kvd.peer.messages import PASSWORD_BYTES, LanePass
from kvd.protocol.address import Address
from kvd.protocol.errors import HandshakeError

ASK, ENTER = b"kvd ask ", b"kvd lane"
OPENING = struct.Struct(f"8s{max(PASSWORD_BYTES, MOST_KEYS * NAME_BYTES)}s")
KEEPALIVE_SECONDS = 30
_ANSWER = struct.Struct(f"{NAME_BYTES}s32s")  # follows ASK; zeros if no key is shared
_MIN_RTT = struct.Struct("148xI")  # tcpi_min_rtt in struct tcp_info
_SHORT_LINK_MICROSECONDS = 100


class Introduction(NamedTuple):
    key: ClusterKey
    curve_server: bytes


async def ask(address: Address, keys: Keyring) -> Introduction:
    ours = keys.by_name
    async with _connected(address, OPENING.pack(ASK, bytes.fromhex("".join(ours)))) as connection:
        if await receive(connection, len(ASK)) != ASK:
            raise HandshakeError(f"{address} is not a kvd, or one too old to encrypt its lanes: upgrade it")
        name, curve_server = _ANSWER.unpack(await receive(connection, _ANSWER.size))
    connection.close()
    if name.hex() not in ours:
        raise HandshakeError(f"{address} has no cluster key of this daemon's ({', '.join(ours)})")
    return Introduction(ours[name.hex()], z85.encode(curve_server))


def answer(names: bytes, keys: Keyring, curve_server: bytes) -> bytes:
    for start in range(0, len(names), NAME_BYTES):
        if (name := names[start : start + NAME_BYTES]).hex() in keys.by_name:
            return ASK + _ANSWER.pack(name, z85.decode(curve_server))
    return ASK + _ANSWER.pack(b"", b"")


async def enter(address: Address, lane_pass: LanePass, stall_seconds: float) -> socket.socket:
    async with _connected(address, OPENING.pack(ENTER, lane_pass.password)) as connection:
        if not hmac.compare_digest(await receive(connection, PASSWORD_BYTES), lane_pass.response):
            raise HandshakeError(f"{address.lanes} is not the daemon at {address}")
        hand_to_thread(connection, stall_seconds, dialling=True)
    return connection


async def receive(connection: socket.socket, nbytes: int) -> bytes:
    data = b""
    while len(data) < nbytes:
        if not (more := await asyncio.get_running_loop().sock_recv(connection, nbytes - len(data))):
            raise ConnectionError("the lane was closed during its handshake")
        data += more
    return data


@asynccontextmanager
async def _connected(address: Address, opening: bytes) -> AsyncIterator[socket.socket]:
    """Closed only if the block fails."""
    loop = asyncio.get_running_loop()
    with ExitStack() as failure:
        connection = socket.socket(socket.AF_INET6 if address.is_ipv6 else socket.AF_INET)
        failure.callback(connection.close)
        connection.setblocking(False)
        await loop.sock_connect(connection, tuple(address.lanes))
        await loop.sock_sendall(connection, opening)
        yield connection
        failure.pop_all()


def hand_to_thread(lane: socket.socket, stall_seconds: float, *, dialling: bool) -> None:
    lane.setblocking(True)
    lane.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    lane.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    lane.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_SECONDS)
    limit = struct.pack("ll", *divmod(int(stall_seconds * 1e6), 10**6))
    lane.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)
    if dialling:  # the listener may wait for a read for ever: it holds no blocks meanwhile
        lane.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
    else:
        _tune_short_link(lane)


def _tune_short_link(lane: socket.socket) -> None:
    """On a long link the kernel knows best. On a short one, the processor is the limit."""
    (rtt,) = _MIN_RTT.unpack(lane.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _MIN_RTT.size))
    if rtt > _SHORT_LINK_MICROSECONDS:
        return
    # A sender that runs far ahead pushes its bytes out of the processor's cache before they leave.
    lane.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 512 << 10)
    # BBR paces with timers, which costs a sixth of the speed. Every kernel allows Reno by default.
    if lane.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).startswith(b"bbr"):
        with suppress(PermissionError):
            lane.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
