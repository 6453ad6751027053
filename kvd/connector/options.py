"""The connector's own settings, and the engine settings that it cannot serve."""

from functools import cached_property
from pathlib import Path
from typing import Annotated

import msgspec
from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.utils.network_utils import get_ip
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvd.protocol.errors import ConfigError
from kvd.protocol.paths import Sockets

Port = Annotated[int, msgspec.Meta(ge=0, le=65535)]

_PORTS = "the daemon has the only port: write peer.listen in kvd's config"
_MORIIO_KEYS_OF_THE_DAEMON = {
    "handshake_port": _PORTS,
    "notify_port": _PORTS,
    "transfer_timeout": "write peer.timeout in kvd's config",
    "defer_timeout": "write handoff.lease in kvd's config",
    **dict.fromkeys(
        ("backend", "qp_per_transfer", "post_batch_size", "num_workers"),
        "the daemon moves the bytes: see [peer] in kvd's config",
    ),
}


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True, dict=True):
    """kv_connector_extra_config. Those from `proxy_ip` on are named as in vLLM's MoRIIO connector."""

    runtime_dir: str | None = None
    store: bool = True
    weights_id: str | None = None  # stands for the weights in the fingerprint, in place of their hash
    proxy_ip: str = ""
    proxy_ping_port: Port = 0
    http_port: Port = 0
    host_ip: str = ""
    read_mode: bool = False
    recv_abort_timeout: Annotated[float, msgspec.Meta(gt=0)] = 120

    @cached_property
    def host(self) -> str:
        return self.host_ip or str(get_ip())

    @cached_property
    def daemon(self) -> str:
        """Equal in those processes of an engine that have the same daemon."""
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text()} {Sockets(self.runtime_dir).directory}"


def read_options(config: VllmConfig) -> Options:
    given = config.kv_transfer_config.kv_connector_extra_config
    for key in given.keys() & _MORIIO_KEYS_OF_THE_DAEMON:
        raise ConfigError(f"kv_connector_extra_config: leave {key} out; {_MORIIO_KEYS_OF_THE_DAEMON[key]}")
    try:
        options = msgspec.convert(given, Options, strict=False)  # MoRIIO's examples have numbers in quotes
    except msgspec.ValidationError as error:
        keys = ", ".join(Options.__struct_fields__)
        raise ConfigError(f"kv_connector_extra_config: {error}; KvdConnector takes {keys}") from None
    if options.proxy_ip and not (options.proxy_ping_port and options.http_port):
        raise ConfigError(
            "kv_connector_extra_config: proxy_ip needs proxy_ping_port and this engine's http_port"
        )
    if options.proxy_ip and config.kv_transfer_config.kv_role == "kv_both":
        raise ConfigError(
            "the router at proxy_ip needs to know this engine's kv_role: kv_producer or kv_consumer"
        )
    return options


def require_supported(config: VllmConfig) -> None:
    """Refuse at start what would otherwise move the wrong bytes, or be ignored."""
    parallel, transfer, device = (
        config.parallel_config,
        config.kv_transfer_config,
        config.device_config.device_type,
    )
    unsupported = {
        "context parallelism": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
        > 1,
        "sleep mode before vLLM 0.36": config.model_config.enable_sleep_mode
        and not hasattr(KVConnectorBase_V1, "restore_kv_caches"),
        # It takes a block with as many references as there are requests to be shared by them all.
        "cascade attention, which its pins on blocks would mislead": device != "cpu"
        and not config.model_config.disable_cascade_attn,
        f"kv_port, as {_PORTS}": transfer.kv_port != KVTransferConfig.kv_port,
        "a kv_buffer_device that is neither the engine's nor 'cpu'": transfer.kv_buffer_device
        not in (device, "cpu", ""),
        "enable_kv_checksum, whose sums a push does not carry": getattr(
            transfer, "enable_kv_checksum", False
        ),
    }
    if found := [what for what, present in unsupported.items() if present]:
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
