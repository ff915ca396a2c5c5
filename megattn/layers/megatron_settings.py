"""Reads AttentionConfig's fields from Megatron's or NeMo's settings, without importing Megatron, NeMo or torch."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

_SAME_NAME = (
    "hidden_size",
    "num_attention_heads",
    "num_query_groups",
    "kv_channels",
    "softmax_scale",
    "qk_layernorm",
    "layernorm_epsilon",
    "rotary_base",
    "rotary_interleaved",
)
# Each field maps to its other names in Megatron or NeMo, and to Megatron's default, which may differ from ours.
_ALIASES: dict[str, tuple[tuple[str, ...], Any]] = {
    "attention_dropout": ((), 0.1),
    "add_bias_linear": (("bias",), True),
    "add_qkv_bias": (("qkv_bias",), False),
    "rotary_percent": (("rotary_percentage",), 1.0),
    "softcap": (("attn_logit_softcapping",), None),
}
# These settings change attention in ways that SparseSelfAttention cannot reproduce, so setting any of them is an error.
_REFUSED = (
    "attention_output_gate",
    "experimental_attention_variant",
    "headscale",
    "mrope_section",
    "multi_latent_attention",
    "qk_clip",
    "qk_l2_norm",
    "rope_scaling",
    "rotary_seq_len_interpolation_factor",
    "scale_positional_embedding",
    "seq_len_interpolation_factor",
    "use_rope_scaling",
)
_WINDOW = ("window_size", "window_attn_skip_freq")
_STAY = "keep Megatron's layer, and swap its core attention"
_ROPE_FREE = ("learned_absolute", "none")


class _Source:
    """Gives uniform access to settings held in an object's attributes, a mapping's keys or a YAML file's blocks."""

    def __init__(self, source: Any, changes: Mapping[str, Any]) -> None:
        if isinstance(source, str | os.PathLike):
            from omegaconf import OmegaConf

            source = OmegaConf.load(os.fspath(source))
        self.blocks = [changes, source]
        for name in ("model", "language_model"):
            if isinstance(source, Mapping) and isinstance(source.get(name), Mapping):
                self.blocks.insert(1, source := source[name])

    def get(self, *names: str, default: Any = None) -> Any:
        for block in self.blocks:
            for name in names:
                if (value := _lookup(block, name)) is not None:
                    return value
        return default


def _lookup(block: Any, name: str) -> Any:
    return block.get(name) if isinstance(block, Mapping) else getattr(block, name, None)


def fields(source: Any, layer_number: int | None, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keyword arguments for the AttentionConfig that `source` describes.

    `changes` takes precedence over `source`. It may hold AttentionConfig's fields, and position_embedding_type.
    """
    settings = _Source(source, changes)
    _check(settings, layer_number)
    found = {name: settings.get(name) for name in _SAME_NAME}
    found |= {name: settings.get(name, *others, default=default) for name, (others, default) in _ALIASES.items()}
    found["window_size"] = window_of({name: settings.get(name) for name in _WINDOW}, layer_number)
    found["learnable_sinks"] = settings.get("softmax_type") == "learnable"
    if settings.get("group_query_attention") is False:
        found["num_query_groups"] = None
    if settings.get("normalize_attention_scores") is False:
        found["softmax_scale"] = 1.0
    if scalar := settings.get("query_pre_attn_scalar"):
        found["softmax_scale"] = scalar**-0.5
    if not _uses_rope(settings, layer_number):
        found["rotary_percent"] = 0.0
    found |= {name: value for name, value in changes.items() if name not in (*found, "position_embedding_type")}
    found |= {name: None for name, value in changes.items() if value is None}
    return {name: value for name, value in found.items() if value is not None}


def window_of(config: Any, layer_number: int | None) -> tuple[int, ...] | None:
    """Returns the sliding window of a layer, or None if the layer has no window.

    Layers count from 1. If window_attn_skip_freq is a number n, every nth layer has no window.
    """
    size, skip = (_lookup(config, name) for name in _WINDOW)
    if isinstance(size, int):
        raise ValueError(f"window_size must be a pair [left, right], got {size}: a window of W keys is [W - 1, 0]")
    if not size or skip is None:
        return tuple(size) if size else None
    assert layer_number is not None
    return tuple(size) if (layer_number % skip if isinstance(skip, int) else _entry(skip, layer_number)) else None


def _entry(pattern: Any, layer_number: int) -> bool:
    if isinstance(pattern, str) or layer_number > len(pattern):
        raise ValueError(f"the layer pattern {pattern!r} must be a number, or a list that reaches layer {layer_number}")
    return bool(pattern[layer_number - 1])


def _uses_rope(settings: _Source, layer_number: int | None) -> bool:
    kind = "rope" if settings.get("use_rotary_position_embeddings") else settings.get("position_embedding_type")
    if kind not in ("rope", *_ROPE_FREE):
        raise ValueError(
            f"position_embedding_type must be rope, {' or '.join(_ROPE_FREE)}, got {kind!r}. A TransformerConfig "
            "does not hold it: pass it as a keyword, with the rotary_base and rotary_percent that GPTModel got"
        )
    skip = settings.get("no_rope_freq")
    if kind != "rope" or not skip or layer_number is None:
        return bool(kind == "rope")
    return bool(layer_number % skip) if isinstance(skip, int) else not _entry(skip, layer_number)


def _check(settings: _Source, layer_number: int | None) -> None:
    for name in ("hidden_size", "num_attention_heads"):
        if settings.get(name) is None:
            raise ValueError(f"found no {name}: pass a TransformerConfig, or a YAML file or block with a model's sizes")
    for name in _REFUSED:
        if value := settings.get(name):
            raise ValueError(f"{name} is {value!r}, which SparseSelfAttention does not support: {_STAY}")
    for name, allowed in (("softmax_type", ("vanilla", "learnable")), ("attention_type", ("multihead",))):
        if (value := settings.get(name, default=allowed[0])) not in allowed:
            raise ValueError(f"{name} is {value!r}, but SparseSelfAttention has only {' and '.join(allowed)}: {_STAY}")
    if settings.get("qk_layernorm"):
        norm = settings.get("normalization", default="LayerNorm")
        if norm.lower() != "rmsnorm" or settings.get("layernorm_zero_centered_gamma"):
            raise ValueError(
                f"qk_layernorm needs normalization RMSNorm (got {norm}) and no zero-centred gamma: {_STAY}"
            )
    if layer_number is None:
        for name in ("window_attn_skip_freq", "no_rope_freq"):
            if settings.get(name):
                raise ValueError(f"{name} makes the layers differ: say which with layer_number, counting from 1")
    elif type(layer_number) is not int or layer_number < 1:
        raise ValueError(f"layer_number counts from 1, as in Megatron, got {layer_number!r}")
