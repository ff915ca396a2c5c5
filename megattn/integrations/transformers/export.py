"""Finds the class of transformers that computes a GPT, and writes its config.json and its tensors.

A class is taken only if its config, read back, describes the same model in every field. So a setting that this module
does not know keeps a model out of the stock classes. If none serves alone, each is tried with a saved swap.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from megattn.common.errors import InputError
from megattn.integrations.transformers import IMPLEMENTATION, weights
from megattn.integrations.transformers.config import (
    FAMILIES,
    GLOBAL,
    LOCAL,
    OWN_TYPE,
    OWN_VERSION,
    model_keys,
    with_saved_swap,
)
from megattn.integrations.transformers.saved_swap import FORMAT, KEY, NotStorableError, encode
from megattn.layers.config import AttentionConfig
from megattn.layers.heads import split_rows
from megattn.models.config import ModelConfig, architecture, differences, loose_functions, model_config, plain
from megattn.mods import Alibi

OWN_CLASS, OWN_MODULE = "MegattnForCausalLM", "modeling_megattn"
# `convert` makes up for the first two in the weights, and dropout plays no part in what a trained model computes.
_MAY_DIFFER = {
    f"model.attention.{key}"
    for key in ("layernorm_zero_centered_gamma", "rotary_interleaved", "attention_dropout", "output_dropout")
}
_ORIGINAL = "original_max_position_embeddings"


class Translation(NamedTuple):
    """How a GPT is written. `unsupported` are the keys that rule out the nearest stock class, if none serves."""

    config: ModelConfig
    settings: dict[str, Any]  # the contents of config.json
    unsupported: tuple[str, ...] = ()

    @property
    def is_stock(self) -> bool:
        return bool(self.settings["model_type"] != OWN_TYPE)

    @property
    def is_swapped(self) -> bool:
        return KEY in self.settings

    def sources(self, name: str, shape: tuple[int, ...]) -> list[weights.WeightSource]:
        return weights.sources_of(name, shape, self.config) if self.is_stock else weights.own_sources_of(name, shape)

    def shift(self, name: str) -> int:
        """Returns what must be added to a weight, because only one of the two models centres its norms on zero."""
        if not (self.is_stock and name.endswith("norm.weight")):
            return 0
        return self._layer(name).layernorm_zero_centered_gamma - self.settings["model_type"].startswith("gemma")

    def convert(self, name: str, weight: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Yields the tensors that one of our weights becomes."""
        sources, layer = self.sources(name, tuple(weight.shape)), self._layer(name)
        rows = [source.rows for source in sources]
        weight = weight + shift if (shift := self.shift(name)) else weight
        for source, part in zip(sources, split_rows(weight, rows), strict=True):
            if self.is_stock and layer.rotary_interleaved and source.name.split(".")[-2].startswith(("q_", "k_")):
                part = rearrange(part, "(head pair two) ... -> (head two pair) ...", two=2, pair=layer.head_size // 2)
            yield source.name, part

    def group_of(self, name: str) -> str:
        return name

    def tensors(self, own: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        return {theirs: part.to(dtype) for name, x in own.items() for theirs, part in self.convert(name, x)}

    def _layer(self, name: str) -> Any:
        pattern = self.config.pattern()
        return pattern[int(name.split(".")[1]) % len(pattern)] if name.startswith("blocks.") else self.config.attention


def translate(config: ModelConfig, length: int, preferred: str | None = None) -> Translation:
    """`length` is the longest context that the model is known to handle, and `preferred` the family to try first."""
    nearest: list[str] | None = None
    for swaps, kind in itertools.product((False, True), sorted(FAMILIES, key=lambda kind: kind != preferred)):
        settings = _stock_settings(_with_stock_masks(config) if swaps else config, kind, length)
        try:
            keys = model_keys(settings)
            settings |= _swap_entry(model_config(keys), config) if swaps else {}
            theirs = model_config(with_saved_swap(keys, settings))
        except ValueError:  # transformers, or our own reader, rejects these sizes for this class.
            continue
        unsupported = [key for key in differences(theirs, config) if key not in _MAY_DIFFER]
        if not unsupported:
            return Translation(config, settings)
        nearest = min(nearest or unsupported, unsupported, key=len)
    return Translation(config, _own_settings(config, length), tuple(nearest or ()))


def _with_stock_masks(config: ModelConfig) -> ModelConfig:
    """Keeps only the widest plain window. A swap could not see the keys that a sliding cache drops in other layers."""
    layers = config.layers()
    windows = [None if x.first_tokens or x.chunk_size else x.window_size for x in layers]
    widest = max(filter(None, windows), default=None)
    changes = {n: {"window_size": x if x == widest else None, "first_tokens": None} for n, x in enumerate(windows)}
    return replace(config, layer_changes=changes)


def _swap_entry(stock: ModelConfig, config: ModelConfig) -> dict[str, Any]:
    """Returns the keys of config.json that override whatever a swap can, where the stock model differs."""

    def overrides(layer: AttentionConfig) -> dict[str, Any]:
        found: dict[str, Any] = {
            "mask": replace(layer, mask_mod=None).build_mask(),
            "scale": layer.scale,
            "softcap": layer.softcap or math.inf,
        }
        found |= {"score_mod": Alibi(layer.num_attention_heads)} if layer.score_mod == "alibi" else {}
        return found | ({"selector": layer.selector} if layer.selector and not layer.has_indexer else {})

    layers = {}
    for number, (own, theirs) in enumerate(
        zip(map(overrides, config.layers()), map(overrides, stock.layers()), strict=True)
    ):
        try:
            layers[f"layers.{number}.self_attn"] = {
                key: encode(key, x) for key, x in own.items() if x != theirs.get(key)
            }
        except NotStorableError:
            return {}
    return {
        KEY: {"format": FORMAT, "layers": layers},
        "attn_implementation": IMPLEMENTATION,
        "_attn_implementation": IMPLEMENTATION,
    }


def _own_settings(config: ModelConfig, length: int) -> dict[str, Any]:
    keys = architecture(plain(config))
    for key, reference in loose_functions(keys):
        raise InputError(
            f"model.attention.{key} is {reference}, and the exported model would compute whatever a file of "
            "that name holds where it is loaded: train with a function from an installed package"
        )
    return {
        "model_type": OWN_TYPE,
        "format_version": OWN_VERSION,
        "architectures": [OWN_CLASS],
        "auto_map": {"AutoConfig": f"{OWN_MODULE}.MegattnConfig", "AutoModelForCausalLM": f"{OWN_MODULE}.{OWN_CLASS}"},
        "vocab_size": config.vocab_size,
        "max_position_embeddings": length,
        "use_cache": False,
        "gpt": keys,
    }


def _stock_settings(config: ModelConfig, kind: str, length: int) -> dict[str, Any]:
    """Returns the config.json of the model of this family that is nearest to ours."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    first, is_gemma = config.layers()[0], kind.startswith("gemma")
    activation = {"gelu": "gelu_pytorch_tanh"}.get(config.activation, config.activation)
    settings = {
        "model_type": kind,
        # vLLM takes the first of these that it knows. It has no Ministral, and its Mistral honours layer_types.
        "architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[x] for x in (kind, *["mistral"] * (kind == "ministral"))],
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.ffn_size,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": first.num_attention_heads,
        "num_key_value_heads": first.kv_heads,
        "head_dim": first.head_size,
        "hidden_activation" if is_gemma else "hidden_act": activation,
        "rms_norm_eps": config.attention.layernorm_epsilon,
        "attention_dropout": first.attention_dropout,
        "tie_word_embeddings": config.tie_embeddings,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        **_windows(config, kind),
        **_ropes(config, kind, length),
    }
    if kind not in ("mistral", "ministral", "qwen2"):
        settings["attention_bias"] = first.add_bias_linear
    if is_gemma:
        scale = first.softmax_scale
        settings["query_pre_attn_scalar"] = max(round(scale**-2), 1) if scale else first.head_size
        settings["final_logit_softcapping"] = config.logit_softcap
        settings["attn_logit_softcapping"] = first.softcap if kind == "gemma2" else None
    if settings.get("attn_logit_softcapping"):
        # transformers' default, sdpa, leaves the softcap out. Release 5 reads the first key, and release 4 the second.
        settings["attn_implementation"] = settings["_attn_implementation"] = "eager"
    return settings


def _windows(config: ModelConfig, kind: str) -> dict[str, Any]:
    sizes = [(layer.window_size or (-1, 0))[0] + 1 for layer in config.layers()]
    window = max(sizes) or None
    kinds = {"layer_types": [LOCAL if size else GLOBAL for size in sizes]}
    if kind in ("llama", "mistral"):
        return {"sliding_window": window} if kind == "mistral" else {}
    if kind.startswith("qwen"):
        first_local = next((number for number, size in enumerate(sizes) if size), len(sizes))
        return kinds | {"sliding_window": window, "use_sliding_window": bool(window), "max_window_layers": first_local}
    return kinds | ({"sliding_window": window} if window else {})  # These build a window's mask even for no layer.


def _ropes(config: ModelConfig, kind: str, length: int) -> dict[str, Any]:
    """Gives both spellings. A program that knows only transformers 4's would otherwise take the default base."""
    layers = config.layers()
    is_local = [(layer.window_size or (-1, 0))[0] >= 0 for layer in layers]
    by_kind = {name: layers[is_local.index(x) if x in is_local else 0] for name, x in ((GLOBAL, False), (LOCAL, True))}
    scalings = {name: plain(layer.rope_scaling) or {"rope_type": "default"} for name, layer in by_kind.items()}
    main = scalings[GLOBAL]
    if main["rope_type"] == "yarn":
        length = max(length, math.floor(main["factor"] * main[_ORIGINAL]))
    if main["rope_type"] == "longrope" and "attention_factor" not in main:
        length = round(main["factor"] * main[_ORIGINAL])  # transformers 4 takes the factor from these two lengths.
    for scaling in scalings.values():
        if scaling["rope_type"] == "dynamic":  # transformers starts to scale at max_position_embeddings.
            length = scaling.pop(_ORIGINAL)
    parameters = {name: scaling | {"rope_theta": by_kind[name].rotary_base} for name, scaling in scalings.items()}
    settings = {
        "max_position_embeddings": length,
        "rope_parameters": parameters[GLOBAL],
        "rope_theta": by_kind[GLOBAL].rotary_base,
        "rope_scaling": None if main["rope_type"] == "default" else main,
    }
    if main["rope_type"] == "longrope":
        settings[_ORIGINAL] = main[_ORIGINAL]
    if kind == "gemma3_text":
        settings |= {"rope_parameters": parameters, "rope_local_base_freq": by_kind[LOCAL].rotary_base}
    return settings
