"""The transfers that benchmarks time: Llama-3-8B's KV, in 16-token blocks with shuffled ids."""

from typing import NamedTuple

from kvd.protocol.layout import Layout


class Case(NamedTuple):
    name: str
    about: str
    heads: int
    blocks: int

    @property
    def layout(self) -> Layout:
        """A cache with room to shuffle in."""
        blocks = max(2 * self.blocks, 64)
        return Layout(
            layers=32, blocks=blocks, heads=self.heads, block_size=16, head_size=128, dtype="bfloat16"
        )

    @property
    def nbytes(self) -> int:
        return self.blocks * self.layout.block_bytes


CASES = {
    case.name: case
    for case in (
        Case("large", "4,096 tokens", heads=8, blocks=256),
        Case("fine", "one TP-8 shard of 4,096 tokens", heads=1, blocks=256),
        Case("short", "one TP-8 shard of 512 tokens", heads=1, blocks=32),
        Case("tiny", "one block", heads=8, blocks=1),
    )
}
