"""Reads AttentionConfig's fields from Megatron's or NeMo's settings, without importing Megatron, NeMo or torch."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from megattn.layers.rope_scaling import yarn_gain

STAY = "keep Megatron's layer, and swap its core attention"
# These are arguments of GPTModel, which a TransformerConfig does not hold. So they may be given as keywords.
KEYWORDS = ("position_embedding_type", "rope_scaling", "rope_scaling_factor", "seq_len_interpolation_factor")
_KINDS = ("rope", "yarn", "learned_absolute", "none")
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


class Source:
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

    def has(self, name: str) -> bool:
        """Says whether the setting is there, even as None."""
        return any(name in block if isinstance(block, Mapping) else hasattr(block, name) for block in self.blocks)

    def get(self, *names: str, default: Any = None) -> Any:
        for block in self.blocks:
            for name in names:
                if (value := lookup(block, name)) is not None:
                    return value
        return default


def lookup(block: Any, name: str) -> Any:
    return block.get(name) if isinstance(block, Mapping) else getattr(block, name, None)


def entry(pattern: Any, layer_number: int) -> bool:
    if isinstance(pattern, str) or layer_number > len(pattern):
        raise ValueError(f"the layer pattern {pattern!r} must be a number, or a list that reaches layer {layer_number}")
    return bool(pattern[layer_number - 1])


def rope_fields(settings: Source, layer_number: int | None) -> dict[str, Any]:
    """Returns the fields for a layer without latent attention."""
    kind = "rope" if settings.get("use_rotary_position_embeddings") else settings.get("position_embedding_type")
    if kind not in _KINDS:
        raise ValueError(
            f"position_embedding_type must be {', '.join(_KINDS[:-1])} or none, got {kind!r}. A TransformerConfig "
            "does not hold it: pass it as a keyword, with the rotary_base and rotary_percent that GPTModel got"
        )
    if kind not in ("rope", "yarn") or _lacks_rope(settings, layer_number):
        return {"rotary_percent": 0.0}
    if kind == "rope":
        return {"rope_scaling": _scaling(settings)}
    for name in ("yarn_rotary_scaling_factor", "yarn_original_max_position_embeddings"):
        if settings.get(name) is None:
            raise ValueError(f"position_embedding_type is yarn, but the settings have no {name}: set it on them")
    # Megatron's YaRN turns every channel, whatever rotary_percent says.
    return {"rope_scaling": _yarn(settings, "yarn_", mscale_all_dim=None), "rotary_percent": 1.0}


def latent_rope_fields(settings: Source, head_size: int) -> dict[str, Any]:
    """Megatron's latent attention makes its own RoPE and its own scale, and reads none of the usual settings."""
    if settings.get("rotary_interleaved"):
        raise ValueError(f"rotary_interleaved gives latent attention a pairing of channels that we lack: {STAY}")
    if (kind := settings.get("rope_type", default="yarn")) not in ("rope", "yarn"):
        raise ValueError(f"rope_type must be rope or yarn, got {kind!r}")
    gain = yarn_gain(settings.get("rotary_scaling_factor", default=40), settings.get("mscale_all_dim", default=0))
    fields: dict[str, Any] = {"softmax_scale": gain**2 * head_size**-0.5}
    if kind == "yarn":
        fields |= {"rope_scaling": _yarn(settings, "", mscale_all_dim=0.0), "rotary_percent": 1.0}
    return fields


def is_nope_layer(settings: Source, layer_number: int | None) -> bool:
    """NeMo's Llama 4 has neither RoPE nor a QK norm in these layers."""
    interval = settings.get("nope_layer_interval")
    return bool(interval and layer_number and layer_number % interval == 0)


def _lacks_rope(settings: Source, layer_number: int | None) -> bool:
    skip = settings.get("no_rope_freq")
    if skip and layer_number and (layer_number % skip == 0 if isinstance(skip, int) else entry(skip, layer_number)):
        return True
    return is_nope_layer(settings, layer_number)


def _scaling(settings: Source) -> Mapping[str, Any] | None:
    if isinstance(given := settings.get("rope_scaling"), Mapping):
        return given
    found: dict[str, Mapping[str, Any]] = {}
    if given or settings.get("use_rope_scaling"):
        found["rope_scaling"] = _llama3(settings.get("rope_scaling_factor", default=8), 1, 4, 8192)
    # NeMo 1 has a switch for the scaling. In NeMo 2, only the models that scale have a scale_factor.
    if settings.get("scale_positional_embedding", default=settings.get("scale_factor")):
        defaults = {"scale_factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "old_context_len": 8192}
        found["scale_factor"] = _llama3(*(settings.get(name, default=x) for name, x in defaults.items()))
    if name := settings.first_set("seq_len_interpolation_factor", "rotary_seq_len_interpolation_factor"):
        found[name] = {"rope_type": "linear", "factor": settings.get(name)}
    found = {name: scaling for name, scaling in found.items() if scaling["factor"] != 1}
    if len(found) > 1:
        raise ValueError(f"{' and '.join(found)} both scale RoPE, but the layer takes one scaling: {STAY}")
    if (factor := settings.get("yarn_rotary_scaling_factor", default=1)) > 1:
        raise ValueError(
            f"yarn_rotary_scaling_factor is {factor}, but position_embedding_type is rope: pass yarn, or remove it"
        )
    return next(iter(found.values()), None)


def _llama3(factor: float, low: float, high: float, length: int) -> dict[str, Any]:
    bands = {"low_freq_factor": low, "high_freq_factor": high, "original_max_position_embeddings": length}
    return {"rope_type": "llama3", "factor": factor} | bands


def _yarn(settings: Source, prefix: str, mscale_all_dim: float | None) -> dict[str, Any]:
    factor = settings.get(f"{prefix}rotary_scaling_factor", default=40)
    above = settings.get(f"{prefix}mscale", default=None if prefix else 1.0)
    below = settings.get(f"{prefix}mscale_all_dim", default=mscale_all_dim)
    above, below = (1.0, 0.0) if above is None or below is None else (above, below)
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": settings.get(f"{prefix}original_max_position_embeddings", default=4096),
        "beta_fast": settings.get(f"{prefix}beta_fast", default=32),
        "beta_slow": settings.get(f"{prefix}beta_slow", default=1),
        "truncate": settings.get("yarn_correction_range_round_to_int", default=True) if prefix else True,
        # Unlike Megatron, transformers ignores both mscales if one of them is 0. So the ratio is given outright.
        "attention_factor": yarn_gain(factor, above) / yarn_gain(factor, below),
    }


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
