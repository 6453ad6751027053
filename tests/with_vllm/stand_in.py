"""A stand-in for a model, on vLLM's real cache specs.

For each token it writes a number that depends on the whole prefix, the layer and the head. At every step it
checks all the KV that a real layer would read.
"""

import itertools
import zlib
from dataclasses import dataclass

import numpy as np
import torch
import vllm
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_layout import KVCacheLayout

BLOCK, HEADS, HEAD_SIZE, WINDOW = 16, 2, 32, 40
LAYERS = ["layers.0", "layers.1", "layers.2"]
VLLM_0_32 = vllm.__version__.startswith("0.32")
_ATTENTION = {
    "full": ("FullAttention", {}),
    "window": ("SlidingWindow", {"sliding_window": WINDOW}),
    "chunked": ("ChunkedLocalAttention", {"attention_chunk_size": 4 * BLOCK}),
    "cross": ("CrossAttention", {}),
}


def prefix_values(request):
    salt = zlib.crc32(f"{request.cache_salt}{request.lora_request}".encode())
    tokens = request.all_token_ids[: request.num_computed_tokens]
    return torch.tensor(
        list(itertools.accumulate(tokens, lambda h, t: (h * 31 + t) % 999_983, initial=salt))[1:]
    )


@dataclass(frozen=True)
class Shape:
    kinds: tuple = ("full",) * len(LAYERS)  # of each layer: a key of _ATTENTION, or "state"
    tp: int = 1
    pp: int = 1
    blocks: int = 48
    block_size: int = BLOCK
    page_size: int | None = None  # the kernel's blocks
    order: str = "LBHNC"
    backend: str = "STAND_IN"
    dtype: torch.dtype = torch.float32
    prefix_caching: bool = True
    hooks: bool = True  # off, as under CUDA graphs
    longest: int = 256  # tokens of a request
    step_tokens: int = 96
    step_requests: int = 4

    @property
    def groups(self):
        return list(dict.fromkeys(self.kinds))

    @property
    def page_sizes(self):
        return self.page_size and [None if kind == "state" else self.page_size for kind in self.groups]

    def has_hook(self, name):
        return self.hooks and self.kinds[LAYERS.index(name)] != "state"

    def cache_config(self, stage):
        own = list(np.array_split(LAYERS, self.pp)[stage])
        names = [
            [n for n, k in zip(LAYERS, self.kinds, strict=True) if k == kind and n in own]
            for kind in self.groups
        ]
        specs, groups = zip(*map(self._group, self.groups, names), strict=True)
        size, order = max(map(len, names)) * self.blocks * specs[0].page_size_bytes, KVCacheLayout[self.order]
        tensors = [
            interface.KVCacheTensor(
                size, layers, *interface.compute_layout_strides(spec, self.blocks, len(layers), order)[:2]
            )
            for spec, layers in zip(specs, names, strict=True)
            if layers
        ]
        return interface.KVCacheConfig(self.blocks, tensors, list(groups))

    def _group(self, kind, names):
        heads = max(1, HEADS // self.tp)
        if kind == "state":
            page = self.block_size * heads * 2 * HEAD_SIZE * self.dtype.itemsize
            size = self.block_size if self.prefix_caching else self.longest
            fields = {
                "block_size": size,
                "shapes": ((5,),),
                "dtypes": (torch.float32,),
                "page_size_padded": page,
            }
            name, params = "Mamba", {"enable_prefix_caching": self.prefix_caching}
            if VLLM_0_32:
                params = {"mamba_cache_mode": "align" if self.prefix_caching else "none"}
        else:
            fields = {
                "block_size": self.block_size,
                "num_kv_heads": heads,
                "head_size": HEAD_SIZE,
                "dtype": self.dtype,
            }
            name, params = _ATTENTION[kind]
        if VLLM_0_32:
            spec = getattr(interface, f"{name}Spec")(**fields, **params)
            return spec, interface.KVCacheGroupSpec(names, spec)
        spec = (interface.MambaSpec if kind == "state" else interface.AttentionSpec)(**fields)
        manager = getattr(managers, f"{name}Manager").config(**params)
        return spec, interface.KVCacheGroup(dict.fromkeys(names, spec), manager, spec.block_size)

    def run_layer(self, name, pages, rank, values, count, block_ids):
        """Computes the last `count` of the tokens that have these `values`."""
        layer, end = LAYERS.index(name), len(values)
        kind, start = self.kinds[layer], end - count
        table = torch.tensor(block_ids[self.groups.index(kind)])
        if kind == "state":
            states, size = (
                pages[:, 0, 0].view(torch.float32),
                self.block_size if self.prefix_caching else self.longest,
            )
            before, after = (values[n - 1] * 8 + layer * HEADS + rank for n in (start, end))
            assert not start or (states[table[(start - 1) // size]] == before).all(), (
                "it runs on a wrong state"
            )
            states[table[(end - 1) // size]] = after.float()
            return
        first = {"full": 0, "window": max(0, start - WINDOW + 1), "chunked": start - start % (4 * BLOCK)}[
            kind
        ]
        positions, page_size = torch.arange(first, end), pages.shape[2]
        each = self.block_size // page_size
        ids = table[positions // self.block_size] * each + positions // page_size % each
        heads = torch.arange(pages.shape[1]) + rank * HEADS // self.tp
        rows = (values[positions, None] * 8 + layer * HEADS + heads).float()[..., None]
        pages, slots = pages.view(torch.float32), positions % page_size
        pages[ids[-count:], :, slots[-count:]] = rows[-count:]
        assert (pages[ids, :, slots] == rows).all(), "it runs on wrong KV"
