"""Describes a rank's KV tensors to kvd: which caches they are, and what of them may be converted."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import get_pp_group, get_tensor_model_parallel_rank
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvd.client.arguments import CacheOptions
from kvd.connector.batch import Section
from kvd.connector.groups import Group, Keeps, read_groups
from kvd.connector.identity import fingerprint
from kvd.memory.arena import Arena
from kvd.protocol.errors import ConfigError
from kvd.protocol.layout import Layout

# These keep each token's K and V in a row of its own. Others, the CPU's among them, pack a page as they like.
_PLAIN_BACKENDS = {"FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION"} | {
    *("FLASH_ATTN_MLA", "FLASHINFER_MLA", "TRITON_MLA", "CUTLASS_MLA", "FLASHMLA")
}
_PLAIN_CACHE_DTYPES = {"auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2"}
_KEY_TOKENS = 16  # divides the usual block sizes, so that engines share the store whatever theirs

Kind = tuple[int, str]  # a group, and a spec in it


class RankSection(NamedTuple):
    number: int  # the same on every rank
    section: Section
    layers: list[str]
    layout: Layout
    options: CacheOptions


def layers_by_kind(cache_config: KVCacheConfig) -> dict[Kind, list[str]]:
    """Layers that share another's KV are left out."""
    groups = read_groups(cache_config)
    return {
        (number, repr(group.specs[tensor.layers[0]])): list(tensor.layers)
        for number, group in enumerate(groups)
        for tensor in cache_config.kv_cache_tensors
        if tensor.layers[0] in group.specs
    }


def of_all_stages(own: dict[Kind, list[str]], stages: int) -> list[dict[Kind, list[str]]]:
    gathered = [own] * stages
    if stages > 1:
        torch.distributed.all_gather_object(gathered, own, group=get_pp_group().cpu_group)
    return gathered


def rank_sections(
    config: VllmConfig,
    cache_config: KVCacheConfig,
    tensors: dict[str, torch.Tensor],
    arena: Arena,
    weights: str,
) -> Iterator[RankSection]:
    groups, own, model = read_groups(cache_config), layers_by_kind(cache_config), config.model_config
    whole: dict[Kind, list[str]] = {}
    for stage in of_all_stages(own, config.parallel_config.pipeline_parallel_size):
        for kind, names in stage.items():
            whole.setdefault(kind, []).extend(names)
    ranks = config.parallel_config.tensor_parallel_size
    for number, kind in enumerate(sorted(whole, key=lambda kind: kind[0])):
        if not (names := own.get(kind, [])):
            continue
        group = groups[kind[0]]
        layout = _layout_of(
            [tensors[name] for name in names], arena, cache_config.num_blocks, model.get_head_size()
        )
        page_tokens = group.block_size * cache_config.num_blocks // layout.blocks
        cuttable = layout.block_size == page_tokens and _has_plain_pages(config, group, names)
        key_tokens = math.gcd(page_tokens, _KEY_TOKENS) if cuttable else page_tokens
        total_heads = _total_heads(config, group, group.specs[names[0]], layout.heads)
        extras = {"layers": whole[kind]} if len(whole) > 1 else {}
        options = CacheOptions(
            model=weights,
            label=model.model,
            fingerprint=fingerprint(
                config, names, extras | ({} if total_heads else {"tensor parallelism": ranks})
            ),
            arena=arena,
            rank=get_tensor_model_parallel_rank(),
            ranks=ranks,
            total_heads=total_heads or layout.heads * ranks,
            first_layer=whole[kind].index(names[0]),
            total_layers=len(whole[kind]),
            whole_pages=not cuttable,
            tokens_per_key=key_tokens if cuttable else layout.block_size,
        )
        yield RankSection(number, Section(kind[0], page_tokens, key_tokens), names, layout, options)


def _layout_of(layers: list[torch.Tensor], arena: Arena, blocks: int, head_size: int) -> Layout:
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


def _has_plain_pages(config: VllmConfig, group: Group, names: list[str]) -> bool:
    """A window is left whole too: with another block size it would start at another token."""
    layers = config.compilation_config.static_forward_context
    return (
        group.keeps is Keeps.EVERY_TOKEN
        and config.cache_config.cache_dtype in _PLAIN_CACHE_DTYPES
        and all(layers[name].get_attn_backend().get_name() in _PLAIN_BACKENDS for name in names)
    )


def _total_heads(config: VllmConfig, group: Group, spec: Any, heads: int) -> int | None:
    """None where ranks do not simply share out heads, so that both engines need the same parallelism."""
    model = config.model_config
    if group.keeps is Keeps.A_STATE or heads != spec.num_kv_heads:
        return None
    if model.use_mla and heads == 1:
        return 1
    ranks, total = config.parallel_config.tensor_parallel_size, int(model.get_total_num_kv_heads())
    if heads > 1 or ranks == 1:
        return heads * int(ranks)
    # One head may be replicated. How often is known only if the layer is like the model's others.
    drafter = config.speculative_config and config.speculative_config.draft_model_config
    return total if total <= ranks and (drafter or model).model == model.model else None
