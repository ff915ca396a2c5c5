"""Reads AttentionConfig's fields from Megatron's or NeMo's settings, without importing Megatron, NeMo or torch."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from megattn.layers.megatron.rope import KEYWORDS, is_nope_layer, latent_rope_fields, rope_fields
from megattn.layers.megatron.source import STAY, Source, entry, lookup

_SAME_NAME = (
    "hidden_size",
    "num_attention_heads",
    "num_query_groups",
    "kv_channels",
    "attention_output_gate",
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
    "experimental_attention_variant",
    "headscale",
    "heterogeneous_block_specs",
    "heterogeneous_layers_config_encoded_json",
    "heterogeneous_layers_config_path",
    "hyena",
    "interleaved_attn_pattern",
    "megatron_legacy",
    "mrope_section",
    "multi_query_attention",
    "qk_clip",
)
_LATENT_SIZES = {"kv_lora_rank": 512, "qk_head_dim": 128, "qk_pos_emb_head_dim": 64, "v_head_dim": 128}
_CHOICES = {"softmax_type": ("vanilla", "learnable"), "attention_type": ("multihead",), "arch": ("transformer",)}
_IS_CAUSAL = {"causal": True, "padding_causal": True, "causal_bottom_right": True, "padding": False, "no_mask": False}
# Only Megatron-LM's arguments have these. Those arguments hold BERT's and T5's settings too, whatever the model is.
_OF_MEGATRON_LM = ("language_model", "tokenizer_type", "bert_load", "group_query_attention", "add_position_embedding")
_WINDOW = ("window_size", "window_attn_skip_freq")


def fields(source: Any, layer_number: int | None, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keyword arguments for the AttentionConfig that `source` describes.

    `changes` takes precedence over `source`. It may hold AttentionConfig's fields, and `rope.KEYWORDS`.
    """
    settings = Source(source, changes)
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
    if chunk_size := settings.get("attention_chunk_size"):
        found["chunk_size"] = chunk_size
    found |= _norm_fields(settings, layer_number)
    found |= _latent_fields(settings) if settings.get("multi_latent_attention") else rope_fields(settings, layer_number)
    has_rope = found.get("rotary_percent") != 0
    # The layer number decides which layers have the window, even if the window is given as a keyword.
    found |= {name: x for name, x in changes.items() if name not in (*KEYWORDS, "window_size")}
    for name in ("window_size", "rope_scaling"):
        if name in changes and changes[name] is None:
            found[name] = None
    if isinstance(changes.get("rope_scaling"), Mapping):
        found["rope_scaling"] = changes["rope_scaling"]
    if not has_rope:
        found["rotary_percent"] = 0.0
    return {name: value for name, value in found.items() if value is not None}


def _norm_fields(settings: Source, layer_number: int | None) -> dict[str, Any]:
    if settings.get("qk_l2_norm"):  # Megatron's layer specs prefer this one.
        return {"qk_l2_norm": not is_nope_layer(settings, layer_number)}
    if not settings.get("qk_layernorm") or settings.get("nope_layer_interval"):
        return {}
    norm = settings.get("normalization", default="RMSNorm" if settings.get("multi_latent_attention") else "LayerNorm")
    if norm.lower() != "rmsnorm":
        raise ValueError(f"qk_layernorm needs normalization RMSNorm, got {norm}: {STAY}")
    zero_centered = settings.get("layernorm_zero_centered_gamma") or settings.get("apply_layernorm_1p")
    return {"qk_layernorm": True, "layernorm_zero_centered_gamma": bool(zero_centered)}


def _latent_fields(settings: Source) -> dict[str, Any]:
    """Megatron's latent attention has no use for the settings that this resets."""
    sizes = {name: settings.get(name, default=size) for name, size in _LATENT_SIZES.items()}
    sizes["q_lora_rank"] = settings.get("q_lora_rank") if settings.has("q_lora_rank") else 512
    unused = {"num_query_groups": None, "kv_channels": None, "add_qkv_bias": False}
    rope = latent_rope_fields(settings, sizes["qk_head_dim"] + sizes["qk_pos_emb_head_dim"])
    return {"multi_latent_attention": True} | sizes | unused | rope


def _is_causal(settings: Source) -> bool:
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


def _scale(settings: Source) -> Any:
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


def _window(settings: Source, layer_number: int | None) -> tuple[int, ...] | None:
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
    size, skip = (lookup(config, name) for name in _WINDOW)
    if isinstance(size, int):
        raise ValueError(f"window_size must be a pair [left, right], got {size}: a window of W keys is [W - 1, 0]")
    if not size or skip is None:
        return tuple(size) if size else None
    assert layer_number is not None
    return tuple(size) if (layer_number % skip if isinstance(skip, int) else entry(skip, layer_number)) else None


def _check(settings: Source, layer_number: int | None) -> None:
    if settings.get("hidden_size") is None and settings.first_set("encoder", "decoder"):
        raise ValueError("the settings have an encoder and a decoder: pass one of those blocks, such as model.encoder")
    for name in ("hidden_size", "num_attention_heads"):
        if settings.get(name) is None:
            raise ValueError(f"found no {name}: pass a TransformerConfig, or a YAML file or block with a model's sizes")
    for name in _REFUSED:
        if value := settings.get(name):
            raise ValueError(f"{name} is {value!r}, which SparseSelfAttention does not support: {STAY}")
    for name, allowed in _CHOICES.items():
        if (value := settings.get(name, default=allowed[0])) not in allowed:
            raise ValueError(f"{name} is {value!r}, but SparseSelfAttention has only {' and '.join(allowed)}: {STAY}")
    if layer_number is None:
        for name in ("window_attn_skip_freq", "no_rope_freq", "nope_layer_interval"):
            if settings.get(name):
                raise ValueError(f"{name} makes the layers differ: say which with layer_number, counting from 1")
    elif type(layer_number) is not int or layer_number < 1:
        raise ValueError(f"layer_number counts from 1, as in Megatron, got {layer_number!r}")
