"""Reads AttentionConfig's fields from Megatron's or NeMo's settings, without importing Megatron, NeMo or torch."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

_SAME_NAME = (
    "hidden_size",
    "num_attention_heads",
    "num_query_groups",
    "kv_channels",
    "qk_layernorm",
    "rotary_base",
    "rotary_interleaved",
)
# Each field maps to its other names in Megatron or NeMo, and to Megatron's default, which may differ from ours.
_ALIASES: dict[str, tuple[tuple[str, ...], Any]] = {
    "attention_dropout": ((), 0.1),
    "add_bias_linear": (("bias",), True),
    "add_qkv_bias": (("qkv_bias",), False),
    "layernorm_epsilon": (("norm_epsilon",), None),
    "rotary_percent": (("rotary_percentage",), 1.0),
    "softcap": (("attn_logit_softcapping",), None),
}
# These settings change attention in ways that SparseSelfAttention cannot reproduce, so setting any of them is an error.
_REFUSED = (
    "attention_chunk_size",
    "attention_output_gate",
    "experimental_attention_variant",
    "headscale",
    "heterogeneous_block_specs",
    "heterogeneous_layers_config_encoded_json",
    "heterogeneous_layers_config_path",
    "hyena",
    "interleaved_attn_pattern",
    "megatron_legacy",
    "mrope_section",
    "multi_latent_attention",
    "multi_query_attention",
    "nope_layer_interval",
    "qk_clip",
    "qk_l2_norm",
    "rope_scaling",
    "rotary_seq_len_interpolation_factor",
    "scale_factor",
    "scale_positional_embedding",
    "seq_len_interpolation_factor",
    "use_rope_scaling",
)
_CHOICES = {"softmax_type": ("vanilla", "learnable"), "attention_type": ("multihead",), "arch": ("transformer",)}
_IS_CAUSAL = {"causal": True, "padding_causal": True, "causal_bottom_right": True, "padding": False, "no_mask": False}
# Only Megatron-LM's arguments have these. Those arguments hold BERT's and T5's settings too, whatever the model is.
_OF_MEGATRON_LM = ("language_model", "tokenizer_type", "bert_load", "group_query_attention", "add_position_embedding")
_WINDOW = ("window_size", "window_attn_skip_freq")
_STAY = "keep Megatron's layer, and swap its core attention"
_ROPE_FREE = ("learned_absolute", "none")


class _Source:
    """Gives uniform access to settings held in an object's attributes, a mapping's keys or a YAML file's blocks."""

    def __init__(self, source: Any, changes: Mapping[str, Any]) -> None:
        if isinstance(source, str | os.PathLike):
            from omegaconf import OmegaConf

            source = OmegaConf.load(os.fspath(source))
        self.blocks: list[Any] = [changes, source]
        for name in ("model", "language_model", "mcore_customization_config"):
            if isinstance(source, Mapping) and isinstance(source.get(name), Mapping):
                self.blocks.insert(1, source := source[name])
        # Only this private method of OmegaConf says under which key a block was found.
        key_of = getattr(type(self.blocks[-1]), "_key", None) if isinstance(self.blocks[-1], Mapping) else None
        self.key = key_of and key_of(self.blocks[-1])

    def first_set(self, *names: str) -> str | None:
        return next((name for name in names if self.get(name) is not None), None)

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
    found["window_size"] = _window(settings, layer_number)
    found["learnable_sinks"] = settings.get("softmax_type") == "learnable"
    if settings.get("group_query_attention") is False:
        found["num_query_groups"] = None
    if settings.get("disable_bias_linear"):
        found["add_bias_linear"] = False
    if "softmax_scale" not in changes:
        found["softmax_scale"] = _scale(settings)
    if changes.get("causal") is None and changes.get("mask") is None and not _is_causal(settings):
        found["causal"] = False
    # The layer number decides which layers have the window, even if the window is given as a keyword.
    found |= {name: x for name, x in changes.items() if name not in ("position_embedding_type", "window_size")}
    if "window_size" in changes and changes["window_size"] is None:
        found["window_size"] = None
    if not _uses_rope(settings, layer_number):
        found["rotary_percent"] = 0.0
    return {name: value for name, value in found.items() if value is not None}


def _is_causal(settings: _Source) -> bool:
    """Returns whether the model's self-attention is causal, and raises an error if its settings leave that open.

    Megatron keeps the mask type in the code of each model, so most settings show it only through the kind of model.
    """

    def left_open(sign: str) -> ValueError:
        return ValueError(
            f"{sign}, so the settings do not say whether the layer is causal: "
            "pass causal=False for an encoder, or causal=True for a decoder"
        )

    if name := settings.first_set("attn_mask_type", "self_attn_mask_type"):
        kind = str(getattr(kind := settings.get(name), "name", kind)).removeprefix("AttnMaskType.")
        if kind not in _IS_CAUSAL:
            raise left_open(f"{name} is {kind}")
        return _IS_CAUSAL[kind]
    if settings.key in ("encoder", "decoder"):
        return bool(settings.key == "decoder")
    is_arguments = settings.first_set(*_OF_MEGATRON_LM) is not None
    signs = ["arch", "mcore_t5", "decoder_num_layers", "decoder_seq_length", "num_hard_negatives"]
    if name := settings.first_set(*signs, *([] if is_arguments else ["encoder_num_layers"])):
        raise left_open(f"{name} belongs to a model that has an encoder")
    if is_arguments:
        if str(tokenizer := settings.get("tokenizer_type")).startswith("Bert"):
            raise left_open(f"tokenizer_type is {tokenizer}")
        return settings.get("bert_binary_head") is not False
    if settings.first_set("bert_binary_head", "bert_type") or settings.get("mcore_bert"):
        return False
    # `name` is also the name of the run, which its owner may choose freely. Only NeMo's own names are read.
    model = " ".join(str(settings.get(name)) for name in ("name", "target", "_target_"))
    if re.search(r"^megatron_bert |Bert\w*(Model|Config)", model):
        return False
    if match := re.search(r"^megatron_(t5|t0|bart|ul2) |(T5|BART|NMT)\w*(Model|Config)", model):
        raise left_open(f"{match[0].strip()} has an encoder and a decoder")
    return True


def _scale(settings: _Source) -> Any:
    if scalar := settings.get("query_pre_attn_scalar"):
        return scalar**-0.5
    if settings.get("normalize_attention_scores") is False:
        # NeMo's own layers then multiply the scores by the layer's number, and Megatron-Core's ignore the setting.
        for name in ("apply_query_key_layer_scaling", "mcore_gpt", "mcore_bert"):
            if settings.get(name):
                raise ValueError(
                    f"normalize_attention_scores is false and {name} is true, so the scale depends on which of NeMo's "
                    "layers ran: pass softmax_scale"
                )
        return 1.0
    if settings.get("use_mup") and settings.get("softmax_scale") is None:
        size = settings.get("kv_channels") or settings.get("hidden_size") // settings.get("num_attention_heads")
        power = settings.get("mup_attn_scale_power", default=1.0)
        return settings.get("mup_base_head_dim", default=1) ** 0.5 / size**power
    return settings.get("softmax_scale")


def _window(settings: _Source, layer_number: int | None) -> tuple[int, ...] | None:
    window = window_of({name: settings.get(name) for name in _WINDOW}, layer_number)
    if window is None or settings.get("window_attn_skip_freq") or not settings.get("query_pre_attn_scalar"):
        return window
    # Only NeMo's Gemma 2 attention reads query_pre_attn_scalar, and that class gives the window to even layers alone.
    if layer_number is None:
        raise ValueError("Gemma 2's window_size makes the layers differ: say which with layer_number, counting from 1")
    return None if layer_number % 2 else window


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
    if settings.get("hidden_size") is None and settings.first_set("encoder", "decoder"):
        raise ValueError("the settings have an encoder and a decoder: pass one of those blocks, such as model.encoder")
    for name in ("hidden_size", "num_attention_heads"):
        if settings.get(name) is None:
            raise ValueError(f"found no {name}: pass a TransformerConfig, or a YAML file or block with a model's sizes")
    for name in _REFUSED:
        if value := settings.get(name):
            raise ValueError(f"{name} is {value!r}, which SparseSelfAttention does not support: {_STAY}")
    for name, allowed in _CHOICES.items():
        if (value := settings.get(name, default=allowed[0])) not in allowed:
            raise ValueError(f"{name} is {value!r}, but SparseSelfAttention has only {' and '.join(allowed)}: {_STAY}")
    if settings.get("qk_layernorm"):
        norm = settings.get("normalization", default="LayerNorm")
        if norm.lower() != "rmsnorm" or settings.get("layernorm_zero_centered_gamma", "apply_layernorm_1p"):
            raise ValueError(
                f"qk_layernorm needs normalization RMSNorm (got {norm}) and no zero-centred gamma: {_STAY}"
            )
    if layer_number is None:
        for name in ("window_attn_skip_freq", "no_rope_freq"):
            if settings.get(name):
                raise ValueError(f"{name} makes the layers differ: say which with layer_number, counting from 1")
    elif type(layer_number) is not int or layer_number < 1:
        raise ValueError(f"layer_number counts from 1, as in Megatron, got {layer_number!r}")
