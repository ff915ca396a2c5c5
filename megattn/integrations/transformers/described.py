"""Describes a class's attention in the keys under `model`, and turns a user's changes to those keys into a swap."""

from __future__ import annotations

import math
from typing import Any

from megattn.common.errors import InputError
from megattn.integrations.transformers.classes import Settings
from megattn.integrations.transformers.trial import facts_of
from megattn.layers.config import AttentionConfig
from megattn.layers.self_attention import build_score_mod
from megattn.models.config import MASK_KEYS, SWAPPED, ModelConfig, differences, model_config, plain, shortest_pattern
from megattn.swap.family import Plan
from megattn.swap.layer import merged_overrides

Keys = dict[str, Any]
_RENAMED = {"softmax_scale": "scale", "attention_dropout": "dropout"}


def keys_of(settings: Settings, reference: str | None, changes: list[Keys] | None = None) -> Keys:
    """Returns the keys under `model`. Each attention module counts as a layer, and `changes` has an entry for each."""
    facts = facts_of(settings, reference)
    layers = list(facts.layers.values())
    if changes and any(changes):
        if len(changes) != len(layers):
            raise InputError(f"its {len(changes)} layers have changed attention, so their number cannot change")
        layers = [layer | own for layer, own in zip(layers, changes, strict=True)]
    names = list(dict.fromkeys(name for layer in layers for name in layer))
    layers = [{name: layer.get(name, getattr(AttentionConfig, name, None)) for name in names} for layer in layers]
    base = next((layer for layer in layers if not layer.get("window_size")), layers[0])
    pattern = shortest_pattern([{key: x for key, x in layer.items() if x != base[key]} for layer in layers])
    return {
        "transformers": settings,
        "model_class": reference,
        "num_layers": len(layers),
        "vocab_size": facts.vocab_size,
        "attention": base,
        "layer_pattern": [] if pattern == [{}] else pattern,
    }


def changes_of(config: ModelConfig) -> list[Keys]:
    """Returns the keys in which each layer differs from the class's own. Raises for one that no swap can change."""
    own = model_config(keys_of(config.transformers or {}, config.model_class))
    for key, change in differences(own, config).items():
        if not key.startswith("model.lora") and key.removeprefix("model.attention.") not in SWAPPED:
            raise InputError(
                f"{key} cannot change {change} in a class of transformers: remove it, and set the class's own key "
                "under model.transformers"
            )
    pairs = zip(own.layers(), config.layers(), strict=True)
    return [{x: plain(getattr(new, x)) for x in SWAPPED if getattr(new, x) != getattr(old, x)} for old, new in pairs]


def overrides_of(config: ModelConfig) -> Plan:
    plan: Plan = {}
    names = facts_of(config.transformers or {}, config.model_class).layers
    for name, layer, changes in zip(names, config.layers(), changes_of(config), strict=True):
        if layer.score_mod == "relative_bias" or layer.has_indexer:
            raise InputError("a class of transformers takes no new weights: remove relative_bias, and any indexer")
        values = {
            "softcap": layer.softcap or math.inf,
            "softmax_scale": layer.scale,
            "score_mod": build_score_mod(layer),
        }
        found = {_RENAMED.get(x, x): values.get(x, getattr(layer, x)) for x in changes if x not in MASK_KEYS}
        plan[name] = merged_overrides({}, found | ({"mask": layer.build_mask()} if changes.keys() & MASK_KEYS else {}))
    return plan
