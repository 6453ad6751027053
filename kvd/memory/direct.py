"""Copies that need no stop on the way."""

import ctypes
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from kvd.memory.arena import Wait
from kvd.memory.plan import End, neighbours


def copy_on_host(source: End, target: End) -> None:
    """One strided copy for each run of blocks, across all layers. Fancy indexing is three times slower."""
    from_blocks, to_blocks = _view(source), _view(target)
    for start, to, count in neighbours(source.blocks, target.blocks):
        to_blocks[to : to + count] = from_blocks[start : start + count]


def start_on_gpu(source: End, target: End) -> Wait | None:
    """Have the GPU of one end start copying. None if it cannot reach the other end."""
    from kvd.memory.cuda.mover import start  # hosts do without cuda-bindings

    return start(source, target)


def _view(end: End) -> NDArray[np.uint8]:
    """[block, layer, head, token, byte]. numpy refuses a view that would reach outside the arena."""
    shape = end.layout.blocks, *end.shape, end.layout.row_bytes
    strides = end.block_stride, *end.strides, 1
    return _view_at(end.arena.address, end.arena.nbytes, shape, end.offset, strides)


@lru_cache(1024)
def _view_at(
    address: int, nbytes: int, shape: tuple[int, ...], offset: int, strides: tuple[int, ...]
) -> NDArray[np.uint8]:
    """By address, so that what is remembered here keeps no arena alive."""
    memory = memoryview((ctypes.c_uint8 * nbytes).from_address(address))
    return np.ndarray(shape, np.uint8, memory, offset, strides)
