"""Where the store's blocks are in engines' caches."""

from kvd.memory.caches import ServedCache
from kvd.memory.plan import Blocks, End, cover, cut
from kvd.protocol.errors import InvalidRequestError
from kvd.protocol.spec import Region
from kvd.store.index import Keys

Share = tuple[Region, End]  # some of the model's layers and heads, and where they are in a cache


def require_keys_for(cache: ServedCache, keys: Keys, blocks: Blocks) -> None:
    each = cache.spec.layout.block_size // cache.spec.stored.layout.block_size
    if len(keys) != each * len(blocks):
        raise InvalidRequestError(
            f"there are {len(keys)} keys for {len(blocks)} blocks, which take {each} each"
        )


def by_key(cache: ServedCache, blocks: Blocks, region: Region) -> End:
    return cut(cache.end(blocks, region), cache.spec.stored.layout.block_size)


def shares_of(caches: list[ServedCache], blocks: Blocks) -> list[Share]:
    """Each of the model's layers and heads once, from the first rank that has it."""
    whole, held = caches[0].spec.stored.region, [cache.spec.region for cache in caches]
    if (shares := cover(whole, held)) is None:
        raise InvalidRequestError(
            f"a save needs all {whole.heads[1]} heads of all {whole.layers[1]} layers, but these caches have "
            f"{'; '.join(map(str, held))}: give every rank's handle to Client.save"
        )
    return [(region, by_key(caches[holder], blocks, region)) for holder, region in shares]
