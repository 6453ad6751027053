"""What an engine's KV bytes mean: its weights, its model's config and its format of a page."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

import xxhash
from vllm.config import ModelConfig, VllmConfig

from kvd.protocol.errors import ConfigError

_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors"}
_NOT_OF_THE_MODEL = {"_name_or_path", "_commit_hash", "transformers_version"}
_LONGEST_VALUE = 120


def files_digest(files: list[Path]) -> str:
    digest = xxhash.xxh3_128()
    for file in files:
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, xxhash.xxh3_128).digest())
    return digest.hexdigest()


def changed_since(started: float, files: list[Path]) -> bool:
    """If so, an engine that started then may have loaded other contents than the files hold now."""
    links = {parent for file in files for parent in file.absolute().parents if parent.is_symlink()}
    stats = [*(file.stat() for file in files), *(each.lstat() for each in (*files, *links))]
    return any(stat.st_ctime >= started for stat in stats)


def weight_files(model: ModelConfig) -> list[Path]:
    path = Path(model.model)
    return [path] if path.is_file() else sorted(p for p in path.glob("*") if p.suffix in _WEIGHT_SUFFIXES)


def weights_identity(model: ModelConfig) -> str:
    """A hub's commit, or the contents of local files: a path says nothing, as files are replaced under it."""
    path = Path(model.model)
    if commit := None if path.exists() else getattr(model.revision, "resolved", None):
        return f"{model.model}@{commit}"
    files = weight_files(model)
    if not files:
        raise ConfigError(
            f"kvd cannot tell which weights {model.model_weights or model.model} holds; name them with "
            '"kv_connector_extra_config": {"weights_id": "NAME-AND-VERSION"}'
        )
    return f"files {files_digest(files)}"


def fingerprint(config: VllmConfig, layer_names: list[str], extras: Mapping[str, object]) -> dict[str, str]:
    """All but the weights and the layout. Field by field, so that a refusal can name the one that differs."""
    model = config.model_config
    layers = [config.compilation_config.static_forward_context[name] for name in layer_names]
    fields = {
        **extras,
        "model dtype": model.dtype,
        "cache dtype": config.cache_config.cache_dtype,
        "quantization": model.quantization,
        "random weights": config.load_config.load_format == "dummy" and model.seed,
        "sliding window off": model.disable_sliding_window,
        "drafter": config.speculative_config
        and (config.speculative_config.method, config.speculative_config.model),
        # On a CPU, each instruction set packs a page in its own way.
        "page format": sorted({f"{x.get_attn_backend().get_name()} {getattr(x, 'isa', '')}" for x in layers}),
    }
    effective = model.hf_config.to_dict()
    if "longrope" in str(effective):
        fields["max_model_len"] = model.max_model_len  # it selects the RoPE factors
    fields |= {f"config.{key}": value for key, value in effective.items() if key not in _NOT_OF_THE_MODEL}
    return {name: _short(json.dumps(value, sort_keys=True, default=str)) for name, value in fields.items()}


def _short(text: str) -> str:
    return (
        text if len(text) <= _LONGEST_VALUE else f"{text[:60]}... {xxhash.xxh3_128_hexdigest(text.encode())}"
    )
