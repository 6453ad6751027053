"""What guards the records of one direction of one lane: AES-GCM, or in the clear a checksum.

A record's number is its nonce and its header is associated data, so a record that was changed, replayed or
moved has the wrong tag. The body goes through in batches that stay in the processor's cache. It is in place
before its tag is checked, and counts as delivered only afterwards.
"""

import hmac
import itertools
from collections.abc import Callable
from typing import Protocol

import numpy as np
import xxhash
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers import AEADCipherContext, Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

Batch = list[memoryview]  # at most BATCH_BYTES together
Move = Callable[[Batch], None]  # sends all of a batch, or fills it

BATCH_BYTES = 1 << 20
KEY_BYTES = TAG_BYTES = 16
_BYTES_PER_KEY = 64 << 30  # well within what TLS 1.3 allows one key (RFC 8446, 5.5)


class Seal(Protocol):
    most_runs: int  # in a batch

    def begin(self, header: bytes, *, sending: bool) -> None:
        """Start the next record."""

    def send(self, batch: Batch, transmit: Move) -> None: ...

    def tag(self) -> bytes:
        """End a record that is sent."""

    def receive(self, batch: Batch, fill: Move) -> None: ...

    def matches(self, tag: bytes) -> bool:
        """End a record that is received."""


class Checksum:
    """Against accidents only: whoever changes a record on purpose can change its tag too."""

    most_runs = 256

    def __init__(self) -> None:
        self._numbers = itertools.count()

    def begin(self, header: bytes, *, sending: bool) -> None:
        self._hash = xxhash.xxh3_128(next(self._numbers).to_bytes(8) + header)

    def send(self, batch: Batch, transmit: Move) -> None:
        self.receive(batch, transmit)

    def tag(self) -> bytes:
        return self._hash.digest()

    def receive(self, batch: Batch, fill: Move) -> None:
        fill(batch)  # first, so that the kernel's copy has brought the bytes into the cache
        update = self._hash.update
        for run in batch:
            update(run)

    def matches(self, tag: bytes) -> bool:
        return hmac.compare_digest(tag, self.tag())


class Gcm:
    """The cipher is the only copy between an arena and the socket's buffer."""

    most_runs = 64  # short runs are slow to seal, and the other end is waiting for them

    def __init__(self, key: bytes, bytes_per_key: int = _BYTES_PER_KEY) -> None:
        self._key = key
        self._bytes_per_key = self._bytes_left = bytes_per_key
        self._numbers = itertools.count()
        self._buffer = np.empty(BATCH_BYTES, np.uint8).data  # which takes memory only as far as it is used

    def begin(self, header: bytes, *, sending: bool) -> None:
        if self._bytes_left <= 0:  # both ends count alike, so this needs no message
            self._key = HKDFExpand(hashes.SHA256(), KEY_BYTES, b"kvd next key").derive(self._key)
            self._bytes_left = self._bytes_per_key
        cipher = Cipher(algorithms.AES(self._key), modes.GCM(next(self._numbers).to_bytes(12)))
        if sending:
            self._encryptor = cipher.encryptor()
        else:
            self._decryptor = cipher.decryptor()
        context: AEADCipherContext = self._encryptor if sending else self._decryptor
        context.authenticate_additional_data(header)

    def send(self, batch: Batch, transmit: Move) -> None:
        buffer, encrypt, done = self._buffer, self._encryptor.update_into, 0
        for run in batch:
            done += encrypt(run, buffer[done:])
        self._bytes_left -= done
        transmit([buffer[:done]])

    def tag(self) -> bytes:
        self._encryptor.finalize()
        return self._encryptor.tag

    def receive(self, batch: Batch, fill: Move) -> None:
        fill([self._buffer[: sum(map(len, batch))]])
        buffer, decrypt, done = self._buffer, self._decryptor.update_into, 0
        for run in batch:
            done += decrypt(buffer[done : done + len(run)], run)
        self._bytes_left -= done

    def matches(self, tag: bytes) -> bool:
        try:
            self._decryptor.finalize_with_tag(tag)
        except InvalidTag:
            return False
        return True


def seal_for(key: bytes | None) -> Seal:
    return Checksum() if key is None else Gcm(key)
