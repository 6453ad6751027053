"""What guards the records of one direction of one lane: AEGIS-128L (RFC 10032), or in the clear a checksum.

Both cover a record's header and its place on the lane, so one that was changed, replayed or moved is refused.
The body goes through in batches that stay in the processor's cache. It is written before it is checked, and
counts as delivered only afterwards.
"""

import hmac
import itertools
import mmap
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import xxhash
from nacl import bindings  # which starts libsodium
from nacl._sodium import ffi, lib  # type: ignore[import-not-found]

from kvd.peer.stream import ALIGNMENT, Stream

BATCH_BYTES, BATCH_RUNS = 1 << 20, 256  # at most
KEY_BYTES = bindings.crypto_aead_aegis128l_KEYBYTES
_NONCE_BYTES, _TAG_BYTES = bindings.crypto_aead_aegis128l_NPUBBYTES, bindings.crypto_aead_aegis128l_ABYTES
_BATCH_HEADER = struct.Struct("!II24x")  # how many runs follow, and the length of each without its tag
_CHANGED = "a record was changed on its way"
# libsodium's own functions, since PyNaCl's wrappers take only bytes and return a copy. They release the GIL.
_encrypt, _decrypt, _NULL = lib.crypto_aead_aegis128l_encrypt, lib.crypto_aead_aegis128l_decrypt, ffi.NULL


class Batch(NamedTuple):
    """Equally long runs of some memory."""

    memory: memoryview
    offsets: list[int]
    length: int

    def views(self) -> list[memoryview]:
        memory, offsets, length = self
        return [memory[offset : offset + length] for offset in offsets]


Move = Callable[[Batch], None]  # sends a batch, or fills it
Body = Callable[[Move], None]  # has each of its batches moved, in order


class Seal(Protocol):
    shortest_run: int  # below which a call for each run costs more than a copy through the stage

    def send(self, stream: Stream, header: bytes, body: Body) -> None: ...

    def receive(self, stream: Stream, header: bytes, body: Body, nbytes: int) -> None:
        """Fill the body's `nbytes`, or raise ConnectionError."""


class Checksum:
    """Against accidents only: whoever changes a record on purpose can change its checksum too."""

    shortest_run = 4 << 10

    def __init__(self) -> None:
        self._numbers = itertools.count()

    def send(self, stream: Stream, header: bytes, body: Body) -> None:
        stream.send([memoryview(self._move_and_sum(header, body, stream.send_more))])

    def receive(self, stream: Stream, header: bytes, body: Body, nbytes: int) -> None:
        checksum = self._move_and_sum(header, body, stream.fill)
        if not hmac.compare_digest(stream.receive(len(checksum)), checksum):
            raise ConnectionError(_CHANGED)

    def _move_and_sum(self, header: bytes, body: Body, move: Callable[[list[memoryview]], None]) -> bytes:
        checksum = xxhash.xxh3_128(next(self._numbers).to_bytes(8) + header)

        def add(batch: Batch) -> None:
            move(runs := batch.views())  # first, so that the kernel's copy brings the bytes into the cache
            for run in runs:
                checksum.update(run)

        body(add)
        return checksum.digest().ljust(ALIGNMENT, b"\0")


class Aegis:
    """Each of the sender's runs has a tag of its own, and its number on the lane as its nonce.

    So the cipher is the only copy between an arena and the socket's buffer, unless the receiver's runs are
    cut elsewhere. Its loops work on addresses: a view and a call more for each run would cost a tenth.
    """

    shortest_run = 16 << 10

    def __init__(self, key: bytes) -> None:
        if len(key) != KEY_BYTES:  # libsodium takes only its address
            raise ConnectionError(f"a lane's key has {len(key)} bytes")
        self._key = key
        self._nonces = (number.to_bytes(_NONCE_BYTES) for number in itertools.count())
        # A mapping is aligned, and takes memory only as far as it is used.
        self._buffer = memoryview(mmap.mmap(-1, BATCH_BYTES + BATCH_RUNS * _TAG_BYTES, mmap.MAP_PRIVATE))

    def send(self, stream: Stream, header: bytes, body: Body) -> None:
        buffer, key = _pointer(self._buffer), self._key

        def encrypt(batch: Batch) -> None:
            memory, length, end = _pointer(batch.memory), batch.length, 0
            headers = header + (batch_header := _BATCH_HEADER.pack(len(batch.offsets), length))
            for offset in batch.offsets:
                nonce = next(self._nonces)
                _encrypt(
                    buffer + end, _NULL, memory + offset, length, headers, len(headers), _NULL, nonce, key
                )
                end += length + _TAG_BYTES
            stream.send([memoryview(batch_header), self._buffer[:end]])

        body(encrypt)

    def receive(self, stream: Stream, header: bytes, body: Body, nbytes: int) -> None:
        buffer, key = _pointer(self._buffer), self._key
        arrivals = self._arrivals(stream, header, nbytes)
        surplus = memoryview(b"")  # of a run of the sender's that did not fit, and was opened in the buffer

        def decrypt(batch: Batch) -> None:
            nonlocal surplus
            memory = _pointer(batch.memory)
            for offset in batch.offsets:
                stop = offset + batch.length
                while offset < stop:
                    if surplus:
                        taken, surplus = surplus[: stop - offset], surplus[stop - offset :]
                        batch.memory[offset : offset + len(taken)] = taken
                        offset += len(taken)
                        continue
                    start, length, headers = next(arrivals)
                    sealed, size, nonce = buffer + start, length + _TAG_BYTES, next(self._nonces)
                    if offset + length <= stop:
                        into, offset = memory + offset, offset + length
                    else:
                        into, surplus = sealed, self._buffer[start : start + length]
                    if _decrypt(into, _NULL, _NULL, sealed, size, headers, len(headers), nonce, key):
                        raise ConnectionError(_CHANGED)  # libsodium has wiped what it wrote

        body(decrypt)

    def _arrivals(self, stream: Stream, header: bytes, nbytes: int) -> Iterator[tuple[int, int, bytes]]:
        """For each of the sender's runs: its start in the buffer, its length, and its associated data."""
        while True:
            count, length = _BATCH_HEADER.unpack(batch_header := stream.receive(_BATCH_HEADER.size))
            if not (0 < count * length <= min(nbytes, BATCH_BYTES) and count <= BATCH_RUNS):
                raise ConnectionError(_CHANGED)
            nbytes -= count * length
            step, headers = length + _TAG_BYTES, header + batch_header
            stream.fill([self._buffer[: count * step]])
            for start in range(0, count * step, step):
                yield start, length, headers


def seal_for(key: bytes | None) -> Seal:
    return Checksum() if key is None else Aegis(key)


def _pointer(memory: memoryview) -> Any:
    """Good while the caller keeps `memory`, of which it holds no export.

    Python crashes when it collects an exported memoryview in a cycle, as in the traceback of a failed lane.
    """
    return ffi.from_buffer(memory) + 0
