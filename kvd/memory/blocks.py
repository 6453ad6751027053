"""Lists of block ids, as they travel in messages."""

import struct
from collections.abc import Sequence

import numpy as np

from kvd.memory.plan import Blocks
from kvd.protocol import limits
from kvd.protocol.errors import CapacityError, InvalidRequestError

_WIRE = np.dtype("<u4")
_PLAIN = list, tuple, range


def pack_blocks(block_ids: Sequence[int]) -> bytes:
    """Not by numpy, whose every call takes 10 µs when the processor's caches are cold."""
    ids = block_ids if isinstance(block_ids, _PLAIN) else np.asarray(block_ids).tolist()
    if isinstance(ids, _PLAIN):
        if (count := len(ids)) > (most := limits.BLOCKS_PER_REQUEST):
            raise CapacityError(f"{count:,} blocks in one request; the limit is {most:,}")
        try:
            if bool not in map(type, ids):
                return struct.pack(f"<{count}I", *ids)
        except (struct.error, TypeError, OverflowError):
            for id in ids:
                if isinstance(id, int | np.integer) and not 0 <= id < 2**32:
                    raise InvalidRequestError(f"block {id} is out of range") from None
    raise InvalidRequestError("block ids must be a flat sequence of whole numbers")


def unpack_blocks(packed: bytes) -> Blocks:
    if len(packed) % _WIRE.itemsize:
        raise InvalidRequestError(f"{len(packed)} bytes are not a list of 32-bit block ids")
    return np.frombuffer(packed, _WIRE).astype(np.int64)
