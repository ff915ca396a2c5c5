"""Lists the settings that a module might have. Its attributes only suggest them: many are stored and never used."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from megattn.layers.config import AttentionConfig
from megattn.layers.hf.parts import Arrangement, Parts, attribute
from megattn.layers.rope_scaling import KINDS

SOFTCAP = ("attn_logit_softcapping", "attention_logit_softcapping", "softcap")
SCALE = ("scaling", "scale", "softmax_scale")
TEMPERATURE, INTERVAL = "attn_scale", "floor_scale"  # Llama 4's, which count a token's index and not its position
Fields = dict[str, Any]


class Guess(NamedTuple):
    config: AttentionConfig
    arrangement: Arrangement


def guesses(module: nn.Module, parts: Parts, known: Fields) -> Iterator[Guess]:
    """Yields the likeliest first. `known` holds the fields that need no guess."""
    base = AttentionConfig(**known, rotary_percent=0)
    options = [list(_ropes(module, base)), _scales(module, base), _softcaps(module), _temperatures(module)]
    if (base.qk_layernorm or base.qk_l2_norm) and not base.multi_latent_attention:
        options.append([{}, {"qk_norm_after_rope": True}])
    if base.qk_l2_norm:
        options.append([{}, {"qk_norm_across_heads": True}])
    # Guesses are sorted by how many of their choices are not the first.
    for choice in sorted(itertools.product(*map(enumerate, options)), key=lambda c: sum(rank > 0 for rank, _ in c)):
        fields = known | {name: value for _, option in choice for name, value in option.items()}
        with contextlib.suppress(ValueError):
            config = AttentionConfig(**fields)
            yield from (Guess(config, arrangement) for arrangement in parts.arrangements)


def number(module: nn.Module, *names: str) -> float | None:
    """Returns the first of these attributes that the module, or else its config, has as a number."""
    values = (attribute(owner, name) for owner in (module, module.config) for name in names)
    return next((value for value in values if type(value) in (int, float)), None)


def rope_mappings(module: Any) -> list[Mapping[str, Any]]:
    """Returns the config's rope_parameters. If each type of layer has its own, the module's type comes first."""
    given = attribute(module.config, "rope_parameters") or {}
    if not any(isinstance(value, Mapping) for value in given.values()):
        return [given]
    own = _of_layer(module, "layer_types")
    return [given[kind] for kind in sorted(given, key=lambda kind: kind != own) if isinstance(given[kind], Mapping)]


def _of_layer(module: Any, name: str) -> Any:
    values, index = attribute(module.config, name), getattr(module, "layer_idx", -1)
    return values[index] if isinstance(values, list | tuple) and index in range(len(values)) else None


def _ropes(module: Any, base: AttentionConfig) -> Iterator[Fields]:
    for mapping in rope_mappings(module):
        kind = mapping.get("rope_type", mapping.get("type", "default"))
        if kind not in KINDS:
            continue
        keys = [key for key in sum(KINDS[kind], ()) if key in mapping]
        scaling = {"rope_type": kind} | {key: mapping[key] for key in keys}
        if kind in ("yarn", "longrope", "dynamic"):
            scaling["max_position_embeddings"] = number(module, "max_position_embeddings")
        thetas = [_of_layer(module, "layer_rope_theta"), mapping.get("rope_theta", 10000.0)]
        channels = number(module, "rotary_dim", "rotary_ndims")
        shares = [mapping.get("partial_rotary_factor"), 1.0, channels and channels / base.head_size]
        pairings = [False] if base.multi_latent_attention else [False, True]
        for theta, share, pairing in itertools.product(_distinct(thetas), _distinct(shares), pairings):
            yield {
                "rope_scaling": scaling,
                "rotary_base": theta,
                "rotary_percent": share,
                "rotary_interleaved": pairing,
            }
    yield {"rotary_percent": 0.0}


def _scales(module: nn.Module, base: AttentionConfig) -> list[Fields]:
    """Latent attention's default scale depends on its RoPE, so there the module's own is always stated."""
    default = base.head_size**-0.5
    scales = _distinct([number(module, *SCALE), default, 1.0])
    return [
        {} if scale == default and not base.multi_latent_attention else {"softmax_scale": scale} for scale in scales
    ]


def _softcaps(module: nn.Module) -> list[Fields]:
    return [{"softcap": cap}, {}] if (cap := number(module, *SOFTCAP)) else [{}]


def _temperatures(module: nn.Module) -> list[Fields]:
    found = [(number(module, TEMPERATURE), number(module, INTERVAL), 1)]
    for mapping in rope_mappings(module):
        found.append((mapping.get("llama_4_scaling_beta"), mapping.get("original_max_position_embeddings"), 0))
    names = ("query_temperature", "query_temperature_interval", "query_temperature_offset")
    return [{}] + [dict(zip(names, (x, int(every), offset), strict=True)) for x, every, offset in found if x and every]


def _distinct(values: list[Any]) -> list[Any]:
    return [value for value in dict.fromkeys(values) if value]
