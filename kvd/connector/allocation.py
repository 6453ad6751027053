"""Puts vLLM's KV cache into an arena, and reads its layout back from the tensors that vLLM made."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from vllm.config import CacheConfig

from kvd.client.sync import Client
from kvd.memory.arena import Arena
from kvd.memory.devices import context_bytes
from kvd.protocol.errors import ConfigError
from kvd.protocol.layout import Layout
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


def layout_of(layers: list[torch.Tensor], arena: Arena, blocks: int, head_size: int) -> Layout:
    """From real pointers and strides, so that no assumption about vLLM goes unchecked."""
    first = layers[0]
    offset = first.data_ptr() - arena.address
    if not 0 <= offset < arena.nbytes:
        raise ConfigError("vLLM placed its KV cache outside kvd's arena")
    step = layers[1].data_ptr() - first.data_ptr() if len(layers) > 1 else 0
    regular = all(
        (layer.shape, layer.stride(), layer.dtype, layer.data_ptr())
        == (first.shape, first.stride(), first.dtype, first.data_ptr() + index * step)
        for index, layer in enumerate(layers)
    )
    if not (regular and first.dim() == 4 and not first.shape[0] % blocks and first.stride(3) == 1):
        raise ConfigError(
            "KvdConnector needs equal, evenly spaced layers of [pages, heads, tokens, content] "
            f"for {blocks} blocks; "
            f"the first has shape {tuple(first.shape)} and strides {first.stride()}"
        )
    pages, heads, block_size, row_size = first.shape
    return Layout(
        layers=len(layers),
        blocks=pages,
        heads=heads,
        block_size=block_size,
        head_size=head_size,
        dtype=str(first.dtype).removeprefix("torch."),
        row_size=row_size,
        strides=(step, *(stride * first.itemsize for stride in first.stride()[:3])),
        offset=offset,
    )
