"""vLLM's cache groups: layers that share a table of blocks. Its versions describe them differently."""

from enum import Enum
from typing import Any, NamedTuple

from vllm.v1.kv_cache_interface import KVCacheConfig

from kvd.protocol.errors import ConfigError


class Keeps(Enum):
    EVERY_TOKEN = "every token"
    A_WINDOW = "a window"
    A_STATE = "a state"


# vLLM 0.36 names a group's kind by its manager, 0.32 by its spec.
_KINDS = {
    **dict.fromkeys(("FullAttentionManager", "FullAttentionSpec", "MLAAttentionSpec"), Keeps.EVERY_TOKEN),
    **dict.fromkeys(("SlidingWindowManager", "SlidingWindowSpec"), Keeps.A_WINDOW),
    **dict.fromkeys(("ChunkedLocalAttentionManager", "ChunkedLocalAttentionSpec"), Keeps.A_WINDOW),
    **dict.fromkeys(("MambaManager", "MambaSpec"), Keeps.A_STATE),
}


class Group(NamedTuple):
    keeps: Keeps
    block_size: int
    specs: dict[str, Any]  # by layer


def read_groups(cache_config: KVCacheConfig) -> list[Group]:
    """Refuses what would otherwise move the wrong bytes."""
    if not cache_config.kv_cache_groups:
        raise ConfigError("KvdConnector does not support a model with no KV cache")
    return [_read(group) for group in cache_config.kv_cache_groups]


def _read(group: Any) -> Group:
    if hasattr(group, "manager_cls"):
        kind, block_size, specs = group.manager_cls, group.block_size, group.kv_cache_specs
    else:
        spec = group.kv_cache_spec
        specs = getattr(spec, "kv_cache_specs", None) or dict.fromkeys(group.layer_names, spec)
        kind, block_size = type(next(iter(specs.values()), spec)), spec.block_size
    if kind.__name__ not in _KINDS or group.host_resident or not group.enable_kv_transfer:
        raise ConfigError(f"KvdConnector does not support a KV cache of {kind.__name__}")
    return Group(_KINDS[kind.__name__], block_size, specs)
