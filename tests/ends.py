"""Random ends, and what plain indexing says that a copy between two of them must give."""

import numpy as np
from hypothesis import strategies as st
from msgspec.structs import replace

from kvd import Layout
from kvd.memory.host import HostArena
from kvd.memory.plan import End

shapes = st.tuples(*[st.integers(1, 5)] * 4)  # layers, heads, blocks and tokens


@st.composite
def windows(draw, layers, heads, blocks, block_size):
    """Part of a host cache with random bytes, any order of axes, and its own padding on each axis."""
    more_layers, more_heads = draw(st.integers(0, 2)), draw(st.integers(0, 2))
    layout = Layout(layers + more_layers, 8, heads + more_heads, block_size, 2, "float16")
    strides, extent = [0] * 4, layout.row_bytes
    for axis in draw(st.permutations(range(4))):
        strides[axis] = extent + draw(st.sampled_from([0, 0, 0, 2, extent]))
        extent = strides[axis] * layout.shape[axis]
    layout = replace(layout, strides=tuple(strides), offset=draw(st.sampled_from([0, 64])))
    layer, head = draw(st.integers(0, more_layers)), draw(st.integers(0, more_heads))
    ids = np.array(draw(st.permutations(range(8)))[:blocks])
    return End(noise(layout.nbytes), layout, ids, (layer, layer + layers), (head, head + heads))


def noise(nbytes, kind=HostArena):
    arena = kind.create(nbytes)
    np.asarray(arena)[:] = np.frombuffer(np.random.default_rng().bytes(nbytes), np.int8)
    return arena


def whole(arena, layout, blocks):
    return End(arena, layout, np.array(blocks), (0, layout.layers), (0, layout.heads))


def after_copying(source, target):
    """All of the target's arena, so that a stray write shows."""

    def indexed(memory, layout):
        shape, strides = (*layout.shape, layout.row_bytes), (*layout.byte_strides, 1)
        return np.ndarray(shape, np.int8, np.asarray(memory), layout.offset, strides)

    expected = np.asarray(target.arena).copy()
    read, written = ((slice(*end.layers), end.blocks, slice(*end.heads)) for end in (source, target))
    indexed(expected, target.layout)[written] = indexed(source.arena, source.layout)[read]
    return expected
