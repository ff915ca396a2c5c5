"""Turns a model's config.json, with any saved swap, into the keys of a ModelConfig, or says why it cannot."""

from __future__ import annotations

import copy
import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from megattn.common.errors import InputError
from megattn.integrations.transformers.saved_swap import KEY, decoded
from megattn.layers.config import AttentionConfig
from megattn.masks import Mask, Pairs
from megattn.masks.bands import Causal, Chunked, Prefix, Window
from megattn.masks.base import Both, Either, Not
from megattn.masks.queries import parts
from megattn.models.config import loose_functions, plain, shortest_pattern
from megattn.swap.layer import KEEP_THE_RESULT, Lost, changes_the_result

FAMILIES = ("llama", "mistral", "ministral", "qwen2", "qwen3", "gemma2", "gemma3_text")
OWN_TYPE, OWN_VERSION = "megattn", 1  # the config.json of an exported model that no stock class computes
LOCAL, GLOBAL = "sliding_attention", "full_attention"
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu"}
Keys = dict[str, Any]
_LAYER = re.compile(r"(?:language_model\.(?:model\.)?)?layers\.(\d+)\.self_attn")
_RENAMED = {"scale": "softmax_scale", "dropout": "attention_dropout"}


def text_config(raw: dict[str, Any]) -> Any:
    """Returns transformers' config of the language model, which has the defaults and one spelling of each setting."""
    from huggingface_hub.errors import StrictDataclassError
    from transformers import CONFIG_MAPPING

    kind = raw.get("model_type")
    if kind not in (*FAMILIES, "gemma3"):
        raise InputError(f"its model_type is {kind}, but megattn reads only {', '.join(FAMILIES)} and gemma3")
    if raw.get("quantization_config") or raw.get("quantization"):
        raise InputError("it is quantized, and training needs the full weights: name the model that it was made from")
    if "AutoModelForCausalLM" in (raw.get("auto_map") or {}):
        raise InputError(
            "its auto_map names code of its own, which may compute anything: "
            f"if it is a plain {kind}, remove auto_map from a copy"
        )
    if kind == "mistral" and "layer_types" in raw:  # AutoConfig reads it so, too.
        kind = "ministral"
    try:
        config = CONFIG_MAPPING[kind].from_dict(copy.deepcopy(raw) | {"model_type": kind})
    except (StrictDataclassError, ValueError, TypeError, KeyError, ZeroDivisionError) as error:
        raise InputError(f"transformers rejects its config.json ({' '.join(str(error).split())}): mend it") from None
    if kind == "gemma3":  # The multimodal model has the output head, and does not cap its logits.
        config.text_config.tie_word_embeddings = bool(config.tie_word_embeddings)
        config.text_config.final_logit_softcapping = None
    return config.get_text_config()


def model_keys(raw: dict[str, Any]) -> dict[str, Any]:
    """Returns the keys under `model` that describe the model whose config.json holds `raw`."""
    if raw.get("model_type") == OWN_TYPE:
        return own_keys(raw)
    config = text_config(raw)
    is_gemma = config.model_type.startswith("gemma")
    activation = config.hidden_activation if is_gemma else config.hidden_act
    if activation not in _ACTIVATIONS:
        raise InputError(f"its activation is {activation}, but megattn's GPT has only {', '.join(_ACTIVATIONS)}")
    _refuse_unsupported(config)
    attention, pattern = _pattern(config)
    return {
        "num_layers": config.num_hidden_layers,
        "attention": _attention(config) | attention,
        "layer_pattern": pattern,
        "ffn_hidden_size": config.intermediate_size,
        "vocab_size": config.vocab_size,
        "tie_embeddings": config.tie_word_embeddings,
        "activation": _ACTIVATIONS[activation],
        "post_norms": is_gemma,
        "scale_embeddings": is_gemma,
        "logit_softcap": config.final_logit_softcapping if is_gemma else None,
    }


def own_keys(raw: dict[str, Any]) -> dict[str, Any]:
    if (version := raw.get("format_version")) not in range(1, OWN_VERSION + 1):
        raise InputError(f"its format_version is {version}, but this megattn reads up to {OWN_VERSION}: upgrade it")
    if not isinstance(keys := raw.get("gpt"), dict) or not isinstance(keys.get("attention"), dict):
        raise InputError("its config.json lacks gpt.attention: export it again")
    for key, reference in loose_functions(keys):
        raise InputError(f"its {key} would run the file of {reference}, which no export does: export it again")
    return copy.deepcopy(keys)


def _refuse_unsupported(config: Any) -> None:
    found = {
        "mlp_bias": config.model_type == "llama" and config.mlp_bias,
        "use_bidirectional_attention": getattr(config, "use_bidirectional_attention", False),
        "is_causal: false": getattr(config, "is_causal", None) is False,
        "per_layer_config": config.is_heterogeneous,
        # transformers accepts this setting and does not apply it, so its meaning is in doubt.
        "attn_logit_softcapping": config.model_type == "gemma3_text" and config.attn_logit_softcapping,
    }
    for setting in filter(found.get, found):
        raise InputError(f"its config.json sets {setting}, which megattn does not support for {config.model_type}")


def _attention(config: Any) -> dict[str, Any]:
    kind = config.model_type
    keys = {
        "hidden_size": config.hidden_size,
        "num_attention_heads": config.num_attention_heads,
        "num_query_groups": config.num_key_value_heads,
        "kv_channels": getattr(config, "head_dim", None),
        "attention_dropout": config.attention_dropout or 0.0,
        "add_bias_linear": kind not in ("mistral", "ministral", "qwen2") and config.attention_bias,
        "add_qkv_bias": kind == "qwen2",
        "qk_layernorm": kind in ("qwen3", "gemma3_text"),
        "layernorm_epsilon": config.rms_norm_eps,
    }
    if kind.startswith("gemma"):
        keys["softmax_scale"] = config.query_pre_attn_scalar**-0.5
        keys["softcap"] = config.attn_logit_softcapping
        keys["layernorm_zero_centered_gamma"] = True
    return keys


def _pattern(config: Any) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Returns the window and RoPE of the global layers, and the shortest layer_pattern that adds the local ones."""
    kinds = _layer_kinds(config)
    by_kind = config.model_type == "gemma3_text"
    ropes = {kind: _rope(config, config.rope_parameters[kind] if by_kind else config.rope_parameters) for kind in kinds}
    if LOCAL not in kinds:
        return ropes[GLOBAL], []
    if not config.sliding_window:
        raise InputError(f"its config.json has {LOCAL} layers, but no sliding_window: mend it")
    window = {"window_size": [config.sliding_window - 1, 0]}
    if GLOBAL not in kinds:
        return ropes[LOCAL] | window, []
    local = window | (ropes[LOCAL] if by_kind else {})
    period = next(n for n in range(1, len(kinds) + 1) if kinds[n:] == kinds[: len(kinds) - n])
    return ropes[GLOBAL], [copy.deepcopy(local) if kind == LOCAL else {} for kind in kinds[:period]]


def _layer_kinds(config: Any) -> list[str]:
    if config.model_type in ("llama", "mistral"):
        is_local = config.model_type == "mistral" and config.sliding_window is not None
        return [LOCAL if is_local else GLOBAL] * config.num_hidden_layers
    for kind in set(config.layer_types) - {LOCAL, GLOBAL}:
        raise InputError(f"its layer_types has {kind}, but megattn reads only {LOCAL} and {GLOBAL}")
    return list(config.layer_types)


def _rope(config: Any, parameters: dict[str, Any]) -> dict[str, Any]:
    scaling = {key: value for key, value in parameters.items() if value is not None and key != "type"}
    base, kind = scaling.pop("rope_theta", None), scaling["rope_type"]
    if (share := scaling.pop("partial_rotary_factor", 1)) != 1:
        raise InputError(f"its partial_rotary_factor is {share}, but a {config.model_type} rotates whole heads")
    # transformers takes these two from max_position_embeddings, which a ModelConfig does not have.
    if kind == "dynamic":
        scaling["original_max_position_embeddings"] = config.max_position_embeddings
    elif kind in ("yarn", "longrope"):
        scaling.setdefault("factor", config.max_position_embeddings / scaling["original_max_position_embeddings"])
    return {"rotary_base": base, "rope_scaling": None if kind == "default" else scaling}


def with_saved_swap(model: Keys, config_json: Keys, modules: Sequence[str] = ()) -> Keys:
    """Returns the keys under `model`, with the overrides of the config's swap in `layer_pattern`.

    `modules` names each layer's attention, unless the model is one that the GPT computes.
    """
    try:
        saved = decoded(config_json[KEY]) if KEY in config_json else {}
    except ValueError as error:
        raise InputError(str(error)) from None
    if not (changed := {name: x for name, x in saved.items() if changes_the_result(x) and "vision" not in name}):
        return model
    pattern, count = model["layer_pattern"] or [{}], model["num_layers"]
    layers = [pattern[number % len(pattern)] for number in range(count)]
    for name, overrides in changed.items():
        number = next((n for n, module in enumerate(modules) if f".{module}".endswith(f".{name}")), count)
        if not modules and (match := _LAYER.fullmatch(name)):
            number = int(match[1])
        if number >= count:
            raise InputError(f"its swap names {name}, which is none of its {count} layers: swap it and save it again")
        for key in overrides.keys() - set(KEEP_THE_RESULT):
            layers[number] = layers[number] | _keys_of(name, key, overrides[key])
    return model | {"layer_pattern": shortest_pattern(layers)}


def _keys_of(layer: str, name: str, value: Any) -> Keys:
    if value is not Lost.LOST and name != "mask":
        said = "alibi" if name == "score_mod" else None if value == math.inf else plain(value)
        return {_RENAMED.get(name, name): said}
    if value is not Lost.LOST and (keys := mask_keys(value)) is not None:
        return keys
    raise InputError(
        f"its swap gives {layer} the {name} {value}, which no key of a layer can say: train it with transformers, or "
        "call megattn.swap.restore on it and save it again"
    )


def mask_keys(mask: Mask) -> Keys | None:
    """Tries the mask's own sizes in each key, and compares the two masks on both sides of every edge."""
    each = parts(mask)
    if not all(isinstance(part, Causal | Window | Chunked | Prefix | Both | Either | Not) for part in each):
        return None
    windows = {part.left for part in each if isinstance(part, Window)}
    firsts = {part.length for part in each if isinstance(part, Prefix) and part.length}
    chunks = {part.size for part in each if isinstance(part, Chunked)}
    sizes = {0, *windows, *firsts, *chunks}
    if len(sizes) > 6:
        return None
    edges = np.unique([sum(some) + np.arange(3) - 1 for some in itertools.combinations_with_replacement(sizes, 3)])
    pairs = Pairs(0, 0, edges[1:, None], edges[1:], 0)
    for left, first, chunk in itertools.product(*([None, *x] for x in (windows, firsts, chunks))):
        keys: Keys = {"window_size": None if left is None else [left, 0], "first_tokens": first, "chunk_size": chunk}
        own = None if first and left is None else AttentionConfig(2, 1, **keys).build_mask()
        if own is not None and (own.allows(pairs) == mask.allows(pairs)).all():
            return keys
    return None
