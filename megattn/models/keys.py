"""A ModelConfig as plain keys and values, which is how checkpoints and exported models store it."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

from megattn.layers.config import AttentionConfig
from megattn.models.config import ModelConfig

# These keys say where the weights come from and how a step is computed. All others say what the model computes.
NOT_ARCHITECTURE = ("init_from", "recompute", "keep_attention", "keep_outputs", "scan_layers", "backend", "tiling")


def plain(value: Any) -> Any:
    """Returns a config, or any part of one, as the dicts and lists that JSON holds."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.name != "mask"]
        return {name: plain(getattr(value, name)) for name in names}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def architecture(keys: dict[str, Any]) -> dict[str, Any]:
    """Returns those of a model's or a layer's keys that say what it computes."""
    kept = {key: value for key, value in keys.items() if key not in NOT_ARCHITECTURE}
    if "attention" in kept:
        kept["attention"] = architecture(kept["attention"])
    if "layer_pattern" in kept:
        kept["layer_pattern"] = list(map(architecture, kept["layer_pattern"]))
    return kept


def model_config(keys: dict[str, Any]) -> ModelConfig:
    built: dict[str, Any] = keys | {"attention": AttentionConfig(**keys["attention"])}
    return ModelConfig(**built)


def loose_functions(keys: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields each of a model's keys that names a function by the path of its file, with its value."""
    for layer in (keys["attention"], *keys.get("layer_pattern", ())):
        yield from ((key, layer[key]) for key in ("mask_mod", "score_mod") if ".py:" in str(layer.get(key)))


def differences(before: ModelConfig, after: ModelConfig) -> dict[str, str]:
    """Returns each key in which two architectures differ, with the words "from X to Y" for its first such layer.

    It goes through every field, so a field that is added later counts too. Two spellings of one model do not differ.
    """
    found: dict[str, str] = {}
    pairs = [("model", _model_values(before), _model_values(after))]
    for old, new in zip(before.layers(), after.layers(), strict=False):
        pairs.append(("model.attention", _layer_values(old), _layer_values(new)))
    for prefix, old_values, new_values in pairs:
        for key, then in old_values.items():
            if (now := new_values[key]) != then:
                found.setdefault(f"{prefix}.{key}", f"from {json.dumps(then)} to {json.dumps(now)}")
    return found


def _model_values(config: ModelConfig) -> dict[str, Any]:
    values = architecture(plain(config)) | {"ffn_hidden_size": config.ffn_size}
    return {key: value for key, value in values.items() if key not in ("attention", "layer_pattern", "init_std")}


def _layer_values(layer: AttentionConfig) -> dict[str, Any]:
    left = (layer.window_size or (-1, 0))[0]
    return architecture(plain(layer)) | {
        "num_query_groups": layer.kv_heads,
        "kv_channels": layer.head_size,
        "causal": layer.is_causal,
        "chunk_by_document": layer.chunk_by_document or not layer.chunk_size,
        "window_size": None if left < 0 else [left, 0],  # A GPT's layers are causal.
        "softmax_scale": float(f"{layer.scale:.12g}"),
        "add_qkv_bias": layer.add_qkv_bias or layer.add_bias_linear,
    }
