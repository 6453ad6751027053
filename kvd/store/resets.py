"""Takes blocks out of the store: all of a model's, those that depend on images, or a replaced adapter's."""

import asyncio
from typing import Any

from kvd.protocol import limits
from kvd.protocol.messages import TierName
from kvd.protocol.spec import CacheSpec
from kvd.store.labels import Adapter, Choice, with_images
from kvd.store.pool import Pool
from kvd.store.tier import Tier
from kvd.store.tiers import Tiers


class Resets:
    def __init__(self, tiers: Tiers) -> None:
        self._tiers = tiers
        self._adapters: dict[tuple[str, str], bytes] = {}  # digests, by model and name. The oldest first

    async def reset(self, tier_name: TierName | None, model: str | None, only_images: bool) -> int:
        await self._tiers.until_settled()
        chosen = self._choose(tier_name, model)
        if only_images:
            return await self._drop(chosen, with_images)
        blocks = sum(pool.blocks for _, pool in chosen)
        await asyncio.gather(*[tier.retire(pool) for tier, pool in chosen])
        return blocks

    async def load_adapter(self, model: str, adapter: Adapter) -> int:
        await self._tiers.until_settled()
        chosen = self._choose(None, model)
        for name in {model, *(name for _, pool in chosen for name in pool.names)}:
            self._adapters.pop((name, adapter.name), None)  # or an entry under its other name would linger
        self._adapters[model, adapter.name] = adapter.digest
        if len(self._adapters) > limits.ADAPTERS:
            del self._adapters[next(iter(self._adapters))]
        return await self._drop(chosen, adapter.replaces)

    def is_replaced(self, spec: CacheSpec, adapter: Adapter) -> bool:
        digests = {self._adapters.get((model, adapter.name)) for model in (spec.model, spec.label)} - {None}
        return bool(digests) and adapter.digest not in digests

    def _choose(self, tier_name: TierName | None, model: str | None) -> list[tuple[Tier[Any], Pool]]:
        return [
            (tier, pool)
            for tier in self._tiers.all
            for pool in tier.pools.values()
            if tier_name in (None, tier.name) and model in (None, *pool.names)
        ]

    async def _drop(self, chosen: list[tuple[Tier[Any], Pool]], choice: Choice) -> int:
        for chain in self._tiers.chains:
            chain.bar([pool for _, pool in chosen], choice)
        self._tiers.settled.clear()
        dropping = asyncio.gather(*[tier.drop(pool, choice) for tier, pool in chosen])
        dropping.add_done_callback(lambda _: self._tiers.settled.set())
        return sum(await asyncio.shield(dropping))  # it goes on to its end if its client leaves
