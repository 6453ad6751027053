"""One worker's caches, and the bytes that belong in them."""

import itertools
from typing import NamedTuple

import numpy as np

from kvd import Layout

LAYERS, HEADS, WORDS = 4, 4, 4  # a row is four 64-bit words
TOKENS_PER_KEY = 8
STEP = 32  # lengths are multiples of this many tokens, and every block size divides it
MOST_TOKENS = 4096  # 2 MiB, which is several slices
CANARY = np.uint64(0xC0DEC0DEC0DEC0DE)
_PLACES = np.arange(MOST_TOKENS * LAYERS * HEADS * WORDS, dtype=np.uint64).reshape(-1, LAYERS, HEADS, WORDS)


class Shape(NamedTuple):
    ranks: int
    stages: int
    block_size: int
    order: str


# Even workers are on one node, and odd ones on the other.
SHAPES = [
    Shape(1, 1, 16, "LBHNC"),
    Shape(2, 1, 16, "LBNHC"),
    Shape(1, 2, 8, "BLHNC"),
    Shape(1, 1, 32, "BLNHC"),
    Shape(2, 1, 32, "LHBNC"),
    Shape(1, 1, 8, "LBHNC"),
    Shape(1, 1, 16, "BHLNC"),
    Shape(2, 2, 16, "LBHNC"),
]


def kv(story, tokens):
    """As [token, layer, head, word]. No word is found in two places, or in two stories."""
    return (_PLACES[:tokens] + np.uint64(story << 20)) * np.uint64(0x9E3779B97F4A7C15)


def keys_of(story, tokens):
    return [b"%d/%d" % (story, position) for position in range(tokens // TOKENS_PER_KEY)]


class Rank:
    """A cache, seen through numpy as [block, token, layer, head, word]."""

    def __init__(self, client, shape, blocks, rank, stage):
        layers, heads = LAYERS // shape.stages, HEADS // shape.ranks
        layout = Layout(layers, blocks, heads, shape.block_size, 2 * WORDS, "bfloat16").in_order(shape.order)
        arena = client.make_arena(layout.nbytes)
        self.cache = client.allocate(
            layout,
            model="soak",
            arena=arena,
            rank=rank,
            ranks=shape.ranks,
            first_layer=stage * layers,
            total_layers=LAYERS,
            tokens_per_key=TOKENS_PER_KEY,
        )
        self._share = np.s_[:, stage * layers : (stage + 1) * layers, rank * heads : (rank + 1) * heads]
        words = np.ndarray((*layout.shape, WORDS), np.uint64, np.asarray(arena), 0, (*layout.byte_strides, 8))
        self._words = words.transpose(1, 3, 0, 2, 4)
        self._words[:] = CANARY

    def write(self, blocks, values, layer=slice(None)):
        self._words[blocks, :, layer] = self._in_blocks(values)[:, :, layer]

    def require(self, blocks, values):
        wrong = self._words[blocks] != self._in_blocks(values)
        assert not wrong.any(), f"wrong bytes: {wrong.sum()} of {wrong.size} words differ"

    def take_back(self, blocks):
        """The daemon has let go. A late read now delivers the canary, and a late write destroys it."""
        self._words[blocks] = CANARY

    def require_untouched(self, blocks):
        assert (self._words[blocks] == CANARY).all(), "wrong bytes: blocks were written outside any request"

    def _in_blocks(self, values):
        return values[self._share].reshape(-1, *self._words.shape[1:])


def ranks_of(client, shape, blocks):
    places = itertools.product(range(shape.ranks), range(shape.stages))
    return [Rank(client, shape, blocks, rank, stage) for rank, stage in places]
