"""Lists of block ids, as they travel in messages."""

from collections.abc import Sequence

import numpy as np

from kvd.memory.plan import Blocks
from kvd.protocol import limits
from kvd.protocol.errors import CapacityError, InvalidRequestError

_WIRE = np.dtype("<u4")


def pack_blocks(block_ids: Sequence[int]) -> bytes:
    try:
        ids = np.asarray(block_ids)
    except ValueError:  # lists within the list
        ids = np.asarray(None)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise InvalidRequestError("block ids must be a flat sequence of whole numbers")
    if ids.size > limits.BLOCKS_PER_REQUEST:
        raise CapacityError(f"{ids.size:,} blocks in one request; the limit is {limits.BLOCKS_PER_REQUEST:,}")
    packed = ids.astype(_WIRE)
    if (wrapped := packed != ids).any():
        raise InvalidRequestError(f"block {ids[wrapped][0]} is out of range")
    return packed.tobytes()


def unpack_blocks(packed: bytes) -> Blocks:
    if len(packed) % _WIRE.itemsize:
        raise InvalidRequestError(f"{len(packed)} bytes are not a list of 32-bit block ids")
    return np.frombuffer(packed, _WIRE).astype(np.int64)
