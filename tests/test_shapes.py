"""Hand-offs and the store between engines of any two shapes, held against plain indexing."""

import itertools
import secrets
from contextlib import ExitStack
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from kvd import InvalidRequestError, Layout
from tests.support import LAYOUT, fill, holds, keys_of, save, settle

LAYERS, HEADS, BLOCKS, ROW = 4, 4, 30, 6


class Rank(NamedTuple):
    cache: object
    layers: slice
    heads: slice


class Engine(NamedTuple):
    ranks: list
    block_size: int
    block_ids: list

    def pages(self, rank):
        """[layer, block, head, token, byte]"""
        return torch.stack([layer.view(torch.uint8) for layer in rank.cache.layers]).cpu()

    def place(self, pages, rank, tokens, span):
        """Index into `pages` one token at a time. `tokens` is [layer, head, token, byte]."""
        for token in span:
            block, slot = divmod(token, self.block_size)
            pages[:, self.block_ids[block], :, slot] = tokens[rank.layers, rank.heads, token]

    def write(self, tokens):
        for rank in self.ranks:
            self.place(pages := self.pages(rank), rank, tokens, range(len(self.block_ids) * self.block_size))
            for layer, page in zip(rank.cache.layers, pages, strict=True):
                layer.view(torch.uint8).copy_(page)
            settle(rank.cache)

    def has_only(self, tokens, span):
        for rank in self.ranks:
            self.place(expected := torch.zeros_like(self.pages(rank)), rank, tokens, span)
            if not self.pages(rank).equal(expected):
                return False
        return True


def draw_engine(data, clients, stack, length, *, sizes=(1, 2, 3, 4, 6), **options):
    tp, block_size = data.draw(st.sampled_from([1, 2, 4, 8])), data.draw(st.sampled_from(sizes))
    cuts = sorted(data.draw(st.sets(st.integers(1, LAYERS - 1), max_size=1 if tp > 2 else 2)))
    order, gap = "".join(data.draw(st.permutations("LBHN"))) + "C", data.draw(st.sampled_from([1, 3]))
    ranks, heads = [], max(1, HEADS // tp)
    for (first, stop), rank in itertools.product(itertools.pairwise([0, *cuts, LAYERS]), range(tp)):
        layout = Layout(stop - first, BLOCKS, heads, block_size, ROW // 2, "float8_e4m3fn").in_order(order)
        layout = replace(layout, strides=tuple(gap * stride for stride in layout.strides), offset=gap)
        client = data.draw(st.sampled_from(clients))
        place = {
            "rank": rank,
            "ranks": tp,
            "total_heads": HEADS,
            "first_layer": first,
            "total_layers": LAYERS,
        }
        cache = client.allocate(layout, model="shapes", **place, **options)
        stack.callback(cache.close)
        head = rank * HEADS // tp
        ranks.append(Rank(cache, slice(first, stop), slice(head, head + heads)))
    return Engine(ranks, block_size, data.draw(st.permutations(range(BLOCKS)))[: -(-length // block_size)])


def random_tokens():
    return torch.randint(1, 256, (LAYERS, HEADS, BLOCKS + 6, ROW), dtype=torch.uint8)


@pytest.fixture
def clients(allocate, shared_daemons):
    """Each has a cache, which keeps its daemon's context on a GPU from example to example."""
    return [allocate(node).client for node in shared_daemons]


many = settings(deadline=None, derandomize=True, max_examples=60, suppress_health_check=list(HealthCheck))


@many
@given(data=st.data(), length=st.integers(1, 24), pushed=st.booleans())
def test_a_hand_off_moves_what_plain_indexing_does(clients, device, data, length, pushed):
    tokens = random_tokens()
    with ExitStack() as stack:
        sender = draw_engine(data, clients if pushed else clients[:1], stack, length, device=device)
        receiver = draw_engine(data, clients, stack, length, device=device)
        sender.write(tokens)
        blocks, start = sender.block_ids, data.draw(st.integers(0, len(receiver.block_ids)))
        if pushed:
            ticket = data.draw(st.sampled_from(clients)).meeting(secrets.token_hex())
            ends = [rank.cache.push(ticket, [], total=len(blocks)) for rank in sender.ranks]
        else:
            ticket = clients[0].offer([rank.cache.handle for rank in sender.ranks], blocks)
            ends = [clients[0].finished(ticket)]
        ends += [rank.cache.pull(ticket, receiver.block_ids[start:], start=start) for rank in receiver.ranks]
        cuts = sorted(data.draw(st.sets(st.integers(0, len(blocks)), max_size=2)) | {0, len(blocks)})
        for (first, stop), rank in itertools.product(
            itertools.pairwise(cuts), sender.ranks if pushed else ()
        ):
            rank.cache.advance(ticket, blocks[first:stop], layers=0)
            for layer in range(rank.cache.layout.layers):
                rank.cache.advance(ticket, layers=layer + 1)
        assert [end.exception() for end in ends] == [None] * len(ends)
        last = min(len(engine.block_ids) * engine.block_size for engine in (sender, receiver))
        assert receiver.has_only(tokens, range(start * receiver.block_size, last))


@many
@given(data=st.data(), length=st.sampled_from([12, 24]))
def test_the_store_returns_what_plain_indexing_does(clients, device, data, length):
    tokens, keys = random_tokens(), keys_of(secrets.token_hex(8), length // 2)
    with ExitStack() as stack:
        saver, loader = (
            draw_engine(data, clients[:1], stack, length, sizes=(2, 4, 6), tokens_per_key=2, device=device)
            for _ in range(2)
        )
        saver.write(tokens)
        assert clients[0].save(
            [rank.cache.handle for rank in saver.ranks], keys, saver.block_ids
        ).result() == len(keys)
        for rank in loader.ranks:
            assert rank.cache.lookup(keys) == len(keys)
            rank.cache.load(keys, loader.block_ids).result()
        assert loader.has_only(tokens, range(length))


def test_stages_and_block_sizes_convert_from_disk_too(allocate, start_store, tmp_path):
    daemon = start_store(1, disk="1MiB", disk_dir=str(tmp_path))
    whole = allocate(daemon, tokens_per_key=2)
    fill(whole, range(8), "a")
    assert whole.save(keys_of("a", 16), range(8)).result() == 16
    stage = allocate(
        daemon, replace(LAYOUT, layers=1, block_size=8), first_layer=2, total_layers=3, tokens_per_key=2
    )
    stage.load(keys_of("a", 16), range(4)).result()
    expected, found = (
        pages.view(torch.uint8).transpose(0, 1).flatten(1, 2)
        for pages in (whole.layers[2][:8], stage.layers[0][:4])
    )
    assert found.equal(expected)
    with pytest.raises(InvalidRequestError, match="all 3 layers"):
        stage.save(keys_of("b", 4), [0]).result()


def test_caches_may_overlay_one_arena(allocate, device):
    client = allocate().client
    arena = client.make_arena(LAYOUT.nbytes, device=device)
    full, window = (client.allocate(LAYOUT, model="m", fingerprint={"group": n}, arena=arena) for n in "ab")
    fill(full, [1], "a")
    assert holds(window, [1], "a")
    full.close()
    with pytest.raises(InvalidRequestError, match="closed"):
        window.offer([2])


def test_a_reservation_of_any_keys_keeps_those_that_are_held(allocate, start_store):
    cache, keys = allocate(start_store(4)), keys_of("a", 6)
    fill(cache, range(6), "a")
    cache.save(keys[2:4], [2, 3]).result()
    with cache.reserve(keys, leading=False) as reservation:
        assert list(reservation.found.result()) == [0, 0, 1, 1, 0, 0]
        assert save(cache, "flood", 4) == 2
        cache.load(keys[2:4], [8, 9]).result()
    assert holds(cache, [8, 9], "a", start=2)
