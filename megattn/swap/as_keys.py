"""Says a saved swap in the keys of the GPT's layers, so that `model.init_from` gets the model that was saved."""

from __future__ import annotations

import itertools
import math
import re
from typing import Any

import numpy as np

from megattn.common.errors import InputError
from megattn.layers.config import AttentionConfig
from megattn.masks import Mask, Pairs
from megattn.masks.bands import Causal, Chunked, Prefix, Window
from megattn.masks.base import Both, Either, Not
from megattn.masks.queries import parts
from megattn.models.keys import plain
from megattn.swap._hf._stored import KEY, decoded
from megattn.swap._overrides import KEEP_THE_RESULT, Lost, changes_the_result

Keys = dict[str, Any]
_LAYER = re.compile(r"(?:language_model\.(?:model\.)?)?layers\.(\d+)\.self_attn")
_RENAMED = {"scale": "softmax_scale", "dropout": "attention_dropout"}


def with_saved_swap(model: Keys, config_json: Keys) -> Keys:
    """Returns the keys under `model`, with the overrides of the config's swap in `layer_pattern`."""
    try:
        saved = decoded(config_json[KEY]) if KEY in config_json else {}
    except ValueError as error:
        raise InputError(str(error)) from None
    if not (changed := {name: x for name, x in saved.items() if changes_the_result(x) and "vision" not in name}):
        return model
    pattern, count = model["layer_pattern"] or [{}], model["num_layers"]
    layers = [pattern[number % len(pattern)] for number in range(count)]
    for name, overrides in changed.items():
        if not (match := _LAYER.fullmatch(name)) or (number := int(match[1])) >= count:
            raise InputError(f"its swap names {name}, which is none of its {count} layers: swap it and save it again")
        for key in overrides.keys() - set(KEEP_THE_RESULT):
            layers[number] = layers[number] | _keys_of(name, key, overrides[key])
    period = next(n for n in range(1, count + 1) if layers == layers[:n] * (count // n))
    return model | {"layer_pattern": layers[:period]}


def _keys_of(layer: str, name: str, value: Any) -> Keys:
    if value is not Lost.LOST and name != "mask":
        said = "alibi" if name == "score_mod" else None if value == math.inf else plain(value)
        return {_RENAMED.get(name, name): said}
    if value is not Lost.LOST and (keys := _mask_keys(value)) is not None:
        return keys
    raise InputError(
        f"its swap gives {layer} the {name} {value}, which no key of a layer can say: train it with transformers, or "
        "call megattn.swap.restore on it and save it again"
    )


def _mask_keys(mask: Mask) -> Keys | None:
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
