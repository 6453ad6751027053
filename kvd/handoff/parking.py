"""Copies an offer that is kept waiting into RAM, so that its engine can have the blocks back."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack
from typing import Protocol

import numpy as np
from msgspec.structs import replace

from kvd.handoff.stock import Stock
from kvd.memory.caches import ServedCache
from kvd.memory.host import HostArena
from kvd.memory.movers import Movers
from kvd.protocol.messages import BACKGROUND

Copies = dict[Stock, ServedCache]


class Lender(Protocol):
    async def lend(self, nbytes: int) -> Callable[[], None]:
        """Set RAM aside, or raise CapacityError. Calling the result gives it back."""


async def copy_to_ram(stocks: list[Stock], lender: Lender, movers: Movers, held: ExitStack) -> Copies:
    """However this ends, closing `held` gives up what it took."""
    # Ranks that replicate a head hold the same bytes.
    distinct = {stock.cache.spec.region: stock for stock in stocks}
    copies = {region: await _copy(stock, lender, movers, held) for region, stock in distinct.items()}
    return {stock: copies[stock.cache.spec.region] for stock in stocks}


async def _copy(stock: Stock, lender: Lender, movers: Movers, held: ExitStack) -> ServedCache:
    loop, spec, count = asyncio.get_running_loop(), stock.cache.spec, len(stock.blocks)
    source = stock.cache.end(stock.blocks, spec.region)
    layout = source.packed(count, source.order)
    held.callback(await lender.lend(layout.nbytes))
    arena = await loop.run_in_executor(None, HostArena.create, layout.nbytes)
    held.callback(loop.run_in_executor, None, arena.close)
    copy = ServedCache(stock.generation, replace(spec, layout=layout), arena, on_unused=lambda: None)
    await movers.copy([(source, copy.end(np.arange(count), spec.region))], BACKGROUND)
    return copy
