"""The engine settings that the connector cannot serve, or serves with less."""

from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvd.connector.options import NO_PORTS_HERE
from kvd.protocol.errors import ConfigError


def require_supported(config: VllmConfig) -> None:
    """Refuse at start what would otherwise move the wrong bytes, or be ignored."""
    model, parallel, transfer = config.model_config, config.parallel_config, config.kv_transfer_config
    device, found = config.device_config.device_type, []
    if parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1:
        found.append("context parallelism")
    if model.enable_sleep_mode and not hasattr(KVConnectorBase_V1, "restore_kv_caches"):
        found.append("sleep mode before vLLM 0.36")
    if device != "cpu" and not model.disable_cascade_attn:
        # It takes a block with as many references as there are requests to be shared by them all.
        found.append("cascade attention, which its pins on blocks would mislead")
    if transfer.kv_port != KVTransferConfig.kv_port:
        found.append(f"kv_port, as {NO_PORTS_HERE}")
    if transfer.kv_buffer_device not in (device, "cpu", ""):
        found.append("a kv_buffer_device that is neither the engine's nor 'cpu'")
    if getattr(transfer, "enable_kv_checksum", False):
        found.append("enable_kv_checksum, whose sums a push does not carry")
    if found:
        raise ConfigError(f"KvdConnector does not support {'; nor '.join(found)}")


def rewrites_its_kv(config: VllmConfig) -> bool:
    """A drafter may go over tokens again, so nothing is final before the prompt's last step has ended."""
    return config.speculative_config is not None


def prefixes_can_be_reused(config: VllmConfig, cache_config: KVCacheConfig) -> bool:
    """Not where a token's KV depends on the tokens after it."""
    specs = [getattr(group, "kv_cache_spec", None) for group in cache_config.kv_cache_groups]
    looks_ahead = (
        (config.speculative_config and config.speculative_config.use_eagle())
        or any(getattr(spec, "non_causal", False) for spec in specs)  # as vLLM 0.32 marks it
        or "PrefixLM" in str(config.scheduler_config.scheduler_cls)  # and 0.36
    )
    return bool(config.model_config.is_prefix_caching_supported) and not looks_ahead
