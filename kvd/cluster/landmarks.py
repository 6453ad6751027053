"""Which blocks the directory hears of.

Whoever holds a block holds its whole prefix, so a few blocks of a chain stand for all: the 1st, 2nd, 4th and
8th, and every 16th. The peer itself then says how far beyond the last of them its run goes.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

_EVERY = 16
_MOST_ASKED = 64


def are_landmarks(depths: NDArray[np.int64]) -> NDArray[np.bool_]:
    return ((depths + 1) % _EVERY == 0) | ((depths + 1) & depths == 0)  # type: ignore[no-any-return]


def to_ask(start: int, stop: int) -> list[int]:
    """The depths of landmarks in this range, the deepest first. Of very many, an even choice."""
    depths = np.arange(start, stop)
    landmarks = depths[are_landmarks(depths)][::-1]
    if len(landmarks) > _MOST_ASKED:
        landmarks = landmarks[np.linspace(0, len(landmarks) - 1, _MOST_ASKED, dtype=np.int64)]
    return landmarks.tolist()  # type: ignore[no-any-return]


def entry_name(model: str, key: bytes) -> bytes:
    """The key itself never leaves the node, since a peer serves whoever names it."""
    return b"kvd:" + hashlib.blake2b(model.encode() + key, digest_size=10).digest()
