"""The connector's own settings."""

from functools import cached_property
from pathlib import Path
from typing import Annotated

import msgspec
from vllm.config import VllmConfig
from vllm.utils.network_utils import get_ip

from kvd.protocol.errors import ConfigError
from kvd.protocol.paths import Sockets

Port = Annotated[int, msgspec.Meta(ge=0, le=65535)]

NO_PORTS_HERE = "the daemon has the only port: write peer.listen in kvd's config"
_MORIIO_KEYS_OF_THE_DAEMON = {
    "handshake_port": NO_PORTS_HERE,
    "notify_port": NO_PORTS_HERE,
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
