"""A copy between two ends as boxes: the three-dimensional copies that a GPU's copy engines take.

A box has `depth` planes of `height` rows of `width` bytes. At each end its rows are one pitch apart, and its
planes a whole number of rows. No box reaches into a second block. Nothing here knows a device.
"""

from functools import lru_cache
from itertools import permutations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvd.memory.plan import End
from kvd.protocol.errors import InvalidRequestError


class Axis(NamedTuple):
    size: int
    strides: tuple[int, int]  # in the source and in the target


class Side(NamedTuple):
    """Where the boxes lie in one arena."""

    starts: NDArray[np.int64]
    pitch: int
    plane_rows: int
    reach: int  # from a box's first byte to just past its last


class Boxes(NamedTuple):
    width: int
    height: int
    depth: int
    source: Side
    target: Side


def boxes(source: End, target: End, most_pitch: int) -> Boxes:
    """As few as there can be, with no stride above `most_pitch`."""
    row_bytes = source.layout.row_bytes
    if (source.shape, len(source.blocks), row_bytes) != (
        target.shape,
        len(target.blocks),
        target.layout.row_bytes,
    ):
        raise InvalidRequestError("the two ends of a copy differ in shape")
    axes = tuple(map(Axis, source.shape, zip(source.strides, target.strides, strict=True)))
    width, rows, planes, unrolled = _fold(axes, row_bytes, most_pitch)

    def side(end: End, which: int) -> Side:
        starts = end.blocks * end.block_stride + end.offset
        for size, strides in unrolled:
            starts = starts[..., None] + np.arange(size) * strides[which]
        pitch, plane = rows.strides[which], planes.strides[which]
        reach = (planes.size - 1) * plane + (rows.size - 1) * pitch + width
        # A device checks nothing, and a stray copy would land in another arena or poison the context.
        if starts.size and not 0 <= starts.min() <= starts.max() <= end.arena.nbytes - reach:
            raise InvalidRequestError("a copy would reach outside its arena")
        return Side(starts.ravel(), pitch, plane // pitch, reach)

    return Boxes(width, rows.size, planes.size, side(source, 0), side(target, 1))


@lru_cache(maxsize=256)
def _fold(axes: tuple[Axis, ...], row_bytes: int, most_pitch: int) -> tuple[int, Axis, Axis, list[Axis]]:
    """A box's width, rows and planes, and the axes that are left to count the boxes of a block."""
    merged = [Axis(row_bytes, (1, 1))]
    for axis in sorted((axis for axis in axes if axis.size > 1), key=lambda axis: axis.strides):
        if axis.strides == _after(inner := merged[-1]).strides:
            merged[-1] = Axis(inner.size * axis.size, inner.strides)
        else:
            merged.append(axis)
    run, *outer = merged
    usable = [axis for axis in outer if max(axis.strides) <= most_pitch]
    choices = [(rows, _after(rows)) for rows in (_after(run), *usable)]
    choices += [(rows, planes) for rows, planes in permutations(usable, 2) if _stacks(rows, planes)]
    rows, planes = max(choices, key=lambda choice: (choice[0].size * choice[1].size, choice[0].size))
    return run.size, rows, planes, [axis for axis in reversed(outer) if axis not in (rows, planes)]


def _after(axis: Axis) -> Axis:
    """An axis of size 1 that steps over all of this one."""
    return Axis(1, (axis.size * axis.strides[0], axis.size * axis.strides[1]))


def _stacks(rows: Axis, planes: Axis) -> bool:
    return all(
        plane % pitch == 0 and plane >= rows.size * pitch
        for pitch, plane in zip(rows.strides, planes.strides, strict=True)
    )
