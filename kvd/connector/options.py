"""The connector's own settings, and the engine settings that it cannot serve."""

import msgspec
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvd.protocol.errors import ConfigError

_KEEP_EVERY_TOKEN = {"FullAttentionManager", "FullAttentionSpec", "MLAAttentionSpec"}


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """kv_connector_extra_config"""

    runtime_dir: str | None = None
    store: bool = True
    weights_id: str | None = None  # stands for the weights in the fingerprint, in place of their hash


def read_options(config: VllmConfig) -> Options:
    try:
        return msgspec.convert(config.kv_transfer_config.kv_connector_extra_config, Options)
    except msgspec.ValidationError as error:
        keys = ", ".join(Options.__struct_fields__)
        raise ConfigError(f"kv_connector_extra_config: {error}; KvdConnector takes {keys}") from None


def require_supported(config: VllmConfig, cache_config: KVCacheConfig) -> None:
    """Refuse at start what would otherwise move the wrong bytes."""
    parallel = config.parallel_config
    kinds = [
        # vLLM 0.36 names a group's kind by its manager, 0.32 by its spec.
        (getattr(group, "manager_cls", None) or type(group.kv_cache_spec)).__name__
        for group in cache_config.kv_cache_groups
    ]
    unsupported = {
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "context parallelism": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
        > 1,
        "sleep mode": config.model_config.enable_sleep_mode,
        f"a KV cache of {' and '.join(kinds)}": len(kinds) != 1 or kinds[0] not in _KEEP_EVERY_TOKEN,
    }
    if found := [what for what, present in unsupported.items() if present]:
        raise ConfigError(f"KvdConnector does not support {', nor '.join(found)}")


def prefixes_can_be_reused(config: VllmConfig, cache_config: KVCacheConfig) -> bool:
    """Not where a token's KV depends on the tokens after it."""
    (group,) = cache_config.kv_cache_groups
    return bool(config.model_config.is_prefix_caching_supported) and not (
        (
            config.speculative_config and config.speculative_config.use_eagle()
        )  # its drafter looks a token ahead
        or getattr(getattr(group, "kv_cache_spec", None), "non_causal", False)  # as vLLM 0.32 marks it
        or "PrefixLM" in str(config.scheduler_config.scheduler_cls)  # and 0.36
    )
