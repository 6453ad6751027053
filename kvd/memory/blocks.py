"""Lists of block ids, as they travel in messages."""

import struct
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from kvd.memory.plan import Blocks
from kvd.protocol import limits
from kvd.protocol.errors import CapacityError, InvalidRequestError

_WIRE = np.dtype("<u4")


def pack_blocks(block_ids: Sequence[int]) -> bytes:
    ids = _whole_numbers(block_ids)
    if len(ids) > limits.BLOCKS_PER_REQUEST:
        raise CapacityError(f"{len(ids):,} blocks in one request; the limit is {limits.BLOCKS_PER_REQUEST:,}")
    try:
        return struct.pack(f"<{len(ids)}I", *ids)
    except struct.error:
        raise InvalidRequestError(f"block {min(ids) if min(ids) < 0 else max(ids)} is out of range") from None


def unpack_blocks(packed: bytes) -> Blocks:
    if len(packed) % _WIRE.itemsize:
        raise InvalidRequestError(f"{len(packed)} bytes are not a list of 32-bit block ids")
    return np.frombuffer(packed, _WIRE).astype(np.int64)


def _whole_numbers(ids: Sequence[int]) -> Sequence[int]:
    """The usual kinds do without numpy, whose every call takes 10 µs when the processor's caches are cold."""
    if isinstance(ids, range) or (isinstance(ids, list | tuple) and set(map(type, ids)) <= {int}):
        return ids
    with suppress(ValueError):  # lists within the list
        if (array := np.asarray(ids)).ndim == 1 and (array.dtype.kind in "iu" or not array.size):
            return list(array.tolist())
    raise InvalidRequestError("block ids must be a flat sequence of whole numbers")
