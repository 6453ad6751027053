"""Takes blocks out of the store: all of a model's, those that depend on images, or a replaced adapter's."""

import asyncio
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvd.protocol import limits
from kvd.protocol.messages import TierName
from kvd.protocol.spec import CacheSpec
from kvd.store.cutoffs import Births, Cutoffs
from kvd.store.labels import Adapter, Choice, Labels, with_images
from kvd.store.pool import Pool
from kvd.store.tier import Tier
from kvd.store.tiers import Tiers


class Resets:
    def __init__(self, tiers: Tiers) -> None:
        self._tiers = tiers
        self.cutoffs = Cutoffs()
        # The marks of contents, by model and the mark of a name. The oldest first
        self._adapters: dict[tuple[str, int], int] = {}

    async def reset(self, tier_name: TierName | None, model: str | None, only_images: bool) -> int:
        await self._tiers.until_settled()
        chosen = self._choose(tier_name, model)
        self.cutoffs.note({model, *(pool.model.name for _, pool in chosen if model)}, only_images)
        try:
            if only_images:
                return await self._drop(chosen, with_images)
            blocks = sum(pool.blocks for _, pool in chosen)
            await asyncio.gather(*[tier.retire(pool) for tier, pool in chosen])
            return blocks
        finally:
            await asyncio.gather(  # both are queued even if the client leaves
                self._tiers.ram.chore(lambda: None),  # an earlier reset may still be erasing its pools
                self._tiers.all[-1].chore(self.cutoffs.write),  # last, when a full disk has room again
            )

    async def load_adapter(self, model: str, adapter: Adapter) -> int:
        await self._tiers.until_settled()
        chosen, (mark, weights) = self._choose(None, model), adapter.marks
        for name in {model, *(name for _, pool in chosen for name in pool.names)}:
            self._adapters.pop((name, mark), None)  # or an entry under its other name would linger
        self._adapters[model, mark] = weights
        if len(self._adapters) > limits.ADAPTERS:
            del self._adapters[next(iter(self._adapters))]
        return await self._drop(chosen, adapter.replaces)

    def is_replaced(self, spec: CacheSpec, adapter: int, weights: int) -> bool:
        loaded = {self._adapters.get((model, adapter)) for model in (spec.model, spec.label)} - {None}
        return bool(loaded) and weights not in loaded

    def allow(self, spec: CacheSpec, labels: Labels, births: Births) -> NDArray[np.bool_]:
        """For each of a peer's blocks, whether it would still be here had it been saved here."""
        allowed = self.cutoffs.allow((spec.model, spec.label), labels, births)
        for adapter, weights in set(labels[["adapter", "weights"]].tolist()):
            if self.is_replaced(spec, adapter, weights):
                allowed &= labels["adapter"] != adapter
        return allowed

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
