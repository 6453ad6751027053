"""What travels on a lane.

First each side proves that it has the cluster key. Then the dialler sends reads and gets one frame for each,
in order: KV bytes, or a failure. The kernel gathers and scatters those straight from and to host arenas.
A GPU's pass through the thread's stage.
"""

import asyncio
import hmac
import secrets
import socket
import struct
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from kvd.memory import libc
from kvd.memory.plan import End, Order, runs
from kvd.memory.staging import Piece, own_stage
from kvd.peer.keys import ClusterKey
from kvd.protocol import limits
from kvd.protocol.codec import encode
from kvd.protocol.errors import HandshakeError, KvdError

_HEADER = struct.Struct("!?Q")  # whether KV follows rather than a message, and how many bytes
_NONCE_BYTES = _PROOF_BYTES = 32
_MIN_RTT = struct.Struct("148xI")  # tcpi_min_rtt in struct tcp_info
_SHORT_LINK_MICROSECONDS = 100
KEEPALIVE_SECONDS = 30
LARGEST_SLICE = 8 << 20


async def authenticate(lane: socket.socket, key: ClusterKey, boot: str, *, dialling: bool) -> None:
    """`boot` is the listener's, so that a lane cannot be led to another daemon than its link."""
    loop = asyncio.get_running_loop()

    async def receive(nbytes: int) -> bytes:
        data = b""
        while len(data) < nbytes:
            if not (more := await loop.sock_recv(lane, nbytes - len(data))):
                raise ConnectionError("the lane was closed during its handshake")
            data += more
        return data

    own = secrets.token_bytes(_NONCE_BYTES)
    await loop.sock_sendall(lane, own)
    other = await receive(_NONCE_BYTES)
    transcript = (own + other if dialling else other + own) + boot.encode()
    dialler, listener = key.sign(b"lane dialler" + transcript), key.sign(b"lane listener" + transcript)
    if dialling:
        await loop.sock_sendall(lane, dialler)
    if not hmac.compare_digest(await receive(_PROOF_BYTES), listener if dialling else dialler):
        raise HandshakeError("the other end of the lane does not have the cluster key")
    if not dialling:
        await loop.sock_sendall(lane, listener)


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


def send_message(lane: socket.socket, message: object) -> None:
    data = encode(message)
    lane.sendall(_HEADER.pack(False, len(data)) + data)


def send_kv(lane: socket.socket, source: End, order: Order) -> None:
    lane.sendall(_HEADER.pack(True, source.nbytes), socket.MSG_MORE)
    if source.arena.on_host:
        _move(libc.sendmsg, socket.MSG_NOSIGNAL, lane, source, order)
    else:
        send_staged(lane, source, order)


def send_staged(lane: socket.socket, source: End, order: Order) -> None:
    """The body of a KV frame, the same bytes as the kernel would gather."""
    try:
        own_stage().read(source, order, lambda piece: lane.sendall(piece.data, socket.MSG_NOSIGNAL))
    except KvdError as error:  # a refusal sent now would be taken for KV, so the lane must end
        raise ConnectionError(f"a frame broke off: {error}") from error


def receive(lane: socket.socket, target: End | None = None) -> bytes | None:
    """The next frame: a message is returned, KV goes into `target`."""
    is_kv, nbytes = _HEADER.unpack(_receive_exactly(lane, _HEADER.size))
    if not is_kv and nbytes <= limits.SMALL_MESSAGE_BYTES:
        return _receive_exactly(lane, nbytes)
    if not is_kv or target is None or nbytes != target.nbytes:
        raise ConnectionError(f"an unexpected frame of {nbytes} bytes")
    if target.arena.on_host:
        _move(libc.recvmsg, socket.MSG_WAITALL, lane, target, target.order)
    else:
        receive_staged(lane, target)
    return None


def receive_staged(lane: socket.socket, target: End) -> None:
    def fill(piece: Piece) -> None:
        unfilled = piece.data
        while unfilled:
            if not (count := lane.recv_into(unfilled, 0, socket.MSG_WAITALL)):
                raise ConnectionError("the lane was closed")
            unfilled = unfilled[count:]

    own_stage().write(target, target.order, fill)


def _receive_exactly(lane: socket.socket, nbytes: int) -> bytes:
    data = b""
    while len(data) < nbytes:
        if not (more := lane.recv(nbytes - len(data))):
            raise ConnectionError("the lane was closed")
        data += more
    return data


def _move(call: Callable[..., int], flags: int, lane: socket.socket, end: End, order: Order) -> None:
    """The iovecs are one array, so there is no Python object for each run."""
    offsets, length = runs(end, order)
    vectors = np.empty((len(offsets), 2), np.int64)
    vectors[:, 0], vectors[:, 1] = offsets + end.arena.address, length
    first_vector, header = vectors.ctypes.data, libc.MessageHeader()
    moved, total = 0, len(offsets) * length
    while moved < total:
        index, done = divmod(moved, length)
        if done:
            vectors[index] = end.arena.address + offsets[index] + done, length - done
        header.vectors = first_vector + index * vectors.strides[0]
        header.vector_count = min(len(offsets) - index, libc.IOV_MAX)
        try:
            count = call(lane.fileno(), header, flags)
        except InterruptedError:
            continue
        if not count:
            raise ConnectionError("the lane was closed")
        moved += count
