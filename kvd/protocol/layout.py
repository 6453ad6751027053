"""Where each byte of a KV cache sits in its arena.

Logically a cache is always [layer, block, head, token, row]. A row is one token's K and V in one head,
and is contiguous. The other four axes may have any strides that do not overlap.
"""

from functools import cached_property

import msgspec

from kvd.protocol.errors import InvalidRequestError

ITEM_BYTES = {
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "int8": 1,
    "uint8": 1,
}
_AXES = "LBHN"  # vLLM's letters for layer, block, head and token


class Layout(msgspec.Struct, frozen=True, dict=True):
    """One rank's KV cache. By default it is dense, with the axes in their logical order."""

    layers: int
    blocks: int
    heads: int
    block_size: int
    head_size: int
    dtype: str
    row_size: int | None = None  # in elements; by default 2 * head_size
    strides: tuple[int, ...] | None = None  # in bytes, of layer, block, head and token
    offset: int = 0  # in bytes, of the first row

    def __post_init__(self) -> None:
        for name in ("layers", "blocks", "heads", "block_size", "head_size"):
            require_int(name, getattr(self, name), least=1)
        require_int("offset", self.offset, least=0)
        if self.row_size is not None:
            require_int("row_size", self.row_size, least=1)
        if self.dtype not in ITEM_BYTES:
            raise InvalidRequestError(f"dtype is {self.dtype!r}; write one of {', '.join(ITEM_BYTES)}")
        if self.strides is not None:
            if len(self.strides) != len(_AXES):
                raise InvalidRequestError("strides must be four numbers: layer, block, head and token")
            for stride in self.strides:
                require_int("a stride", stride, least=0)
        if any(value % self.item_bytes for value in (self.offset, *self.byte_strides)):
            raise InvalidRequestError(f"offset and strides must be multiples of {self.item_bytes} bytes")
        self._require_no_overlap()

    def _require_no_overlap(self) -> None:
        extent = self.row_bytes
        for stride, size in sorted(zip(self.byte_strides, self.shape, strict=True)):
            if size > 1 and stride < extent:
                raise InvalidRequestError(f"the strides {self.strides} make rows overlap")
            extent += stride * (size - 1)

    def require_room(self, nbytes: int) -> None:
        if self.nbytes > nbytes:
            raise InvalidRequestError(f"the layout needs {self.nbytes:,} bytes, but its arena has {nbytes:,}")

    def in_order(self, order: str) -> "Layout":
        """The same cache, dense in one of vLLM's physical orders, such as "LBNHC"."""
        if sorted(order[:-1]) != sorted(_AXES) or order[-1] != "C":
            raise InvalidRequestError(f"order is {order!r}; write L, B, H and N in any order, then C")
        return msgspec.structs.replace(self, strides=self._dense_strides(order[:-1]))

    def _dense_strides(self, order: str) -> tuple[int, ...]:
        strides, extent = {}, self.row_bytes
        for axis in reversed(order):
            strides[axis] = extent
            extent *= self.shape[_AXES.index(axis)]
        return tuple(strides[axis] for axis in _AXES)

    @cached_property
    def shape(self) -> tuple[int, int, int, int]:
        return self.layers, self.blocks, self.heads, self.block_size

    @cached_property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @cached_property
    def row_bytes(self) -> int:
        return (self.row_size or 2 * self.head_size) * self.item_bytes

    @cached_property
    def byte_strides(self) -> tuple[int, ...]:
        return self.strides or self._dense_strides(_AXES)

    @cached_property
    def block_bytes(self) -> int:
        """The KV bytes of one block, over all layers."""
        return self.layers * self.heads * self.block_size * self.row_bytes

    @cached_property
    def nbytes(self) -> int:
        """The size of the smallest arena that holds this cache."""
        last_row = sum(stride * (n - 1) for stride, n in zip(self.byte_strides, self.shape, strict=True))
        return self.offset + last_row + self.row_bytes


class Pieces(Layout, frozen=True, dict=True):
    """A cache whose blocks are cut into runs of tokens. Only some block ids are real: see `plan.cut`."""

    def _require_no_overlap(self) -> None:
        pass


def require_int(name: str, value: object, *, least: int, most: int = 2**63 - 1) -> None:
    if type(value) is not int or not least <= value <= most:
        raise InvalidRequestError(f"{name} is {value!r}; it must be a whole number from {least} to {most}")
