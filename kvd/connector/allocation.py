"""Puts vLLM's KV cache into an arena."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from vllm.config import CacheConfig

from kvd.client.sync import Client
from kvd.memory.arena import Arena
from kvd.memory.devices import context_bytes
from kvd.protocol.errors import ConfigError
from kvd.protocol.sizes import format_size


class ArenaAllocator(TorchFunctionMode):
    """vLLM makes its whole cache with one `torch.zeros`. Within this context, an arena answers that call."""

    def __init__(self, client: Client, nbytes: int, config: CacheConfig) -> None:
        super().__init__()
        self._config = config
        self._client = client
        self._nbytes = nbytes
        self.arena: Arena | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.zeros and args == (self._nbytes,) and kwargs.get("dtype") is torch.int8:
            if (device := torch.device(kwargs["device"])).type == "cuda":
                device = torch.device(
                    "cuda", torch.cuda.current_device() if device.index is None else device.index
                )
                total = torch.cuda.get_device_properties(device).total_memory
                require_room_for_daemon(self._config, total, context_bytes(str(device)))
            self.arena = self._client.make_arena(self._nbytes, device=str(device))
            return self.arena.tensor(self._nbytes)  # vLLM goes by its storage's size
        return func(*args, **kwargs)


def require_room_for_daemon(config: CacheConfig, total: int, context: int) -> None:
    """vLLM sizes its cache before the daemon has a context on the GPU. That must fit in what is left."""
    share = getattr(config, "resolved_gpu_memory_utilization", config.gpu_memory_utilization)
    if config.kv_cache_memory_bytes is None and share * total + context > total:
        raise ConfigError(
            f"kvd's context takes {format_size(context)} of the GPU's {format_size(total)}: "
            f"lower --gpu-memory-utilization from {share} to {100 * (total - context) // total / 100} or less"
        )
