"""Tiny models with random weights, one for each kind of KV cache."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.with_vllm.servers import Engine

VOCABULARY = 1024
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "eos_token_id": None,
    "initializer_range": 0.1,  # large enough for the answer to depend on early tokens
}
KINDS = {
    "llama": {"model_type": "llama"},
    # 64 KiB of KV a token, so that a transfer lasts a while
    "fat": {"model_type": "llama", "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 256},
    "mla": {
        "model_type": "deepseek_v3",
        "num_key_value_heads": 4,
        "first_k_dense_replace": 4,  # no experts
        "q_lora_rank": None,
        "kv_lora_rank": 512,  # the CPU's decode kernel takes only 512 + 64
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 32,
        "v_head_dim": 32,
    },
    "sliding": {
        "model_type": "gemma3_text",
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 64,
        "head_dim": 32,
        "query_pre_attn_scalar": 32,
        "tie_word_embeddings": True,
    },
    "mamba": {
        "model_type": "granitemoehybrid",
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "num_local_experts": 0,
        "shared_intermediate_size": 256,
        "attention_multiplier": 32**-0.5,
        "mamba_n_heads": 8,
        "mamba_n_groups": 1,
        "mamba_d_state": 16,
        "mamba_chunk_size": 32,
    },
}

_ARGUMENTS = (
    "--skip-tokenizer-init --return-tokens-as-token-ids "
    "--kv-cache-memory-bytes 67108864 --gpu-memory-utilization 0.1"
)
# What the CPU build needs to run them at all, with or without kvd.
_WORKAROUNDS = {
    "mla": '-cc {"custom_ops":["all","-rotary_embedding"]}',  # its own kernel gives wrong answers
    "mamba": "--max-num-batched-tokens 64 --max-num-seqs 8",  # it cannot keep a state from within a step
}


def tiny_engine(daemon, model, *roles, arguments="", **options):
    """`model` is from `write_model`."""
    arguments = f"{_ARGUMENTS} {_WORKAROUNDS.get(model.name, '')} {arguments}".split()
    return Engine(daemon, *roles, model=model, arguments=arguments, **options)


def write_model(kind, directory):
    """Writes the same weights every time, and returns where."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**COMMON | KINDS[kind]))
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            torch.nn.init.constant_(weight, -6)  # or Mamba forgets within a few tokens
    model.save_pretrained(directory / kind)
    return directory / kind
